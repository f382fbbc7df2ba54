"""Pickles of plans, solutions and functions, and a plan's repr."""

import base64
import copy
import json
import pickle
import pickletools
import pkgutil
from pathlib import Path

import numpy as np
import pytest

import numbasht
from tests.helpers import references
from tests.helpers.references import error, random_alm, random_flm

# Users keep pickles in files, so every release must load these. Add to them; never change them.
STORED_PACKED_PLAN = (
    "gASVvgAAAAAAAACMCWZ1bmN0b29sc5SMB3BhcnRpYWyUk5SMCG51bWJhc2h0lIwEUGxhbpSTlIWUUpQoaAUpfZQojAdMX2xvd2Vy"
    "lEsDjARuZXN0lImMBXNoYXBllEsJSw6GlIwGbGF5b3V0lIwGcGFja2VklIwEbW1heJRLBIwFZHR5cGWUjAdmbG9hdDMylIwGZGV2"
    "aWNllE6MBWJhdGNolEsCjAR0dW5llIl1TnSUYihLBksCTowCY2OUjANjcHWUiXSUUpQu"
)
STORED_SOLUTION = (
    "gASVWgAAAAAAAACMCG51bWJhc2h0lIwIU29sdXRpb26Uk5QoXZSMCGJ1aWx0aW5zlIwHY29tcGxleJSTlEcAAAAAAAAAAEc/8AAA"
    "AAAAAIaUUpRhRz/gAAAAAAAASweIdJSBlC4="
)


FORMAT_1 = json.loads(Path(__file__).with_name("format_1.json").read_text())
FORMAT_2 = json.loads(Path(__file__).with_name("format_2_pickles.json").read_text())


def loaded(text):
    return pickle.loads(base64.b64decode(text))


# These three are commands, and nobody's data.
COMMANDS = "clear_cache", "show_config", "set_num_threads"
FUNCTIONS = {name: text for name, text in FORMAT_1["functions"].items() if not name.endswith(COMMANDS)}


@pytest.mark.parametrize(("name", "text"), FUNCTIONS.items(), ids=FUNCTIONS)
def test_every_public_function_of_format_1_loads(name, text):
    assert loaded(text) is pkgutil.resolve_name(name) is pickle.loads(pickle.dumps(loaded(text)))


@pytest.mark.parametrize(("name", "text"), FORMAT_2["functions"].items(), ids=FORMAT_2["functions"])
def test_every_public_function_of_format_2_loads(name, text):
    assert loaded(text) is pkgutil.resolve_name(name) is pickle.loads(pickle.dumps(loaded(text)))


USES = {
    "plan at points": lambda plan, values: plan.inverse_adjoint(values),
    "plan": lambda plan, f: plan.forward(f),
    "key": lambda key, cl: numbasht.healpy.synalm(cl, rng=key),
    "partial": lambda function, f: function(f),
    "rotator": lambda rotator, alm: rotator.rotate_alm(alm),
    "layer": lambda layer, x: layer(pytest.importorskip("torch").tensor(x)).numpy(),
}


@pytest.mark.parametrize(("name", "case"), FORMAT_2["objects"].items(), ids=FORMAT_2["objects"])
def test_an_object_of_format_2_gives_what_it_gave(name, case):
    kind = next(kind for kind in USES if name.startswith(kind))
    if needed := {"rotator": "healpy", "layer": "torch"}.get(kind):
        pytest.importorskip(needed)
    result = USES[kind](loaded(case["pickle"]), np.array(loaded(case["input"])))
    assert error(result, np.array(loaded(case["result"]))) < (1e-6 if "single" in name else 1e-14)


def test_a_solution_of_format_2_loads():
    solution = loaded(FORMAT_2["solution"])
    assert type(solution) is numbasht.Solution
    assert solution.converged and abs(solution.flm[0] - np.sqrt(4 * np.pi)) < 1e-9


def test_a_partial_a_method_and_a_solution_of_format_1_load(rng):
    f, solution = rng.normal(size=48), loaded(FORMAT_1["solution"])
    expected = references.adjoint(f, 4, 0, "healpix") * np.pi / 12
    assert max(error(loaded(FORMAT_1[name])(f), expected) for name in ("partial", "method")) < 1e-14
    assert solution.converged and abs(solution.flm[0, 3] - np.sqrt(4 * np.pi)) < 1e-9


def test_stored_pickles_load(rng):
    plan, alm = pickle.loads(base64.b64decode(STORED_PACKED_PLAN)), random_alm(rng, 6, 2, mmax=4)
    maps = plan.inverse(alm)
    assert (plan.backend, maps.dtype) == ("cpu", np.float32)
    alm[:, references.degrees_and_orders(6, 4)[0] < 3] = 0
    assert error(maps, references.ducc_synthesis(alm, 6, 2, "cc", (9, 14), 4)) < 1e-7
    solution = pickle.loads(base64.b64decode(STORED_SOLUTION))
    assert type(solution) is numbasht.Solution
    assert (solution.flm, solution.residual, solution.iterations, solution.converged) == ([1j], 0.5, 7, True)


@pytest.mark.parametrize("duplicate", [lambda plan: pickle.loads(pickle.dumps(plan)), copy.deepcopy])
def test_a_copy_gives_the_same_bits(method, rng, duplicate):
    plan = numbasht.Plan(np.int64(9), -1, 4, "HEALPix", method, nest=True, L_lower=2, batch=3, dtype="f4")
    flm = random_flm(rng, 9, batch=(3,))
    f, twin = plan.inverse(flm), duplicate(plan)
    assert (twin.backend, twin.config, twin.nbytes) == (plan.backend, plan.config, 0)
    del plan
    np.testing.assert_array_equal(twin.inverse(flm), f, strict=True)


def test_a_pickle_holds_only_public_parameters(method):
    plan = numbasht.Plan(32, method=method, config=numbasht.Plan(32, method=method).config)
    plan.inverse(np.ones((32, 63)))
    stored = pickle.dumps(plan)
    words = [word for _, word, _ in pickletools.genops(stored) if isinstance(word, str)]
    assert len(stored) < 400 and [word for word in words if "numbasht" in word] == ["numbasht"]


def test_repr_shows_grid_backend_configuration_and_memory(method):
    plan = numbasht.Plan(128, 2, 64, "healpix", method)
    plan.inverse(np.ones((128, 255)))
    assert plan.nbytes > 1e6
    for part in "L=128", "spin=2", "healpix nside=64", f"on {method}", f"{plan.nbytes / 1e6:.1f} MB":
        assert part in repr(plan)
    assert str(plan.config) in repr(plan)
    assert "gl shape=(4, 7)" in repr(numbasht.Plan(4, sampling="gl", method=method))
