"""A cold start: workers, claims among processes, and the line that says why it takes time."""

import io
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import numbasht
from numbasht import _threads
from numbasht._compiler import batch, claims, disk_cache, elements, notice, supply, workers
from numbasht._compiler.binding import Kernel
from numbasht._devices.cpu.backend import default_config
from numbasht._runtime import selection
from numbasht.kernels import products
from tests.helpers import builds

needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="this system has no fork")
OWN = b"%d" % os.getpid()


@pytest.fixture
def cold(tmp_path, monkeypatch):
    """An empty cache, pretended kernels and two threads. It gives the processes that were started."""
    started, start = [], subprocess.Popen

    def noted(*arguments, **options):
        started.append(start(*arguments, **options))
        return started[-1]

    variables = {"NUMBASHT_CACHE_DIR": tmp_path / "cache", "BEGUN": tmp_path / "begun", "PARENT": os.getpid()}
    for name, value in (variables | {"WORKER": "works"}).items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr(subprocess, "Popen", noted)
    monkeypatch.setattr(supply, "_list_first_builds", builds.rehearse)
    monkeypatch.setattr(batch, "_made", {})
    monkeypatch.setattr(supply, "_tried", set())
    monkeypatch.setattr(_threads, "_chosen", 2)
    yield started
    assert all(process.poll() is not None for process in started)
    assert not list(tmp_path.glob("cache/*.part"))


def makers():
    return [supply.obtain(builds.build(number)) for number in range(builds.COUNT)]


def test_a_worker_shares_the_work_and_says_nothing(cold, capfd):
    assert supply.obtain(builds.build(0)) == OWN
    assert len(list(disk_cache.folder().iterdir())) == builds.COUNT
    (worker,) = cold
    assert set(makers()) == {OWN, b"%d" % worker.pid}
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(("has_gpu", "started"), [(False, 1), (True, 0)])
def test_a_product_on_the_cpu_foretells_its_transforms_unless_there_is_a_gpu(
    cold, monkeypatch, has_gpu, started
):
    monkeypatch.setenv("WORKER", "is absent")
    monkeypatch.setattr(supply, "_has_gpu", has_gpu)
    supply.obtain(builds.build(0)._replace(kernel=Kernel(elements.each_on_cpu, (products.multiply_run,))))
    assert len(cold) == started


def test_a_cold_cache_gets_the_kernels_of_the_precision_that_is_used(cold, monkeypatch):
    workloads = []
    monkeypatch.setenv("WORKER", "is absent")
    monkeypatch.setattr(
        batch.BuildBatch,
        "start",
        lambda self, count: (workloads.append(self._workload.keywords["single"]), self.stop()),
    )
    for number, single in enumerate([True, True, False]):
        selection.make_backend(None, default_config(), single)
        supply.obtain(builds.build(number))
    assert workloads == [True, False]


def test_what_a_dead_worker_leaves_is_compiled_here(cold, monkeypatch):
    monkeypatch.setenv("WORKER", "dies")
    assert makers() == [OWN] * builds.COUNT and len(cold) == 1


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [
        (_threads, "_chosen", 1),
        (workers, "free_host_bytes", lambda: 600 << 20),
        (sys, "executable", "/no/such/python"),
        (sys, "frozen", True),
    ],
)
def test_where_no_worker_may_start(cold, monkeypatch, owner, name, value):
    monkeypatch.setenv("WORKER", "is absent")
    monkeypatch.setattr(owner, name, value, raising=False)
    assert supply.obtain(builds.build(0)) == OWN
    assert cold == [] and len(list(disk_cache.folder().iterdir())) == 1


def test_a_worker_with_other_source_is_not_used(cold, monkeypatch):
    monkeypatch.setenv("WORKER", "is absent")
    monkeypatch.setattr(disk_cache, "_imported_digest", b"before an upgrade")
    assert makers() == [OWN] * builds.COUNT and not Path(os.environ["BEGUN"]).exists()


