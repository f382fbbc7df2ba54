"""Check the planner's constants on this GPU.

    python benchmarks/calibrate.py

It sets each case's default configuration beside the best that the tuner finds. Then it times NumPy arrays on
both backends, to show where `method="auto"` should move them to the GPU, and the code paths of older cards.
"""

from __future__ import annotations

import dataclasses

import hardware
from suite.cases import GPU_CASES, Case, median_seconds

from numbasht._devices.cuda import devices
from numbasht._devices.cuda.backend import Limits
from numbasht._geometry.problem import make_problem
from numbasht._planner import configure
from numbasht._runtime import selection, tuning

CARDS = {"T4": ((7, 5), 64, 32), "A100": ((8, 0), 163, 1), "RTX 4090": ((8, 9), 99, 32)}  # with KiB shared
SWEEP = [Case(ratio * nside, nside, spin=spin) for nside in (128, 1024) for ratio, spin in ((1, 0), (3, 2))]
HOST_CASES = [Case(2 * nside, nside, on_host=True) for nside in (16, 32, 64, 128, 256, 512)]


def check_planner(cases: list[Case]) -> None:
    device = devices.open_device(None)
    for case in cases:
        problem = make_problem(**case.arguments)
        default = selection.planned_config(problem, device, case.batch)
        best, shortest, first = tuning.search(problem, device, case.batch, default, lambda done, total: None)
        changes = {
            name: value for name, value in dataclasses.asdict(best).items() if value != getattr(default, name)
        }
        print(f"{case}: the default takes {first / shortest:.3f} of the best time {changes}", flush=True)


def find_crossing() -> None:
    for case in HOST_CASES:
        cpu, gpu = (
            sum(median_seconds(call, 0.05) for call in case.calls(backend).values())
            for backend in ("cpu", "cuda")
        )
        choice = "GPU" if selection.gpu_pays(make_problem(**case.arguments), 1) else "CPU"
        print(f"{case}: CPU {1e3 * cpu:.3f} ms, GPU {1e3 * gpu:.3f} ms; auto takes the {choice}")


def time_other_cards() -> None:
    multiprocessors = devices.open_device(None).multiprocessors
    for single in False, True:
        case = Case(4096, 2048, packed=True, single=single)
        sizes = selection.sizes_of(make_problem(**case.arguments), 1)
        for card, (capability, shared, slowdown) in CARDS.items():
            config = configure(sizes, Limits(capability, multiprocessors, shared << 10, slowdown))
            config = dataclasses.replace(config, fft_cells=(shared << 10) // (8 if single else 16))
            inverse, forward = (1e3 * median_seconds(call) for call in case.calls("cuda", config).values())
            print(f"{case}, as on the {card}: {inverse:.3g} / {forward:.3g} ms", flush=True)


def main() -> None:
    print(f"Hardware: {hardware.description()}")
    check_planner([case for case in GPU_CASES if not case.iter] + SWEEP)
    find_crossing()
    time_other_cards()


if __name__ == "__main__":
    main()
