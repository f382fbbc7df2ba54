"""The layers of `numbasht.torch` as modules, and on numbasht's own grids."""

import base64
import copy
import io
import pickle
import pickletools
import sys

import numpy as np
import pytest

import numbasht
from numbasht import grids
from tests.helpers.jacobians import UNSEEN
from tests.helpers.references import ducc_adjoint, ducc_synthesis, error, noise, random_alm

torch = pytest.importorskip("torch")
layers = pytest.importorskip("numbasht.torch")

# Users keep whole models in files, so every release must load this.
STORED_LAYER = (
    "gASVvwMAAAAAAACMDm51bWJhc2h0LnRvcmNolIwNUmVhbFZlY3RvclNIVJSTlCmBlH2UKIwIdHJhaW5pbmeUiIwLX3BhcmFtZXRl"
    "cnOUfZSMCF9idWZmZXJzlH2UjBtfbm9uX3BlcnNpc3RlbnRfYnVmZmVyc19zZXSUj5SME19iYWNrd2FyZF9wcmVfaG9va3OUjAtj"
    "b2xsZWN0aW9uc5SMC09yZGVyZWREaWN0lJOUKVKUjA9fYmFja3dhcmRfaG9va3OUaA8pUpSMFl9pc19mdWxsX2JhY2t3YXJkX2hv"
    "b2uUTowOX2ZvcndhcmRfaG9va3OUaA8pUpSMGl9mb3J3YXJkX2hvb2tzX3dpdGhfa3dhcmdzlGgPKVKUjBxfZm9yd2FyZF9ob29r"
    "c19hbHdheXNfY2FsbGVklGgPKVKUjBJfZm9yd2FyZF9wcmVfaG9va3OUaA8pUpSMHl9mb3J3YXJkX3ByZV9ob29rc193aXRoX2t3"
    "YXJnc5RoDylSlIwRX3N0YXRlX2RpY3RfaG9va3OUaA8pUpSMFV9zdGF0ZV9kaWN0X3ByZV9ob29rc5RoDylSlIwaX2xvYWRfc3Rh"
    "dGVfZGljdF9wcmVfaG9va3OUaA8pUpSMG19sb2FkX3N0YXRlX2RpY3RfcG9zdF9ob29rc5RoDylSlIwIX21vZHVsZXOUfZSMBG5s"
    "YXSUSwmMBG5sb26USwyMBGdyaWSUjAdsb2JhdHRvlIwEbm9ybZSMB3NjaG1pZHSUjARsbWF4lEsHjARtbWF4lEsHjAdjc3BoYXNl"
    "lImMCW9uX2RldmljZZSMDHRvcmNoLl91dGlsc5SMEl9yZWJ1aWxkX3RlbnNvcl92MpSTlCiMDXRvcmNoLnN0b3JhZ2WUjBBfbG9h"
    "ZF9mcm9tX2J5dGVzlJOUQ/qAAooKbPycRvkgaqhQGS6AAk3pAy6AAn1xAChYEAAAAHByb3RvY29sX3ZlcnNpb25xAU3pA1gNAAAA"
    "bGl0dGxlX2VuZGlhbnECiFgKAAAAdHlwZV9zaXplc3EDfXEEKFgFAAAAc2hvcnRxBUsCWAMAAABpbnRxBksEWAQAAABsb25ncQdL"
    "BHV1LoACKFgHAAAAc3RvcmFnZXEAY3RvcmNoCkxvbmdTdG9yYWdlCnEBWA4AAAA5NDEwMDE1NjgwNjMwNHECWAMAAABjcHVxA0sA"
    "TnRxBFEugAJdcQBYDgAAADk0MTAwMTU2ODA2MzA0cQFhLgAAAAAAAAAAlIWUUpRLAEsAhZRLAYWUiWgPKVKUdJRSlHViLg=="
)


class Model(torch.nn.Module):
    """All four layers, with weights before and between them."""

    def __init__(self, *sizes, **options):
        super().__init__()
        options = {"norm": "schmidt", "csphase": False} | options
        kinds = layers.RealSHT, layers.InverseRealSHT, layers.RealVectorSHT, layers.InverseRealVectorSHT
        self.sht, self.isht, self.vsht, self.ivsht = (kind(*sizes, **options) for kind in kinds)
        self.mix = torch.nn.Conv1d(2, 2, 1)
        self.window = torch.nn.Parameter(torch.linspace(1, 2, self.sht.lmax)[:, None])

    def forward(self, x):
        x = self.mix(x.flatten(2)).view_as(x)
        return self.ivsht(self.vsht(self.isht(self.sht(x) * self.window)))


