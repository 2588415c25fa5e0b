"""Parses the command line. Each command is imported only when it is run."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

import plait
from plait.runtime import threads


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="plait", description=plait.__doc__)
    parser.add_argument("--version", action="version", version=f"plait {plait.__version__}")
    commands = parser.add_subparsers(title="commands", dest="command", required=True)
    about = "fuse some NumPy functions, check their results, and time them beside NumPy"
    demo = commands.add_parser("demo", help=about, description=f"{about[0].upper()}{about[1:]}.")
    demo.add_argument("--quick", action="store_true", help="use small arrays, and time them only briefly")
    options = parser.parse_args(arguments)
    try:
        threads.num_threads()
    except ValueError as error:
        parser.error(str(error))

    from plait.cli.demo import run

    try:
        return run(quick=options.quick)
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())
