import warnings

import pytest

from tests.healpy.conftest import no_downloads  # noqa: F401


@pytest.fixture(autouse=True)
def no_fall_back():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "numbasht falls back")
        yield
