"""healpy, which has no wheel for Windows or the newest Python. There, a test is skipped when it uses it."""

import pytest


class _Absent:
    def __getattr__(self, name):
        if name.startswith("_") or name == "pytestmark":  # pytest inspects what a module holds
            raise AttributeError(name)
        pytest.skip("needs healpy", allow_module_level=True)


try:
    import healpy
except ModuleNotFoundError:
    healpy = _Absent()
