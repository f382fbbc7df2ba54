"""Tests on four devices. JAX fixes their number when it starts, so `test_jax.py` runs this file apart."""

import re
from contextlib import nullcontext
from functools import partial
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import numbasht
import numbasht.healpy as hp
from tests.frameworks.test_jax import REAL, double_precision_on_the_cpu, forward, inverse, power  # noqa: F401
from tests.helpers import wigner_matrices
from tests.helpers.jacobians import UNSEEN, dense_gradient
from tests.helpers.references import error, noise, random_flm

ANGLES = np.array([0.3, 1.1, -2.0])
recent = pytest.mark.skipif(not hasattr(jax, "set_mesh"), reason="this JAX fails at the gradient of x.real")


@pytest.fixture(
    params=[AxisType.Auto, pytest.param(AxisType.Explicit, marks=recent)], ids=["auto", "explicit"]
)
def kind(request):
    return request.param


def mesh_of(kind, **sizes):
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), axis_types=(kind,) * len(sizes))


def entered(mesh):
    return (getattr(jax.sharding, "use_mesh", None) or jax.set_mesh)(mesh)


@pytest.fixture
def mesh(kind):
    mesh = mesh_of(kind, x=4)
    with entered(mesh) if kind == AxisType.Explicit else nullcontext():
        yield mesh


def put(mesh, values, *spec):
    return jax.device_put(values, NamedSharding(mesh, P(*spec)))


def without_gathers(function, *arrays):
    compiled = jax.jit(function).lower(*arrays).compile()
    assert not re.findall("all-gather|all-to-all|collective-permute", compiled.as_text())
    return jax.block_until_ready(compiled(*arrays))


def power_gradient(function, x):
    return dense_gradient(function, x, 2 * function(x)).conj()


def rotate(flm, angles):
    return numbasht.rotate_flms(flm, 3, angles)


@pytest.mark.parametrize("how", ["jit", "eager", "vmap"])
def test_each_device_does_its_share(rng, mesh, runs, how):
    expected = forward(f := noise(rng, (8, 48), real=True))
    runs.clear()
    function = jax.vmap(lambda f: forward(f)) if how == "vmap" else lambda f: forward(f)
    flm = (function if how == "eager" else partial(without_gathers, function))(put(mesh, f, "x"))
    assert error(np.asarray(flm), expected) < 1e-14
    assert runs == [(2, (48,))] * 4 and flm.sharding.shard_shape(flm.shape) == (2, 4, 7)


def test_so_does_the_gradient(rng, mesh, runs):
    f = noise(rng, (8, 48), real=True)
    gradient = without_gathers(jax.grad(lambda f: power(forward(f))), put(mesh, f, "x"))
    assert sorted(runs) == [(2, (4, 7))] * 4 + [(2, (48,))] * 4
    assert error(np.asarray(gradient), np.array([power_gradient(forward, each) for each in f])) < 1e-13


def test_polarised_smoothing_is_shared_too(rng, mesh, runs):
    maps = noise(rng, (4, 3, 48), real=True)
    maps[2, 1, 7] = UNSEEN
    smooth = partial(hp.smoothing, fwhm=0.4, lmax=3)
    result = without_gathers(lambda maps: smooth(maps), put(mesh, maps, "x"))
    assert [count for count, _ in runs] == [1] * 16
    np.testing.assert_allclose(result, smooth(maps), rtol=1e-13, atol=1e-14)


@pytest.mark.parametrize("spec", [(None, "x"), ("x", None)], ids=["pixels", "batch"])
@pytest.mark.parametrize("wrap", [jax.jit, lambda function: function], ids=["jit", "eager"])
def test_the_gradient_is_sharded_as_its_argument(rng, kind, mesh, spec, wrap):
    f = noise(rng, (4, 48), real=True)
    gradient = wrap(jax.grad(lambda f: power(forward(f))))(sharded := put(mesh, f, *spec))
    assert error(np.asarray(gradient), np.array([power_gradient(forward, each) for each in f])) < 1e-13
    assert kind == AxisType.Auto or gradient.sharding.is_equivalent_to(sharded.sharding, 2)


def test_the_transpose_of_smoothing_with_sharded_pixels(rng, mesh):
    f, smooth = noise(rng, 48, real=True), partial(hp.smoothing, fwhm=0.4, lmax=3, pol=False)
    (result,) = jax.jit(lambda f: jax.linear_transpose(smooth, f)(f))(put(mesh, f, "x"))
    assert error(np.asarray(result), dense_gradient(smooth, f, f)) < 1e-13


def test_one_rotation_of_a_sharded_batch(rng, mesh, runs):
    flm, cotangent = noise(rng, (2, 8, 3, 5))
    result = without_gathers(rotate, put(mesh, flm, "x"), ANGLES)
    assert runs == [(2, (3, 5))] * 4
    assert error(np.asarray(result), wigner_matrices.rotated(flm, *ANGLES)) < 1e-14
    slopes = jax.grad(lambda angles, flm, cotangent: (rotate(flm, angles) * cotangent).real.sum())
    found = without_gathers(slopes, ANGLES, put(mesh, flm, "x"), put(mesh, cotangent, "x"))
    assert error(np.asarray(found), np.asarray(slopes(ANGLES, jnp.asarray(flm), cotangent))) < 1e-13


