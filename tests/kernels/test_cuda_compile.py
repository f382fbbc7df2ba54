"""The planner's main configurations compile for each generation of card, with no GPU and with no spills."""

import ast
import dataclasses
import importlib.metadata
import re
from pathlib import Path

import numpy as np
import pytest

import numbasht
from numbasht._arrays.memory import View
from numbasht._backends.cuda.config import configure
from numbasht._geometry.problem import make_problem
from numbasht._operators.base import FORWARD, FORWARD_ADJOINT, Ends
from numbasht._operators.least_squares import _Descent
from numbasht._operators.marks import Marks
from numbasht._operators.objective import Objective
from numbasht._operators.pixel_weights import PixelWeights
from numbasht._operators.products import Product
from numbasht._operators.routes import SphereTables
from numbasht._operators.spherical import Harmonic
from numbasht._runtime import selection, strided, timing
from numbasht.kernels.binding import Parameter
from numbasht.kernels.cuda import elements
from numbasht.kernels.cuda.compiler import compile_kernel
from numbasht.kernels.points import RUN
from numbasht.kernels.records import Operand, numbers
from tests.helpers.emulator import CARDS, emulated
from tests.helpers.scripts import run_script

try:
    importlib.metadata.version("numba-cuda")
except importlib.metadata.PackageNotFoundError:
    pytest.skip("needs the cu12 or cu13 extra", allow_module_level=True)

# The kernels are fitted to recent assemblers. On the H100, those up to CUDA 13.0 spill one value from a few.
SPILLED_BYTES = 8 if pytest.importorskip("cuda.bindings.nvjitlink").version() <= (13, 0) else 0
PRODUCT = {"weights": "noise", "L": 3, "mmax": 2, "fields": 2, "pairs": 3, "degrees": 3, "storage": "key"}
INSTRUCTIONS = {"T4": set(), "A100": {"m8n8k4"}, "H100": {"m16n8k4"}}


def launches(card):
    """Of small problems under the configurations of large and small ones: the kernels are the same."""
    ends = Ends(numbers(Parameter()), numbers(Parameter()), 1)
    with emulated(card, run=False) as device, np.errstate(all="ignore"):
        for large in make_problem(4096, 0, 2048, "healpix"), make_problem(128, 0, 64, "healpix"):
            config = configure(selection.sizes_of(large, 1), CARDS[card])
            cases = [
                (make_problem(16, 2, 8, "healpix", nest=True), config),
                (
                    make_problem(7, sampling="mw"),
                    dataclasses.replace(config, fft_points=8, fft_shared_points=8),
                ),
                (make_problem(8, sampling="mwss"), config),
                (make_problem(8, sampling="mwss"), dataclasses.replace(config, dense_rings=0)),
                (
                    make_problem(4, grid={"kind": "rings", "rings": [(0, 1, 5, 0.3, 1)], "westward": True}),
                    config,
                ),
            ]
            for problem, own in cases:
                sphere = SphereTables(problem, selection.make_backend(device.ordinal, own))
                for direction in FORWARD, FORWARD_ADJOINT:
                    Harmonic(problem, direction, int(not problem.grid.exact)).launches(sphere, ends)
        objective = Objective((), np.ones(problem.maps.shape), None, np.ones(problem.L))
        _Descent(sphere, ends, objective).start(0, 0)
        backend, spare = sphere.backend, sphere.backend.allocate(1 << 20)
        strided.gatherer(backend, problem.maps, View(spare.address, (5,), np.dtype("i2"), None))(
            spare, 0, 1, 0
        )
        timing._fill_with_noise(backend, spare, 0)
        numbasht.rotate_flms(np.ones((4, 7)), 4, (0.1, 0.2, 0.3), method="cuda")
        for operator in (
            Product.checked(given="left", wanted="matrix", **PRODUCT),
            Product.checked(given="matrix", wanted="left", **PRODUCT),
            Marks(5),
            PixelWeights(2, True),
        ):
            operator.launches(sphere, ends._replace(operands=(Operand(ends.source, 0),)))
        packed = make_problem(4, 0, 2, "healpix", layout="packed")
        Harmonic(packed, FORWARD, banded=True).launches(SphereTables(packed, backend), ends)
        Harmonic(packed, FORWARD_ADJOINT, cut=range(2, 4)).launches(SphereTables(packed, backend), ends)
        points = numbasht.Plan(2, sampling=numbasht.grids.points(np.ones(RUN), 0.0), method="cuda")
        points.inverse_adjoint(points.inverse(np.ones((2, 3))))
        numbasht.wigner.forward(
            numbasht.wigner.inverse(np.ones((3, 4, 7)), 4, 2, method="cuda"), 4, 2, method="cuda"
        )
    return {(kernel, bounds): args for kernel, args, bounds in device.bound}


@pytest.mark.parametrize("card", INSTRUCTIONS)
def test_kernels_compile_without_spills(card):
    bound, spills = launches(card), {}
    for (kernel, bounds), args in bound.items():
        if card == "A100" and kernel.factory is elements.each:  # the same code as on the cards either side
            continue
        report = compile_kernel(kernel, args, bounds, CARDS[card].capability).report
        figures = re.search(r"(\d+) bytes stack frame, (\d+) bytes spill stores", report)
        assert figures, report
        if max(map(int, figures.groups())) > SPILLED_BYTES:
            spills[kernel.name] = figures[0]
    assert spills == {}
    assert {word for kernel, _ in bound for word in re.findall(r"m\d+n8k4", kernel.name)} == INSTRUCTIONS[
        card
    ]


def launched_names(node):
    """What `backend.each(body, ...)` and `Kernel(factory, ...)` name."""
    if isinstance(node, ast.Call) and ast.unparse(node.func).split(".")[-1] in ("each", "Kernel", "kernel"):
        yield from re.findall(r"\w+\.(\w+)", ast.unparse(node.args[0]))


def test_no_kernel_is_left_out():
    sources = [path for path in Path(numbasht.__file__).parent.rglob("*.py") if "cpu" not in path.parts[-2:]]
    nodes = (node for path in sources for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))))
    names = {name for node in nodes for name in launched_names(node)}
    compiled = {
        part.__name__
        for kernel, _ in launches("H100")
        for part in (kernel.factory, *kernel.constants)
        if callable(part)
    }
    assert len(names) > 25 and names - compiled == {"fill_rotations"}  # coupling matrices are for the CPU


def test_compiling_needs_no_row_stack_and_leaves_none():
    """NumPy 2.5 lacks it, and numba-cuda reads it once in a process."""
    script = """
        import numpy as np
        from numbasht.kernels import vectors
        from numbasht.kernels.binding import Kernel
        from numbasht.kernels.cuda import compiler, elements
        from numbasht.kernels.elements import Box

        vars(np).pop("row_stack", None)
        args = Box(1, 1, 1, 0, 0), vectors.Repetition(None, None, 1)
        kernel, bounds = Kernel(elements.each, (vectors.repeat,)), compiler.Bounds(32, 1)
        print(compiler.compile_kernel(kernel, args, bounds, (9, 0)).cubin[1:4], hasattr(np, "row_stack"))
    """
    assert run_script(script).split() == ["b'ELF'", "False"]
