"""Launches on a GPU: one kernel with its arguments bound, or a chain of them that runs as a CUDA graph."""

from __future__ import annotations

import ctypes
from contextlib import suppress
from ctypes import byref, c_size_t, c_uint, c_void_p
from functools import partial
from itertools import groupby
from typing import Any

from numbasht._compiler.binding import Arguments, Kernel, Parameter, leaves
from numbasht._devices.cuda.calls import Context, Handle, check_status, direct

_RUNS_BEFORE_A_GRAPH = 2  # Making a graph takes as long as several small transforms.


class _LaunchShape(ctypes.Structure):
    """This is the driver's CUlaunchConfig. The sizes are the grid's, the block's and its shared memory's."""

    _fields_ = ("sizes", c_uint * 7), ("stream", c_void_p), ("attributes", c_void_p * 2)


class _Node(ctypes.Structure):
    """This is the driver's CUDA_KERNEL_NODE_PARAMS."""

    _fields_ = ("function", c_void_p), ("sizes", c_uint * 7), ("arguments", c_void_p), ("rest", c_void_p * 3)


class KernelLaunch:
    """Calling this with a stream queues one kernel, whose arguments were laid out in advance."""

    def __init__(
        self, kernel: Kernel, function: Any, args: Any, blocks: int, threads: int, shared: int
    ) -> None:
        self.name = kernel.name
        self.arguments = Arguments(args, kernel.single)
        self.parameters = {field for field in leaves(args) if isinstance(field, Parameter)}
        words = range(self.arguments.address, self.arguments.address + ctypes.sizeof(self.arguments.words), 8)
        pointers = (c_void_p * len(words))(*words)  # The driver takes a pointer to each argument.
        sizes = blocks, 1, 1, threads, 1, 1, shared
        self._shape = _LaunchShape(sizes)
        self.node = byref(_Node(int(function), sizes, ctypes.addressof(pointers)))
        launch = direct("cuLaunchKernelEx")
        self._enqueue = partial(launch, byref(self._shape), c_void_p(int(function)), pointers, None)

    def __call__(self, stream: int) -> None:
        self.arguments.read_parameters()
        self._shape.stream = stream
        if status := self._enqueue():
            check_status(status)


class Chain:
    """A chain runs kernels in order. After a few runs it becomes a graph, which shortens the gaps.

    A graph holds a copy of each kernel's arguments. So when a `Parameter` changes, as the address of the
    input does, the nodes that use it are updated.
    """

    name = "chain"

    def __init__(self, context: Context, launches: list[KernelLaunch]) -> None:
        self.launches = launches
        self._context = context
        self._runs = 0
        self._launch_graph: Any = None

    def _make_graph(self) -> None:
        graph = c_void_p()
        check_status(direct("cuGraphCreate")(byref(graph), 0))
        self._handles = [Handle(self._context, graph, direct("cuGraphDestroy"))]
        add_node = direct("cuGraphAddKernelNode")
        nodes: list[c_void_p] = []
        for launch in self.launches:
            launch.arguments.read_parameters()
            previous = nodes[-1:]
            dependencies = (c_void_p * len(previous))(*previous)
            nodes.append(node := c_void_p())
            check_status(add_node(byref(node), graph, dependencies, c_size_t(len(previous)), launch.node))
        executable = c_void_p()
        check_status(direct("cuGraphInstantiateWithFlags")(byref(executable), graph, ctypes.c_uint64(0)))
        self._handles.append(Handle(self._context, executable, direct("cuGraphExecDestroy")))
        update = partial(direct("cuGraphExecKernelNodeSetParams"), executable)
        self._updates = {
            parameter: [
                (launch.arguments.read_parameters, partial(update, node, launch.node))
                for launch, node in zip(self.launches, nodes, strict=True)
                if parameter in launch.parameters
            ]
            for parameter in set().union(*(launch.parameters for launch in self.launches))
        }
        self._values_in_graph = {parameter: parameter.value for parameter in self._updates}
        self._launch_graph = partial(direct("cuGraphLaunch"), executable)

    def _update_nodes(self, parameter: Parameter) -> None:
        self._values_in_graph[parameter] = None  # If this is interrupted, the next run starts again.
        for read_parameters, update in self._updates[parameter]:
            read_parameters()
            check_status(update())
        self._values_in_graph[parameter] = parameter.value

    def __call__(self, stream: int) -> None:
        if self._launch_graph is None:
            self._runs += 1
            if self._runs == _RUNS_BEFORE_A_GRAPH + 1:
                with suppress(MemoryError), self._context:
                    self._make_graph()
            if self._launch_graph is None:
                for launch in self.launches:
                    launch(stream)
                return
        for parameter, value in self._values_in_graph.items():
            if parameter.value != value:
                self._update_nodes(parameter)
        if status := self._launch_graph(c_void_p(stream) if stream else None):
            check_status(status)


def chained(context: Context, launches: list[Any]) -> list[Any]:
    """Return the same work, with each series of neighbouring kernels as one `Chain`."""
    unchained: list[Any] = []
    for launch in launches:
        unchained += launch.launches if type(launch) is Chain else [launch]
    chains: list[Any] = []
    for are_kernels, group in groupby(unchained, lambda launch: type(launch) is KernelLaunch):
        neighbours = list(group)
        chains += [Chain(context, neighbours)] if are_kernels and len(neighbours) > 1 else neighbours
    return chains
