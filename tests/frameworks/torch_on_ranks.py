"""The checks of `numbasht.torch.distributed` that need several ranks, which are started once for all of them.

    python -m tests.frameworks.torch_on_ranks RANKS BACKEND DEVICE

Every rank draws the same whole arrays, and compares its shard with that of the serial layer's result.
"""

import copy
import os
import pickle
import sys
import tempfile
import warnings
from datetime import timedelta
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import numbasht
import numbasht.torch.distributed as ours

if find_spec("torch_harmonics"):
    import torch_harmonics.distributed as theirs
else:
    theirs = None

NAMES = "RealSHT", "InverseRealSHT", "RealVectorSHT", "InverseRealVectorSHT"
# No side divides evenly. With the first, the polar group exchanges ring modes, and with the second pixels.
SIZES = [
    {"nlat": 17, "nlon": 31, "lmax": 7},
    {"nlat": 11, "nlon": 20, "grid": "legendre-gauss", "norm": "schmidt", "csphase": False},
]
# Each of these is the leading axes, the precision and the tolerance.
MANY_CHANNELS = (2, 4), torch.float64, 1e-13
ONE_CHANNEL = (1,), torch.float64, 1e-13
IN_SINGLE = (5,), torch.float32, 1e-5
ONE_IN_SINGLE = (1,), torch.float32, 1e-5
ATTRIBUTES = [
    "lat_shapes",
    "lon_shapes",
    "l_shapes",
    "m_shapes",
    "nlat",
    "nlon",
    "lmax",
    "mmax",
    "grid",
    "norm",
    "csphase",
]


def make_groups(rows, columns, copies=1):
    """This rank's groups in a mesh of (copies, rows, columns), and the group of its copies."""
    mesh = torch.arange(dist.get_world_size()).reshape(copies, rows, columns)
    data, polar, azimuth = (
        dist.new_subgroups_by_enumeration(mesh.movedim(axis, -1).flatten(0, 1).tolist())[0]
        for axis in range(3)
    )
    return {"polar_group": polar, "azimuth_group": azimuth}, data


def shard(whole, groups):
    for axis, name in (-2, "polar_group"), (-1, "azimuth_group"):
        if (group := groups.get(name)) is not None:
            whole = whole.tensor_split(group.size(), axis)[group.rank()]
    return whole


def assert_close(found, expected, tolerance, scale):
    assert (found.shape, found.dtype, found.device) == (expected.shape, expected.dtype, expected.device)
    assert ((found - expected).abs() <= tolerance * scale.abs().max()).all()


def value_and_gradient(layer, x, cotangent):
    x = x.detach().requires_grad_()
    result = layer(x)
    return result.detach(), torch.autograd.grad(result, x, cotangent)[0]


def random_input(name, layer, batch, dtype, device):
    sides = (layer.lmax, layer.mmax) if "Inverse" in name else (layer.nlat, layer.nlon)
    dtype = dtype.to_complex() if "Inverse" in name else dtype
    return torch.randn(*batch, *[2] * ("Vector" in name), *sides, dtype=dtype, device=device)


def check_values_and_gradients(groups, device, names, all_sizes, cases):
    for name, sizes, (batch, dtype, tolerance) in product(names, all_sizes, cases):
        serial = getattr(numbasht.torch, name)(**sizes)
        layer = getattr(ours, f"Distributed{name}")(**sizes, **groups)
        x = random_input(name, serial, batch, dtype, device)
        cotangent = torch.randn_like(serial(x))
        expected = value_and_gradient(serial, x, cotangent)
        shards = shard(x, groups), shard(cotangent, groups)
        found = value_and_gradient(layer, *shards)
        for part, whole in zip(found, expected, strict=True):
            assert_close(part, shard(whole, groups), tolerance, whole)
        if theirs and device == "cpu":
            theirs.init(groups.get("polar_group"), groups.get("azimuth_group"))
            peer = getattr(theirs, f"Distributed{name}")(**sizes)
            assert [getattr(layer, key) for key in ATTRIBUTES] == [getattr(peer, key) for key in ATTRIBUTES]
            assert all(
                getattr(layer, key) == value for key, value in vars(peer).items() if type(value) is int
            )
            # torch-harmonics rounds a factor of its vector analysis to single precision.
            tolerance = max(tolerance, 1e-6) if name == "RealVectorSHT" else tolerance
            for part, other, whole in zip(found, value_and_gradient(peer, *shards), expected, strict=True):
                assert_close(part, other, tolerance, whole)
            theirs.init(None, None)


