"""The planner's main configurations compile for each generation of card, with no GPU and with no spills."""

import ast
import dataclasses
import importlib.metadata
import re
import struct
import subprocess
from collections import Counter
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import numbasht
from numbasht._arrays.memory import View
from numbasht._cli import rehearsal
from numbasht._compiler import cuda as compiler
from numbasht._compiler import elements
from numbasht._compiler.binding import Parameter
from numbasht._compiler.cuda import compile_kernel
from numbasht._devices.cuda.backend import CudaBackend, Limits, limits_of
from numbasht._geometry.problem import make_problem
from numbasht._operators import routes
from numbasht._operators.base import FORWARD, FORWARD_ADJOINT, Ends
from numbasht._operators.marks import Marks
from numbasht._operators.pixel_weights import PixelWeights
from numbasht._operators.products import Product
from numbasht._operators.routes import SphereTables
from numbasht._operators.spherical import Harmonic
from numbasht._planner import every_block_shape
from numbasht._runtime import selection, strided, tuning
from numbasht.kernels import fitting
from numbasht.kernels.arrays import Operand, numbers
from numbasht.kernels.points.common import RUN
from numbasht.kernels.ring_change.working_rings import cheapest
from tests.helpers.emulator import CARDS, emulated
from tests.helpers.scripts import need_cuda_extra

need_cuda_extra()

# The kernels are fitted to recent assemblers. On the H100, those up to CUDA 13.0 spill one value from a few.
SPILLED_BYTES = 8 if pytest.importorskip("cuda.bindings.nvjitlink").version() <= (13, 0) else 0
PRODUCT = {"weights": "noise", "L": 3, "mmax": 2, "fields": 2, "pairs": 3, "degrees": 3, "storage": "key"}
INSTRUCTIONS = {"T4": set(), "A100": {"m8n8k4"}, "H100": {"m16n8k4"}}
SLOW_CARDS = {"RTX 3090": Limits((8, 6), 82, 99 * 1024, 32), "RTX 5090": Limits((12, 0), 170, 99 * 1024, 32)}
BLACKWELL = {"B200": Limits((10, 0), 148, 227 * 1024, 1), "RTX 5090": SLOW_CARDS["RTX 5090"]}
FLOAT64 = re.compile(r"^D(ADD|FMA|MMA|MNMX|MUL|SET)|F64|64H")  # arithmetic, conversions and atomics, roots
MODULES = {}


def bind_all(device, precision):
    """Small problems under the configurations of large and small ones: the kernels are the same."""
    ends, own = Ends(numbers(Parameter()), numbers(Parameter()), 1), {"precision": precision}
    single, problem_of = precision == "single", partial(make_problem, **own)
    small = problem_of(4, 0, 2, "healpix")
    for config in every_block_shape(limits_of(device), single):
        tables = SphereTables(small, selection.make_backend(device.ordinal, config, single))
        Harmonic(small, FORWARD, 1).launches(tables, ends)
    for large in problem_of(4096, 0, 2048, "healpix"), problem_of(128, 0, 64, "healpix"):
        config = selection.planned_config(large, device, 1)
        rings = {"kind": "rings", "rings": [(0, 1, 5, 0.3, 1)], "westward": True}
        for problem, changes in [
            (problem_of(16, 2, 8, "healpix", nest=True), {}),
            (problem_of(7, sampling="mw"), {}),
            (problem_of(4, sampling="gl", mmax=1), {}),
            (problem_of(8, sampling="mwss"), {}),
            (problem_of(8, sampling="mwss"), {"dense_rings": 0}),
            (problem_of(4, grid=rings), {}),
        ]:
            backend = selection.make_backend(device.ordinal, dataclasses.replace(config, **changes), single)
            sphere = SphereTables(problem, backend)
            for direction in FORWARD, FORWARD_ADJOINT:
                Harmonic(problem, direction, int(not problem.grid.exact)).launches(sphere, ends)
    with mock.patch.object(routes, "cheapest", lambda *sizes: cheapest(*sizes[:3], np.inf)):
        tables = SphereTables(wide := problem_of(32, 0, 33, "healpix"), backend)
        Harmonic(wide, FORWARD, 1).launches(tables, ends)
    fitting.bind_all(backend)
    spare = backend.allocate(1 << 20)
    strided.gatherer(backend, problem.maps, View(spare.address, (5,), np.dtype("i2"), None))(spare, 0, 1, 0)
    tuning._fill_with_noise(backend, spare, 0)
    for operator in (
        Product.checked(given="left", wanted="matrix", **PRODUCT, **own),
        Product.checked(given="matrix", wanted="left", **PRODUCT, **own),
        Marks.checked(5, **own),
        PixelWeights.checked(2, True, **own),
    ):
        operator.launches(sphere, ends._replace(operands=(Operand(ends.source, 0),)))
    packed = problem_of(4, 0, 2, "healpix", layout="packed")
    if not single:  # bands work out their start values afresh, and in double
        Harmonic(packed, FORWARD, banded=True).launches(SphereTables(packed, backend), ends)
    Harmonic(packed, FORWARD_ADJOINT, cut=range(2, 4)).launches(SphereTables(packed, backend), ends)
    own, ones = own | {"method": "cuda"}, partial(np.ones, dtype="F" if single else "D")
    numbasht.healpy.rotate_alm(ones(10), 0.1, 0.2, 0.3, **own)
    if not single:
        points = numbasht.Plan(2, sampling=numbasht.grids.points(np.ones(RUN), 0.0), **own)
        points.inverse_adjoint(points.inverse(ones((2, 3))))
        rehearsal.lensing(**own)
        rehearsal.pixel_functions("cuda")
    numbasht.wigner.forward(numbasht.wigner.inverse(ones((3, 4, 7)), 4, 2, **own), 4, 2, **own)


