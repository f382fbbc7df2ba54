"""Every notebook in the docs runs: at a small size on a CPU, and as a user with a GPU would run it.

Its last cell asserts what its text claims, so that `make docs` checks that too.
"""

import re
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.helpers.scripts import run_script

NOTEBOOKS = sorted((Path(__file__).parents[1] / "docs" / "notebooks").glob("*.ipynb"))
run_notebook = pytest.importorskip("tests.helpers.run_notebook")
pytestmark = pytest.mark.parametrize("notebook", NOTEBOOKS, ids=lambda path: path.stem)


def test_stored_without_outputs_and_with_claims(notebook):
    cells = run_notebook.code_cells(notebook)
    assert not any(cell["outputs"] or cell["execution_count"] for cell in cells), "store it without outputs"
    assert cells[-1]["metadata"] == {"tags": ["remove-cell"]}
    assert any(line.startswith("assert ") for line in cells[-1]["source"])


def test_it_runs(notebook, method, tmp_path):
    source = "\n".join("".join(cell["source"]) for cell in run_notebook.code_cells(notebook))
    for package in ["healpy", *re.findall(r"^import (\w+)$", source, re.MULTILINE)]:
        if package != "numbasht" and not find_spec(package):
            pytest.skip(f"it needs {package}")
    script = "import sys; from tests.helpers.run_notebook import main; main(*sys.argv[1:])"
    environment = {"NUMBASHT_METHOD": "cpu", "JAX_PLATFORMS": "cpu"} if method == "cpu" else {}
    run_script(script, notebook, tmp_path, **environment)
    assert len(list(tmp_path.glob("*.png"))) == source.count("plt.show()") > 0
