"""Sphinx's settings, for `make docs`. The source folder is the repository's root."""

import re

from docutils import nodes
from latex2mathml.converter import convert

import numbasht

project, release = "numbasht", numbasht.__version__
extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
root_doc = "README"
include_patterns = ["*.md", "docs/*.md", "docs/notebooks/*.ipynb"]
exclude_patterns = [".*", "build"]

# Here, and not in the README, where a forge would show it as code.
CONTENTS = {
    "Using it": [
        "conventions",
        "grids",
        "recipes",
        "precision",
        "s2fft",
        "healpy",
        "pixels",
        "lensing",
        "ducc0",
        "patch",
        "torch_harmonics",
        "wigner",
        "jax",
        "pytorch",
        "dask",
        "fitting",
        "runtime",
    ],
    "Notebooks": [
        "notebooks/first_transform",
        "notebooks/cmb_analysis",
        "notebooks/wiener_filter",
        "notebooks/cmb_lensing",
        "notebooks/galaxy_spectra",
        "notebooks/barotropic_flow",
        "notebooks/gradient_descent",
        "notebooks/spherical_operator",
    ],
    "Looking up": ["api", "commands", "performance", "accuracy", "../CHANGELOG"],
    "Working on it": ["../CONTRIBUTING", "internals", "mathematics", "glossary"],
}

# Only what a forge renders too: $…$, fences of math, and links to headings.
myst_enable_extensions = ["dollarmath"]
myst_fence_as_directive = ["math"]
myst_heading_anchors = 3

nb_execution_mode = "force"
nb_execution_timeout = 600  # a first transform compiles its kernels
nb_execution_show_tb = True

default_role = "py:obj"
autodoc_member_order = "bysource"
autodoc_typehints = "none"
napoleon_use_ivar = True
napoleon_use_rtype = False

html_theme, html_title = "furo", "numbasht"
html_extra_path = ["site/index.html"]
html_static_path, html_css_files = ["site/style.css"], ["style.css"]
html_math_renderer = "mathml"
html_show_copyright = False


def add_contents(app, name, source):
    if name == root_doc:
        for caption, pages in CONTENTS.items():
            entries = "".join(f"docs/{page}\n" for page in pages)
            source[0] += f"\n```{{toctree}}\n:hidden:\n:caption: {caption}\n\n{entries}```\n"


def write_formula(translator, node):
    """As MathML, which browsers render with no script and no network."""
    display = "block" if isinstance(node, nodes.math_block) else "inline"
    spaced = re.sub(r"\\(sin|cos)(\^\w)?", r"\\,\g<0>\\,", node.astext())  # as TeX would
    mathml = convert(spaced, display=display)
    if "\\" in mathml:
        raise ValueError(f"{node.source} has a command that latex2mathml does not know, in {node.astext()}")
    translator.body.append(mathml)
    raise nodes.SkipNode


def setup(app):
    app.connect("source-read", add_contents)
    app.add_html_math_renderer("mathml", (write_formula, None), (write_formula, None))