def check_unusual_shapes(groups, device):
    """No channel, no leading axis, fewer orders than ranks, a `Grid`, and a second derivative."""
    latlon = numbasht.grids.latlon(torch.linspace(-90, 90, 7).numpy(), 30.0 * torch.arange(12).numpy())
    cases = (
        (SIZES[0], (0,)),
        (SIZES[0], ()),
        (SIZES[0] | {"lmax": 2}, (3,)),
        ({"grid": latlon, "lmax": 6}, (3,)),
    )
    for name, (sizes, batch) in product(NAMES[:2], cases):
        serial = getattr(numbasht.torch, name)(**sizes)
        layer = getattr(ours, f"Distributed{name}")(**sizes, **groups)
        whole = random_input(name, serial, batch, torch.float64, device)

        def curvature(layer, x):
            x = x.detach().requires_grad_()
            (slope,) = torch.autograd.grad(layer(x).abs().square().sum(), x, create_graph=True)
            return torch.autograd.grad(slope.abs().square().sum(), x)[0]

        expected = curvature(serial, whole)
        scale = expected if expected.numel() else torch.ones(1, device=device)
        assert_close(curvature(layer, shard(whole, groups)), shard(expected, groups), 1e-13, scale)


class Model(torch.nn.Module):
    def __init__(self, analysis, synthesis):
        super().__init__()
        self.analysis, self.synthesis = analysis, synthesis
        self.mix, self.unmix = torch.nn.Conv2d(2, 5, 1), torch.nn.Conv2d(5, 2, 1)

    def forward(self, x):
        return self.unmix(torch.tanh(self.synthesis(self.analysis(self.mix(x)))))


def check_training_step(groups, data_group, device):
    """Each copy of the model has its own sample, and every rank has the same weights."""
    serial = Model(numbasht.torch.RealSHT(**SIZES[0]), numbasht.torch.InverseRealSHT(**SIZES[0])).to(device)
    layers = (
        ours.DistributedRealSHT(**SIZES[0], **groups),
        ours.DistributedInverseRealSHT(**SIZES[0], **groups),
    )
    sharded = Model(*layers).to(device)
    sharded.load_state_dict(serial.state_dict())
    samples = torch.randn(data_group.size(), 1, 2, 17, 31, device=device)
    for autocast, tolerance in (False, 1e-5), (True, 3e-2):
        reference = copy.deepcopy(serial)
        model = torch.nn.parallel.DistributedDataParallel(copy.deepcopy(sharded))
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            loss = sum(reference(sample).float().square().sum() for sample in samples)
            local_loss = model(shard(samples[data_group.rank()], groups)).float().square().sum()
        loss.backward()
        (dist.get_world_size() * local_loss).backward()  # The gradients are averaged over the ranks.
        for found, expected in zip(model.parameters(), reference.parameters(), strict=True):
            assert_close(found.grad, expected.grad, tolerance, expected.grad)
    # The loose bound above is the convolutions'. Under autocast the layers themselves keep single precision.
    half = samples[0].bfloat16()
    expected = serial.synthesis(serial.analysis(half.float()))
    with torch.autocast(device, torch.bfloat16):
        assert_close(layers[1](layers[0](shard(half, groups))), shard(expected, groups), 1e-5, expected)


def check_errors(groups, device):
    layer = ours.DistributedRealSHT(17, 31, **groups)
    whole = torch.ones(3, 17, 31, device=device)
    first_rank_only = dist.new_group([0])
    with mock.patch.object(dist, "all_to_all_single", side_effect=AssertionError):
        with pytest.raises(ValueError, match=r"x must have shape .* rank \d of \d in polar_group"):
            layer(whole)
        for groupless in ours.DistributedRealSHT(17, 31), pickle.loads(pickle.dumps(layer)):
            with pytest.raises(ValueError, match="no polar_group and no azimuth_group"):
                groupless(shard(whole, groups))
    with pytest.raises(ValueError, match="must share only this rank"):
        ours.DistributedRealSHT(17, 31, polar_group=dist.group.WORLD, azimuth_group=dist.group.WORLD)
    if dist.get_rank():
        with pytest.raises(ValueError, match="azimuth_group must be a group that this rank"):
            ours.DistributedRealSHT(17, 31, azimuth_group=first_rank_only)


