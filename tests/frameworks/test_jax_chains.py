"""Random chains of transforms and JAX operations, against the same chains with dense matrices."""

from functools import cache, partial

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st

import numbasht
from tests.frameworks.test_jax import device, double_precision_on_the_cpu, jax, jnp, traces  # noqa: F401
from tests.helpers.jacobians import PLANS, bound, random_input
from tests.helpers.references import error

pytestmark = traces
OPTIONS = [each.values[0] for each in PLANS[:4]]


def pattern(x):
    return np.arange(x.size).reshape(x.shape) % 3 > 0


# Each keeps the shape, and whether the array is complex.
OPERATIONS = {
    "sine": lambda x: x + jnp.sin(x.real),
    "saturation": lambda x: x / (1 + (x * x.conj()).real),
    "absolute value": lambda x: x + abs(x.real + 0.1) / 2,
    "conjugate": jnp.conj,
    "flip": lambda x: x[::-1, ..., ::-1],
    "roll": lambda x: jnp.roll(x, 2, -1),
    "transpose": lambda x: x.T.reshape(x.shape),
    "gather": lambda x: x[..., np.arange(x.shape[-1]) // 2],
    "scatter": lambda x: x.at[0, ..., 1].set(0.5),
    "mask": lambda x: jnp.where(pattern(x), x, 0),
    "broadcast": lambda x: jnp.broadcast_to(x[0], x.shape),
    "stopped gradient": lambda x: x + jax.lax.stop_gradient(x) / 2,
}
WRAPPERS = {
    "plain": lambda function: function,
    "jit": jax.jit,
    "vmap": jax.vmap,
    "vmap over the last axis": lambda function: lambda x: jax.vmap(function, -1)(jnp.moveaxis(x, 0, -1)),
    "checkpoint": jax.checkpoint,
    "scan": lambda function: lambda x: jax.lax.map(function, x),
    "cond": lambda function: lambda x: jax.lax.cond(x.real.max() < 1e4, function, lambda x: -function(x), x),
}
operations = st.lists(st.sampled_from(list(OPERATIONS)), max_size=2)
wrappers = st.sampled_from(list(WRAPPERS))
analyses = st.tuples(operations, wrappers, st.sampled_from(["forward", "inverse_adjoint"]))
syntheses = st.tuples(operations, wrappers, st.sampled_from(["inverse", "forward_adjoint"]))
chains = st.tuples(analyses, syntheses) | st.tuples(syntheses, analyses, syntheses)


@cache
def dense(which, name):
    """A plan's method as matrices for the real and imaginary parts, which give the same dtype."""
    on_host = bound(numbasht.Plan(**OPTIONS[which], method="cpu"), name)
    example = random_input(np.random.default_rng(0), OPTIONS[which], name)
    basis = np.eye(example.size).reshape(-1, *example.shape)
    columns = [on_host(unit * basis) for unit in ((1, 1j) if np.iscomplexobj(example) else (1,))]
    matrices = [each.reshape(example.shape + each.shape[1:]) for each in columns]

    def product(x):
        parts = zip((x.real, x.imag), matrices, strict=False)
        y = sum(jnp.tensordot(part.astype(float), m, example.ndim, precision="highest") for part, m in parts)
        return y.astype(narrowed(y, x.real.dtype))

    return product


def narrowed(y, source):
    if source != np.float32:
        return y.dtype
    return np.complex64 if jnp.iscomplexobj(y) else np.float32


def derivatives(chain, transform, dtype, x, direction):
    """The result; and a loss's gradient, with its derivative along `direction` in both modes."""

    def result(x):
        if len(x) == 2:
            x = [jax.lax.complex(*(part.astype(jnp.promote_types(dtype, np.float32)) for part in x))]
        (x,) = x
        for names, wrapper, name in chain:
            for each in names:
                x = OPERATIONS[each](x)
            x = WRAPPERS[wrapper](lambda x, name=name: transform(name)(x))(x) / 2
            x = x if jnp.iscomplexobj(x) else x.astype(dtype)
        return x

    def loss(x):
        y = result(x)
        return jnp.sqrt(1 + (y * y.conj()).real).sum(), y

    def everything(x):
        gradient = jax.grad(loss, has_aux=True)
        first, by_jvp, y = jax.jvp(gradient, (x,), (direction,), has_aux=True)
        return y, first, by_jvp, jax.vjp(gradient, x, has_aux=True)[1](direction)[0]

    # Both chains must round at the same places. Machine code that is quick to make will do.
    options = {"xla_allow_excess_precision": False, "xla_backend_optimization_level": 0}
    return jax.jit(everything, compiler_options=options)(x)


@pytest.mark.parametrize(
    ("dtype", "x64", "epsilons"),
    [
        ("float16", True, 4),
        ("bfloat16", False, 4),
        ("float32", True, 30),
        ("float32", False, 30),
        ("float64", True, 200),
    ],
)
def test_chains_to_second_order(method, device, dtype, x64, epsilons):  # noqa: F811
    jax.config.update("jax_enable_x64", x64)

    @seed(f"{dtype} {x64}")
    @settings(
        max_examples=4,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=HealthCheck,
    )
    @given(st.sampled_from(range(len(OPTIONS))), chains, st.integers(0, 1000))
    def check(which, chain, number):
        plan, rng = numbasht.Plan(**OPTIONS[which], method=method), np.random.default_rng(number)
        x, direction = (
            [jnp.asarray(part, dtype) for part in (each.real, each.imag)[: 1 + np.iscomplexobj(each)]]
            for each in (random_input(rng, OPTIONS[which], chain[0][2], (2,)) for _ in range(2))
        )
        found, expected = (
            jax.tree.leaves(derivatives(chain, transform, dtype, x, direction))
            for transform in (partial(bound, plan), partial(dense, which))
        )
        for ours, theirs in zip(found, expected, strict=True):
            assert ours.dtype == theirs.dtype and ours.devices() == {device}
            misfit = error(*(np.asarray(each).astype(complex) for each in (ours, theirs)))
            assert misfit < epsilons * float(jnp.finfo(dtype).eps)

    check()
