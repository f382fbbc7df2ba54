"""Whether a GPU is used, and what is said when it is not."""

import re
import sys
import warnings
from importlib import metadata
from types import SimpleNamespace

import numpy as np
import pytest

import numbasht
from numbasht._compiler import cuda as compiler
from numbasht._compiler import supply
from numbasht._devices import cuda as cuda_device
from numbasht._devices.cuda import devices
from numbasht._geometry.problem import make_problem
from numbasht._runtime import plans, selection
from tests.helpers.emulator import CARDS, emulated
from tests.helpers.scripts import run_script

HOPPER = {"capabilities": [(9, 0)]}


@pytest.fixture
def machine(monkeypatch):
    """Makes numbasht find this driver version, these packages, and these GPUs or this failure.

    `build` is the error that building a kernel gives, and `linker` the major version that does the linking.
    """

    def set_up(driver=13, toolkit=13, capabilities=(), failure=None, build=None, linker=12, slowdown=1):
        def version(package):
            if toolkit is None:
                raise metadata.PackageNotFoundError(package)
            return f"{toolkit}.0.0"

        def device_count():
            if failure:
                raise RuntimeError(f"the CUDA driver reported CUDA_ERROR_{failure}")
            return len(capabilities)

        def driver_needed(capability):
            if build:
                raise build
            return linker

        stand_in = SimpleNamespace(
            device_count=device_count,
            current_ordinal=lambda: 0,
            capability_of=capabilities.__getitem__,
            float64_slowdown_of=lambda ordinal: slowdown,
            name_of=lambda ordinal: "A card",
            driver_version=lambda: (driver, 0),
        )
        monkeypatch.setattr(devices, "_load_driver", lambda: driver)
        monkeypatch.setattr(devices, "_driver_major", int)
        monkeypatch.setattr(devices, "metadata", SimpleNamespace(**vars(metadata) | {"version": version}))
        monkeypatch.setattr(supply, "driver_needed", driver_needed)
        monkeypatch.setattr(compiler, "require_nvvm", lambda: None)
        monkeypatch.setattr(compiler, "linker_major", lambda: linker)
        monkeypatch.setattr(cuda_device, "driver", stand_in, raising=False)

    monkeypatch.delenv("NUMBASHT_METHOD", raising=False)
    for name, value in {"_devices": {}, "_started": False, "_forked": False, "_lock": devices._lock}.items():
        monkeypatch.setattr(devices, name, value)
    remembered = devices._obstacle, devices._fault, devices._warn_once
    for function in remembered:
        function.cache_clear()
    yield set_up
    for function in remembered:
        function.cache_clear()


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
        (HOPPER | {"build": ImportError("old bindings")}, r"install '\.\[cu13\]'.*old bindings", True),
        (
            HOPPER | {"build": compiler.LinkError("its log")},
            r"--upgrade nvidia-nvjitlink-cu12`.*its log",
            True,
        ),
        (HOPPER | {"build": compiler.LinkError(""), "linker": 13}, "--upgrade nvidia-nvjitlink`", True),
        (HOPPER | {"driver": 12, "toolkit": 12, "linker": 13}, "too new.*uninstall nvidia-nvjitlink`", True),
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
    assert told in capsys.readouterr().out
    for on_device in (
        lambda: devices.ordinal_of(1 << 40),  # as for JAX's arrays
        lambda: selection.default_config(make_problem(4), 0, 1),  # as for those that know their device
    ):
        with pytest.raises(RuntimeError, match=re.escape(told)):
            on_device()


def test_one_unusable_gpu_of_two(machine, capsys):
    machine(capabilities=[(7, 0), (8, 9)], slowdown=32)
    assert devices.why_not() is None is devices.why_not(1)
    with pytest.warns(RuntimeWarning, match=r"using the CPU: GPU 0 has compute capability 7\.0"):
        assert numbasht.Plan(4).backend == "cpu"
    numbasht.show_config()
    first, second = re.findall(r"(?m)^GPU \d.*", report := capsys.readouterr().out)
    assert report.count('pass precision="single"') == 1
    assert first.endswith(f"not in use: {devices.why_not(0)}")
    assert second.endswith("float64 at 1/64 of the rate of float32, usable")


