"""Each kind of array that JAX can produce is read rightly, or refused before any kernel runs."""

import numpy as np
import pytest

import numbasht
from tests.frameworks.test_jax import REAL, device, double_precision_on_the_cpu, jax, jnp, traces  # noqa: F401
from tests.helpers.references import error

pytestmark = traces
BITS = np.random.default_rng(0).integers(0, 2, (3, 48))  # which every dtype can hold


@pytest.fixture(params=["forward", "jit", "solve"])
def transform(request, method, device):  # noqa: F811
    plan = numbasht.Plan(**REAL, method=method)
    if request.param == "solve":
        return lambda f: plan.solve(f, tol=1e-13).flm
    return jax.jit(lambda f: plan.forward(f)) if request.param == "jit" else plan.forward


def check(transform, array, values=BITS, dtype="complex128"):
    flm = transform(array)
    assert isinstance(flm, jax.Array) and flm.dtype == dtype and not flm.weak_type
    assert error(np.asarray(flm), np.asarray(transform(values.astype(float)))) < 50 * np.finfo(dtype).eps


@pytest.mark.parametrize("x64", [True, False])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "int4", "bool"])
def test_narrow_dtypes(transform, dtype, x64):
    jax.config.update("jax_enable_x64", x64)
    check(transform, jnp.asarray(BITS).astype(dtype), dtype="complex128" if x64 else "complex64")


def test_a_weak_type(transform):
    array = jnp.where(BITS, 1.0, 0.0)
    assert array.weak_type
    check(transform, array)


def test_a_double_made_before_64_bit_mode_was_turned_off(transform):
    array = jnp.asarray(BITS, float)
    jax.config.update("jax_enable_x64", False)
    check(transform, array, dtype="complex64")


def test_axes_in_another_order_in_memory(transform, device):  # noqa: F811
    from jax.experimental import layout

    order = getattr(layout, "DeviceLocalLayout", layout.Layout)(major_to_minor=(1, 0))
    placed = getattr(layout, "Format", layout.Layout)(order, jax.sharding.SingleDeviceSharding(device))
    check(transform, jax.device_put(jnp.asarray(BITS, float), placed))


def test_pinned_host_memory(transform, device):  # noqa: F811
    if "pinned_host" not in [memory.kind for memory in device.addressable_memories()]:
        pytest.skip("this JAX has no pinned memory for this device")
    pinned = jax.sharding.SingleDeviceSharding(device, memory_kind="pinned_host")
    check(transform, jax.device_put(BITS.astype(float), pinned))


@pytest.mark.parametrize("batch", [(0,), (2, 0)])
def test_no_maps(transform, batch):
    assert transform(jnp.zeros((*batch, 48))).shape == (*batch, 4, 7)


def test_a_donated_array(method, device, runs):  # noqa: F811
    plan, array = numbasht.Plan(**REAL, method=method), jnp.asarray(BITS, float) + 0
    result = jax.jit(lambda f: plan.inverse(plan.forward(f)), donate_argnums=0)(array)
    assert error(np.asarray(result), plan.inverse(plan.forward(BITS))) < 1e-14 and array.is_deleted()
    runs.clear()
    for function in plan.forward, plan.solve:
        with pytest.raises((RuntimeError, ValueError), match="deleted"):  # JAX's own words
            function(array)
    assert not runs


def sparse():
    from jax.experimental.sparse import BCOO

    return BCOO.fromdense(np.ones(1))


@pytest.mark.parametrize(
    "make",
    [lambda: np.zeros(48, jax.dtypes.float0), lambda: jax.random.split(jax.random.key(0), 48), sparse],
    ids=["float0", "keys", "sparse"],
)
def test_what_holds_no_plain_numbers(transform, runs, make):
    with pytest.raises(TypeError, match=r"^f must"):
        transform(make())
    assert not runs


@pytest.mark.skipif(not hasattr(jax, "new_ref"), reason="JAX is too old")
def test_a_reference_must_be_read_first(transform, runs):
    reference = jax.new_ref(jnp.asarray(BITS, float))
    with pytest.raises(TypeError, match=r"^f must"):
        transform(reference)
    assert not runs
    check(transform, reference[...])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float8_e4m3fn"])
def test_a_narrow_gradient_is_the_double_one_rounded(device, dtype):  # noqa: F811
    gradient = jax.jit(jax.grad(lambda f: (abs(numbasht.forward(f, **REAL)) ** 2).sum()))
    found, expected = gradient(jnp.asarray(BITS, dtype)), np.asarray(gradient(BITS.astype(float)))
    assert found.dtype == dtype
    assert error(np.asarray(found).astype(float), expected) < float(jnp.finfo(dtype).eps) / 2


def test_integers_have_no_derivative_but_their_angles_do(device):  # noqa: F811
    def loss(flm, angle):
        return numbasht.rotate_flms(flm, 2, (0, angle, 0)).real.sum()

    flm = jnp.array([[0, 0, 0], [0, 1, 0]])
    nothing, slope = jax.grad(loss, (0, 1), allow_int=True)(flm, 0.3)
    assert nothing.dtype == jax.dtypes.float0
    np.testing.assert_allclose(slope, -np.sin(0.3), rtol=1e-14)
