"""Threads, forks, Ctrl-C and the end of the interpreter."""

import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import numbasht
from numbasht import _host_limits, _threads
from numbasht._devices.cpu import teams
from tests.helpers.references import error, noise, random_flm
from tests.helpers.scripts import run_script

needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="this system has no fork")


@pytest.fixture
def eager_threads(monkeypatch):
    """Even small problems use every thread, and the number of threads is put back afterwards."""
    monkeypatch.setattr(teams, "_THREAD_WORTH", 1)
    monkeypatch.setattr(_threads, "_chosen", 3)


@pytest.fixture
def compiled_kernels():
    """In the disk cache, for a script to load."""
    numbasht.forward(np.ones(12), 2, 0, 1, "healpix", "cpu")


@pytest.mark.parametrize(("sampling", "spin"), [("healpix", 0), ("healpix", 2), ("mw", -1)])
def test_the_number_of_threads_changes_no_bit(eager_threads, rng, sampling, spin):
    plan, flm = numbasht.Plan(96, spin, 48, sampling, "cpu"), random_flm(rng, 96, spin, batch=(2,))
    results = []
    for threads in 1, 2, 5:
        numbasht.set_num_threads(threads)
        f = plan.inverse(flm)
        results.append(f.tobytes() + plan.forward(f, iter=1).tobytes())
    assert results[0] == results[1] == results[2]


def test_calls_from_several_threads_give_what_serial_calls_do(method, eager_threads, rng):
    plan = numbasht.Plan(24, 1, 16, "healpix", method)

    def work(number):
        f = maps[: 1 + number % 4]
        if number % 5 == 0:
            numbasht.clear_cache()
        one_call = numbasht.forward(f, 20 + number % 3, 0, 16, "healpix", method, iter=1)
        return one_call.tobytes() + plan.inverse(plan.forward(f)).tobytes()

    maps = noise(rng, (4, 3072))
    with ThreadPoolExecutor(3) as callers:
        together = list(callers.map(work, range(30)))
    assert together == list(map(work, range(30)))


def test_the_default_number_of_threads(monkeypatch):
    monkeypatch.setattr(_threads, "_chosen", None)
    monkeypatch.setattr(_threads, "cpu_quota", lambda: None)
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: {0, 4, 5}, raising=False)
    for ours, openmp, expected in ("", "", 3), ("", "6,2", 6), ("5", "6", 5), ("many", "0", 3):
        monkeypatch.setenv("NUMBASHT_NUM_THREADS", ours)
        monkeypatch.setenv("OMP_NUM_THREADS", openmp)
        assert _threads.num_threads() == expected
    numbasht.set_num_threads(np.int32(7))
    assert _threads.num_threads() == 7
    for wrong in 0, 1.5, None:
        with pytest.raises((ValueError, TypeError), match="n must be"):
            numbasht.set_num_threads(wrong)