@pytest.fixture
def model():
    torch.manual_seed(0)
    return Model(9, 12, grid="lobatto")


@pytest.fixture
def x(rng):
    return torch.tensor(rng.normal(size=(3, 2, 9, 12)), dtype=torch.float32)


def square(packed, L):
    m, l = np.triu_indices(L)
    result = np.zeros((*packed.shape[:-1], L, L), complex)
    result[..., l, m] = packed
    return result


def to_potentials(L):
    """What turns E and B into S and T."""
    l = np.arange(L).clip(1)[:, None]
    return np.array([1, -1])[:, None, None] / np.sqrt(l * (l + 1))


@pytest.mark.parametrize("spin", [0, 1])
def test_healpix_against_ducc0(rng, spin):
    L, options = 11, {"grid": grids.healpix(4), "lmax": 11}
    analysis = (layers.RealVectorSHT if spin else layers.RealSHT)(**options)
    synthesis = (layers.InverseRealVectorSHT if spin else layers.InverseRealSHT)(**options)
    assert (analysis.nlat, analysis.nlon, analysis.lmax, analysis.mmax) == (None, None, L, L)
    alm, maps = random_alm(rng, L, spin), rng.normal(size=(2,) * spin + (192,))
    scales = to_potentials(L) if spin else 1
    expected = square(ducc_adjoint(maps, L, spin, "healpix"), L) * scales * 4 * np.pi / 192
    assert error(analysis(torch.tensor(maps)).numpy(), expected) < 1e-13
    found = synthesis(torch.tensor(square(alm, L) * scales)).numpy()
    assert error(found, ducc_synthesis(alm, L, spin, "healpix", (192,))) < 1e-13


@pytest.mark.parametrize(
    "grid",
    [
        grids.latlon(np.linspace(-90, 90, 7), np.arange(-180, 180, 30)),
        grids.healpix(2, nest=True),
        grids.rings([0.3, 2.0, 1.0], 10, 0.4, 0.1),  # order 5 is its Nyquist order, and is not halved
    ],
    ids=repr,
)
def test_on_a_grid_they_are_forward_and_inverse(rng, grid):
    options = {"L": 6, "sampling": grid, "reality": True}
    f, flm = rng.normal(size=grid.shape), noise(rng, (6, 11))
    f.flat[3] = UNSEEN
    analysis, synthesis = layers.RealSHT(grid=grid, lmax=6), layers.InverseRealSHT(grid=grid, lmax=6)
    assert error(analysis(torch.tensor(f)).numpy(), numbasht.forward(f, **options)[:, 5:]) < 1e-14
    assert error(synthesis(torch.tensor(flm)[:, 5:]).numpy(), numbasht.inverse(flm, **options)) < 1e-14


def test_synthesis_at_points():
    theta, phi = np.array([0.0, 0.7, 2.5]), np.array([1.0, 4.0, -2.0])
    layer = layers.InverseRealVectorSHT(grid=grids.points(theta, phi), lmax=2)
    a = torch.zeros(2, 2, 2, dtype=torch.complex128)
    a[0, 1, 0], a[1, 1, 0] = np.sqrt(4 * np.pi / 3) * np.array([1, 3])  # S = cos θ and T = 3 cos θ
    for each in layer, copy.deepcopy(layer):
        for coefficients in a, a.clone().requires_grad_():
            assert error(each(coefficients).detach().numpy(), np.outer([-1, 3], np.sin(theta))) < 1e-9


def test_derivatives_of_every_kind(rng):
    model = Model(4, 4, grid="legendre-gauss").double()
    leaf = torch.tensor(rng.normal(size=(1, 2, 4, 4)), requires_grad=True)
    assert torch.autograd.gradcheck(model, leaf, check_forward_ad=True, check_batched_grad=True, rtol=1e-6)
    assert torch.autograd.gradgradcheck(model, leaf, fast_mode=True, rtol=1e-6)
    torch.testing.assert_close(torch.func.vmap(model)(leaf[None])[0], model(leaf), rtol=0, atol=1e-14)


