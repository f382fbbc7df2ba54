import sys

import pytest


@pytest.fixture
def without_healpy(monkeypatch):
    monkeypatch.setitem(sys.modules, "healpy", None)
