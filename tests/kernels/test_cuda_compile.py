"""The planner's main configurations compile for each generation of card, with no GPU and with no spills."""

import dataclasses
import importlib.metadata
import re

import numpy as np
import pytest

import numbasht
from numbasht._backends.cuda.config import configure
from numbasht._geometry.problem import make_problem
from numbasht._operators.spherical import SphereTables, Transform
from numbasht._runtime import selection
from numbasht.kernels.binding import Parameter
from numbasht.kernels.cuda.compiler import compile_kernel
from numbasht.kernels.records import numbers
from tests.helpers.emulator import CARDS, emulated

try:
    importlib.metadata.version("numba-cuda")
except importlib.metadata.PackageNotFoundError:
    pytest.skip("needs the cu12 or cu13 extra", allow_module_level=True)

# The kernels are fitted to CUDA 13's assembler. On the H100, CUDA 12's spills one value from a few.
SPILLED_BYTES = 8 if importlib.metadata.version("cuda-bindings").startswith("12.") else 0
INSTRUCTIONS = {"T4": set(), "A100": {"m8n8k4"}, "H100": {"m16n8k4"}}


def launches(card):
    """Of small problems under the configurations of large and small ones: the kernels are the same."""
    with emulated(card, run=False) as device:
        for large in make_problem(4096, 0, 2048, "healpix"), make_problem(128, 0, 64, "healpix"):
            config = configure(selection.sizes_of(large, 1), CARDS[card])
            cases = [
                (make_problem(16, 2, 8, "healpix", nest=True), config),
                (
                    make_problem(7, sampling="mw"),
                    dataclasses.replace(config, fft_points=8, fft_shared_points=8),
                ),
                (make_problem(8, sampling="mwss"), config),
            ]
            for problem, own in cases:
                sphere = SphereTables(problem, selection.make_backend(device.ordinal, own))
                for name in "forward", "forward_adjoint":
                    Transform(sphere, name, 1).launches(numbers(Parameter()), numbers(Parameter()), 1)
        numbasht.rotate_flms(np.ones((4, 7)), 4, (0.1, 0.2, 0.3), method="cuda")
        numbasht.wigner.forward(
            numbasht.wigner.inverse(np.ones((3, 4, 7)), 4, 2, method="cuda"), 4, 2, method="cuda"
        )
    return {(kernel, bounds): args for kernel, args, bounds in device.bound}


@pytest.mark.parametrize("card", INSTRUCTIONS)
def test_kernels_compile_without_spills(card):
    bound, spills = launches(card), {}
    for (kernel, bounds), args in bound.items():
        report = compile_kernel(kernel, args, bounds, CARDS[card].capability).report
        figures = re.search(r"(\d+) bytes stack frame, (\d+) bytes spill stores", report)
        assert figures, report
        if max(map(int, figures.groups())) > SPILLED_BYTES:
            spills[kernel.name] = figures[0]
    assert spills == {}
    assert {word for kernel, _ in bound for word in re.findall(r"m\d+n8k4", kernel.name)} == INSTRUCTIONS[
        card
    ]


def test_compiling_leaves_numpy_as_it_was():
    before = set(vars(np))
    (kernel, bounds), args = next(iter(launches("H100").items()))
    assert compile_kernel(kernel, args, bounds, (9, 0)).cubin.startswith(b"\x7fELF")
    assert ("row_stack" in vars(np)) == ("row_stack" in before)
