"""The compiled kernels on disk, tried with one small kernel."""

import os
from unittest import mock

import numpy as np
import pytest

import numbasht
from numbasht._compiler import batch, disk_cache, elements, supply
from numbasht._compiler import cpu as compiler
from numbasht._compiler.binding import Arguments, Kernel, Memory
from numbasht._compiler.elements import Box
from numbasht.kernels import vectors
from tests.helpers.scripts import run_script


def run_small_kernel():
    """Load or compile it as a new process would, and check what it computes."""
    arrays = np.ones(3), np.arange(3.0)
    args = Box(3, 1, 1, 4, 0), vectors.Repetition(*(Memory(each.ctypes.data, 0) for each in arrays), 3)
    arguments, spy = Arguments(args), mock.Mock(wraps=compiler.compile_kernel)
    with (
        mock.patch.multiple(compiler, _compiled={}, compile_kernel=spy),
        mock.patch.object(batch, "_made", {}),
    ):
        supply.compiled(Kernel(elements.each_on_cpu, (vectors.repeat,)), args)(arguments.address, 0, 0)
    assert arrays[0].tolist() == [0, 1, 2]
    return "compiled" if spy.called else "loaded"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBASHT_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.mark.parametrize(
    "damage",
    [lambda stored: stored[: len(stored) // 2], lambda stored: b"", lambda stored: stored[:-9] + bytes(9)],
    ids=["truncated", "empty", "overwritten"],
)
def test_a_damaged_file_is_replaced(folder, damage):
    assert [run_small_kernel(), run_small_kernel()] == ["compiled", "loaded"]
    (path,) = folder.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert [run_small_kernel(), run_small_kernel()] == ["compiled", "loaded"]


def test_no_folder_can_be_made(folder, capsys):
    folder.write_text("a file in the way")
    assert [run_small_kernel(), run_small_kernel()] == ["compiled", "compiled"]
    numbasht.show_config()
    assert "not writable; set NUMBASHT_CACHE_DIR" in capsys.readouterr().out


def test_a_read_only_or_full_folder_is_still_read(folder, monkeypatch):
    def refuse(*arguments):
        raise PermissionError

    disk_cache.write("cuda", ("old",), b"code")
    # Permissions do not bind root, so the calls fail instead.
    monkeypatch.setattr(os, "replace", refuse)
    monkeypatch.setattr(os, "utime", refuse)
    disk_cache.write("cuda", ("new",), b"code")
    assert [disk_cache.read("cuda", (key,)) for key in ("old", "new")] == [b"code", None]
    assert len(list(folder.iterdir())) == 1


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system has no fork")
def test_eight_processes_on_one_cold_cache(folder):
    script = """
        import multiprocessing, os, sys
        from tests.compiler.test_disk_cache import run_small_kernel

        def work():
            start.wait()
            os.write(1, f"{run_small_kernel()} ".encode())

        run_small_kernel()  # so that they share the cost of starting Numba
        os.environ["NUMBASHT_CACHE_DIR"] = sys.argv[1]
        context = multiprocessing.get_context("fork")
        start, processes = context.Barrier(8), [context.Process(target=work) for _ in range(8)]
        for process in processes:
            process.start()
        for process in processes:
            process.join()
            assert process.exitcode == 0
    """
    others = {"NUMBASHT_CACHE_DIR": f"{folder}-other", "NUMBA_DISABLE_JIT": "1"}
    assert sorted(run_script(script, str(folder), **others).split()) == ["compiled"] + ["loaded"] * 7
    assert len(list(folder.iterdir())) == 1 and run_small_kernel() == "loaded"


def test_an_upgrade_of_numba_compiles_again(folder, monkeypatch):
    run_small_kernel()
    monkeypatch.setattr(compiler.numba, "__version__", "99.0")
    assert run_small_kernel() == "compiled"


def test_an_upgrade_of_any_helper_retires_its_callers(folder, tmp_path, monkeypatch):
    def start_process():
        monkeypatch.setattr(disk_cache, "_imported_digest", disk_cache._source_digest())

    monkeypatch.setattr(disk_cache, "_PACKAGE", tmp_path)
    (tmp_path / "kernels/stage").mkdir(parents=True)
    (tmp_path / "kernels/stage/helper.py").write_text("old")
    start_process()
    disk_cache.write("cpu", ("kernel",), b"old code")
    assert disk_cache.read("cpu", ("kernel",)) == b"old code"
    (tmp_path / "kernels/stage/helper.py").write_text("new")
    disk_cache.write("cpu", ("kernel",), b"old code, from a process that was running during the upgrade")
    start_process()
    assert disk_cache.read("cpu", ("kernel",)) is None
    (
        tmp_path / "kernels/stage/helper.py"
    ).unlink()  # an install without source cannot tell its releases apart
    start_process()
    disk_cache.write("cpu", ("kernel",), b"code")
    assert disk_cache.read("cpu", ("kernel",)) is None


def test_old_releases_and_abandoned_files_do_not_pile_up(folder, monkeypatch):
    def age_everything():
        for path in folder.iterdir():
            os.utime(path, (when := path.stat().st_mtime - 4000, when))

    monkeypatch.setattr(disk_cache, "MOST_BYTES", 3500)
    disk_cache.write("cpu", ("in use",), bytes(1000))
    for name in "notes.txt", "download.part", "numbasht-killed.part":
        (folder / name).write_bytes(bytes(5000))
    for release in range(10):
        age_everything()
        assert disk_cache.read("cpu", ("in use",))
        disk_cache.write("cuda", (release,), bytes(1000))
    (folder / "numbasht-busy.part").touch()
    disk_cache.write("cuda", (9,), bytes(1000))
    assert [release for release in range(10) if disk_cache.read("cuda", (release,))] == [8, 9]
    others = {path.name for path in folder.iterdir() if "." in path.name}
    assert others == {"notes.txt", "download.part", "numbasht-busy.part"}


def test_where_the_folder_is(monkeypatch, tmp_path):
    monkeypatch.setattr(disk_cache.sys, "platform", "linux")
    monkeypatch.setenv("HOME", str(tmp_path))
    for chosen, parent, expected in [
        ("", "", tmp_path / ".cache/numbasht"),
        ("", str(tmp_path / "xdg"), tmp_path / "xdg/numbasht"),
        ("~/kernels", "/unused", tmp_path / "kernels"),
    ]:
        monkeypatch.setenv("NUMBASHT_CACHE_DIR", chosen)
        monkeypatch.setenv("XDG_CACHE_HOME", parent)
        assert disk_cache.folder() == expected
