"""An operator's launches are bound once for each size and form of batch, and replayed on new addresses."""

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

_MOST_PROGRAMS, _MOST_UNROLLED = 64, 4
_MOST_MAPS = 1 << 14  # in a chunk, which keeps the number of blocks in a launch within 32 bits


class Form(NamedTuple):
    """How a batch of arrays reaches the kernels, which read C order, real or complex as its space says."""

    single: bool
    staged: bool = False  # through the workspace
    shared: bool = False  # one array for the whole batch


FORMS = {flags: Form(*flags) for flags in product((False, True), repeat=3)}  # quicker than making one

# An address; a small operand's bytes; or `move(end, first, maps, stream)`, which provides part of an input,
# or takes part of the result away and may give an event for that.
Place = Any


class Batch(NamedTuple):
    places: Sequence[Place]  # of the source, the operands and the target
    forms: tuple[Form, ...]
    maps: int
    stream: int


class _End(NamedTuple):
    memory: Any  # a Parameter, or if it is staged, Memory
    map_bytes: int
    shared: bool


class Program(NamedTuple):
    launches: list[Launch]
    inlets: list[_End]  # the source and the operands
    outlet: _End


def _staging_bytes(operator: Operator, backend: Backend) -> int:
    inputs = sum(space.parts for space in (operator.source, *operator.operands))
    return 8 * (inputs if backend.ordinal is None else inputs + operator.target.parts)


def _needed_bytes(operator: Operator, tables: Tables, maps: int, staged: bool) -> int:
    own = operator.missing_table_bytes(tables) + operator.workspace_bytes(tables, maps)
    return own + maps * staged * _staging_bytes(operator, tables.backend)


def _too_large(backend: Backend, needed: int, free: int) -> MemoryError:
    where = "host" if backend.ordinal is None else f"GPU {backend.ordinal}"
    return MemoryError(f"this transform needs {needed} bytes of {where} memory; {free} are free")


def _remember(backend: Backend, key: tuple[Hashable, ...], value: object) -> None:
    if key[0] is not None:
        if len(backend.programs) >= _MOST_PROGRAMS:
            backend.programs.clear()
        backend.programs[key] = value