def launches(card, precision="double", warm=False):
    """The arguments of each kernel and its bounds. `warm` leaves out the launches that fill tables."""
    with (
        mock.patch.dict(CARDS, SLOW_CARDS | BLACKWELL),
        emulated(card, run=False) as device,
        np.errstate(all="ignore"),
    ):
        filling = []
        with mock.patch.object(CudaBackend, "fill_tables", lambda self, launches: filling.extend(launches)):
            bind_all(device, precision)
    cold = Counter(launch.name for launch in filling if warm)
    counts = Counter(kernel.name for kernel, _, _ in device.bound) - cold
    return {(kernel, bounds): args for kernel, args, bounds in device.bound if kernel.name in counts}


@pytest.fixture(autouse=True)
def translated_once(monkeypatch):
    """A kernel's LLVM code is the same for every card."""
    translate = compiler._modules

    def modules(kernel, args, bounds):
        if (kernel, bounds) not in MODULES:
            MODULES[kernel, bounds] = translate(kernel, args, bounds)
        return MODULES[kernel, bounds]

    monkeypatch.setattr(compiler, "_modules", modules)


def compiled(bound, capability):
    """Each kernel's binary, and the spills of those that have any."""
    cubins, spills = {}, {}
    for (kernel, bounds), args in bound.items():
        cubins[f"{kernel.name} {tuple(bounds)}"], report = compile_kernel(kernel, args, bounds, capability)
        figures = re.search(r"(\d+) bytes stack frame, (\d+) bytes spill stores", report)
        assert figures, report
        if max(map(int, figures.groups())) > SPILLED_BYTES:
            spills[kernel.name] = figures[0]
    return cubins, spills


@pytest.mark.parametrize("card", INSTRUCTIONS)
def test_kernels_compile_without_spills(card):
    bound = launches(card)
    if card == "A100":  # its element kernels are those of the cards either side
        bound = {key: args for key, args in bound.items() if key[0].factory is not elements.each_on_gpu}
    assert compiled(bound, CARDS[card].capability)[1] == {}
    assert {word for kernel, _ in bound for word in re.findall(r"m\d+n8k4", kernel.name)} == INSTRUCTIONS[
        card
    ]


@pytest.mark.parametrize("card", BLACKWELL)
def test_blackwell_takes_every_kernel_in_both_precisions_without_spills(card):
    """NVVM compiles for these cards with another release of LLVM, which unrolls other loops."""
    bound = launches(card, "double") | launches(card, "single")
    assert compiled(bound, BLACKWELL[card].capability)[1] == {}


