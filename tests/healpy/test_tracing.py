"""Random skies in code that a framework records: fresh at each run, or else an error."""

import warnings

import numpy as np
import pytest

import numbasht.healpy as hp

CL = np.ones(3, np.float32)
GENERATORS = [None, np.random.default_rng(0), np.random.PCG64(0)]
SEEDS = [0, np.int64(0), np.random.SeedSequence(0)]


@pytest.fixture
def jax():
    return pytest.importorskip("jax")


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


JAX_TRACERS = {
    "jit": lambda jax, draw: jax.jit(draw).trace(CL),
    "jit of constant spectra": lambda jax, draw: jax.jit(lambda: draw(CL)).trace(),
    "jit of grad": lambda jax, draw: jax.jit(jax.grad(lambda cl: draw(cl).sum())).trace(CL),
    "vmap": lambda jax, draw: jax.vmap(lambda _: draw(CL))(np.arange(2)),
    "map": lambda jax, draw: jax.lax.map(lambda _: draw(CL), np.arange(2)),
    "shard_map": lambda jax, draw: jax.shard_map(
        lambda _: draw(CL),
        mesh=jax.sharding.Mesh(jax.devices("cpu")[:1], "x"),
        in_specs=jax.sharding.PartitionSpec("x"),
        out_specs=jax.sharding.PartitionSpec("x"),
    )(np.arange(2)),
}


@pytest.mark.parametrize("tracer", JAX_TRACERS)
def test_jax_asks_for_a_key_unless_the_seed_is_fixed(jax, tracer):
    for rng in GENERATORS:
        with pytest.raises(ValueError, match=r"^rng must be a JAX key"):
            JAX_TRACERS[tracer](jax, lambda cl, rng=rng: hp.synfast(cl, 1, rng=rng))
    for rng in SEEDS:
        JAX_TRACERS[tracer](jax, lambda cl, rng=rng: hp.synfast(cl, 1, rng=rng))


def test_jax_draws_anew_with_a_key_or_outside_jit(jax):
    draw = jax.jit(lambda key: hp.synalm(CL, rng=key))
    assert (draw(jax.random.key(0)) != draw(jax.random.key(1))).all()
    slope = jax.grad(lambda scale: scale * hp.synalm(CL)[0].real)
    assert slope(1.0) != slope(1.0)


def recorded(torch, how, rng):
    """Two runs of a recording of `synalm`."""

    class Sky(torch.nn.Module):
        def forward(self, cl):
            return hp.synalm(cl, rng=rng)

    cl = torch.tensor(CL)
    if how == "vmap":
        return torch.vmap(Sky(), randomness="different")(torch.stack([cl, cl]))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", torch.jit.TracerWarning)
        if how == "export":
            sky = torch.export.export(Sky(), (cl,)).module()
        elif how == "make_fx":
            sky = pytest.importorskip("torch.fx.experimental.proxy_tensor").make_fx(Sky())(cl)
        elif how == "trace":
            sky = torch.jit.trace(Sky(), (cl,), check_trace=False)
        else:
            sky = torch.compile(Sky(), backend="eager")
    return sky(cl), sky(cl)


@pytest.mark.parametrize("how", ["export", "make_fx", "trace", "vmap"])
def test_pytorch_refuses_exactly_where_a_sky_would_repeat_unasked(torch, how):
    if how == "trace" and not hasattr(torch.jit, "trace"):
        pytest.skip("this PyTorch has no jit.trace")
    with pytest.raises(ValueError, match=r"^rng must be a torch\.Generator"):
        recorded(torch, how, None)
    assert torch.equal(*recorded(torch, how, 0))
    assert not torch.equal(*recorded(torch, how, torch.Generator()))


def test_torch_compile_draws_anew(torch):
    assert not torch.equal(*recorded(torch, "compile", None))
