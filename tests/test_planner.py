"""The planner, with the limits of four cards, and the tuner."""

import dataclasses
import itertools
import json

import numpy as np
import pytest

import numbasht
from numbasht.__main__ import main
from numbasht._compiler import disk_cache
from numbasht._devices.cpu.backend import CpuConfig
from numbasht._devices.cuda import devices
from numbasht._geometry.problem import make_problem
from numbasht._planner import CudaConfig, Sizes, candidates, check_config, configure, every_block_shape
from numbasht._runtime import selection, tuning
from numbasht.kernels.legendre.cuda import Blocks
from numbasht.kernels.legendre.tables import PairTable
from numbasht.kernels.ring_fft.cuda import fft_classes
from numbasht.kernels.ring_fft.cuda_tables import FEWEST_CELLS, PieceTable, cells_of, field
from numbasht.kernels.ring_fft.tables import ring_lines
from tests.conftest import GPU
from tests.helpers import references
from tests.helpers.emulator import CARDS, emulated
from tests.helpers.references import error, random_flm

each_card = pytest.mark.parametrize("card", CARDS)


@each_card
def test_every_configuration_fits_the_card(card):
    limits = CARDS[card]
    for L, pairs, channels, single in itertools.product(
        (1, 9, 128, 4096, 65536), (1, 128, 4096, 65536), (1, 2, 999), (False, True)
    ):
        config = configure(sizes := Sizes(L, L, pairs, channels, single), limits)
        check_config(config, limits)
        assert config == configure(sizes, limits)
        assert 1 <= config.slabs <= -(-pairs // config.analysis.pairs)
        point_bytes = 8 if single else 16
        cells = np.linspace(min(4 * pairs, limits.shared_bytes // point_bytes), 1, pairs).astype(int)
        classes = fft_classes(cells, channels, point_bytes, config.fft_threads, limits)
        assert [piece for own in classes for piece in own.pieces] == list(range(pairs))
        for own in classes:
            assert point_bytes * cells[own.pieces.start] * own.maps_per_block <= limits.shared_bytes
            assert own.maps_per_block * own.threads_per_map in range(32, config.fft_threads + 1, 32)
    for name, values in candidates(limits).items():
        for value in values:
            check_config(dataclasses.replace(config, **{name: value}), limits)


@pytest.mark.parametrize(
    ("card", "product"), [("T4", "shuffle"), ("A100", "m8n8k4"), ("RTX 4090", "m8n8k4"), ("H100", "m16n8k4")]
)
def test_each_card_gets_its_own_tile_product_and_the_right_map(card, product, rng):
    flm = random_flm(rng, 6, real=True)
    with emulated(card):
        plan = numbasht.Plan(6, 0, 3, "healpix", "cuda", reality=True)
        assert plan.config.tile_product == product
        assert error(plan.inverse(flm), references.inverse(flm, 0, "healpix", (108,))) < 1e-14


def test_slow_float64_never_resamples_by_matrices():
    sizes, hopper = Sizes(512, 512, 256, 1), CARDS["H100"]
    assert [card for card in CARDS if configure(sizes, CARDS[card]).dense_rings] == ["A100", "H100"]
    assert configure(sizes, hopper._replace(float64_slowdown=32)).dense_rings == 0
    assert configure(sizes._replace(single=True), CARDS["T4"]).dense_rings


@pytest.mark.parametrize("single", [False, True])
def test_channels_share_a_recurrence_only_if_they_fill_the_card_and_the_columns(single):
    def column_sets(L, channels):
        return configure(Sizes(L, L, L, channels, single), CARDS["H100"]).synthesis.column_sets

    assert [column_sets(4096, channels) for channels in (1, 2, 3, 4, 33)] == [1, 2, 1, 2, 2]
    assert [column_sets(512, channels) for channels in (2, 64)] == [1, 2]


@each_card
@pytest.mark.parametrize("single", [False, True])
def test_every_shape_that_is_planned_is_compiled_ahead_of_time(card, single, rng):
    listed = {(config.synthesis, config.analysis) for config in every_block_shape(CARDS[card], single)}
    for L, pairs, channels in (2 ** rng.uniform(0, 13, (3000, 3))).astype(int).tolist():
        config = configure(Sizes(L, L, pairs, channels, single), CARDS[card])
        assert (config.synthesis, config.analysis) in listed
        assert config.analysis_of_few in {analysis for _, analysis in listed}


def test_analysis_takes_turns_only_on_many_rings_in_double_precision_on_hopper():
    def warps(card="H100", pairs=4096, single=False):
        config = configure(Sizes(4096, 4096, pairs, 1, single), CARDS[card])
        return config.analysis.warps, config.analysis_of_few.warps

    assert warps() == (8, 4)
    assert warps(pairs=512) == warps(single=True) == warps("A100") == (4, 4)


def test_only_a_moderate_batch_of_large_maps_takes_smaller_groups():
    def group_size(L, channels):
        return configure(Sizes(L, L, L // 2, channels), CARDS["H100"]).group_size

    assert [group_size(720, channels) for channels in (1, 8, 64, 400)] == [8, 8, 4, 8]
    assert group_size(4096, 64) == 8


def test_a_batch_needs_fewer_slabs_and_narrower_sweeps():
    one, many = (configure(Sizes(512, 512, 512, channels), CARDS["H100"]) for channels in (1, 64))
    assert one.slabs > many.slabs == 1
    assert one.sweep_threads > many.sweep_threads


@pytest.mark.parametrize(("card", "nside", "in_parts"), [("T4", 4096, True), ("H100", 2048, False)])
def test_convolutions_that_exceed_shared_memory_run_in_parts(card, nside, in_parts):
    problem, cells = make_problem(16, 0, nside, "healpix", reality=True), CARDS[card].shared_bytes // 16
    lines = ring_lines(problem, PairTable(problem, problem.grid.rings))
    pieces = PieceTable(lines, cells).pieces
    assert cells_of(pieces).max() <= cells
    assert (field(pieces, "parts").max() > 1) == in_parts
    assert (field(pieces, "rows") * field(pieces, "bins")).sum() == lines[:, 0].sum()


@each_card
def test_the_number_of_launches_does_not_grow_with_the_rings(card):
    with emulated(card, run=False) as device:
        numbasht.Plan(64, 0, 300, "healpix", "cuda", reality=True).inverse(np.zeros((64, 127)))
    assert len(device.bound) <= 12


def test_a_config_moves_between_plans_but_not_between_backends_or_to_a_lesser_card():
    with emulated("H100", run=False):
        config = numbasht.Plan(4096, 0, 8, "healpix", "cuda").config
        assert numbasht.Plan(8, method="cuda", config=config).config == config
        with pytest.raises(ValueError, match="config must come from a plan on the GPU"):
            numbasht.Plan(8, method="cuda", config=numbasht.Plan(8, method="cpu").config)
    with emulated("T4", run=False), pytest.raises(ValueError, match=r"compute capability 7\.5 lacks"):
        numbasht.Plan(8, method="cuda", config=config)
    with pytest.raises(TypeError, match="config must be another plan's config"):
        numbasht.Plan(8, method="cpu", config={"slabs": 2})


@pytest.mark.parametrize(
    "shape",
    [(8, 24), (3, 16), (0, 0), (16, 32), (-4, -16), (4.0, 16), (4, "16"), (None, 16), ([4], 16)],
    ids=str,
)
def test_a_cpu_config_that_the_kernels_cannot_run_is_refused(shape):
    with pytest.raises(ValueError, match="config must have 2, 4 or 8 lanes and 16 or 32 registers"):
        numbasht.Plan(8, method="cpu", config=CpuConfig(*shape))


UNFIT = {
    "tile_product": ["wgmma", None, ["shuffle"]],
    "half_product": ["m16n8k4", None],
    "group_size": [0, 3, 16, 8.0, True],
    "synthesis": [
        (32, 2, 6),
        *(Blocks(pairs, 2, 6) for pairs in (0, 8, 24, 1 << 20, 32.0)),
        *(Blocks(32, warps, 1) for warps in (0, 33)),
        *(Blocks(32, 2, resident) for resident in (0, 99)),
        *(Blocks(32, 2, 1, column_sets) for column_sets in (0, 3)),
        Blocks(32, 1, 1, column_sets=2),
    ],
    "analysis": [
        None,
        Blocks(0, 4, 2),
        Blocks(30, 4, 2),
        Blocks(32, 0, 2),
        Blocks(32, 9, 1),
        Blocks(32, 4, -1),
        Blocks(32, 4, 2, column_sets=2),
    ],
    "analysis_of_few": [None, Blocks(30, 4, 2), Blocks(32, 9, 1), Blocks(32, 4, 2, column_sets=2)],
    "slabs": [0, -1, 1.5],
    "sweep_threads": [0, 16, 96, -32],
    "fft_cells": [0, FEWEST_CELLS - 1, None, "8"],
    "fft_threads": [0, 64, 200, 2048],
    "dense_rings": [-1, 10**6],
}


@pytest.mark.parametrize("name", [field.name for field in dataclasses.fields(CudaConfig)])
def test_a_cuda_config_that_the_kernels_cannot_run_is_refused(name):
    with emulated(run=False) as device:
        config = numbasht.Plan(8, method="cuda").config
        for value in UNFIT[name]:
            with pytest.raises(ValueError, match=rf"config\.{name}\S* must be"):
                numbasht.Plan(8, method="cuda", config=dataclasses.replace(config, **{name: value}))
    assert device.bound == []


@pytest.mark.parametrize(
    "changes",
    [
        {"synthesis": Blocks(64, 3, 1), "analysis": Blocks(4, 8, 4), "sweep_threads": 32, "fft_threads": 128},
        {"synthesis": Blocks(16, 1, 32), "analysis": Blocks(12, 3, 8), "fft_threads": 1024},
        {"slabs": 999, "fft_cells": FEWEST_CELLS, "analysis": Blocks(8, 1, 32)},
    ],
    ids=["odd", "tight", "split"],
)
@pytest.mark.parametrize("any_method", ["emulated", GPU], indirect=True)
def test_configs_at_the_edge_of_what_is_allowed(any_method, rng, changes):
    config = dataclasses.replace(numbasht.Plan(7, 0, 3, "healpix", any_method).config, **changes)
    plan = numbasht.Plan(7, 0, 3, "healpix", any_method, reality=True, config=config)
    flm = random_flm(rng, 7, real=True)
    f = references.inverse(flm, 0, "healpix", (108,)).real
    assert error(plan.inverse(flm), f) < 1e-13
    assert error(plan.inverse_adjoint(f), references.adjoint(f, 7, 0, "healpix")) < 1e-13


@pytest.fixture
def timed(monkeypatch, tmp_path):
    """An emulated card on which groups of 4 and 8 slabs are each a tenth faster. Lists what was timed."""
    configs = []

    def seconds(problem, device, batch, config):
        configs.append(config)
        return 0.9 ** ((config.group_size == 4) + (config.slabs == 8))

    monkeypatch.setenv("NUMBASHT_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(tuning, "seconds", seconds)
    with emulated(run=False):
        yield configs


def test_the_winner_is_remembered_for_that_problem_alone(timed, capsys):
    planned = numbasht.Plan(32, method="cuda").config
    tuned = numbasht.Plan(32, method="cuda", tune=True).config
    assert tuned == dataclasses.replace(planned, group_size=4, slabs=8)
    assert "tuning [###" in capsys.readouterr().err
    timed.clear()
    assert (
        numbasht.Plan(32, method="cuda", tune=True).config == numbasht.Plan(32, method="cuda").config == tuned
    )
    assert timed == []
    assert numbasht.Plan(33, method="cuda").config.group_size == 8


@pytest.mark.parametrize("fault", ["truncated", "another release", "another format", "other fields"])
def test_a_stale_or_damaged_record_is_ignored(timed, tmp_path, monkeypatch, fault):
    problem, device = make_problem(32), devices.open_device(None)
    numbasht.Plan(32, method="cuda", tune=True)
    assert tuning.remembered(problem, device, 1).group_size == 4
    (record,) = tmp_path.iterdir()
    stored = json.loads(disk_cache.read("cuda", tuning._key(problem, device, 1)))
    if fault == "truncated":
        record.write_bytes(record.read_bytes()[:-5])
    elif fault == "another release":
        monkeypatch.setattr(tuning, "__version__", "99")
    else:
        changed = {"format": 2} if fault == "another format" else {"config": stored["config"] | {"new": 1}}
        disk_cache.write("cuda", tuning._key(problem, device, 1), json.dumps(stored | changed).encode())
    assert tuning.remembered(problem, device, 1) is None


def test_the_tune_command_serves_later_plans(timed, capsys):
    assert main(["tune", "16", "--nside", "8", "--reality", "--batch", "3"]) == 0
    assert "group_size=4" in capsys.readouterr().out
    assert numbasht.Plan(16, 0, 8, "healpix", "cuda", reality=True, batch=3).config.group_size == 4


def test_each_precision_is_tuned_on_its_own(timed):
    assert main(["tune", "16", "--nside", "8", "--precision", "single"]) == 0
    device = devices.open_device(None)
    problems = (make_problem(16, 0, 8, "healpix", precision=each) for each in ("single", "double"))
    single, double = (tuning.remembered(problem, device, 1) for problem in problems)
    assert double is None and numbasht.Plan(16, 0, 8, "healpix", "cuda", precision="single").config == single


def test_the_cpu_has_nothing_to_tune():
    assert numbasht.Plan(8, method="cpu", tune=True).config == numbasht.Plan(8, method="cpu").config


@pytest.mark.gpu
def test_every_candidate_and_the_tuned_plan_give_the_same_transform(rng, monkeypatch):
    monkeypatch.setattr(tuning, "_key", lambda *arguments: ("a test's record", rng.random()))
    flm = random_flm(rng, 300, 2, batch=(3,))
    expected = np.array([references.inverse(one, 2, "mwss", (301, 600)) for one in flm])
    tuned = numbasht.Plan(300, 2, sampling="mwss", method="cuda", tune=True).config
    for name, values in candidates(selection.limits_of(devices.open_device(None))).items():
        for config in [tuned] + [dataclasses.replace(tuned, **{name: value}) for value in values]:
            plan = numbasht.Plan(300, 2, sampling="mwss", method="cuda", config=config)
            assert error(plan.inverse(flm), expected) < 1e-12
            assert error(plan.forward(expected), flm) < 1e-12


@pytest.mark.parametrize("registers", [(4, 16), (2, 32)], ids=["AVX2", "NEON"])
def test_the_vector_shapes_of_other_processors(rng, registers):
    """LLVM fits any shape to this host, so their logic can be checked here."""
    plan = numbasht.Plan(110, 1, 30, "healpix", "cpu", config=CpuConfig(*registers))
    flm = random_flm(rng, 110, 1)
    f = references.inverse(flm, 1, "healpix", (10800,))
    assert error(plan.inverse(flm), f) < 1e-13
    assert error(plan.inverse_adjoint(f), references.adjoint(f, 110, 1, "healpix")) < 1e-13
