import warnings

import pytest

from tests.healpy.conftest import no_downloads  # noqa: F401


@pytest.fixture(autouse=True)
def no_fall_back():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "numbasht falls back")
        yield


@pytest.fixture
def jax():
    """In double precision."""
    jax = pytest.importorskip("jax")
    before = jax.config.jax_enable_x64
    jax.config.update("jax_enable_x64", True)
    yield jax
    jax.config.update("jax_enable_x64", before)
