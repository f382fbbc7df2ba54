"""Pickles of grids, as users may have stored them. Add to them; never change them."""

import base64
import json
import pickle
from pathlib import Path

import numpy as np
import pytest

from tests.grids.test_grid import MAKERS

STORED = json.loads(Path(__file__).with_name("grids.json").read_text())


@pytest.mark.parametrize("name", STORED)
def test_a_stored_grid_loads(name):
    grid, expected = pickle.loads(base64.b64decode(STORED[name])), MAKERS[name]()
    assert repr(grid) == repr(expected)
    assert (grid.weights is None) == (expected.weights is None)
    for field in ("theta", "phi") if grid.weights is None else ("theta", "phi", "weights"):
        # To rounding, as another machine's sines made them.
        np.testing.assert_allclose(getattr(grid, field), getattr(expected, field), rtol=1e-14, atol=1e-15)
