import pytest


@pytest.fixture(autouse=True)
def no_downloads(monkeypatch):
    """healpy fetches the tables that `datapath` does not give it. It would carry on after an Exception."""
    try:
        from astropy.utils import data
    except ImportError:
        return
    for name in "get_pkg_data_filename", "download_file":
        monkeypatch.setattr(data, name, lambda name, *_, **__: pytest.fail(f"{name} would be downloaded"))
