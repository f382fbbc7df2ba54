"""The command line: `numbasht check` and `numbasht info`."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from numbasht import _self_check, _skies
from numbasht._report import show_config
from numbasht._version import __version__

__all__ = ["main"]


def _check(arguments: argparse.Namespace) -> int:
    sky = _skies.built_in() if arguments.map is None else _skies.read(arguments.map)
    return 0 if _self_check.run(sky) else 1


def _info(arguments: argparse.Namespace) -> int:
    show_config()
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
    command("info", "print versions, devices, and why a GPU is or is not in use").set_defaults(run=_info)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status: 0, 1 if a check failed, or 2 if it could not run.

    Examples
    --------
    >>> main(["info"])  # doctest: +ELLIPSIS
    numbasht ...
    0
    """
    arguments = _parser().parse_args(argv)
    try:
        return int(arguments.run(arguments))
    except (ValueError, RuntimeError, MemoryError) as error:  # each has a message meant for users
        print("numbasht:", *str(error).split(), file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main())
