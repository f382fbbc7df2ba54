"""The cost of a spectral loss's value and gradient in JAX and PyTorch, against that of its parts.

    python benchmarks/gradients.py --nside 512

The parts are `forward` and `forward_adjoint` on CuPy arrays (NumPy's with `--method cpu`), and the loss's own
value and gradient on given coefficients. Each time is a median of calls that are waited for one by one. JAX
and PyTorch are set to raise if they copy between host and device during the timed calls.
"""

from __future__ import annotations

import argparse
import os
import statistics
import time
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import numpy as np

import numbasht


def milliseconds(work: Callable[[], Any], wait: Callable[[Any], Any], repeats: int) -> float:
    times = []
    for _ in range(3 + repeats):
        begin = time.perf_counter()
        wait(work())
        times.append(1e3 * (time.perf_counter() - begin))
    return statistics.median(times[3:])


def spectral_loss(flm: Any, orders: Any) -> Any:
    """The squared distance of the power spectrum from a flat one. `orders` is 2 l + 1."""
    return (((flm.real**2 + flm.imag**2).sum(-1) / orders - 1) ** 2).sum()


def bare_transforms(plan: numbasht.Plan, f: Any, repeats: int) -> float:
    def wait(result: Any) -> None:
        if plan.backend == "cuda":
            result.device.synchronize()

    if plan.backend == "cuda":
        import cupy

        f = cupy.asarray(f)
    return milliseconds(lambda: plan.forward_adjoint(plan.forward(f)), wait, repeats)


def in_jax(plan: numbasht.Plan, arrays: list[Any], repeats: int) -> tuple[float, float, Any]:
    """The times of the loss alone and of the whole, and the gradient."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    import jax

    jax.config.update("jax_enable_x64", True)
    f, flm, orders = jax.device_put(arrays, jax.devices(plan.backend)[0])
    alone = jax.jit(jax.value_and_grad(spectral_loss))
    whole = jax.jit(jax.value_and_grad(lambda f, orders: spectral_loss(plan.forward(f), orders)))
    gradient = np.asarray(whole(f, orders)[1])
    with jax.transfer_guard("disallow"):
        return (
            milliseconds(lambda: alone(flm, orders), jax.block_until_ready, repeats),
            milliseconds(lambda: whole(f, orders), jax.block_until_ready, repeats),
            gradient,
        )


def in_torch(plan: numbasht.Plan, arrays: list[Any], repeats: int) -> tuple[float, float, Any]:
    import torch

    f, flm, orders = (torch.tensor(array, device=plan.backend) for array in arrays)
    on_gpu = plan.backend == "cuda"

    def gradient(transform: Callable[[Any], Any], leaf: Any) -> Any:
        if on_gpu:
            torch.cuda.set_sync_debug_mode("error")
        return torch.autograd.grad(spectral_loss(transform(leaf.requires_grad_()), orders), leaf)[0]

    def wait(result: Any) -> Any:
        if on_gpu:
            torch.cuda.set_sync_debug_mode("default")
            torch.cuda.synchronize()
        return result

    return (
        milliseconds(lambda: gradient(lambda flm: flm, flm), wait, repeats),
        milliseconds(lambda: gradient(plan.forward, f), wait, repeats),
        wait(gradient(plan.forward, f)).numpy(force=True),
    )


def in_torch_on_one_thread(plan: numbasht.Plan, arrays: list[Any], repeats: int) -> tuple[float, float, Any]:
    """By default a GPU's backward pass is handed to another thread, which slows the host's share of both."""
    import torch

    with torch.autograd.set_multithreading_enabled(False):
        return in_torch(plan, arrays, repeats)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--nside", type=int, default=512, help="L is twice this")
    parser.add_argument("--method", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--repeats", type=int, default=50)
    options = parser.parse_args()
    nside, L = options.nside, 2 * options.nside
    plan = numbasht.Plan(L, nside=nside, sampling="healpix", method=options.method, reality=True)
    f, orders = np.random.default_rng(0).normal(size=12 * nside**2), 2.0 * np.arange(L) + 1
    flm = plan.forward(f)
    spectrum = (abs(flm) ** 2).sum(-1) / orders
    expected = plan.forward_adjoint(4 * ((spectrum - 1) / orders)[:, None] * flm)
    bare = bare_transforms(plan, f, options.repeats)

    print(f"nside {nside}, L {L}, {plan.backend}; times in ms")
    print("| Framework | Two transforms | Loss alone | Value and gradient | Ratio | Gradient's error |")
    print("|---|---|---|---|---|---|")
    for name, measure in ("jax", in_jax), ("torch", in_torch), ("torch, one thread", in_torch_on_one_thread):
        if find_spec(name.split(",")[0]):
            alone, whole, gradient = measure(plan, [f, flm, orders], options.repeats)
            ratio, error = (
                whole / (bare + alone),
                np.linalg.norm(gradient - expected) / np.linalg.norm(expected),
            )
            print(
                f"| {name} | {bare:.3f} | {alone:.3f} | {whole:.3f} | {ratio:.2f} | {error:.0e} |", flush=True
            )


if __name__ == "__main__":
    main()
