import gc
import os
import subprocess
import sys
import weakref
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import numbasht
from numbasht._runtime import plans
from tests.helpers import references
from tests.helpers.emulator import emulated
from tests.helpers.jacobians import (
    HEALPIX,
    METHODS,
    PLANS,
    UNSEEN,
    bound,
    dense_gradient,
    noise_like,
    random_input,
)
from tests.helpers.references import error, noise

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # other libraries' tests share the GPU
jax = pytest.importorskip("jax")
jnp = pytest.importorskip("jax.numpy")

traces = pytest.mark.skipif(not find_spec("jax.experimental.buffer_callback"), reason="JAX is too old")
REAL = HEALPIX | {"reality": True}
forward, inverse = partial(numbasht.forward, **REAL), partial(numbasht.inverse, **REAL)


@pytest.fixture(autouse=True)
def double_precision_on_the_cpu():
    before = jax.config.jax_enable_x64
    jax.config.update("jax_enable_x64", True)
    with jax.default_device(jax.devices("cpu")[0]):
        yield
    jax.config.update("jax_enable_x64", before)


@pytest.fixture
def device(method, double_precision_on_the_cpu):
    """The JAX device of `method`, which is the default one during the test."""
    try:
        device = jax.devices(method)[0]
    except RuntimeError:
        pytest.skip("this JAX was built without CUDA")
    with jax.default_device(device):
        yield device


def power(array):
    return jnp.sum(array.real**2 + array.imag**2)


def test_a_concrete_array_gives_one_on_its_device(rng, device):
    flm = references.random_flm(rng, 6, spin=2, batch=(2,))
    f = numbasht.inverse(jax.device_put(flm, device), 6, 2, 4, "healpix")
    assert isinstance(f, jax.Array) and f.devices() == {device} and f.dtype == np.complex128
    assert error(np.asarray(f[1]), references.inverse(flm[1], 2, "healpix", (192,))) < 1e-13


@pytest.mark.parametrize(
    ("given", "dtype", "expected"),
    [
        ("float32", None, "complex64"),
        ("float32", "float64", "complex128"),
        ("float64", "float32", "complex64"),
        ("complex128", None, "complex128"),
        ("int32", None, "complex128"),
        ("bfloat16", None, "complex128"),
    ],
)
def test_dtypes(rng, device, given, dtype, expected):
    f = rng.integers(-9, 9, 48)
    flm = forward(jnp.asarray(f, given), dtype=dtype)
    assert flm.dtype == expected
    assert error(np.asarray(flm), forward(f, method="cpu")) < 10 * np.finfo(expected).eps


def test_an_empty_batch(device):
    assert forward(jnp.zeros((0, 48))).shape == (0, 4, 7)


def test_solve(rng, method, device):
    flm = references.random_flm(rng, 4, real=True, batch=(2,))
    solution = numbasht.Plan(**REAL, method=method).solve(inverse(jnp.asarray(flm)), tol=1e-13)
    assert isinstance(solution.flm, jax.Array) and solution.flm.devices() == {device}
    assert solution.converged.all() and error(np.asarray(solution.flm), flm) < 1e-12


def test_without_buffer_callback_only_concrete_arrays_work(rng, device):
    f = noise(rng, (2, 48), real=True)
    with mock.patch("numbasht._frameworks.jax.buffer_callback", None):
        flm = forward(jnp.asarray(f))
        with pytest.raises(RuntimeError, match=r"JAX 0\.6\.1.*concrete arrays only"):
            jax.jit(lambda f: forward(f))(f)
    assert flm.devices() == {device}
    assert error(np.asarray(flm), forward(f, method="cpu")) < 1e-13


@traces
@pytest.mark.parametrize("options", PLANS)
def test_gradients_equal_the_dense_matrix(rng, options, method, device):
    plan, on_host = numbasht.Plan(**options, method=method), numbasht.Plan(**options, method="cpu")
    inputs = {name: random_input(rng, options, name) for name in METHODS}
    values = {name: bound(on_host, name)(x) for name, x in inputs.items()}
    cotangents = {name: noise_like(rng, value) for name, value in values.items()}

    def loss(inputs):
        results = {name: bound(plan, name)(x) for name, x in inputs.items()}
        return sum(jnp.vdot(cotangents[name], results[name]).real for name in METHODS), results

    gradients, results = jax.jit(jax.grad(loss, has_aux=True))(inputs)
    for name in METHODS:
        expected = dense_gradient(bound(on_host, name), inputs[name], cotangents[name])
        assert error(np.asarray(results[name]), values[name]) < 1e-13, name
        assert error(np.asarray(gradients[name]), expected.conj()) < 1e-13, name


@traces
@pytest.mark.parametrize("options", [PLANS[0], PLANS[2]])
def test_check_grads_to_second_order(rng, options, method, device):
    from jax.test_util import check_grads

    plan = numbasht.Plan(**options, method=method)
    f = jnp.asarray(random_input(rng, options, "forward"))
    check_grads(jax.jit(lambda f: plan.inverse(plan.forward(f, iter=1) ** 2)), (f,), order=2)


