from functools import partial

import numpy as np
import pytest

import numbasht
from numbasht._operators.base import FORWARD, INVERSE
from numbasht._runtime import plans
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

torch = pytest.importorskip("torch")

REAL = HEALPIX | {"reality": True}
forward, inverse = partial(numbasht.forward, **REAL), partial(numbasht.inverse, **REAL)


@pytest.fixture
def tensor(method):
    """Makes a leaf on the device of `method`."""
    if method == "cuda" and not torch.cuda.is_available():
        pytest.skip("this PyTorch was built without CUDA")
    return lambda values, grad=True: torch.tensor(values, device=method, requires_grad=grad)


def host(result):
    return result.numpy(force=True)


def power(array):
    return (array * array.conj()).real.sum()


def power_gradient(f, **options):
    on_host = partial(forward, method="cpu", dtype="float64", **options)
    return dense_gradient(on_host, f, 2 * on_host(f))


@pytest.mark.parametrize("options", PLANS)
def test_gradients_equal_the_dense_matrix(rng, options, method, tensor):
    plan, on_host = numbasht.Plan(**options, method=method), numbasht.Plan(**options, method="cpu")
    for name in METHODS:
        x = random_input(rng, options, name)
        value, leaf = bound(on_host, name)(x), tensor(x)
        result, cotangent = bound(plan, name)(leaf), noise_like(rng, value)
        result.backward(tensor(cotangent, grad=False))
        assert result.device == leaf.device and error(host(result), value) < 1e-13, name
        assert error(host(leaf.grad), dense_gradient(bound(on_host, name), x, cotangent)) < 1e-13, name


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"reality": True}, "forward"),
        ({"reality": True}, "inverse"),
        ({"spin": 1}, "forward"),
        ({"spin": 1, "layout": "packed"}, "forward_adjoint"),
    ],
)
def test_gradcheck_and_gradgradcheck(rng, options, name, method, tensor):
    options = {"L": 2, "nside": 1, "sampling": "healpix"} | options
    function = bound(numbasht.Plan(**options, method=method), name)
    leaf = tensor(random_input(rng, options, name))
    assert torch.autograd.gradcheck(function, (leaf,), check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(lambda x: function(x) ** 2, (leaf,))


@pytest.mark.parametrize("name", ["forward", "inverse"])
def test_opcheck(rng, name, method, tensor):
    from numbasht._frameworks.torch import operator
    from numbasht._plan import _method_call

    plan = numbasht.Plan(**REAL, method=method)
    token = _method_call(plan._token, FORWARD if name == "forward" else INVERSE, 0).token
    arguments = token, tensor(random_input(rng, REAL, name, batch=(2,)))
    assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    ("given", "dtype", "expected"),
    [
        ("float32", None, torch.complex64),
        ("float32", torch.float64, torch.complex128),
        ("float64", torch.float32, torch.complex64),
    ],
)
def test_single_precision_gradients(rng, tensor, given, dtype, expected):
    f = noise(rng, 48, real=True).astype(given)
    flm = forward(leaf := tensor(f), dtype=dtype)
    power(flm).backward()
    assert flm.dtype == expected and host(leaf.grad).dtype == given
    assert error(host(leaf.grad), power_gradient(f)) < 3e-7


def test_a_real_input_to_a_complex_transform_has_a_real_gradient(rng, tensor):
    f = noise(rng, 48, real=True)
    power(forward(leaf := tensor(f), reality=False, spin=1)).backward()
    assert error(host(leaf.grad), power_gradient(f, reality=False, spin=1)) < 1e-13


def test_conjugated_and_strided_views(rng, tensor):
    flm = noise(rng, (7, 4))
    inverse((leaf := tensor(flm)).T.conj()).sum().backward()
    expected = dense_gradient(lambda x: inverse(x.swapaxes(-1, -2).conj(), method="cpu"), flm, np.ones(48))
    assert error(host(leaf.grad), expected) < 1e-13


@pytest.mark.parametrize(
    "view",
    [torch.conj, torch._neg_view, torch.real, lambda flm: flm[:0], lambda flm: flm.real.bfloat16()],
    ids=["conjugated", "negated", "real", "empty", "bfloat16"],
)
def test_a_tracked_tensor_gives_what_its_values_give(rng, tensor, view):
    flm = view(tensor(noise(rng, (2, 4, 7))))
    expected = inverse(flm.detach().cpu(), method="cpu")
    f = inverse(flm)
    assert f.requires_grad
    torch.testing.assert_close(f.cpu(), expected, rtol=0, atol=1e-13)


@pytest.mark.parametrize("reality", [True, False])
def test_unseen_pixels_have_no_gradient(rng, tensor, reality):
    f = noise(rng, 48, real=reality)
    f.real[5] = 0
    expected = power_gradient(f, reality=reality, iter=1)
    expected.real[5], f.real[5] = 0, UNSEEN
    power(forward(leaf := tensor(f), reality=reality, iter=1)).backward()
    assert error(host(leaf.grad), expected) < 1e-13


def test_vmap_is_one_batched_transform(rng, tensor, runs):
    f = noise(rng, (3, 48, 2), real=True)
    flm = torch.func.vmap(torch.func.vmap(forward, in_dims=1))(tensor(f, grad=False))
    assert runs == [(3 * 2, (48,))]
    assert error(host(flm), forward(f.swapaxes(1, 2), method="cpu")) < 1e-13