@needs_fork
def test_ctrl_c_leaves_no_worker(cold, monkeypatch, press_ctrl_c):
    def interrupt():
        while not os.path.exists(os.environ["BEGUN"]):
            time.sleep(0.01)
        press_ctrl_c()

    monkeypatch.setenv("WORKER", "hangs")
    with pytest.raises(KeyboardInterrupt):
        threading.Thread(target=interrupt).start()
        supply.obtain(builds.build(0))
    assert [worker.poll() for worker in cold] == [-signal.SIGKILL]


def test_no_worker_starts_while_another_process_has_the_claim(cold):
    def other_process():
        disk_cache.write("cpu", builds.build(0).key, b"theirs")
        claim.release()

    claim = claims.Claim("cpu", ("first builds", None))
    assert claim.take_if_free()
    threading.Timer(0.2, other_process).start()
    assert supply.obtain(builds.build(0)) == b"theirs" and cold == []


def test_a_claim_is_kept_by_the_living_and_taken_from_the_dead(cold, monkeypatch):
    monkeypatch.setattr(claims, "_PULSE", 0.01)
    monkeypatch.setattr(claims, "_SILENCE", 0.5)
    first, second = claims.Claim("cpu", ()), claims.Claim("cpu", ())
    first.take()
    (waiter := threading.Thread(target=second.take)).start()
    waiter.join(1)
    assert waiter.is_alive()
    first._over.set()  # its file stays, as after kill -9
    waiter.join()
    assert not claims.Claim("cpu", ()).take_if_free()
    second.release()


class Terminal(io.StringIO):
    def isatty(self):
        return True


class Notebook(io.StringIO):
    __module__ = "ipykernel.iostream"


@pytest.mark.parametrize(("kind", "lines"), [(Terminal, 1), (Notebook, 1), (io.StringIO, 0)])
def test_a_person_who_waits_is_told_once(monkeypatch, kind, lines):
    monkeypatch.setattr(sys, "stderr", stream := kind())
    monkeypatch.setattr(notice, "_patience", 10.0)
    with notice.waiting():
        pass
    assert stream.getvalue() == ""
    monkeypatch.setattr(notice, "_patience", 0.05)
    for _ in range(20):  # short waits add up
        with notice.waiting():
            time.sleep(0.02)
    assert stream.getvalue().count("\n") == stream.getvalue().count("compiling kernels") == lines


@needs_fork
def test_a_daemonic_child_of_an_unguarded_script_with_no_cache(tmp_path):
    """The real compilers. After one synthesis, the rest of a first notebook needs none."""
    (tmp_path / "in the way").touch()
    (tmp_path / "script.py").write_text("""
import multiprocessing, os
import numpy as np
from numbasht import healpy as hp
from numbasht._compiler import cpu as compiler

def notebook():
    sky = hp.synfast(np.ones((4, 64)), 32, new=True, rng=1, method="cpu")
    compiler._linked = None
    np.save("spectra.npy", hp.anafast(hp.smoothing(sky, 0.1, method="cpu"), method="cpu"))
    print("workers:", os.times().children_user > 0, flush=True)

print("script", flush=True)
child = multiprocessing.get_context("fork").Process(target=notebook, daemon=True)
child.start()
child.join()
""")
    variables = {
        "PYTHONPATH": str(Path(numbasht.__file__).parents[1]),
        "NUMBASHT_CACHE_DIR": str(tmp_path / "in the way"),
        "NUMBASHT_NUM_THREADS": "2",
    }
    command = [sys.executable, "script.py"]
    done = subprocess.run(command, cwd=tmp_path, env=os.environ | variables, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("script\nworkers: True\n", "")
    hp = numbasht.healpy
    sky = hp.synfast(np.ones((4, 64)), 32, new=True, rng=1, method="cpu")
    expected = hp.anafast(hp.smoothing(sky, 0.1, method="cpu"), method="cpu")
    np.testing.assert_array_equal(np.load(tmp_path / "spectra.npy"), expected)
