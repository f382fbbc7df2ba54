"""The layers of the package, and what importing it loads."""

import ast
import graphlib
import re
from collections import Counter
from importlib import import_module
from pathlib import Path

import pytest

import numbasht
from numbasht._compiler.disk_cache import KERNEL_SOURCES
from tests.helpers.scripts import run_script

PACKAGE = Path(numbasht.__file__).parent

# A module imports only from its own layer, without cycles, and from those before it.
# The docs' table is the list.
TABLE = (
    (PACKAGE.parent / "docs" / "internals.md")
    .read_text(encoding="utf-8")
    .split("## Layers")[1]
    .split("##")[0]
)
LAYERS = [
    " ".join(re.findall(r"`(\w+)/?`", row)) for row in re.findall(r"^\| \d+ \|(.*?)\|", TABLE, re.MULTILINE)
]
LAYER_OF = {name: number for number, layer in enumerate(LAYERS) for name in layer.split()}

# Named from inside the package: "kernels.ring_fft.cpu", "utils" for its __init__, and "__init__" for the top.
MODULES = {
    ".".join(path.relative_to(PACKAGE).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
}


IMPORTERS = "import_module", "resolve_name", "__import__"


def imported_names(tree):
    """Imports count wherever they are: in functions, for the type checker alone, or by a string."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "imports must be absolute"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(IMPORTERS):
            yield from re.findall(r"numbasht(?:\.\w+)*", ast.unparse(node.args[0]))


def dependencies(module):
    found = set()
    for name in imported_names(ast.parse(MODULES[module].read_text(encoding="utf-8"))):
        package, _, name = name.partition(".")
        if package == "numbasht":
            while name and name not in MODULES:
                name = name.rpartition(".")[0]
            found.add(name or "__init__")
    return found


@pytest.fixture(scope="module")
def graph():
    return {module: dependencies(module) for module in MODULES}


def test_every_module_has_a_layer():
    assert {module.split(".")[0] for module in MODULES} == LAYER_OF.keys()


def test_few_private_modules_lie_loose():
    assert len(list(PACKAGE.glob("_[!_]*.py"))) <= 10


def test_no_module_imports_from_a_later_layer(graph):
    upward = [
        (module, other)
        for module, others in graph.items()
        for other in others
        if LAYER_OF[other.split(".")[0]] > LAYER_OF[module.split(".")[0]]
    ]
    assert upward == []


def test_there_are_no_cycles(graph):
    order = list(graphlib.TopologicalSorter(graph).static_order())  # raises CycleError with the cycle
    assert order.index("_geometry.grids") < order.index("_plan") < order.index("__init__")


def test_a_device_knows_no_stage(graph):
    below = {
        other.split(".")[0] for module in graph if module.startswith("_devices") for other in graph[module]
    }
    assert not below & {"kernels", "_planner", "_geometry"}


def test_numbas_private_names_are_all_in_the_compiler():
    users = {
        module.split(".")[0]
        for module, path in MODULES.items()
        for name in imported_names(ast.parse(path.read_text(encoding="utf-8")))
        if name.startswith(("numba.", "llvmlite")) and name != "numba.cuda"
    }
    assert users == {"_compiler"}


def test_the_disk_cache_hashes_all_that_a_kernel_can_include(graph):
    """A kernel that took a function or a constant from any other file would go stale unnoticed."""
    hashed = {path for pattern in KERNEL_SOURCES for path in PACKAGE.glob(pattern)}
    assert {MODULES[module] for module in graph if "_compiler.language" in graph[module]} <= hashed
    for module in (module for module in graph if MODULES[module] in hashed):
        for name in imported_names(ast.parse(MODULES[module].read_text(encoding="utf-8"))):
            owner, _, attribute = name.rpartition(".")
            if (path := MODULES.get(owner.removeprefix("numbasht."))) and path not in hashed:
                assert not isinstance(getattr(import_module(owner), attribute), int | float | tuple), name


def test_every_module_says_what_it_is_for_and_no_two_classes_share_a_name():
    trees = {module: ast.parse(path.read_text(encoding="utf-8")) for module, path in MODULES.items()}
    assert [module for module, tree in trees.items() if not ast.get_docstring(tree)] == []
    nodes = (node for tree in trees.values() for node in ast.walk(tree))
    classes = Counter(node.name for node in nodes if isinstance(node, ast.ClassDef))
    assert [name for name, count in classes.items() if count > 1] == []


def test_neither_the_import_nor_the_cpu_path_loads_an_optional_library():
    script = """
import sys
sys.modules.pop("cuda", None)  # the CUDA 12 bindings import it in every process
import numbasht
optional = {"cuda", "numba.cuda", "numba_cuda", "cupy", "healpy", "astropy", "jax", "torch", "dask"}
print(sorted(optional & sys.modules.keys()))
numbasht.inverse([[1.0]], 1, method="cpu")
print(sorted(optional & sys.modules.keys()))
"""
    assert run_script(script).splitlines() == ["[]", "[]"]


def test_a_first_notebook_waits_for_no_slow_import(method):
    """Either import would add a sixth or more to its time. `np.unique` and `np.median` import `numpy.ma`."""
    script = """
import sys
import numpy as np
from numbasht import healpy as hp
before, method = set(sys.modules), sys.argv[1]
sky = hp.synfast(np.ones((4, 513)) * [[2], [2], [2], [1]], 256, new=True, method=method)
hp.anafast(hp.smoothing(sky, fwhm=0.02, lmax=512, method=method), lmax=512, method=method)
print([name for name in sys.modules.keys() - before if name == "numpy.ma" or name.startswith("scipy")])
"""
    run_script(script, method)  # This fills the compile cache, since the compiler imports both.
    assert run_script(script, method).strip() == "[]"