def reserve(
    operator: Operator, tables: Tables, count: int, staged: bool, stream: int, other_bytes: int = 0
) -> int:
    """How many maps of a batch to take at once, or a MemoryError if even one does not fit.

    `staged` says whether they are converted or copied on the way. `other_bytes` must fit as well.
    """
    backend, key = tables.backend, (operator.key, count, staged)
    if not other_bytes and (chunk := backend.programs.get(key)):
        return chunk
    # Chunks set the order of a GPU's sums, so they must not depend on where the input lies.
    staging = _staging_bytes(operator, backend) if staged or backend.ordinal is not None else 0
    map_bytes = operator.workspace_bytes(tables, 1) + staging
    most = min(_MOST_MAPS, max(1, backend.batch_bytes // (map_bytes or 1)))
    chunk = whole = -(-count // -(-count // most))
    with backend.exclusive(stream):
        free = backend.workspace_bytes
        if _needed_bytes(operator, tables, chunk, staged) + other_bytes > free:  # asking the system is slow
            free += backend.free_bytes()
        while (needed := _needed_bytes(operator, tables, chunk, staged) + other_bytes) > free:
            if chunk == 1:
                raise _too_large(backend, needed, free)
            chunk = -(-chunk // 2)
        if chunk == whole:
            _remember(backend, key, chunk)
    return chunk


def _unrolled(launches: list[Launch]) -> list[Launch]:
    """So that a few refinements are fused with the rest."""
    unrolled: list[Launch] = []
    for launch in launches:
        if isinstance(launch, Repeated) and launch.times <= _MOST_UNROLLED:
            unrolled += launch.launches * launch.times
        else:
            unrolled.append(launch)
    return unrolled


def program_key(operator: Operator, maps: int, forms: tuple[Form, ...]) -> tuple[Hashable, ...]:
    return operator.key, maps, forms


def _bind(operator: Operator, tables: Tables, maps: int, forms: tuple[Form, ...]) -> Program:
    backend, ends, operands = tables.backend, [], []
    spaces = operator.source, *operator.operands, operator.target
    for number, (space, (single, staged, shared)) in enumerate(zip(spaces, forms, strict=True)):
        nbytes = (4 if single and backend.single else 8) * space.parts * (1 if shared else maps)
        memory = (
            backend.workspace("target" if number == len(forms) - 1 else f"input {number}", nbytes)
            if staged
            else Parameter()
        )
        ends.append(_End(memory, space.parts * (4 if single else 8), shared))
        operands.append(Operand(numbers(memory, single), 0 if shared else space.parts))
    source, *others, target = operands
    launches = launches_between(operator, tables, Ends(source.numbers, target.numbers, maps, tuple(others)))
    touch = [] if operator.in_place else backend.first_touch(memory, ends[-1].map_bytes * maps)
    program = Program(backend.fused(touch + _unrolled(launches)), ends[:-1], ends[-1])
    _remember(backend, program_key(operator, maps, forms), program)
    backend.keep_for_graph(program)
    return program


def _bind_to_fit(
    operator: Operator, tables: Tables, maps: int, forms: tuple[Form, ...]
) -> tuple[int, Program]:
    """Others can take memory that was free when it was reserved."""
    backend, first_try = tables.backend, True
    while True:
        with suppress(MemoryError):
            return maps, _bind(operator, tables, maps, forms)
        backend.release_workspace()
        if maps == 1 and not first_try:
            raise _too_large(
                backend, _needed_bytes(operator, tables, 1, forms[0].staged), backend.free_bytes()
            )
        maps, first_try = maps if first_try else -(-maps // 2), False


def rerun(backend: Backend, key: Hashable, source: int, target: int, stream: int) -> bool:
    """`replay` for one chunk between two addresses, or False if that needs more than a program's launches."""
    with backend.lock:
        if (program := backend.programs.get(key)) is None or backend.running.locked():
            return False
        with backend.running:
            launches, (inlet,), outlet = program
            inlet.memory.value, outlet.memory.value = source, target
            return backend.start(launches, stream)


def replay(operator: Operator, tables: Tables, batch: Batch, chunk: int) -> None:
    """Enqueue a batch. A result for the host leaves while the next chunk comes in, and is waited for."""
    backend, first, (places, forms, count, stream), leaving = tables.backend, 0, batch, None
    with backend.exclusive(stream):
        if backend.running.locked():
            raise RuntimeError("this thread is already in a call on this plan, as a signal handler would be")
        with backend.running:
            try:
                while first < count:
                    maps = chunk if first + chunk <= count else count - first
                    if (program := backend.programs.get(program_key(operator, maps, forms))) is None:
                        if leaving:  # its buffer may be about to go
                            leaving.wait()
                        chunk, program = maps, _ = _bind_to_fit(operator, tables, maps, forms)
                    launches, inlets, (outlet, map_bytes, _) = program
                    for place, (memory, nbytes, shared) in zip(places, inlets, strict=False):
                        if type(place) is int:
                            memory.value = place if shared else place + first * nbytes
                        elif type(place) is not bytes:
                            memory.contents = None
                            place(memory, *((0, 1) if shared else (first, maps)), stream)
                        elif place != memory.contents:
                            memory.contents = None  # in case the copy is interrupted
                            backend.copy_in(memory, np.frombuffer(place, "B").ctypes.data, nbytes, stream)
                            memory.contents = place
                    if type(place := places[-1]) is int:
                        outlet.value = place + first * map_bytes
                    if leaving:
                        leaving.hold_back(stream)
                    for launch in launches:
                        launch(stream)
                    if type(place) is not int:
                        leaving = place(outlet, first, maps, stream)
                    first += maps
            finally:
                if leaving:
                    leaving.wait()