def test_only_float64_gives_double_precision(model, x):
    x = (4 * x).round()
    expected = model.sht(x.double())
    assert (expected.dtype, model.isht(expected).dtype) == (torch.complex128, torch.float64)
    single = model.sht(x.float())
    assert single.dtype == torch.complex64 and 0 < (single - expected).norm() < 1e-6 * expected.norm()
    for dtype in torch.float16, torch.bfloat16, torch.int64:
        assert torch.equal(model.sht(x.to(dtype)), single)
    real = expected.real.float()
    assert model.isht(real).dtype == torch.float32 and torch.equal(model.isht(real), model.isht(real + 0j))


def test_views_and_empty_batches(model, x):
    a = model.vsht(x)
    assert torch.equal(model.vsht(x.mT.contiguous().mT), a)
    assert torch.equal(model.ivsht(a.mH.contiguous().mH), model.ivsht(a))
    assert torch.equal(model.ivsht(a.conj()), model.ivsht(a.conj_physical()))
    assert model.ivsht(model.vsht(x[:0])).shape == (0, 2, 9, 12)


def test_nan_stays_in_its_own_map_and_ignored_entries_are_not_read(model, x):
    a = model.sht(x)
    assert torch.equal(model.isht(a + torch.full((7, 7), torch.nan).triu(1)), model.isht(a))
    x[1, 0, 4, 4] = torch.nan
    assert model.sht(x).isnan().any((-2, -1)).nonzero().tolist() == [[1, 0]]


def test_no_cast_costs_accuracy(model, x):
    layer, x = model.vsht, x.double()
    expected = layer(x)
    for cast in layer.float, layer.half, layer.bfloat16, lambda: layer.type(torch.float16), layer.double:
        assert cast() is layer and torch.equal(layer(x), expected)


def test_layers_survive_the_meta_device(model, x):
    expected = model.vsht(x)
    with torch.device("meta"):
        born_there = layers.RealVectorSHT(9, 12, grid="lobatto", norm="schmidt", csphase=False)
    for layer in born_there, model.to("meta").vsht, copy.deepcopy(born_there):
        assert torch.equal(layer.to_empty(device="cpu")(x), expected)


@pytest.mark.parametrize("name", layers.__all__)
def test_there_is_no_state_and_no_table(name):
    layer = getattr(layers, name)(512, 1024, grid="legendre-gauss", norm="schmidt")
    assert not layer.state_dict() and not list(layer.parameters())
    assert not any(isinstance(value, torch.Tensor) for value in vars(layer).values())


def saved_and_loaded(module):
    torch.save(module, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), map_location="cpu", weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
def test_a_copy_gives_the_same_bits(model, x, duplicate):
    twin = duplicate(model.eval())
    assert torch.equal(twin(x), model(x)) and repr(twin) == repr(model) and not twin.sht.training


def test_a_pickle_holds_only_public_names_and_arguments():
    stored = pickle.dumps(layers.RealSHT(256, 512))
    words = {word for _, word, _ in pickletools.genops(stored) if isinstance(word, str)}
    assert len(stored) < 2000 and {word for word in words if "numbasht" in word} == {"numbasht.torch"}
    state = layers.RealSHT(3, 4).__getstate__().keys() - vars(torch.nn.Module()).keys()
    assert state == {"nlat", "nlon", "lmax", "mmax", "grid", "norm", "csphase"}


def test_a_stored_pickle_loads(model, x):
    assert torch.equal(pickle.loads(base64.b64decode(STORED_LAYER))(x), model.vsht(x))


def test_a_stored_layer_with_any_other_norm_is_still_four_pi(x):
    layer = layers.RealSHT(9, 12, norm="four-pi")
    stored = pickle.dumps(layer).replace(b"four-pi", b"unknown")
    assert torch.equal(pickle.loads(stored)(x), layer(x))


def test_autocast(model, x):
    with torch.autocast("cpu", torch.bfloat16):
        result = model(x)
    result.square().sum().backward()
    assert result.dtype == model.mix.weight.grad.dtype == torch.float32
    assert (
        1e-5 < error(result.detach().numpy(), model(x).detach().numpy()) < 2e-2
    )  # the convolution's rounding


