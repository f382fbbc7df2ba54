"""Programs saved by `torch.export`, and the tokens that they hold."""

import base64
import io
import json
import pickle
from pathlib import Path

import numpy as np
import pytest

import numbasht
import numbasht.healpy as hp
from numbasht._runtime.call import from_token
from tests.helpers import wigner_matrices
from tests.helpers.emulator import emulated
from tests.helpers.references import error, noise
from tests.helpers.scripts import run_script
from tests.stored import test_pickles
from tests.stored.test_pickles import FORMAT_1

torch = pytest.importorskip("torch")
pytest.importorskip("numbasht.torch")

HEALPIX, ANGLES = {"nside": 2, "sampling": "healpix"}, (0.3, 1.1, -2.0)
FORMAT_2 = json.loads(Path(__file__).with_name("format_2.json").read_text())


def through_a_plan(f):
    plan = numbasht.Plan(4, 0, 2, "healpix", "cpu", True)
    return plan.forward_adjoint(plan.inverse_adjoint(f), iter=1)


def through_a_packed_plan(alm):
    options = {"shape": (6, 9), "layout": "packed", "mmax": 2, "L_lower": 3, "dtype": "f4"}
    return numbasht.Plan(4, 2, sampling="cc", method="cpu", **options).inverse(alm)


def rotated(alm):
    hp.rotate_alm(copy := alm + 0, *ANGLES)
    return copy


# What was exported, the shape of its input, and whether that is real.
CASES = {
    "forward": (lambda f: numbasht.forward(f, 4, **HEALPIX, reality=True, iter=2, nest=True), (3, 48), True),
    "inverse": (lambda flm: numbasht.inverse(flm, 4, -1, L_lower=2), (4, 7), False),
    "plan": (through_a_plan, (48,), True),
    "packed plan": (through_a_packed_plan, (2, 9), False),
    "wigner": (lambda f: numbasht.wigner.forward(f, 4, 2, sampling="gl", reality=True), (3, 4, 7), True),
    "rotation": (lambda flm: numbasht.rotate_flms(flm, 4, ANGLES), (4, 7), False),
    "rotate_alm": (rotated, (10,), False),
    "map2alm": (lambda f: hp.map2alm(f, 3, use_weights=True), (3, 48), True),
}


def exported(function, x):
    module = type("Exported", (torch.nn.Module,), {"forward": lambda self, x: function(x)})
    return torch.export.export(module(), (x,))


def value_and_gradient(function, x):
    result = function(leaf := torch.tensor(x, requires_grad=True))
    (result * torch.arange(result.shape[-1])).sin().abs().sum().backward()
    return result.numpy(force=True), leaf.grad.numpy(force=True)


@pytest.mark.parametrize("name", CASES)
def test_graphs_of_format_1_give_the_same_values_and_gradients(rng, name):
    (function, shape, real), code = CASES[name], {"torch": torch, "device": torch.device}
    exec(FORMAT_1["graphs"][name], code)
    x = noise(rng, shape, real)
    stored = value_and_gradient(lambda x: code["forward"](None, x)[0], x)
    for old, new in zip(stored, value_and_gradient(function, x), strict=True):
        assert old.dtype == new.dtype and error(old, new) < 1e-15


def test_a_file_of_format_1_loads_in_a_new_process(rng, tmp_path):
    script = """
        import sys, numpy as np, torch
        import numbasht.torch
        rotate = torch.export.load("tests/stored/format_1_rotation.pt2").module()
        flm, angles = torch.tensor(np.load(sys.argv[1])), torch.tensor([0.3, 1.1, -2.0], dtype=float)
        np.save(sys.argv[1], rotate(flm, angles))
    """
    if torch.__version__ < "2.13":
        pytest.skip("PyTorch 2.13 wrote the file")
    np.save(path := tmp_path / "flm.npy", flm := noise(rng, (4, 7)))
    run_script(script, str(path))
    assert error(np.load(path), wigner_matrices.rotated(flm, *ANGLES)) < 1e-14


def test_a_file_of_format_2_gives_what_it_gave():
    """It holds a spectrum of filtered coefficients, a layer, and a synthesis at points."""
    if torch.__version__ < "2.13":
        pytest.skip("PyTorch 2.13 wrote the file")
    program = torch.export.load(Path(__file__).with_name("format_2_program.pt2")).module()
    sky, field = torch.arange(48.0).double().sin(), torch.arange(32.0).double().square().cos().reshape(4, 8)
    expected = test_pickles.loaded(test_pickles.FORMAT_2["results of the program"])
    for new, old in zip(program(sky, field), expected, strict=True):
        assert error(new.numpy(), np.array(old)) < 1e-14


def test_a_token_of_format_1_from_a_plan_on_a_gpu(rng):
    f = noise(rng, 48, real=True)
    with emulated() as device:
        flm = torch.ops.numbasht.apply(torch.tensor(f), FORMAT_1["token of a plan on a GPU"])
    assert device.bound and error(flm.numpy(), numbasht.forward(f, 4, **HEALPIX, method="cpu")) < 1e-14


def test_a_pickle_that_names_anything_else_is_refused():
    with pytest.raises(ValueError, match=r"cannot name builtins\.print"):
        torch.ops.numbasht.apply(torch.ones(48), base64.b64encode(pickle.dumps(print)).decode())


@pytest.mark.parametrize("name", CASES)
def test_what_is_saved_now_is_format_2_and_loads(rng, name):
    function, shape, real = CASES[name]
    program = exported(function, x := torch.tensor(noise(rng, shape, real)))
    tokens = [json.loads(node.args[0]) for node in program.graph.nodes if "numbasht" in str(node.target)]
    assert [fields | {"config": None} for fields in tokens] == FORMAT_2[name]
    torch.export.save(program, file := io.BytesIO())
    assert torch.equal(torch.export.load(file).module()(x), function(x))


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        ({"format": 3}, ValueError, "got format 3, so upgrade"),
        ({"operator": "eval"}, ValueError, "operator must be one of"),
        ({"mmax": 4}, ValueError, "mmax must be at most 3"),
        ({"nside": 3}, ValueError, "nside a power of 2"),
        ({"colour": 1}, TypeError, "colour"),
    ],
)
def test_a_token_is_checked_as_a_callers_arguments_are(change, kind, message):
    with pytest.raises(kind, match=message):
        from_token(json.dumps(FORMAT_2["forward"][0] | change))


def test_the_name_of_an_unknown_config_is_ignored(rng):
    f, token = (
        noise(rng, (3, 48), real=True),
        json.dumps(FORMAT_2["forward"][0] | {"config": "of another card"}),
    )
    np.testing.assert_array_equal(
        torch.ops.numbasht.transform(token, torch.tensor(f)), CASES["forward"][0](f)
    )
