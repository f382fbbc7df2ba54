"""numbasht beside PyTorch, CuPy and JAX in one process, and many such processes on one card.

Run this file alone: under pytest-xdist other workers use the card, so its free memory is not checked.
"""

import itertools
import json
import os
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import pytest

from tests.helpers import dense, references, soak
from tests.helpers.scripts import run_script

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(
        not all(map(find_spec, ["torch", "cupy", "jax", "jax_plugins"])),
        reason="needs PyTorch, CuPy and JAX, each for CUDA",
    ),
]

ENVIRONMENT = {
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    "JAX_ENABLE_X64": "1",
    "JAX_PLATFORMS": None,
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
}


def report_of(call):
    return json.loads(
        run_script(f"from tests.helpers import soak; soak.{call}", **ENVIRONMENT).splitlines()[-1]
    )


def test_ten_thousand_transforms_from_two_threads():
    report = report_of("soak(10_000)")
    early, late = report["memory"]
    assert report["same"] == 10_000
    assert late["cache"] == early["cache"]
    # Pools grow in steps of up to 20 MB. The results between the two readings add up to about 1 GB.
    assert late["pools"] - early["pools"] < 32e6
    if "PYTEST_XDIST_WORKER" not in os.environ:
        assert late["card"] - early["card"] < 32e6


def test_every_start_up_order_in_processes_that_share_the_card():
    flm, (L, spin, nside, _) = soak.coefficients(0), soak.PROBLEMS[0]
    f = soak.transform("inverse", 0, flm)
    expected = references.inverse(flm * dense.valid_entries(L), spin, "healpix", (12 * nside**2,))
    assert references.error(f, expected) < 1e-13
    orders = list(itertools.permutations(soak.LIBRARIES))
    with ThreadPoolExecutor(min(12, max(2, os.cpu_count() or 1))) as processes:
        reports = processes.map(lambda order: report_of(f"start_in_order({order})"), orders)
        assert dict(zip(orders, reports, strict=True)) == {order: [soak.digest(f)] * 4 for order in orders}
