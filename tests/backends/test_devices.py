"""Whether a GPU is used, and what is said when it is not."""

import sys
import warnings
from importlib import metadata
from types import SimpleNamespace

import numpy as np
import pytest

import numbasht
from numbasht._backends.cuda import devices
from numbasht.kernels import cuda as cuda_kernels
from tests.helpers.emulator import emulated
from tests.helpers.scripts import run_script


@pytest.fixture
def machine(monkeypatch):
    """Makes numbasht find this driver version, these packages, and these GPUs or this failure."""

    def set_up(driver=13, toolkit=13, capabilities=(), failure=None):
        def version(package):
            if toolkit is None:
                raise metadata.PackageNotFoundError(package)
            return f"{toolkit}.0.0"

        def device_count():
            if failure:
                raise RuntimeError(f"the CUDA driver reported CUDA_ERROR_{failure}")
            return len(capabilities)

        stand_in = SimpleNamespace(
            device_count=device_count,
            current_ordinal=lambda: 0,
            capability_of=capabilities.__getitem__,
            name_of=lambda ordinal: "A card",
            driver_version=lambda: (driver, 0),
        )
        monkeypatch.setattr(devices, "_load_driver", lambda: driver)
        monkeypatch.setattr(devices, "_driver_major", int)
        monkeypatch.setattr(devices, "metadata", SimpleNamespace(**vars(metadata) | {"version": version}))
        monkeypatch.setattr(cuda_kernels, "driver", stand_in, raising=False)

    monkeypatch.delenv("NUMBASHT_METHOD", raising=False)
    for name, value in {"_devices": {}, "_started": False, "_forked": False, "_lock": devices._lock}.items():
        monkeypatch.setattr(devices, name, value)
    devices._obstacle.cache_clear()
    devices._warn_once.cache_clear()
    yield set_up
    devices._obstacle.cache_clear()
    devices._warn_once.cache_clear()


@pytest.mark.parametrize(
    ("found", "reason", "warns"),
    [
        ({"driver": None}, "no NVIDIA driver", False),
        ({"driver": 11}, "no NVIDIA driver for CUDA 12", False),
        ({"toolkit": None}, r"extra is not installed; run `pip install '\.\[cu13\]'`", True),
        ({"driver": 12, "toolkit": None}, r"pip install '\.\[cu12\]'", True),
        ({"driver": 12}, r"too new for this driver; .*cu12", True),
        ({}, "sees no GPU", False),
        ({"failure": "NO_DEVICE"}, "CUDA_VISIBLE_DEVICES", False),
        ({"failure": "NOT_INITIALIZED"}, "forked after CUDA started", False),
        ({"failure": "SYSTEM_DRIVER_MISMATCH"}, "SYSTEM_DRIVER_MISMATCH", False),
        ({"capabilities": [(7, 0)]}, r"compute capability 7\.0", True),
    ],
    ids=str,
)
def test_auto_falls_back_and_cuda_says_why(machine, capsys, found, reason, warns):
    machine(**found)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [numbasht.Plan(4, method=name).backend for name in ("auto", "jax_cuda", "auto")] == ["cpu"] * 3
    assert [warning.filename for warning in caught] == [__file__] * warns
    for options in {"method": "cuda"}, {"device": 0}:
        with pytest.raises(RuntimeError, match=reason) as refusal:
            numbasht.Plan(4, **options)
    told = str(refusal.value).removeprefix("numbasht cannot use a GPU: ")
    assert all(told in str(warning.message) for warning in caught)
    numbasht.show_config()
    assert ("too old to use" if "capabilities" in found else told) in capsys.readouterr().out


def test_an_extra_that_does_not_load(machine, monkeypatch):
    machine()
    monkeypatch.delattr(cuda_kernels, "driver")
    monkeypatch.setitem(sys.modules, "numbasht.kernels.cuda.driver", None)
    with pytest.warns(RuntimeWarning, match="extra does not load.*pip install"):
        assert numbasht.Plan(4).backend == "cpu"


def test_a_fork_matters_only_after_cuda_started(machine):
    machine(capabilities=[(9, 0)])
    devices._after_fork()
    assert devices.why_not() is None
    with emulated(run=False):
        inherited = numbasht.Plan(2)
    devices._after_fork()
    assert numbasht.Plan(2).backend == "cpu"
    for function in lambda: inherited.forward(np.ones((2, 3))), lambda: numbasht.Plan(2, method="cuda"):
        with pytest.raises(RuntimeError, match=r"forked after CUDA started.*spawn"):
            function()


def test_wrong_devices(machine):
    machine(capabilities=[(9, 0)])
    with pytest.raises(ValueError, match="device must be less than 1, the number of GPUs; got 1"):
        numbasht.Plan(4, device=1)
    with pytest.raises(ValueError, match="device must be None with method 'cpu'"):
        numbasht.Plan(4, method="cpu", device=0)


def test_the_environment_replaces_auto_and_nothing_else(monkeypatch, capsys):
    with emulated(run=False):
        monkeypatch.setenv("NUMBASHT_METHOD", "CPU")
        assert [numbasht.Plan(4, method=name).backend for name in ("auto", "cuda")] == ["cpu", "cuda"]
        numbasht.show_config()
        assert "NUMBASHT_METHOD asks for the CPU" in capsys.readouterr().out
        monkeypatch.setenv("NUMBASHT_METHOD", "cuda")
        assert [numbasht.Plan(4, method=name).backend for name in ("auto", "cpu")] == ["cuda", "cpu"]
    monkeypatch.setenv("NUMBASHT_METHOD", "fast")
    with pytest.raises(ValueError, match="NUMBASHT_METHOD must be one of"):
        numbasht.forward(np.ones((2, 3)), 2)


def test_importing_and_the_cpu_load_no_cuda():
    script = """
        import sys

        sys.modules.pop("cuda", None)  # the CUDA 12 bindings import it in every process
        libraries = []
        sys.addaudithook(lambda event, arguments: event == "ctypes.dlopen" and libraries.append(arguments[0]))
        import numpy as np, numbasht

        numbasht.forward(np.ones(12), 2, 0, 1, "healpix", "cpu")
        numbasht.Plan(2, 0, 1, "healpix", "numpy").forward(np.ones(12))
        numbasht.clear_cache()
        packages = "cuda", "numba.cuda", "numba_cuda", "cupy", "torch", "jax", "dask", "healpy"
        print([name for name in packages if name in sys.modules])
        print([name for name in libraries if "libcuda" in str(name) or "nvcuda" in str(name)])
    """
    assert run_script(script).split() == ["[]", "[]"]
