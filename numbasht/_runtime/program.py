"""Bind an operator's launches once, and replay them on each call's arrays.

Binding lays out every kernel's arguments, which takes far longer than launching. So the bound launches are
kept in the backend as a `Program`, in which the addresses of the call's arrays are left open as `Parameter`s.
A program serves one operator, one number of maps, and one kind of `Access` to each array.

A batch that is too large for the workspace goes through a program in chunks. `choose_chunk` sizes them,
and `replay` runs them.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from contextlib import suppress
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from numbasht._compiler.binding import Parameter
from numbasht._devices.base import Backend, Launch
from numbasht._operators.base import Ends, Operator, Repeated, Tables
from numbasht._operators.precision import launches_between
from numbasht.kernels.arrays import Operand, numbers

_MOST_PROGRAMS = 64
_MOST_UNROLLED = 4
_MOST_MAPS = 1 << 14  # A chunk with no more maps than this keeps a launch's number of blocks within 32 bits.


class Access(NamedTuple):
    """This says how one of a call's arrays reaches the kernels, which take only contiguous C order."""

    single: bool  # The kernels see it in single precision.
    staged: bool = False  # It is copied through a buffer of the workspace, and not used where it lies.
    shared: bool = False  # One array serves every map of the batch.


ACCESSES = {flags: Access(*flags) for flags in product((False, True), repeat=3)}  # A lookup beats making one.

# A `Place` locates one of a call's arrays. It is one of these:
# - an int is the address at which the kernels use it;
# - bytes are the contents of a small operand;
# - a function `copy(buffer, first, maps, stream)` puts `maps` maps of an input, from number `first`, into the
#   buffer, or takes them from the buffer to the result.
Place = Any


class Batch(NamedTuple):
    """These are a call's arrays, in the order: the source, any operands, and the target."""

    places: Sequence[Place]
    accesses: tuple[Access, ...]
    maps: int
    stream: int


class _Slot(NamedTuple):
    """A program has one of these for each array."""

    memory: Any  # This is the `Parameter` that takes the array's address, or its buffer if it is staged.
    map_bytes: int
    shared: bool


class Program(NamedTuple):
    launches: list[Launch]
    inputs: list[_Slot]  # These are the source and the operands.
    target: _Slot


def _staging_bytes(operator: Operator, backend: Backend) -> int:
    """Return the size of the buffers that stage one map. A CPU writes its results where they lie."""
    inputs = sum(space.real_size for space in (operator.source, *operator.operands))
    return 8 * (inputs if backend.is_cpu else inputs + operator.target.real_size)


def _needed_bytes(operator: Operator, tables: Tables, maps: int, staged: bool) -> int:
    needed = operator.missing_table_bytes(tables) + operator.workspace_bytes(tables, maps)
    if staged:
        needed += maps * _staging_bytes(operator, tables.backend)
    return needed


def _out_of_memory(backend: Backend, needed: int, free: int) -> MemoryError:
    where = "host" if backend.is_cpu else f"GPU {backend.ordinal}"
    return MemoryError(f"this transform needs {needed} bytes of {where} memory; {free} are free")


def _remember(backend: Backend, key: tuple[Hashable, ...], value: object) -> None:
    """Keep a program or a chunk size, unless the key starts with None: that operator serves only one call."""
    if key[0] is not None:
        if len(backend.programs) >= _MOST_PROGRAMS:
            backend.programs.clear()
        backend.programs[key] = value


