import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import numbasht
from numbasht.__main__ import main
from numbasht._cli import check, skies
from tests.cli.reports import row
from tests.helpers.emulator import emulated
from tests.helpers.peers import healpy


@pytest.fixture
def small_sky(monkeypatch):
    sky = skies.built_in(32)
    monkeypatch.setattr(skies, "built_in", lambda: sky)


def run_module(*arguments, unbuffered="", **options):
    environment = os.environ | {
        "PYTHONPATH": str(Path(numbasht.__file__).parents[1]),
        "NUMBASHT_METHOD": "cpu",
        "PYTHONUNBUFFERED": unbuffered,
    }
    command = [sys.executable, "-m", "numbasht", *arguments]
    return subprocess.run(command, env=environment, stderr=subprocess.PIPE, text=True, **options)


@pytest.mark.parametrize(
    ("arguments", "unbuffered"), [("check sky.fits", ""), ("info", ""), ("info", "1"), ("tune --help", "")]
)
def test_output_into_a_closed_pipe_ends_quietly(tmp_path, arguments, unbuffered):
    healpy.write_map(tmp_path / "sky.fits", np.ones(48), dtype=np.float64)
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:
        done = run_module(*arguments.split(), unbuffered=unbuffered, cwd=tmp_path, stdout=pipe)
    assert (done.returncode, done.stderr) == (141, "")


def test_the_module_runs_from_any_folder(tmp_path):
    done = run_module("check", "absent.fits", cwd=tmp_path, stdout=subprocess.PIPE)
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr == "numbasht: cannot read absent.fits: No such file or directory\n"


def test_info_prints_the_configuration(capsys):
    assert main(["info"]) == 0
    printed = capsys.readouterr().out
    numbasht.show_config()
    assert printed == capsys.readouterr().out


def test_the_built_in_sky_converges_and_agrees_with_healpy(method, monkeypatch, capsys):
    pytest.importorskip("healpy")
    monkeypatch.setenv("NUMBASHT_METHOD", method)
    assert main(["check"]) == 0
    report = capsys.readouterr().out
    assert re.search(rf"^Device +{'CPU' if method == 'cpu' else 'GPU'}", report, re.MULTILINE)
    residuals = np.array([row(report, f"iter={n}") for n in range(4)])
    assert residuals.shape == (4, 2)
    assert (residuals[1:] < residuals[:-1] / 4).all()
    assert max(row(report, "forward, iter=3")) < 1e-12


@pytest.mark.parametrize("card", ["T4", "H100"])
def test_check_offers_single_precision_where_float64_is_slow(monkeypatch, capsys, card):
    monkeypatch.delenv("NUMBASHT_METHOD", raising=False)
    monkeypatch.setattr(check, "_device", lambda plan: card)
    monkeypatch.setattr(check, "_ITERATIONS", 0)
    monkeypatch.setattr(check, "_duration", lambda *arguments, **options: "1 ms")
    with emulated(card):
        assert check.run(skies.Sky(np.random.default_rng(0).normal(size=(1, 12)), False, "noise", False))
    report = capsys.readouterr().out
    assert ('pass precision="single"' in report) == (card == "T4")
    assert card != "T4" or 0 < row(report, "difference from double")[0] < 1e-5


def test_the_built_in_sky_needs_no_healpy(small_sky, without_healpy, capsys):
    assert main(["check"]) == 0
    assert "healpy is not installed" in capsys.readouterr().out


@pytest.mark.parametrize("factor", [1 + 1e-8, np.nan])
def test_a_wrong_transform_fails_against_healpy(small_sky, monkeypatch, capsys, factor):
    pytest.importorskip("healpy")
    forward = numbasht.Plan.forward
    monkeypatch.setattr(numbasht.Plan, "forward", lambda *args, **kwargs: factor * forward(*args, **kwargs))
    assert main(["check"]) == 1
    assert "FAILED: the difference from healpy" in capsys.readouterr().out


def test_a_wrong_transform_fails_without_healpy(small_sky, without_healpy, monkeypatch, capsys):
    inverse = numbasht.Plan.inverse
    monkeypatch.setattr(numbasht.Plan, "inverse", lambda *args: 1.001 * inverse(*args))
    assert main(["check"]) == 1
    assert "FAILED: the last residual" in capsys.readouterr().out
