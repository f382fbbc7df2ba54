"""Every notebook in the docs runs, at the small size that it takes on a CPU."""

import re
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.helpers.scripts import run_script

NOTEBOOKS = sorted((Path(__file__).parents[1] / "docs" / "notebooks").glob("*.ipynb"))
run_notebook = pytest.importorskip("tests.helpers.run_notebook")

# What each notebook's text claims, in terms of its variables.
CLAIMS = {
    "first_transform": [
        "errors['2 nside'][-1] < 1e-9 and errors['3 nside - 1'][-1] > 1e-2",
        "error(solved, alm) < errors['3 nside - 1'][-1] / 2",
    ],
    "cmb_analysis": [
        "np.allclose((to_power * mean).sum(1)[:2], (to_power * cls).sum(1)[:2], rtol=0.05, atol=0)",
        "np.corrcoef(to_power * mean[3], to_power * cls[3])[0, 1] > 0.95",
        "mean[2, 2:20].sum() > 2 * cls[2, 2:20].sum()",
    ],
    "wiener_filter": ["norms[-1] <= 1e-14 * norms[0] and after < before / 2 and hidden < 0.7 * sky.std()"],
    "gradient_descent": ["(recovered - sky)[mask].std() < (data - sky)[mask].std() / 2"],
}


@pytest.mark.parametrize("notebook", NOTEBOOKS, ids=lambda path: path.stem)
def test_notebook(notebook, tmp_path):
    cells = run_notebook.code_cells(notebook)
    assert not any(cell["outputs"] or cell["execution_count"] for cell in cells), "store it without outputs"
    source = "\n".join("".join(cell["source"]) for cell in cells)
    for package in ["healpy", *re.findall(r"^import (\w+)$", source, re.MULTILINE)]:
        if package != "numbasht" and not find_spec(package):
            pytest.skip(f"it needs {package}")
    claims = [f"assert {claim}, {claim!r}" for claim in CLAIMS.get(notebook.stem, [])]
    script = "import sys; from tests.helpers.run_notebook import main; main(*sys.argv[1:])"
    run_script(script, notebook, tmp_path, *claims, NUMBASHT_METHOD="cpu", JAX_PLATFORMS="cpu")
    assert len(list(tmp_path.glob("*.png"))) == source.count("plt.show()") > 0