@pytest.mark.parametrize("flm_axis", [0, None])
def test_sharded_rotations(rng, mesh, runs, flm_axis):
    flm, angles = noise(rng, (3, 5) if flm_axis is None else (8, 3, 5)), rng.normal(size=(8, 3))
    given = jnp.asarray(flm) if flm_axis is None else put(mesh, flm, "x")
    result = without_gathers(jax.vmap(rotate, (flm_axis, 0)), given, put(mesh, angles, "x"))
    assert runs == [(2, (3, 5))] * 4
    pairs = zip(np.broadcast_to(flm, (8, 3, 5)), angles, strict=True)
    assert error(np.asarray(result), np.array([wigner_matrices.rotated(a, *b) for a, b in pairs])) < 1e-14


@pytest.mark.parametrize("count", [0, 1, 3, 6])
def test_a_batch_that_does_not_divide(rng, count):
    f, rows = noise(rng, (8, 48), real=True), NamedSharding(mesh := mesh_of(AxisType.Auto, x=4), P("x"))
    f[count:] = np.nan  # the compiler may pad the shares with anything
    flm = jax.jit(lambda f: forward(jax.lax.with_sharding_constraint(f[:count], rows)))(put(mesh, f, "x"))
    np.testing.assert_allclose(flm, forward(f[:count]), rtol=0, atol=1e-14)


@pytest.mark.parametrize(
    ("spec", "share"),
    [(("x", "y"), 2), ((("x", "y"),), 2), ((None, "y"), 4), (("x", None, "y"), 4), ((), 8)],
    ids=str,
)
def test_a_mesh_of_two_axes(rng, kind, runs, spec, share):
    f, mesh = noise(rng, (4, 2, 48), real=True), mesh_of(kind, x=2, y=2)
    flm = np.asarray(jax.jit(lambda f: forward(f))(put(mesh, f, *spec)))
    assert runs == [(share, (48,))] * 4
    assert error(flm, forward(f)) < 1e-14


def test_a_result_whose_pixels_are_to_be_sharded(rng):
    flm, mesh = random_flm(rng, 4, real=True, batch=(4,)), mesh_of(AxisType.Auto, x=2, y=2)
    f = jax.jit(lambda flm: inverse(flm), out_shardings=NamedSharding(mesh, P("x", "y")))(put(mesh, flm, "x"))
    assert error(np.asarray(f), inverse(flm)) < 1e-14


@pytest.mark.parametrize(
    "manual", [{"x", "y"}, pytest.param({"x"}, marks=recent)], ids=["all axes", "one axis"]
)
def test_inside_shard_map(rng, kind, runs, manual):
    f, mesh = noise(rng, (4, 2, 48), real=True), mesh_of(kind, x=2, y=2)
    spec = P("x", "y") if "y" in manual else P("x")
    gradient = jax.grad(lambda f: power(forward(f)))
    with entered(mesh):
        mapped = jax.shard_map(gradient, mesh=mesh, in_specs=spec, out_specs=spec, axis_names=manual)
        result = np.asarray(jax.jit(mapped)(put(mesh, f, "x", "y"))).reshape(8, 48)
    assert len(runs) == 8 and max(count for count, _ in runs) <= 8 // 2 ** len(manual)
    assert error(result, np.array([power_gradient(forward, each) for each in f.reshape(8, 48)])) < 1e-13


def test_one_field_and_an_angle_for_each_device_inside_shard_map(rng, mesh):
    flm, angles, cotangents = noise(rng, (3, 5)), rng.normal(size=(4, 3)), noise(rng, (4, 3, 5))

    def loss(flm, angles, cotangents):
        return jax.lax.psum((rotate(flm, angles[0]) * cotangents[0].conj()).real.sum(), "x")

    total = jax.shard_map(loss, mesh=mesh, in_specs=(P(), P("x"), P("x")), out_specs=P())
    gradient = jax.jit(jax.grad(total))(flm, put(mesh, angles, "x"), put(mesh, cotangents, "x"))
    pairs = zip(angles, cotangents, strict=True)
    expected = sum(dense_gradient(partial(rotate, angles=own), flm, cotangent) for own, cotangent in pairs)
    assert error(np.conj(gradient), expected) < 1e-13


def test_a_program_for_gpus_is_marked_alike(mesh):
    traced = jax.jit(lambda f: forward(f)).trace(put(mesh, np.zeros((4, 48)), "x"))
    with mock.patch("numbasht._devices.cuda.devices.why_not", lambda: None):
        program = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert re.search(r"gpu_callback.*num_batch_dims.*sdy\.sharding_rule", program)


def test_other_callbacks_stay_whole(mesh):
    from jax.experimental.buffer_callback import buffer_callback

    def reverse(_context, out, values):
        np.asarray(out)[...] = np.asarray(values)[::-1]

    f = put(mesh, np.arange(4 * 48.0).reshape(4, 48), "x")
    _, result = jax.jit(lambda f: (forward(f), buffer_callback(reverse, f)(f)))(f)
    np.testing.assert_array_equal(result, np.asarray(f)[::-1])


@pytest.mark.parametrize(("spec", "share"), [(("x",), 1), ((None, "x"), 4), ((), 4)], ids=str)
def test_solve_gathers_and_spreads(rng, mesh, spec, share):
    flm = random_flm(rng, 4, real=True, batch=(4,))
    solution = numbasht.Plan(**REAL, method="cpu").solve(put(mesh, inverse(flm), *spec), tol=1e-13)
    assert error(np.asarray(solution.flm), flm) < 1e-12
    assert [each.data.shape for each in solution.flm.addressable_shards] == [(share, 4, 7)] * 4
