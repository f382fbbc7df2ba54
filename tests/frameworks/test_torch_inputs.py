"""The kinds of tensor that PyTorch can produce, as inputs and as gradients."""

import weakref

import pytest

import numbasht
from tests.frameworks.test_torch import REAL, forward, host, inverse, power, power_gradient, tensor  # noqa: F401
from tests.helpers.references import error, noise

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore:.*(prototype|deprecated|experimental)")


@pytest.fixture
def f(rng, tensor):  # noqa: F811
    """A map. Afterwards its device must still work."""
    values = noise(rng, 48, real=True)
    yield tensor(values, grad=False)
    assert error(host(forward(tensor(values, grad=False))), forward(values, method="cpu")) < 1e-13


@pytest.fixture(scope="module")
def group():
    """Of this process alone."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        torch.distributed.init_process_group(
            "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
        )
    yield torch.distributed.group.WORLD
    torch.distributed.destroy_process_group()


LOSSES = {
    "abs": lambda y: y.abs().sum(),
    "l1_loss": lambda y: torch.nn.functional.l1_loss(y, torch.zeros_like(y)),
    "sgn": lambda y: (y.sgn() * y).sum(),
}


@pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES)
def test_the_second_derivative_of_a_piecewise_linear_loss_is_zero(f, loss):
    flm = forward(f).requires_grad_()
    (gradient,) = torch.autograd.grad(loss(inverse(flm)), flm, create_graph=True)
    (second,) = torch.autograd.grad(power(gradient), flm)
    assert second.shape == flm.shape and not host(second).any()
    assert not host(torch.autograd.functional.hvp(lambda f: loss(inverse(forward(f))), f, f)[1]).any()


def test_a_lazy_zero(f):
    zero = torch._efficientzerotensor((2, 48), dtype=f.dtype, device=f.device)
    for function in (
        forward,
        numbasht.healpy.map2alm,
        lambda f: numbasht.Plan(**REAL, method=f.device.type).solve(f).flm,
    ):
        assert not host(function(zero[1:])).any()


def test_a_masked_tensor_counts_as_zero_where_it_is_masked(f):
    masked = torch.masked.masked_tensor(f, f > 0, requires_grad=True)
    power(flm := forward(masked)).backward()
    kept = host(f).clip(0)
    assert error(host(flm), forward(kept, method="cpu")) < 1e-13
    assert error(host(masked.grad.to_tensor(0)), power_gradient(kept) * (kept > 0)) < 1e-13


def test_the_result_of_a_collective_as_input_and_as_gradient(f, group):
    from torch.distributed._functional_collectives import all_reduce

    assert type(reduced := all_reduce(f, "sum", group)) is not torch.Tensor
    assert torch.equal(forward(reduced), forward(f))
    leaf = forward(f).requires_grad_()
    gradients = [
        torch.autograd.grad(inverse(leaf), leaf, each)[0] for each in (all_reduce(f, "sum", group), f)
    ]
    assert torch.equal(*gradients)


@pytest.mark.parametrize("grad", [False, True])
def test_a_distributed_tensor_is_refused(f, group, grad):
    from torch.distributed.tensor import DeviceMesh, DTensor

    spread = DTensor.from_local(f.requires_grad_(grad), DeviceMesh.from_group(group, f.device.type))
    with pytest.raises(TypeError, match=r"f must be a plain tensor; got a DTensor.*to_local"):
        forward(spread)


def freed(tensor):  # noqa: F811
    (view := tensor.repeat(2, *[1] * (tensor.ndim - 1))[len(tensor) :]).untyped_storage().resize_(0)
    return view


def fake(f):
    return torch._subclasses.FakeTensorMode().from_tensor(f)


REFUSED = {
    "freed": freed,
    "fake": fake,
    "functional": torch._to_functional_tensor,
    "sparse": lambda f: f.to_sparse(),
    "compressed": lambda f: f[None].to_sparse_csr(),
    "jagged": lambda f: torch.nested.nested_tensor([f, f], layout=torch.jagged),
    "nested": lambda f: torch.nested.nested_tensor([f, f]),
    "quantized": lambda f: torch.quantize_per_tensor(f.float(), 0.1, 0, torch.qint8),
    "float8": lambda f: f.to(torch.float8_e4m3fn),
    "complex32": lambda f: f.to(torch.complex32),
}


@pytest.mark.parametrize("make", REFUSED.values(), ids=REFUSED)
def test_tensors_whose_memory_is_not_their_value_are_refused(f, make):
    with pytest.raises(TypeError, match=r"tensors must|plain tensor"):
        forward(make(f))


@pytest.mark.parametrize(
    "make", [freed, fake, lambda out: torch._efficientzerotensor(48, dtype=out.dtype, device=out.device)]
)
def test_nor_are_they_written_to(f, make):
    with pytest.raises(TypeError, match="memory of their own"):
        numbasht.Plan(**REAL, method=f.device.type).inverse(forward(f), out=make(f))


def test_a_freed_parameter_is_refused(f):
    with pytest.raises(TypeError, match="memory of their own"):
        forward(freed(f).requires_grad_())


def test_other_plain_tensors(f):
    with torch.inference_mode():
        inferred = f.clone()
    subclass = f.as_subclass(type("Labelled", (torch.Tensor,), {}))
    for each in (
        torch.nn.Parameter(f),
        inferred,
        subclass,
        f.expand(2, 48)[1],
        torch.cat([f, f]).unfold(0, 48, 48)[1],
    ):
        assert torch.equal(forward(each), forward(f))


def test_under_a_fake_mode_only_shapes_are_worked_out(f):
    with torch._subclasses.FakeTensorMode() as mode:
        assert forward(mode.from_tensor(f)).shape == (4, 7)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_gradients_in_half_precision_are_the_exact_ones_rounded(f, dtype):
    half = f.to(dtype)
    expected = torch.tensor(power_gradient(host(half.double())), device=f.device).to(dtype)
    power(forward(leaf := half.clone().requires_grad_())).backward()
    assert torch.equal(leaf.grad, expected)
    assert torch.equal(torch.func.grad(lambda x: power(forward(x)))(half), expected)
    assert torch.equal(torch.func.jvp(forward, (half,), (half,))[1], forward(half))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("compiled", [False, True])
def test_autocast_gives_single_precision(f, dtype, compiled):
    plan, layer = numbasht.Plan(**REAL, method=f.device.type), torch.nn.Linear(48, 48).to(f.device)

    def model(x):
        smooth = plan.inverse(plan.forward(layer(x)))
        return smooth, layer(smooth)

    with torch.autocast(f.device.type, dtype):
        smooth, result = (torch.compile(model, fullgraph=True, backend="eager") if compiled else model)(
            f.float()
        )
        half = layer(f.float())
    result.sum().backward()
    assert smooth.dtype == torch.float32 and layer.weight.grad.isfinite().all()
    assert (double := plan.inverse(plan.forward(half))).dtype == torch.float64
    assert error(host(smooth), host(double)) < 3e-7


@pytest.mark.parametrize(
    "function",
    [
        lambda f, s: forward((s * f).sin()),
        lambda f, s: numbasht.healpy.smoothing((s * f).sin(), 0.3, iter=0),
        lambda f, s: numbasht.healpy.almxfl((s * f[:10]).sin(), (s * f[:4]).cos()),
        lambda f, s: numbasht.healpy.alm2cl((s * f[:10]).sin()),
    ],
    ids=["forward", "smoothing", "almxfl", "alm2cl"],
)
def test_forward_mode_twice_equals_finite_differences(f, function):
    def loss(s):
        return function(f, s).real.sum()

    s, step = f.new_tensor(0.7), 1e-4
    expected = (loss(s + step) - 2 * loss(s) + loss(s - step)) / step**2
    torch.testing.assert_close(torch.func.jacfwd(torch.func.jacfwd(loss))(s), expected, rtol=1e-5, atol=0)


def test_a_graph_does_not_keep_a_plans_memory(f):
    plan = numbasht.Plan(**REAL, method=f.device.type)
    tables, loss = weakref.ref(plan._tables), power(plan.forward(f.requires_grad_()))
    del plan
    loss.backward()
    assert tables() is None and error(host(f.grad), power_gradient(host(f))) < 1e-13