def test_function_transforms(rng, tensor):
    f, matrix = noise(rng, (2, 48), real=True), forward(np.eye(48), method="cpu").reshape(48, -1)
    normal = 2 * (matrix @ matrix.conj().T).real

    def loss(f):
        return power(forward(f))

    assert error(host(torch.func.vmap(torch.func.grad(loss))(tensor(f, grad=False))), f @ normal) < 1e-13
    assert error(host(torch.func.hessian(loss)(tensor(f[0], grad=False))), normal) < 1e-13


def test_the_backward_pass_is_one_transform_whatever_iter(rng, runs):
    power(forward(torch.tensor(noise(rng, 48, real=True), requires_grad=True), iter=5)).backward()
    assert runs == [(1, (48,)), (1, (4, 7))]


def test_compile_makes_one_graph(rng, method, tensor):
    plan = numbasht.Plan(**REAL, method=method)

    def loss(f, L):
        flm = numbasht.forward(f, L, nside=2, sampling="healpix", reality=True, iter=1, dtype=torch.float64)
        return (numbasht.inverse(flm, L, 0, 2, "healpix", reality=True) + plan.inverse(plan.forward(f))).sin()

    torch.compiler.reset()
    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
    for batch, L in (2, 4), (3, 4), (3, 5), (3, 3):  # a change makes the compiler try symbolic sizes
        f = noise(rng, (batch, 48), real=True)
        leaves = tensor(f), tensor(f)
        results = compiled(leaves[0], L), loss(leaves[1], L)
        sum(results).sum().backward()
        assert error(*map(host, results)) < 1e-13
        assert error(host(leaves[0].grad), host(leaves[1].grad)) < 1e-13


def test_compiled_function_transforms(rng):
    f = torch.tensor(noise(rng, 48, real=True))

    def transform(f):
        return torch.view_as_real(numbasht.forward(f, 4, 0, 2, "healpix", reality=True))

    def derivatives(f):
        return torch.func.jvp(transform, (f,), (f,))[1], torch.func.grad(lambda f: power(transform(f)))(f)

    tangent, gradient = torch.compile(derivatives, fullgraph=True, backend="aot_eager")(f)
    assert error(host(tangent), host(transform(f))) < 1e-13
    assert error(host(gradient), power_gradient(host(f))) < 1e-13


def test_the_default_compiler(rng):
    f = noise(rng, 48, real=True)

    def loss(f):
        return torch.view_as_real(numbasht.forward(f, 4, 0, 2, "healpix", reality=True)).square().sum()

    torch.compile(loss, fullgraph=True)(leaf := torch.tensor(f, requires_grad=True)).backward()
    assert error(host(leaf.grad), power_gradient(f)) < 1e-13


def test_a_plan_uses_its_own_tables(rng):
    plan, leaf = numbasht.Plan(**REAL, method="cpu"), torch.ones(48, requires_grad=True)
    before = plan.nbytes
    numbasht.clear_cache()
    power(plan.forward(leaf)).backward()
    assert plan.nbytes > before and plans.cached_bytes() == 0


@pytest.mark.gpu
@pytest.mark.parametrize("method", ["cuda"])
def test_both_passes_follow_a_side_stream(rng, tensor):
    f, size = noise(rng, 12 * 32**2, real=True), {"L": 64, "nside": 32}
    on_host = torch.tensor(f, requires_grad=True)
    power(forward(on_host, **size, method="cpu")).backward()
    values = tensor(f, grad=False)
    power(forward((-values).requires_grad_(), **size)).backward()  # builds the tables, which waits
    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        leaf = torch.zeros_like(values)
        torch.cuda._sleep(200_000_000)  # work on any other stream would read the zeros
        power(forward(leaf.copy_(values).requires_grad_(), **size)).backward()
    stream.synchronize()
    assert error(host(leaf.grad), host(on_host.grad)) < 1e-13


@pytest.mark.gpu
@pytest.mark.parametrize("method", ["cuda"])
def test_errors_on_a_gpu(tensor):
    with pytest.raises(ValueError, match=r"f must have shape \(\.\.\., 48\).*\(47,\)"):
        forward(tensor(np.zeros(47)))
    with pytest.raises(ValueError, match="f must be a host array"):
        forward(tensor(np.zeros(48)), method="cpu")
    with pytest.raises(MemoryError):
        inverse(tensor(np.zeros((1 << 16, 4, 7), complex)), nside=512)


def test_errors():
    plan, leaf = numbasht.Plan(**REAL, method="cpu"), torch.zeros(48, dtype=torch.float64, requires_grad=True)
    out = torch.ones(4, 7, dtype=torch.complex128)
    with pytest.raises(ValueError, match=r"f must have shape \(\.\.\., 48\).*\(47,\)"):
        plan.forward(leaf[1:])
    with pytest.raises(ValueError, match="flm must have shape"):
        torch.func.vmap(plan.inverse)(out)
    with pytest.raises(ValueError, match="out must be None for a tensor that PyTorch differentiates"):
        plan.forward(leaf, out=out)
    with torch.no_grad():
        assert plan.forward(leaf, out=out) is out and not out.any()
