"""The parts of a launch: a kernel's recipe, the memory that it uses, and its arguments as 8-byte words."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple


@dataclass(frozen=True)
class Kernel:
    """`factory(*constants)` gives the function to compile. The fields also name it in the disk cache."""

    factory: Callable[..., Callable[..., None]]
    constants: tuple[Any, ...] = ()
    single: bool = False

    @property
    def name(self) -> str:
        words = [getattr(part, "__name__", str(part)) for part in (self.factory, *self.constants)]
        return "_".join(words + ["single"] * self.single)

    @property
    def identity(self) -> tuple[Any, ...]:
        """The name, with the modules that tell apart functions of one name."""
        return self.name, *(getattr(part, "__module__", None) for part in (self.factory, *self.constants))

    def build(self) -> Callable[..., None]:
        return self.factory(*self.constants)


class Build(NamedTuple):
    """A build makes one entry of the disk cache. It pickles, so that another process can run it."""

    device: str
    key: tuple[object, ...]
    kernel: Kernel
    compiler: Callable[..., bytes]
    options: tuple[Any, ...]
    capability: tuple[int, int] | None = None  # of a GPU

    def run(self) -> bytes:
        return self.compiler(self.kernel, *self.options)


def blank(args: Any) -> tuple[Any, ...]:
    """Return arguments of the same types that hold no memory, and so can be pickled."""
    return args._make([None] * len(args)) if hasattr(args, "_make") else tuple(map(blank, args))


class Memory:
    """Memory at a fixed address. `owner` keeps it alive."""

    contents: bytes | None = None  # if they are known, which saves copying the same again

    def __init__(self, address: int, nbytes: int, owner: object = None) -> None:
        self.address = address
        self.nbytes = nbytes
        self.owner = owner


class Parameter:
    """An argument that is given anew for each run, as an array's address is. A float must stay a float."""

    def __init__(self, value: float = 0) -> None:
        self.value: Any = value


def leaves(args: tuple[Any, ...]) -> Iterator[Any]:
    """Yield the fields of nested tuples, in the order in which they lie in memory."""
    for field in args:
        if isinstance(field, tuple):
            yield from leaves(field)
        else:
            yield field


def _word(field: Any, single: bool) -> int:
    if isinstance(field, Memory):
        return field.address
    if isinstance(field, float):
        return int(struct.unpack("q", struct.pack("f4x" if single else "d", field))[0])
    return 0 if field is None or isinstance(field, Parameter) else int(field)


class Arguments:
    """A kernel's named tuple as it lies in memory. It keeps what it points to alive.

    With `single`, a float fills the first half of its word, and cannot be a `Parameter`.
    """

    def __init__(self, args: tuple[Any, ...], single: bool = False) -> None:
        self._fields = list(leaves(args))
        self.words = (ctypes.c_int64 * len(self._fields))(*(_word(field, single) for field in self._fields))
        self.address = ctypes.addressof(self.words)
        floats = (ctypes.c_double * len(self._fields)).from_buffer(self.words)
        self._parameters = [
            (floats if isinstance(field.value, float) else self.words, at, field)
            for at, field in enumerate(self._fields)
            if isinstance(field, Parameter)
        ]

    def read_parameters(self) -> None:
        """Copy each `Parameter`'s present value into its word."""
        for words, at, parameter in self._parameters:
            words[at] = parameter.value