@traces
@pytest.mark.parametrize(
    "options",
    [
        {"sampling": "healpix", "nside": 2, "reality": True},
        {"sampling": "mw", "reality": True},
        {"sampling": "gl"},
    ],
    ids=lambda options: options["sampling"],
)
def test_gradients_equal_s2fft(rng, options):
    s2fft = pytest.importorskip("s2fft")
    flm = references.random_flm(rng, 4, real="reality" in options)
    f = noise_like(rng, numbasht.inverse(flm, 4, **options))

    def loss(library, f, flm):
        analysed = library.forward(f, 4, method="jax", **options)
        return power(analysed - 1j - flm[::-1]) + power(library.inverse(flm, 4, method="jax", **options) - 1)

    ours, theirs = (jax.jit(jax.grad(partial(loss, each), (0, 1)))(f, flm) for each in (numbasht, s2fft))
    assert error(np.asarray(ours[0]), np.asarray(theirs[0])) < 1e-13
    assert error(np.asarray(ours[1]), np.asarray(theirs[1])) < 1e-13


@traces
def test_the_hessian_of_the_power_is_the_normal_matrix(rng, device):
    matrix = forward(np.eye(48), method="cpu").reshape(48, -1)
    hessian = jax.jit(jax.hessian(lambda f: power(forward(f))))(noise(rng, 48, real=True))
    assert error(np.asarray(hessian), 2 * (matrix @ matrix.conj().T).real) < 1e-13


@traces
def test_linear_transpose_and_disabled_jit(rng):
    flm, f = noise(rng, (4, 7)), noise(rng, 48, real=True)
    with jax.disable_jit():
        (transposed,) = jax.linear_transpose(lambda flm: inverse(flm), flm)(jnp.asarray(f))
    assert error(np.asarray(transposed), dense_gradient(inverse, flm, f).conj()) < 1e-13


@traces
@pytest.mark.parametrize("x64", [True, False])
def test_single_precision_gradients(rng, device, x64):
    f = noise(rng, 48, real=True).astype(np.float32)
    expected = dense_gradient(partial(forward, method="cpu"), f, 2 * forward(f, method="cpu", dtype=float))
    jax.config.update("jax_enable_x64", x64)
    value, gradient = jax.jit(jax.value_and_grad(lambda f: power(forward(f, dtype="float64"))))(f)
    assert value.dtype == ("float64" if x64 else "float32") and gradient.dtype == "float32"
    assert error(np.asarray(gradient), expected) < 3e-7


@traces
@pytest.mark.parametrize("reality", [True, False])
def test_unseen_pixels_have_no_gradient(rng, device, reality):
    f = noise(rng, 48, real=reality)
    f.real[5] = 0
    gradient = jax.jit(jax.grad(lambda f: power(forward(f, reality=reality, iter=1))))
    expected = np.array(gradient(f))
    expected.real[5], f.real[5] = 0, UNSEEN
    assert error(np.asarray(gradient(f)), expected) < 1e-14


@traces
def test_vmap_is_one_batched_transform(rng, device, runs):
    f = noise(rng, (3, 48, 2), real=True)
    flm = np.asarray(jax.jit(jax.vmap(jax.vmap(lambda f: forward(f), in_axes=1)))(f))
    assert runs == [(3 * 2, (48,))]
    assert error(flm, forward(f.swapaxes(1, 2), method="cpu")) < 1e-13


@traces
def test_the_backward_pass_is_one_transform_whatever_iter(rng, runs):
    jax.jit(jax.grad(lambda f: power(forward(f, iter=5))))(noise(rng, 48, real=True)).block_until_ready()
    assert runs == [(1, (48,)), (1, (4, 7))]


@traces
def test_a_loop_keeps_its_order_with_other_work(rng, device):
    f = expected = noise(rng, 12 * 32**2, real=True)
    size = {"L": 64, "nside": 32}

    def step(f, **options):
        return f + inverse(forward(f, **size, **options), **size, **options) / 2

    for _ in range(6):
        expected = step(expected, method="cpu")
    result = jax.jit(lambda f: jax.lax.fori_loop(0, 6, lambda _, f: step(f), f))(f)
    assert error(np.asarray(result), expected) < 1e-13


@traces
def test_the_traced_program_does_not_grow_with_the_size():
    def lowered(nside):
        loss = jax.grad(lambda f: power(forward(f, L=2 * nside, nside=nside, iter=3)))
        return jax.jit(loss).lower(jax.ShapeDtypeStruct((12 * nside**2,), float)).as_text()

    numbasht.clear_cache()
    small, large = lowered(4), lowered(8192)
    assert small.count("\n") == large.count("\n") and len(large) < 1.2 * len(small)
    assert plans.cached_bytes() == 0


