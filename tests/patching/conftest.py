import warnings

import pytest

from numbasht._patching import ducc0_transforms
from tests.healpy.conftest import no_downloads  # noqa: F401


@pytest.fixture(autouse=True)
def no_fall_back():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "numbasht falls back")
        yield


@pytest.fixture
def at_any_size(monkeypatch):
    """The patch takes even the small calls that ducc0 does faster, so that tests can be small."""
    monkeypatch.setattr(ducc0_transforms, "_is_quicker", lambda arguments: True)