def float64_instructions(cubins, capability, folder):
    """Of each kernel that has any. The disassembler is slow to start, so it gets all the code at once."""
    try:
        files = importlib.metadata.files("nvidia-cuda-nvdisasm")
    except importlib.metadata.PackageNotFoundError:
        pytest.skip("needs nvidia-cuda-nvdisasm")
    program = next(file.locate() for file in files if file.stem == "nvdisasm")
    codes = [machine_code(cubin) for cubin in cubins.values()]
    (path := folder / "code").write_bytes(b"".join(codes))
    command = program, "--binary", "SM{}{}".format(*capability), "--no-dataflow", path
    listing = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    instructions = re.findall(r"/\*([0-9a-f]+)\*/\s+(?:@!?\w+\s+)?([\w.]+)", listing)
    names = [name for name, code in zip(cubins, codes, strict=True) for _ in range(len(code) // 16)]
    assert len(instructions) == len(names) > 0
    found = {}
    for name, (_, instruction) in zip(names, instructions, strict=True):
        if FLOAT64.search(instruction):
            found.setdefault(name, set()).add(instruction)
    return found


def machine_code(cubin):
    """The executable sections of an ELF file, in which each instruction has 16 bytes."""
    start, size, count = struct.unpack_from("<Q10xHH", cubin, 0x28)
    sections = [struct.unpack_from("<8xQ8xQQ", cubin, start + number * size) for number in range(count)]
    code = b"".join(cubin[offset : offset + length] for flags, offset, length in sections if flags & 4)
    assert code
    return code


@pytest.mark.parametrize("card", ["T4", "RTX 4090", *SLOW_CARDS])
def test_warm_calls_in_single_precision_have_no_float64_instruction_and_no_spills(card, tmp_path):
    capability, bound = (CARDS | SLOW_CARDS)[card].capability, launches(card, "single", warm=True)
    # A fit reads and writes the caller's arrays in double, but iterates without.
    bound = {key: args for key, args in bound.items() if not {*key[0].constants} & {*fitting.IN_DOUBLE}}
    cubins, spills = compiled(bound, capability)
    # The same search must find them in a kernel for double precision.
    (kernel, bounds), args = next(
        each for each in bound.items() if each[0][0].constants == (fitting.solver.step,)
    )
    cubins["double"] = compile_kernel(
        dataclasses.replace(kernel, single=False), args, bounds, capability
    ).cubin
    found = float64_instructions(cubins, capability, tmp_path)
    assert "DFMA" in found.pop("double") and len(bound) > 25
    assert (found, spills) == ({}, {})


def launched_names(node):
    """What `backend.each(body, ...)` and `Kernel(factory, ...)` name."""
    if isinstance(node, ast.Call) and ast.unparse(node.func).split(".")[-1] in ("each", "Kernel", "kernel"):
        choice = node.args[0]
        for named in (choice.body, choice.orelse) if isinstance(choice, ast.IfExp) else (choice,):
            yield ast.unparse(named).split(".")[-1]


def test_no_kernel_is_left_out():
    sources = [
        path
        for path in Path(numbasht.__file__).parent.rglob("*.py")
        if "cpu" not in (path.stem, path.parent.name)
    ]
    trees = [ast.parse(path.read_text(encoding="utf-8")) for path in sources]
    functions = {node.name for tree in trees for node in tree.body if isinstance(node, ast.FunctionDef)}
    names = {name for tree in trees for node in ast.walk(tree) for name in launched_names(node)} & functions
    compiled = {
        part.__name__
        for precision in ("double", "single")
        for kernel, _ in launches("H100", precision)
        for part in (kernel.factory, *kernel.constants)
        if callable(part)
    }
    # The trial only tests the toolchain, and the others are for the CPU.
    for_the_cpu = {"sum_slab_run", "fill_rotations", "cpu_lookup", "count_block", "scan_blocks", "move_block"}
    for_the_cpu |= {"copy_block_from_parents", "cpu_interpolation"}
    assert len(names) > 25 and names - compiled == {"trial", *for_the_cpu}