@torch.compiler.set_stance("force_eager")  # torch-harmonics would compile its contraction.
def check_patch(groups):
    """A model of torch-harmonics' own, with its groups, gives the same result on our layers."""

    def convolve():
        torch.manual_seed(0)
        model = theirs.DistributedSpectralConvS2((17, 32), (17, 32), 2, 3)
        return model, model(shard(torch.randn(1, 2, 17, 32), groups))

    theirs.init(groups["polar_group"], groups["azimuth_group"])
    _, expected = convolve()
    with numbasht.patch("torch_harmonics"):
        model, found = convolve()
        assert isinstance(model.isht, theirs.DistributedInverseRealSHT)
        assert not isinstance(model.isht, theirs.DistributedRealSHT)
    assert type(model.isht) is ours.DistributedInverseRealSHT
    assert_close(found, expected, 1e-5, expected)
    assert pickle.loads(pickle.dumps(model.isht)).polar_group is groups["polar_group"]
    theirs.init(None, None)


def run_rank(rank, ranks, backend, device, folder):
    warnings.filterwarnings("ignore", "Default SHT truncation")
    store = dist.FileStore(str(Path(folder, "store")), ranks)
    dist.init_process_group(backend, store=store, rank=rank, world_size=ranks, timeout=timedelta(minutes=5))
    torch.backends.cudnn.allow_tf32 = False  # Its rounding would hide that of the layers.
    torch.manual_seed(0)
    world = dist.group.WORLD
    groups, _ = make_groups(*{1: (1, 1), 2: (2, 1), 6: (3, 2)}[ranks])
    if device == "cpu":
        check_values_and_gradients(groups, device, NAMES, SIZES, [MANY_CHANNELS, ONE_CHANNEL])
        check_unusual_shapes(groups, device)
    # A GPU adds only its backend and its memory, so it is spared compiling the other kernels.
    names, cases = (NAMES, [IN_SINGLE]) if device == "cpu" else (NAMES[:2], [IN_SINGLE, ONE_IN_SINGLE])
    for name in "polar_group", "azimuth_group":
        check_values_and_gradients({name: world}, device, names, SIZES[:1], cases)
    check_training_step(*make_groups(*{1: (1, 1), 2: (2, 1), 6: (3, 1, 2)}[ranks]), device)
    if ranks > 1:
        check_errors(groups, device)
    else:
        # A layer skips a group of one rank, so this is the only way to make the backend exchange anything.
        x = torch.randn(3, 4, 5, dtype=torch.complex64, device=device, requires_grad=True)
        result = ours._Exchange.apply(x, world, ours._Axis(0, 3), ours._Axis(-2, 4))
        assert torch.equal(result, x) and torch.equal(torch.autograd.grad(result, x, x)[0], x)
    if theirs and device == "cpu":
        check_patch(groups)
    dist.barrier()
    dist.destroy_process_group()


def main():
    ranks, backend, device = int(sys.argv[1]), *sys.argv[2:]
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = (
        "lo0" if sys.platform == "darwin" else "lo"
    )
    torch.set_num_threads(1)
    numbasht.set_num_threads(1)
    if device == "cpu":
        # The ranks are forked, so they inherit the imports, and these kernels.
        for name, dtype in product(NAMES, (torch.float32, torch.float64)):
            layer = getattr(numbasht.torch, name)(**SIZES[0])
            layer(random_input(name, layer, (), dtype, device))
    with tempfile.TemporaryDirectory() as folder:
        arguments = ranks, backend, device, folder
        start_method = "fork" if device == "cpu" else "spawn"
        torch.multiprocessing.start_processes(run_rank, arguments, ranks, start_method=start_method)
    print(f"{ranks} ranks passed")


if __name__ == "__main__":
    main()
