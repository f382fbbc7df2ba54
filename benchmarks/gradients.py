"""The cost of a spectral loss's value and gradient in JAX and PyTorch, against that of its parts.

    python benchmarks/gradients.py --nside 512

The parts are `forward` and `forward_adjoint` on CuPy arrays (NumPy's with `--method cpu`), and the loss's own
value and gradient on given coefficients. The three take turns, and each is timed in two ways: waited for call
by call, and in a loop that waits only at its end, as an optimiser's does. JAX and PyTorch are set to raise if
they copy between host and device during the timed calls.
"""

from __future__ import annotations

import argparse
import os
import statistics
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np

import numbasht


class Contender(NamedTuple):
    alone: Callable[[], Any]
    whole: Callable[[], Any]
    wait: Callable[[Any], Any]
    setting: Callable[[], AbstractContextManager[Any]]
    to_numpy: Callable[[Any], Any]


def milliseconds(work: Callable[[], Any], wait: Callable[[Any], Any], calls_between_waits: int) -> float:
    times = []
    for _ in range(max(3, 30 // calls_between_waits)):
        begin = time.perf_counter()
        for _ in range(calls_between_waits):
            result = work()
        wait(result)
        times.append(1e3 * (time.perf_counter() - begin) / calls_between_waits)
    return statistics.median(times)


def spectral_loss(flm: Any, orders: Any) -> Any:
    """The squared distance of the power spectrum from a flat one. `orders` is 2 l + 1."""
    return (((flm.real**2 + flm.imag**2).sum(-1) / orders - 1) ** 2).sum()


def bare_transforms(plan: numbasht.Plan, f: Any) -> tuple[Callable[[], Any], Callable[[Any], Any]]:
    if plan.backend == "cpu":
        return lambda: plan.forward_adjoint(plan.forward(f)), lambda result: None
    import cupy

    on_gpu = cupy.asarray(f)
    return lambda: plan.forward_adjoint(plan.forward(on_gpu)), lambda result: result.device.synchronize()


def in_jax(plan: numbasht.Plan, arrays: list[Any]) -> Contender:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    import jax

    jax.config.update("jax_enable_x64", True)
    f, flm, orders = jax.device_put(arrays, jax.devices(plan.backend)[0])
    alone = jax.jit(jax.value_and_grad(spectral_loss))
    whole = jax.jit(jax.value_and_grad(lambda f, orders: spectral_loss(plan.forward(f), orders)))
    guard = partial(jax.transfer_guard, "disallow")
    return Contender(
        lambda: alone(flm, orders)[1], lambda: whole(f, orders)[1], jax.block_until_ready, guard, np.asarray
    )


def in_torch(plan: numbasht.Plan, arrays: list[Any], one_thread: bool = False) -> Contender:
    """Unless `one_thread`, PyTorch hands a GPU's backward pass to another thread."""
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

    alone, whole = partial(gradient, lambda flm: flm, flm), partial(gradient, plan.forward, f)
    setting = partial(torch.autograd.set_multithreading_enabled, not one_thread)
    return Contender(alone, whole, wait, setting, lambda result: wait(result).numpy(force=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--nside", type=int, default=512, help="L is twice this")
    parser.add_argument("--method", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    nside, L = options.nside, 2 * options.nside
    plan = numbasht.Plan(L, nside=nside, sampling="healpix", method=options.method, reality=True)
    f, orders = np.random.default_rng(0).normal(size=12 * nside**2), 2.0 * np.arange(L) + 1
    flm = plan.forward(f)
    spectrum = (abs(flm) ** 2).sum(-1) / orders
    expected = plan.forward_adjoint(4 * ((spectrum - 1) / orders)[:, None] * flm)
    bare = bare_transforms(plan, f)

    print(f"nside {nside}, L {L}, {plan.backend}; medians in ms; the ratio is the whole to its two parts")
    print("| Framework | Waits | Two transforms | Loss alone | Value and gradient | Ratio (range) |")
    print("|---|---|---|---|---|---|")
    for name, prepare in (
        ("torch", in_torch),
        ("torch, one thread", partial(in_torch, one_thread=True)),
        ("jax", in_jax),
    ):
        if not find_spec(name.split(",")[0]):
            continue
        own = prepare(plan, [f, flm, orders])
        np.testing.assert_allclose(
            own.to_numpy(own.whole()), expected, rtol=0, atol=1e-10 * abs(expected).max()
        )
        for waits, calls in ("after each call", 1), ("after 30 calls", 30):
            timed = bare, (own.alone, own.wait), (own.whole, own.wait)
            with own.setting():
                times = np.array(
                    [[milliseconds(*each, calls) for each in timed] for _ in range(options.rounds)]
                )
            ratios = times[:, 2] / times[:, :2].sum(axis=1)
            medians = " | ".join(f"{median:.3f}" for median in np.median(times, axis=0))
            ratio = f"{np.median(ratios):.2f} ({ratios.min():.2f} to {ratios.max():.2f})"
            print(f"| {name} | {waits} | {medians} | {ratio} |", flush=True)


if __name__ == "__main__":
    main()
