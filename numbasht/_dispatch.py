"""Applies a described operator to any kind of array. `_linear` says how to describe one."""

from __future__ import annotations

from typing import Any

from numbasht._linear import Call, run


def dispatch(call: Call, array: Any, out: Any = None, stream: Any = None) -> Any:
    """The result is the input's kind of array, on its device."""
    return run(call, array, out, stream)
