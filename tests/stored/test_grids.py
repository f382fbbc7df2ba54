"""Pickles of grids, as users may have stored them. Add to them; never change them."""

import base64
import json
import pickle
from pathlib import Path

import pytest

from tests.grids.test_grid import MAKERS

STORED = json.loads(Path(__file__).with_name("grids.json").read_text())


@pytest.mark.parametrize("name", STORED)
def test_a_stored_grid_loads(name):
    grid, expected = pickle.loads(base64.b64decode(STORED[name])), MAKERS[name]()
    assert repr(grid) == repr(expected)
    for field in "theta", "phi", "weights":  # to rounding, as another machine's sines made them
        assert getattr(grid, field) == pytest.approx(getattr(expected, field), rel=1e-14, abs=1e-15)
