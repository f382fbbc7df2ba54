"""The command line: `numbasht check`, `compile`, `info` and `tune`."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from numbasht._checks import integer
from numbasht._cli import ahead_of_time, map_files, skies
from numbasht._cli.check import run as run_check
from numbasht._cli.info import show_config
from numbasht._devices.cuda import devices
from numbasht._geometry.problem import PRECISIONS, in_single, make_problem
from numbasht._runtime import selection, tuning
from numbasht._version import __version__

__all__ = ["main"]


def _check(arguments: argparse.Namespace) -> int:
    sky = skies.built_in() if arguments.map is None else map_files.read(arguments.map)
    return 0 if run_check(sky) else 1


def _compile(arguments: argparse.Namespace) -> int:
    ahead_of_time.fill_cache(arguments.targets, in_single(arguments.precision))
    return 0


def _info(arguments: argparse.Namespace) -> int:
    show_config()
    return 0


def _tune(arguments: argparse.Namespace) -> int:
    sampling = arguments.sampling or ("healpix" if arguments.nside else "mw")
    sizes = arguments.L, arguments.spin, arguments.nside, sampling, arguments.reality
    problem = make_problem(
        *sizes, shape=arguments.shape, layout=arguments.layout, precision=arguments.precision
    )
    batch = integer("batch", arguments.batch, 1)
    device = devices.open_device(None if arguments.device is None else integer("device", arguments.device, 0))
    planned = selection.planned_config(problem, device, batch)
    best, shortest, first = tuning.tune(problem, device, batch, planned)
    print(f"{device.name}: {1e3 * shortest:.3f} ms a map for both directions, {1e3 * first:.3f} ms untuned")
    print(best)
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="numbasht", description="Fast spherical harmonic transforms.")
    parser.add_argument("--version", action="version", version=f"numbasht {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary)

    check = command("check", "transform a sky map, time it, and compare with healpy if it is installed")
    check.add_argument(
        "map", nargs="?", type=Path, metavar="MAP.fits", help="a HEALPix map (default: a built-in sky)"
    )
    check.set_defaults(run=_check)
    ahead = command("compile", "fill the compile cache, so that no later call waits for the compiler")
    ahead.add_argument(
        "targets",
        nargs="*",
        metavar="TARGET",
        help="cpu, or a GPU's compute capability, such as 9.0 (default: the CPU and each usable GPU)",
    )
    ahead.set_defaults(run=_compile)
    command("info", "print versions, devices, and why a GPU is or is not in use").set_defaults(run=_info)
    tune = command("tune", "find and remember this GPU's fastest configuration for one transform")
    tune.add_argument("L", type=int, help="the band limit; the options are those of Plan")
    tune.add_argument("--nside", type=int)
    tune.add_argument("--sampling", help="default: healpix with --nside, and otherwise mw")
    tune.add_argument("--spin", type=int, default=0)
    tune.add_argument("--reality", action="store_true")
    tune.add_argument("--layout", default="2d")
    tune.add_argument("--shape", type=int, nargs=2, metavar=("NTHETA", "NPHI"))
    tune.add_argument("--batch", type=int, default=1)
    tune.add_argument("--device", type=int)
    tune.set_defaults(run=_tune)
    for subparser in ahead, tune:
        subparser.add_argument(
            "--precision", choices=PRECISIONS.values(), default="double", help="default: double"
        )
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status: 0, 1 if a check failed, or 2 if it could not run.

    If the reader of its output leaves, as `head` does, it stops with 141, a shell's status for SIGPIPE.

    Examples
    --------
    >>> main(["info"])  # doctest: +ELLIPSIS
    numbasht ...
    0
    """
    try:
        try:
            arguments = _parser().parse_args(argv)
            return int(arguments.run(arguments))
        except (ValueError, RuntimeError, MemoryError) as error:  # each has a message meant for users
            print("numbasht:", *(str(error) or type(error).__name__).split(), file=sys.stderr)
            return 2
        finally:
            print(end="", flush=True)  # at exit, a closed pipe could no longer be caught
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # for what is still buffered
        return 141


if __name__ == "__main__":
    sys.exit(main())