def assert_same_step(model, twin, x):
    results = [each(x) for each in (model, twin)]
    gradients = [
        torch.autograd.grad(result.square().sum(), list(each.parameters()))
        for result, each in zip(results, (model, twin), strict=True)
    ]
    for expected, found in results, *zip(*gradients, strict=True):
        assert error(found.detach().numpy(), expected.detach().numpy()) < 1e-5


def test_each_model_compiles_to_one_graph_of_its_own(model, x):
    torch.compiler.reset()
    cases = (model, x), (Model(grid=grids.healpix(3), lmax=4), x[:2].flatten(2))
    for each, maps in cases:
        assert_same_step(each, torch.compile(each, fullgraph=True, backend="aot_eager"), maps)


@pytest.mark.parametrize("strict", [False, True])
def test_export_with_any_batch_size(model, x, strict):
    program = torch.export.export(
        model, (x,), dynamic_shapes=({0: torch.export.Dim("batch")},), strict=strict
    )
    torch.export.save(program, file := io.BytesIO())
    loaded = torch.export.load(io.BytesIO(file.getvalue())).module()
    assert torch.equal(loaded(x[:2]), model(x[:2]))


def test_distributed_data_parallel(model, x, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    (expected,) = torch.autograd.grad(model(x).square().sum(), model.mix.weight)
    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        shared = torch.nn.parallel.DistributedDataParallel(model)
        sum(shared(each[None]).square().sum() for each in x).backward()  # several calls, as in a rollout
        # If the wrapper outlived the group, it would hold the GIL while it waits for a thread that needs it.
        del shared
    finally:
        torch.distributed.destroy_process_group()
    assert error(model.mix.weight.grad.numpy(), expected.numpy()) < 1e-5


@pytest.mark.parametrize(
    ("arguments", "kind", "message"),
    [
        ({"nlat": 8}, TypeError, "nlon must be an integer"),
        ({"nlat": 1, "nlon": 4}, ValueError, "nlat must be at least 2"),
        ({"nlat": 8, "nlon": 8, "mmax": -1}, ValueError, "mmax must be at least 0"),
        ({"nlat": 8, "nlon": 8, "lmax": 4.0}, TypeError, "lmax must be an integer"),
        ({"nlat": 8, "nlon": 8, "grid": "healpix"}, ValueError, "grid must be one of equiangular"),
        ({"nlat": 8, "nlon": 8, "norm": 1}, TypeError, "norm must be a name"),
        ({"nlat": 8, "nlon": 8, "norm": "orthonormal"}, ValueError, "norm must be one of ortho"),
        ({"nlat": 8, "nlon": 8, "csphase": "no"}, TypeError, "csphase must be True or False"),
        ({"nlat": 8, "nlon": 8, "lmax": 1}, NotImplementedError, "lmax and mmax must be at least 2"),
        ({"grid": grids.healpix(2)}, ValueError, "lmax must be given"),
        ({"grid": grids.healpix(2), "lmax": 4, "nlat": 7}, ValueError, "nlat must be left out"),
        ({"grid": grids.rings([1.0], 4), "lmax": 2}, ValueError, "grid must have quadrature weights"),
        ({"grid": grids.points(1.0, 1.0), "lmax": 2}, ValueError, "grid must have quadrature weights"),
        (
            {"grid": grids.latlon([90, 0, -90], [0, 120, 240]), "lmax": 3},
            ValueError,
            "lmax must be at most 2",
        ),
    ],
)
def test_bad_arguments(arguments, kind, message):
    with pytest.raises(kind, match=message):
        layers.RealVectorSHT(**arguments)


@pytest.mark.filterwarnings("ignore:The PyTorch API of MaskedTensors")
def test_bad_input_runs_nothing(model, x, runs):
    for layer, given, kind, message in [
        (model.sht, x.mT, ValueError, r"x must have shape \(..., 9, 12\) for this RealSHT"),
        (model.ivsht, torch.ones(7, 7), ValueError, r"x must have shape \(..., 2, 7, 7\)"),
        (model.isht, torch.ones(1, 49), ValueError, r"x must have shape \(..., 7, 7\)"),
        (model.sht, x + 0j, TypeError, "x must hold real maps"),
        (model.sht, torch.masked.masked_tensor(x, x > 0), ValueError, "x must have no masked pixels"),
        (model.sht, x.numpy(), TypeError, "x must be a tensor"),
    ]:
        with pytest.raises(kind, match=message):
            layer(given)
    assert runs == []
