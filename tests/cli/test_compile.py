"""`numbasht compile`."""

import os
import re

import pytest

from numbasht.__main__ import main
from numbasht._cli import rehearsal
from numbasht._compiler.workers import Worker
from numbasht._threads import limited_threads
from numbasht.kernels import vectors
from tests.helpers import builds
from tests.helpers.emulator import CARDS
from tests.helpers.scripts import run_script


def test_no_later_call_on_the_cpu_compiles(capsys):
    """In the cache that the other tests share, where most of the work is done."""
    assert main(["compile", "cpu"]) == 0
    assert re.fullmatch(r"CPU: \d{2,3} kernels are in .*, after [\d.]+ s\n", capsys.readouterr().out)
    script = """
        import numpy as np, numbasht
        from numbasht._compiler import cpu as compiler

        compiler._linked = None
        flm = np.ones((20, 39))
        for sampling, nside in ("healpix", 256), ("mw", None), ("mwss", None), ("dh", None), ("gl", None):
            plan = numbasht.Plan(20, 2, nside, sampling, "cpu")
            plan.forward(f := plan.inverse(flm), iter=1), plan.forward_adjoint(flm), plan.solve(f)
        numbasht.rotate_flms(flm, 20, (1, 2, 3), method="cpu")
        numbasht.wigner.forward(numbasht.wigner.inverse([flm], 20, 1, method="cpu"), 20, 1, method="cpu")
        print("done")
    """
    assert run_script(script) == "done\n"


@pytest.mark.parametrize(("card", "precision"), [("T4", "double"), ("T4", "single"), ("H100", "double")])
def test_a_card_that_is_absent_gets_all_its_kernels(card, precision):
    launches = pytest.importorskip("tests.kernels.test_cuda_compile").launches
    worker = Worker()
    try:
        found = worker.call(rehearsal.all_builds, CARDS[card].capability, precision == "single")
    finally:
        worker.close()
    listed = {(build.kernel, build.options[1]) for build in found if build.capability}
    # Only the tuner repeats.
    assert {kernel.constants for kernel, _ in launches(card, precision).keys() - listed} == {
        (vectors.repeat,)
    }
    assert any(kernel.single for kernel, _ in listed) == (precision == "single")


def test_one_thread_compiles_alone_into_a_folder_that_all_may_read(tmp_path, monkeypatch):
    variables = {"NUMBASHT_CACHE_DIR": tmp_path / "image", "BEGUN": tmp_path / "begun", "PARENT": os.getpid()}
    for name, value in (variables | {"WORKER": "is absent", "NUMBASHT_METHOD": "cpu"}).items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr(rehearsal, "all_builds", builds.rehearse)
    with limited_threads(1):
        assert main(["compile"]) == 0
    files = list((tmp_path / "image").iterdir())
    assert len(files) == builds.COUNT and not (tmp_path / "begun").exists()
    assert all(path.stat().st_mode & 0o044 == 0o044 for path in files)


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("H100", "a target must be cpu or a compute capability, such as 9.0; got 'H100'"),
        ("7.0", "needs compute capability 7.5; got 7.0"),
        ("cpu", "cannot write to .*; set NUMBASHT_CACHE_DIR"),
    ],
)
def test_what_cannot_be_done_is_one_line(tmp_path, monkeypatch, capsys, target, message):
    (tmp_path / "in the way").touch()
    monkeypatch.setenv("NUMBASHT_CACHE_DIR", str(tmp_path / "in the way"))
    assert main(["compile", target]) == 2
    assert re.fullmatch(f"numbasht: .*{message}\n", capsys.readouterr().err)