@pytest.mark.parametrize(
    ("membership", "files", "threads"),
    [
        ("0::/", {"cpu.max": "200000 100000"}, 2),
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/", {"cpu.max": "12800000 100000"}, 64),
        ("0::/pod/task", {"pod/cpu.max": "250000 100000", "pod/task/cpu.max": "800000 100000"}, 3),
        ("3:cpu,cpuacct:/docker/id", {"cpu/cpu.cfs_quota_us": "200000", "cpu/cpu.cfs_period_us": "50000"}, 4),
        ("3:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
        ("3:cpuset:/", {}, 64),
    ],
    ids=str,
)
def test_a_containers_cpu_quota_bounds_the_default(tmp_path, monkeypatch, membership, files, threads):
    files = {"proc/self/cgroup": membership} | {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(_host_limits, "_ROOT", tmp_path)
    monkeypatch.setattr(_threads, "cpu_quota", _host_limits.cpu_quota.__wrapped__)
    monkeypatch.setattr(_threads, "_chosen", None)
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: set(range(64)), raising=False)
    for name in "NUMBASHT_NUM_THREADS", "OMP_NUM_THREADS":
        monkeypatch.delenv(name, raising=False)
    assert _threads.num_threads() == threads
    monkeypatch.setenv("NUMBASHT_NUM_THREADS", "7")
    assert _threads.num_threads() == 7


def test_work_is_shared_and_a_helpers_error_reaches_the_caller():
    meeting, caller = threading.Barrier(3, timeout=60), threading.current_thread()

    def work(items):
        next(items)
        meeting.wait()
        if threading.current_thread() is not caller:
            raise MemoryError("in a helper")

    with pytest.raises(MemoryError, match="in a helper"):
        _threads.share(work, range(3), 3)


def test_the_pool_does_not_grow_with_use_and_can_do_without_threads(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    done, before = [], len(_threads._helpers)
    for _ in range(200):
        _threads.share(done.extend, range(5), 3)
    assert len(_threads._helpers) == max(before, 2)
    monkeypatch.setattr(_threads, "_helpers", [])
    monkeypatch.setattr(threading.Thread, "start", refuse)
    _threads.share(done.extend, range(5), 3)
    assert sorted(done) == sorted([*range(5)] * 201)


@needs_fork
def test_ctrl_c_stops_a_long_call_and_the_plan_still_works(method, eager_threads, rng, press_ctrl_c):
    plan, f = numbasht.Plan(64, 0, 32, "healpix", method), noise(rng, 12288)
    expected = plan.forward(f, iter=2)
    for delay in 0.01, 0.03, 0.05:
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(delay, press_ctrl_c).start()
            plan.forward(f, iter=10**12)
        with ThreadPoolExecutor(1) as other:  # which would hang on a lock left held
            np.testing.assert_array_equal(other.submit(plan.forward, f, iter=2).result(), expected)


@needs_fork
def test_ctrl_c_stops_solve(method, rng, press_ctrl_c, monkeypatch):
    bars = pytest.importorskip("tqdm.auto")
    plan, f = numbasht.Plan(12, 0, 4, "healpix", method), noise(rng, 192)
    expected = plan.solve(f).flm
    monkeypatch.setattr(bars.tqdm, "update", lambda bar: press_ctrl_c())
    with pytest.raises(KeyboardInterrupt):
        plan.solve(f, progress=True)
    np.testing.assert_array_equal(plan.solve(f).flm, expected)


@needs_fork
def test_ctrl_c_inside_llvmlite_is_only_a_keyboard_interrupt(compiled_kernels):
    """Just after llvmlite frees a string, an exception would make it free that again."""
    script = """
        import signal
        import numpy as np, numbasht
        from llvmlite.binding import ffi
        from numbasht._compiler import cpu
        from numbasht._compiler.binding import Kernel
        from numbasht._devices.cpu import native

        def free_and_press(string):
            free(string)
            if pressing:
                signal.raise_signal(signal.SIGINT)

        def outcome(work):
            try:
                work()
            except KeyboardInterrupt:
                return "interrupted"
            return "finished"

        free = ffi.lib.LLVMPY_DisposeString
        type(ffi.lib).LLVMPY_DisposeString = staticmethod(free_and_press)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        plan = lambda: numbasht.Plan(2, 0, 1, "healpix", "cpu")
        transform = lambda: plan().forward(np.ones(12))
        compile_one = lambda: cpu.compile_kernel(Kernel(native.touch), native.Pages(None, 0, 0))
        for work in plan, transform, compile_one:
            for pressing in True, False, True:
                print(outcome(work))
        pressing = False
        print(transform()[0, 1].real.round(6))
    """
    first_time_only = ["interrupted", "finished", "finished"]
    every_time = ["interrupted", "finished", "interrupted"]
    assert run_script(script).split() == [*first_time_only, *first_time_only, *every_time, "3.544908"]


@needs_fork
def test_ctrl_c_leaves_no_helper_writing(press_ctrl_c):
    started, interrupted, finished = threading.Event(), threading.Event(), []

    def work(items):
        if threading.current_thread() is threading.main_thread():
            started.wait()
            return interrupted.set()
        started.set()
        interrupted.wait()
        press_ctrl_c()
        time.sleep(0.05)
        finished.append(True)

    with pytest.raises(KeyboardInterrupt):
        _threads.share(work, range(2), 2)
    assert finished


@needs_fork
def test_a_child_works_though_other_threads_held_every_lock(compiled_kernels):
    script = """
        import os, signal, threading, time
        import numpy as np, numbasht
        from numba.core.compiler_lock import global_compiler_lock
        from numbasht._devices.cpu import backend as cpu, teams
        from numbasht._devices.cuda import devices
        from numbasht._runtime import plans
        from numbasht._compiler import cpu as compiler

        def transform(L):
            return numbasht.forward(np.arange(3072.0), L, 0, 16, "healpix", "cpu").tobytes()

        def stall(*arguments):
            ready.wait()
            threading.Event().wait()

        def hold_locks():
            with plans._lock, devices._lock:
                stall()

        def compile_for_a_while():
            with global_compiler_lock:
                ready.wait()
                time.sleep(0.2)

        teams._THREAD_WORTH = 1
        numbasht.set_num_threads(2)
        expected = transform(30), transform(31)
        numbasht.clear_cache()
        transform(30)

        fill_tables, cpu.CpuBackend.fill_tables = cpu.CpuBackend.fill_tables, stall
        for work in lambda: transform(31), hold_locks, compile_for_a_while:
            ready = threading.Barrier(2)
            threading.Thread(target=work, daemon=True).start()
            ready.wait()
        cpu.CpuBackend.fill_tables = fill_tables

        if (child := os.fork()) == 0:
            signal.alarm(200)
            compiler._compiled.clear()
            same = (transform(30), transform(31)) == expected
            print(same, devices._lock.acquire(False), threading.active_count(), flush=True)
            os._exit(0)
        print(os.waitpid(child, 0)[1])
    """
    assert run_script(script).split() == ["True", "True", "2", "0"]


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_forked_after_cuda_started_uses_the_cpu(rng, monkeypatch):
    monkeypatch.delenv("NUMBASHT_METHOD", raising=False)
    f, grid = noise(rng, 192), (8, 0, 4, "healpix")
    inherited, expected = numbasht.Plan(*grid, "cuda"), numbasht.forward(f, *grid, "cpu")
    on_gpu = inherited.forward(f)
    if (child := os.fork()) == 0:
        try:
            signal.alarm(20)
            assert numbasht.Plan(*grid).backend == "cpu"
            np.testing.assert_array_equal(numbasht.forward(f, *grid, "jax_cuda"), expected)
            for function in inherited.forward, lambda f: numbasht.forward(f, *grid, "cuda"):
                with pytest.raises(RuntimeError, match="forked after CUDA started"):
                    function(f)
            del inherited, function
            numbasht.clear_cache()
            os._exit(0)
        except BaseException as failure:
            print(repr(failure), file=sys.stderr, flush=True)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    np.testing.assert_array_equal(inherited.forward(f), on_gpu)
    assert error(on_gpu, expected) < 1e-14


def test_a_clean_exit_with_plans_and_threads_alive(method, compiled_kernels):
    script = """
        import atexit, sys, threading
        import numpy as np

        atexit.register(lambda: print(transform()))
        import numbasht

        def transform():
            flm = numbasht.forward(np.ones(12 * 128**2), 128, 0, 128, "healpix", sys.argv[1])
            return flm[0, 127].real.round(6)

        def work_and_linger():
            plan.forward(np.ones(12 * 128**2))
            finished.set()
            threading.Event().wait()

        numbasht.set_num_threads(2)
        plan, finished = numbasht.Plan(128, 0, 128, "healpix", sys.argv[1]), threading.Event()
        threading.Thread(target=work_and_linger, daemon=True).start()
        finished.wait()
    """
    assert run_script(script, method).split() == ["3.544908"]


@needs_fork
@pytest.mark.parametrize("threads", [1, 2])
def test_a_signal_handler_may_transform_but_not_on_the_plan_it_interrupted(
    eager_threads, rng, monkeypatch, threads
):
    monkeypatch.setattr(teams, "_INTERRUPTIBLE", 1)  # so that a job comes back to Python after every task
    numbasht.set_num_threads(threads)
    plan, other = (numbasht.Plan(L, 0, 64, "healpix", "cpu") for L in (256, 8))
    flm, small, seen = random_flm(rng, 256), random_flm(rng, 8), []
    expected, expected_small = plan.inverse(flm), other.inverse(small)

    def handler(number, frame):
        if plan._tables.backend.running.locked():
            with pytest.raises(RuntimeError, match="already in a call on this plan"):
                plan.inverse(flm)
            seen.append(other.inverse(small))

    before = signal.signal(signal.SIGALRM, handler)
    try:
        while not seen:
            signal.setitimer(signal.ITIMER_REAL, 0.001)
            np.testing.assert_array_equal(plan.inverse(flm), expected)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)
    np.testing.assert_array_equal(seen[0], expected_small)


def test_threads_that_are_coroutines_are_not_used(eager_threads, rng, monkeypatch):
    def start_in_place(thread):
        thread._native_id = threading.get_native_id()
        thread.run()

    flm = random_flm(rng, 32)
    expected = numbasht.inverse(flm, 32, method="cpu")
    monkeypatch.setattr(teams, "_idle_teams", [])
    monkeypatch.setattr(teams, "_team_count", 0)
    monkeypatch.setattr(threading.Thread, "start", start_in_place)
    np.testing.assert_array_equal(numbasht.inverse(flm, 32, method="cpu"), expected)
