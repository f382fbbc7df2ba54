"""The layers of the package, and what importing it loads."""

import ast
import graphlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

import numbasht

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

# Named from inside the package: "kernels.cpu.rings", "utils" for its __init__, and "__init__" for the top.
MODULES = {
    ".".join(path.relative_to(PACKAGE).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
}


def imported_names(node):
    """Imports inside functions count too, but not those that only the type checker sees."""
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        assert node.level == 0, "imports must be absolute"
        yield from (f"{node.module}.{alias.name}" for alias in node.names)
    elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from imported_names(child)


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
    done = subprocess.run([sys.executable, "-c", script], cwd=PACKAGE.parent, capture_output=True, text=True)
    assert done.stdout.splitlines() == ["[]", "[]"], done.stderr