@traces
def test_shard_map(rng, device):
    f, rows = noise(rng, (4, 48), real=True), jax.sharding.PartitionSpec("rows")
    mesh = jax.sharding.Mesh([device], ("rows",))
    gradient = jax.grad(lambda f: power(forward(f)))
    result = jax.jit(jax.shard_map(gradient, mesh=mesh, in_specs=rows, out_specs=rows))(f)
    assert error(np.asarray(result), np.asarray(gradient(f))) < 1e-14


@traces
def test_four_devices():
    tests = Path(__file__).with_name("jax_on_four_devices.py")
    four = {"XLA_FLAGS": "--xla_force_host_platform_device_count=4", "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", tests]
    done = subprocess.run(command, env=os.environ | four, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@traces
def test_one_device_pays_nothing_for_sharding(rng):
    rotate = jax.jit(lambda flm, angles: numbasht.rotate_flms(flm, 3, angles))
    program = rotate.lower(noise(rng, (8, 3, 5)), np.ones(3)).compile().as_text()
    assert "[8,3,5]{2,1,0} custom-call(" in program and "[8,3,5]{2,1,0} select(" not in program
    assert "[8,3,2]" not in program and "num_batch_dims" not in program


@traces
def test_equal_plans_compile_once(method, device, caplog):
    plans, f = [numbasht.Plan(5, nside=3, sampling="healpix", method=method) for _ in range(4)], jnp.ones(108)
    with jax.log_compiles():
        results = [plan.forward(f) for plan in plans]
    assert caplog.text.count("Compiling") == 1
    np.testing.assert_array_equal(results[0], results[3])
    traced = []
    static = jax.jit(lambda plan, f: traced.append(plan) or plan.forward(f), static_argnums=0)
    for plan in *plans, numbasht.Plan(5, nside=3, sampling="healpix", method=method, mmax=3):
        static(plan, f)
    assert len(traced) == 2


@traces
def test_a_plan_uses_its_own_tables_and_its_function_outlives_it(rng):
    plan, f = numbasht.Plan(**REAL, method="cpu"), noise(rng, 48, real=True)
    proxy, before = weakref.proxy(plan), plan.nbytes
    compiled = jax.jit(lambda f: proxy.forward(f))
    numbasht.clear_cache()
    first = np.asarray(compiled(f))
    assert plan.nbytes > before and plans.cached_bytes() == 0
    tables = weakref.ref(plan._tables)
    del plan
    gc.collect()
    assert tables() is None
    np.testing.assert_array_equal(compiled(f), first)


@traces
def test_a_cuda_plan_takes_arrays_on_the_cpu(rng):
    f = noise(rng, 48, real=True)
    expected = jax.grad(lambda f: power(forward(f)))(f).block_until_ready()
    with emulated() as gpu:
        plan = numbasht.Plan(**REAL, method="cuda")
        gradient = np.asarray(jax.jit(jax.grad(lambda f: power(plan.forward(f))))(f))
    assert gpu.bound and error(gradient, np.asarray(expected)) < 1e-13


@traces
def test_errors_come_while_tracing():
    plan, f = numbasht.Plan(**REAL, method="cpu"), jnp.zeros(48)
    with pytest.raises(ValueError, match=r"f must have shape \(\.\.\., 48\).*\(47,\)"):
        jax.jit(plan.forward)(f[1:])
    with pytest.raises(ValueError, match="flm must have shape"):
        jax.vmap(plan.inverse)(jnp.zeros((4, 7)))
    with pytest.raises(TypeError, match="L must be an integer"):
        jax.jit(numbasht.forward)(f, 4)
    with pytest.raises(ValueError, match="weights must broadcast"):
        jax.jit(lambda f: plan.solve(f, weights=f[1:]))(f)
    with pytest.raises(ValueError, match="L must be at most"):
        jax.jit(numbasht.Plan(8, sampling="gl", shape=(4, 15)).forward)(jnp.zeros((4, 15)))
    with (
        mock.patch("numbasht._devices.cuda.devices._obstacle", lambda: ("none here", False)),
        pytest.raises(RuntimeError, match=r"^numbasht cannot use a GPU: none here"),
    ):
        jax.jit(lambda f: forward(f, method="cuda")).lower(f)


@traces
def test_the_cpu_backend_refuses_a_program_for_a_gpu():
    traced = jax.jit(lambda f: forward(f, method="cpu")).trace(jnp.zeros(48))
    with pytest.raises(ValueError, match="f must be a host array for the CPU backend"):
        traced.lower(lowering_platforms=("cuda",))


@pytest.mark.parametrize("option", [{"out": np.zeros((4, 7), complex)}, {"stream": 0}], ids=["out", "stream"])
def test_out_and_stream_are_refused(option):
    with pytest.raises(ValueError, match=f"{next(iter(option))} must be None for a JAX array"):
        numbasht.Plan(**REAL, method="cpu").forward(jnp.zeros(48), **option)
