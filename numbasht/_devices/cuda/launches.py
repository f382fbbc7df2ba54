"""Kernels with their arguments bound, one at a time or several as a CUDA graph."""

from __future__ import annotations

import ctypes
from contextlib import suppress
from ctypes import byref, c_size_t, c_uint, c_void_p
from functools import partial
from itertools import groupby
from typing import Any

from numbasht._compiler.binding import Arguments, Kernel, Parameter, leaves
from numbasht._devices.cuda.calls import Context, Handle, direct, must

_RUNS_BEFORE_A_GRAPH = 2  # making one takes as long as several small transforms


class _LaunchShape(ctypes.Structure):
    """CUlaunchConfig, with no attributes."""

    _fields_ = ("sizes", c_uint * 7), ("stream", c_void_p), ("attributes", c_void_p * 2)


class _Node(ctypes.Structure):
    """CUDA_KERNEL_NODE_PARAMS."""

    _fields_ = ("function", c_void_p), ("sizes", c_uint * 7), ("arguments", c_void_p), ("rest", c_void_p * 3)


class KernelLaunch:
    """A kernel with its arguments bound once. Calling it with a stream enqueues it."""

    def __init__(
        self, kernel: Kernel, function: Any, args: Any, blocks: int, threads: int, shared: int
    ) -> None:
        self.name, self.arguments = kernel.name, Arguments(args, kernel.single)
        self.parameters = {field for field in leaves(args) if isinstance(field, Parameter)}
        words = range(self.arguments.address, self.arguments.address + ctypes.sizeof(self.arguments.words), 8)
        pointers, sizes = (c_void_p * len(words))(*words), (blocks, 1, 1, threads, 1, 1, shared)
        self._shape = _LaunchShape(sizes)
        self.node = byref(_Node(int(function), sizes, ctypes.addressof(pointers)))
        operands = byref(self._shape), c_void_p(int(function)), pointers, None
        self._enqueue = partial(direct("cuLaunchKernelEx"), *operands)

    def __call__(self, stream: int) -> None:
        self.arguments.read_parameters()
        self._shape.stream = stream
        if status := self._enqueue():
            must(status)


class Chain:
    """Launches that become a graph once they have run a few times, which shortens the gaps between them."""

    name = "chain"

    def __init__(self, context: Context, launches: list[KernelLaunch]) -> None:
        self.launches, self._context, self._runs = launches, context, 0
        self._graph: Any = None

    def _make_graph(self) -> None:
        graph, executable, nodes = c_void_p(), c_void_p(), []
        must(direct("cuGraphCreate")(byref(graph), 0))
        self._handles = [Handle(self._context, graph, direct("cuGraphDestroy"))]
        before: list[c_void_p] = []
        for launch in self.launches:
            launch.arguments.read_parameters()
            node, after = c_void_p(), ((c_void_p * len(before))(*before), c_size_t(len(before)))
            must(direct("cuGraphAddKernelNode")(byref(node), graph, *after, launch.node))
            before = [node]
            nodes.append((launch, node))
        must(direct("cuGraphInstantiateWithFlags")(byref(executable), graph, ctypes.c_uint64(0)))
        self._handles.append(Handle(self._context, executable, direct("cuGraphExecDestroy")))
        update = partial(direct("cuGraphExecKernelNodeSetParams"), executable)
        self._users = {
            parameter: [
                (launch.arguments.read_parameters, partial(update, node, launch.node))
                for launch, node in nodes
                if parameter in launch.parameters
            ]
            for parameter in set().union(*(launch.parameters for launch in self.launches))
        }
        self._held = {parameter: parameter.value for parameter in self._users}
        self._graph = partial(direct("cuGraphLaunch"), executable)

    def _follow(self, parameter: Parameter) -> None:
        self._held[parameter] = None  # in case this is interrupted
        for read_parameters, update in self._users[parameter]:
            read_parameters()
            must(update())
        self._held[parameter] = parameter.value

    def __call__(self, stream: int) -> None:
        if self._graph is None:
            self._runs += 1
            if self._runs == _RUNS_BEFORE_A_GRAPH + 1:
                with suppress(MemoryError), self._context:
                    self._make_graph()
            if self._graph is None:
                for launch in self.launches:
                    launch(stream)
                return
        for parameter, held in self._held.items():
            if parameter.value != held:
                self._follow(parameter)
        if status := self._graph(c_void_p(stream) if stream else None):
            must(status)


def chained(context: Context, launches: list[Any]) -> list[Any]:
    """Each run of kernels as one launch."""
    single = [
        each for launch in launches for each in (launch.launches if type(launch) is Chain else [launch])
    ]
    chains: list[Any] = []
    for are_kernels, group in groupby(single, lambda launch: type(launch) is KernelLaunch):
        run = list(group)
        chains += [Chain(context, run)] if are_kernels and len(run) > 1 else run
    return chains
