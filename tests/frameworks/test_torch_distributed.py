"""The distributed layers. Most checks are in torch_on_ranks.py, which these tests start."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from numbasht import grids
from tests.test_docs import blocks_of

torch = pytest.importorskip("torch")
distributed = pytest.importorskip("numbasht.torch.distributed")
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the ranks are forked, and talk over `lo`")

ROOT = Path(__file__).parents[2]


def run_module(*arguments):
    loopback = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "PYTHONPATH": str(ROOT)}
    command = [sys.executable, "-m", *map(str, arguments)]
    done = subprocess.run(
        command, cwd=ROOT, env=os.environ | loopback, capture_output=True, text=True, timeout=900
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize(
    ("ranks", "backend", "device"),
    [
        (6, "gloo", "cpu"),
        pytest.param(1, "nccl", "cuda", marks=pytest.mark.gpu),
        pytest.param(2, "gloo", "cuda", marks=pytest.mark.gpu),
    ],
)
def test_on_several_ranks(ranks, backend, device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    assert f"{ranks} ranks passed" in run_module("tests.frameworks.torch_on_ranks", ranks, backend, device)


def test_the_recipe_of_the_docs_runs_under_torchrun(tmp_path):
    page = (ROOT / "docs" / "torch_harmonics.md").read_text(encoding="utf-8")
    (recipe,) = [block.code for block in blocks_of(page) if "torchrun" in block.needs]
    (script := tmp_path / "train.py").write_text(recipe + 'print("trained")')
    options = "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"
    assert run_module("torch.distributed.run", *options, script).count("trained") == 2


def test_bad_arguments():
    with pytest.raises(TypeError, match=r"polar_group must be a torch\.distributed\.ProcessGroup"):
        distributed.DistributedRealSHT(9, 16, polar_group=2)
    with pytest.raises(ValueError, match="grid must have the two axes"):
        distributed.DistributedRealSHT(grid=grids.healpix(2), lmax=4)


def test_a_layer_has_no_state_but_its_arguments():
    layer = distributed.DistributedInverseRealVectorSHT(9, 16)
    state = layer.__getstate__().keys() - vars(torch.nn.Module()).keys()
    assert state == {"nlat", "nlon", "lmax", "mmax", "grid", "norm", "csphase"} and not layer.state_dict()