def choose_chunk(
    operator: Operator, tables: Tables, count: int, staged: bool, stream: int, other_bytes: int = 0
) -> int:
    """Return how many of `count` maps to take at once, or raise MemoryError if even one does not fit.

    Nothing is allocated yet. `staged` says whether the maps are converted or copied on the way, and
    `other_bytes` must fit on the device as well.
    """
    backend = tables.backend
    key = operator.key, count, staged
    # Chunk sizes are kept with the programs, so that both are dropped when a workspace buffer is.
    if not other_bytes and (chunk := backend.programs.get(key)):
        return chunk
    # On a GPU, always allow for staging. Otherwise inputs on the host and on the device would go in different
    # chunks, and so be rounded differently.
    staging = _staging_bytes(operator, backend) if staged or not backend.is_cpu else 0
    map_bytes = operator.workspace_bytes(tables, 1) + staging
    most_maps = min(_MOST_MAPS, max(1, backend.batch_bytes // (map_bytes or 1)))
    chunks = -(-count // most_maps)
    chunk = preferred_chunk = -(-count // chunks)
    with backend.exclusive(stream):
        free = backend.workspace_bytes
        # Asking the system is slow, so skip that if the present workspace is enough.
        if _needed_bytes(operator, tables, chunk, staged) + other_bytes > free:
            free += backend.free_bytes()
        while (needed := _needed_bytes(operator, tables, chunk, staged) + other_bytes) > free:
            if chunk == 1:
                raise _out_of_memory(backend, needed, free)
            chunk = -(-chunk // 2)
        if chunk == preferred_chunk:  # Otherwise the next call may find more memory free.
            _remember(backend, key, chunk)
    return chunk


def _unrolled(launches: list[Launch]) -> list[Launch]:
    """Write out short loops, such as a few refinements, so that they can be fused with the other launches."""
    unrolled: list[Launch] = []
    for launch in launches:
        if isinstance(launch, Repeated) and launch.times <= _MOST_UNROLLED:
            unrolled += launch.launches * launch.times
        else:
            unrolled.append(launch)
    return unrolled


def program_key(operator: Operator, maps: int, accesses: tuple[Access, ...]) -> tuple[Hashable, ...]:
    return operator.key, maps, accesses


def _bind(operator: Operator, tables: Tables, maps: int, accesses: tuple[Access, ...]) -> Program:
    """Make and remember a program. This builds any missing tables, and grows the workspace."""
    backend = tables.backend
    spaces = operator.source, *operator.operands, operator.target
    buffer_names = [*(f"input {number}" for number in range(len(spaces) - 1)), "target"]
    slots: list[_Slot] = []
    arrays = []
    for space, name, (single, staged, shared) in zip(spaces, buffer_names, accesses, strict=True):
        # On a backend for double precision, a buffer is made large enough for either.
        buffer_bytes = (4 if single and backend.single else 8) * space.real_size * (1 if shared else maps)
        memory = backend.workspace(name, buffer_bytes) if staged else Parameter()
        slots.append(_Slot(memory, space.real_size * (4 if single else 8), shared))
        arrays.append(Operand(numbers(memory, single), 0 if shared else space.real_size))
    source, *operands, target = arrays
    launches = launches_between(operator, tables, Ends(source.numbers, target.numbers, maps, tuple(operands)))
    target_memory, target_map_bytes, _ = slots[-1]
    touch = [] if operator.in_place else backend.first_touch(target_memory, target_map_bytes * maps)
    program = Program(backend.fused(touch + _unrolled(launches)), slots[:-1], slots[-1])
    _remember(backend, program_key(operator, maps, accesses), program)
    backend.keep_for_graph(program)
    return program


def _bind_to_fit(
    operator: Operator, tables: Tables, maps: int, accesses: tuple[Access, ...]
) -> tuple[int, Program]:
    """Bind a program, halving `maps` if memory has since run short. Return that number and the program."""
    backend = tables.backend
    with suppress(MemoryError):
        return maps, _bind(operator, tables, maps, accesses)
    while True:
        backend.release_workspace()
        with suppress(MemoryError):
            return maps, _bind(operator, tables, maps, accesses)
        if maps == 1:
            backend.release_workspace()
            needed = _needed_bytes(operator, tables, 1, accesses[0].staged)
            raise _out_of_memory(backend, needed, backend.free_bytes())
        maps = -(-maps // 2)


def rerun(backend: Backend, key: Hashable, source: int, target: int, stream: int) -> bool:
    """Run a kept program that has no operands and no staging, reading `source` and writing `target`.

    This is the fast path of a repeated call. It returns False, with nothing done, if the program is no longer
    kept, the backend is busy, or the stream is being captured.
    """
    with backend.lock:
        if (program := backend.programs.get(key)) is None or backend.running.locked():
            return False
        with backend.running:
            launches, ((source_parameter, _, _),), (target_parameter, _, _) = program
            source_parameter.value = source
            target_parameter.value = target
            return backend.start(launches, stream)


def _provide(backend: Backend, place: Place, slot: _Slot, first: int, maps: int, stream: int) -> None:
    """Make one chunk of an input available to the program that has this slot."""
    memory, map_bytes, shared = slot
    if type(place) is int:
        memory.value = place if shared else place + first * map_bytes
    elif type(place) is not bytes:
        memory.contents = None
        place(memory, 0 if shared else first, 1 if shared else maps, stream)
    elif place != memory.contents:  # A small operand is often the same as last time, and is still there.
        memory.contents = None  # The copy may be interrupted.
        backend.copy_in(memory, np.frombuffer(place, "B").ctypes.data, map_bytes, stream)
        memory.contents = place


def replay(operator: Operator, tables: Tables, batch: Batch, chunk: int) -> None:
    """Queue a batch, `chunk` maps at a time, binding programs as they are needed."""
    backend = tables.backend
    places, accesses, count, stream = batch
    target = places[-1]
    with backend.exclusive(stream):
        if backend.running.locked():
            raise RuntimeError("this thread is already in a call on this plan, as a signal handler would be")
        with backend.running:
            first = 0
            while first < count:
                maps = chunk if first + chunk <= count else count - first
                if (program := backend.programs.get(program_key(operator, maps, accesses))) is None:
                    maps, program = _bind_to_fit(operator, tables, maps, accesses)
                    chunk = maps
                launches, input_slots, (target_memory, target_map_bytes, _) = program
                for place, slot in zip(places, input_slots, strict=False):
                    _provide(backend, place, slot, first, maps, stream)
                if type(target) is int:
                    target_memory.value = target + first * target_map_bytes
                for launch in launches:
                    launch(stream)
                if type(target) is not int:
                    target(target_memory, first, maps, stream)
                first += maps
