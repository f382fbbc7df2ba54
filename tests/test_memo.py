"""Whatever is memoised is bounded, and `clear_cache` gives it back."""

import ast
import gc
import tracemalloc
import weakref
from pathlib import Path

import numpy as np
import pytest

import numbasht
from numbasht import _memo
from numbasht._runtime import plans

pytestmark = pytest.mark.usefixtures("empty_cache")

PACKAGE = Path(numbasht.__file__).parent
# These hold facts and code for the life of the process, and their arguments take only a few values.
PERMANENT = {
    "_compiler/cpu.py": {"_translator", "_simplified"},
    "_compiler/cuda.py": {"_translator"},
    "_devices/cuda/calls.py": {"direct"},
    "_devices/cuda/devices.py": {"_fault", "_warn_once"},
    "_frameworks/jax_sharding.py": {"_register"},
    "_runtime/pipeline.py": {"_pool"},
}


def other_memos(tree):
    """Yield what is memoised with `functools`, but for functions of no arguments and local memos."""
    for node in ast.iter_child_nodes(tree):
        if isinstance(node, ast.FunctionDef):
            takes_arguments = bool(ast.unparse(node.args))
            if takes_arguments and any(any(other_memos(ast.Expr(mark))) for mark in node.decorator_list):
                yield node.name
        elif getattr(node, "id", getattr(node, "attr", None)) in ("cache", "lru_cache"):
            yield f"line {node.lineno}"
        else:
            yield from other_memos(node)


def test_no_memo_escapes_the_bounds():
    found = {
        path.relative_to(PACKAGE).as_posix(): set(other_memos(ast.parse(path.read_text(encoding="utf-8"))))
        for path in PACKAGE.rglob("*.py")
    }
    assert {name: memos for name, memos in found.items() if memos} == PERMANENT


@pytest.fixture
def memoised(monkeypatch):
    monkeypatch.setattr(_memo, "_memos", [])
    monkeypatch.setattr(_memo, "MEMO_BYTES", 100_000)
    return _memo.memoised


@pytest.mark.parametrize(("size", "most_kept"), [(10, 50), (10_000, 9), (1_000_000, 4)])
def test_a_memo_is_bounded_in_entries_and_in_bytes(memoised, size, most_kept):
    table = memoised(50)(lambda number: (np.full(size, number, np.uint8), "and a note"))
    arrays, kept = [], []
    for number in range(100):
        assert table(number) is table(number) and table(number)[0][0] == number
        arrays.append(weakref.ref(table(number)[0]))
        kept.append(sum(array() is not None for array in arrays))
    assert max(kept) == most_kept
    numbasht.clear_cache()
    assert not any(array() is not None for array in arrays)


def test_a_memo_that_is_not_weighed_is_bounded_in_entries_and_cleared(memoised):
    square = memoised(5000, weighed=False)(lambda number: number**2)
    assert [square(number) for number in range(6000)] == [number**2 for number in range(6000)]
    assert square.cache_info().currsize == 5000
    numbasht.clear_cache()
    assert square.cache_info().currsize == 0


def test_large_arguments_count_too(memoised):
    length = memoised(50)(len)
    assert {length(bytes([number]) * 20_000) for number in range(50)} == {20_000}
    assert length.cache_info().currsize <= 5


def test_a_loop_over_a_few_large_values_computes_each_once(memoised):
    table = memoised(50)(lambda number: np.zeros(1_000_000))
    for number in 3 * [0, 1, 2, 3]:
        table(number)
    assert table.cache_info().misses == 4


def test_plans_on_ever_new_grids_leave_bounded_memory_that_clear_cache_returns(monkeypatch):
    def held_after(plan_numbers):
        for number in plan_numbers:
            grid = numbasht.grids.rings(np.linspace(0.1, 3, 500) + 1e-4 * number, 1)
            f = numbasht.Plan(1, sampling=grid, method="cpu", reality=True).inverse([[np.sqrt(4 * np.pi)]])
            np.testing.assert_allclose(f, 1, rtol=1e-14)
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    monkeypatch.setattr(_memo, "MEMO_BYTES", 100_000)
    held_after([0])
    live_plans = len(plans._live_plans)
    tracemalloc.start()
    try:
        four_plans = held_after(range(1, 5))
        twenty_plans = held_after(range(5, 21))
        numbasht.clear_cache()
        cleared = held_after([])
    finally:
        tracemalloc.stop()
    assert twenty_plans < 2 * four_plans and cleared < four_plans / 4
    assert len(plans._live_plans) <= live_plans
