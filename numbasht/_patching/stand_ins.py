"""A stand-in takes the place of another library's function or class.

It calls numbasht's counterpart, and falls back on the original with a warning if numbasht cannot serve the
call. A counterpart that returns NotImplemented leaves the call to the original in silence.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from numbasht._checks import warn

Function = Callable[..., Any]

# An original calls its neighbours by name. They must then be originals too, and not warn again.
_in_original = ContextVar("in_original", default=False)


def _accepts(function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except TypeError:
        return False
    return True


def _with_fall_back(ours: Function, original: Function, path: str) -> Function:
    def call(*args: Any, **kwargs: Any) -> Any:
        if not _in_original.get():
            try:
                if (result := ours(*args, **kwargs)) is not NotImplemented:
                    return result
            except (NotImplementedError, TypeError) as error:
                # Another release of the library may have arguments that numbasht lacks.
                if not isinstance(error, NotImplementedError) and _accepts(ours, args, kwargs):
                    raise
                warn(f"numbasht falls back on {path}: {error}")
        token = _in_original.set(True)
        try:
            return original(*args, **kwargs)
        finally:
            _in_original.reset(token)

    return call


def _class_stand_in(ours: type, original: type, build: Function) -> Any:
    """Return a class that can be subclassed, and whose call returns whatever `build` does.

    It has no instances of its own, because a pickle could not name their class once the patch is undone.
    """

    class Builder(type):
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            return (build if cls is StandIn else super().__call__)(*args, **kwargs)

        def __instancecheck__(cls, value: Any) -> bool:
            return isinstance(value, (ours, original)) if cls is StandIn else super().__instancecheck__(value)

    class StandIn(ours, metaclass=Builder):
        __doc__ = ours.__doc__

        def __new__(cls, *args: Any, **kwargs: Any) -> Any:
            # A pickle that names the stand-in holds an instance of the original.
            return object.__new__(original if cls is StandIn else cls)

    return StandIn


def stand_in(ours: Any, original: Any, module: str, qualname: str) -> Any:
    """Return the stand-in for `original`, named for the place it will take so that pickles find it."""
    call = _with_fall_back(ours, original, f"{module}.{qualname}")
    if isinstance(ours, type):
        result = _class_stand_in(ours, original, call)
    else:
        # lenspyx reads ducc0's docstrings to learn which arguments it has.
        result = functools.update_wrapper(call, original, ["__doc__"], [])
    result.__module__ = module
    result.__qualname__ = qualname
    result.__name__ = qualname.split(".")[-1]
    return result