@pytest.mark.parametrize(("slowdown", "nside", "maps"), [(1, 256, 11), (16, 512, 171), (32, 512, 342)])
def test_slow_float64_needs_more_work_to_pay(machine, slowdown, nside, maps):
    """The smallest map that pays, and the smallest batch at nside 64. The stand-in can make no context."""

    def pays(nside, maps=1):
        return selection.gpu_pays(make_problem(2 * nside, 0, nside, "healpix", reality=True), maps)

    machine(capabilities=[(8, 0)], slowdown=slowdown)
    assert not pays(128) and not devices._started
    assert pays(nside) and not pays(nside // 2)
    assert pays(64, maps) and not pays(64, maps - 1)


@pytest.mark.parametrize(("card", "backend"), [("H100", "cuda"), ("RTX 4090", "cpu")])
def test_auto_knows_the_card(monkeypatch, card, backend):
    monkeypatch.delenv("NUMBASHT_METHOD", raising=False)
    monkeypatch.setattr(
        plans, "with_tables", lambda call, ordinal, count, work: "cpu" if ordinal is None else "cuda"
    )
    with emulated(card, run=False):
        assert numbasht.forward(np.zeros(12 * 256**2), 512, 0, 256, "healpix", reality=True) == backend


@pytest.mark.gpu
def test_a_real_card_is_judged_without_a_context(tmp_path):
    script = """
        import sys
        import numbasht
        from cuda.bindings import driver
        from numbasht._devices.cuda import devices

        numbasht.show_config()
        print(devices.why_not(0), devices.float64_slowdown())
        status, _, active = driver.cuDevicePrimaryCtxGetState(driver.cuDeviceGet(0)[1])
        print(int(status), active, "cuda.bindings.nvvm" in sys.modules)  # Only compiling loads NVVM.
    """
    device = devices.open_device(0)
    for compiles in True, False:
        output = run_script(script, NUMBASHT_CACHE_DIR=str(tmp_path), NUMBASHT_METHOD=None)
        assert ", usable" in output
        assert output.split()[-5:] == ["None", str(device.float64_slowdown), "0", "0", str(compiles)]


@pytest.mark.gpu
def test_the_driver_gives_the_rate_that_the_card_is_known_to_have():
    device = devices.open_device(None)
    known = [limits for name, limits in CARDS.items() if name in re.findall(r"RTX \d+|\w+", device.name)]
    if not known:
        pytest.skip(f"the rate of {device.name} is not on record")
    assert device.float64_slowdown == known[0].float64_slowdown


def test_an_extra_that_does_not_load(machine, monkeypatch):
    machine()
    monkeypatch.delattr(cuda_device, "driver")
    monkeypatch.setitem(sys.modules, "numbasht._devices.cuda.driver", None)
    with pytest.warns(RuntimeWarning, match="extra does not load.*pip install"):
        assert numbasht.Plan(4).backend == "cpu"


def test_nvvm_is_searched_for_again_only_if_it_may_have_gone(monkeypatch, tmp_path):
    library, searches = tmp_path / "libdevice.10.bc", []

    def search():
        searches.append(library.exists())
        if not library.exists():
            raise ImportError("NVVM is not installed")
        return library

    monkeypatch.setattr(compiler, "libdevice_path", search)
    monkeypatch.setattr(devices, "metadata", SimpleNamespace(version=lambda package: "13.0.0"))
    monkeypatch.setenv("NUMBASHT_CACHE_DIR", str(tmp_path / "cache"))
    library.touch()
    for toolkit in "one", "one", "another", "another":
        monkeypatch.setenv("CUDA_HOME", str(tmp_path / toolkit))
        assert devices._missing_extra("cu13") is None
    assert searches == [True, True]
    library.unlink()
    assert "extra is not installed" in devices._missing_extra("cu13")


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
