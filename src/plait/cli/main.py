"""Parses the command line, and turns whatever goes wrong into one line and an exit status."""

from __future__ import annotations

import argparse
import math
import os
import re
import sys
import traceback
from collections.abc import Sequence
from typing import NoReturn

import plait
from plait.base import disk
from plait.cli import bench, cache, doctor, explain
from plait.cli.status import Status, UsageError, diagnosed, in_one_line
from plait.cpu.target import host_target
from plait.program import default_target
from plait.runtime import threads
from plait.runtime.targets import AUTOMATIC, TARGETS

_STATUSES = """\
exit status:
  0   all is well
  1   a result is wrong, a check has failed, or the target or the cache cannot be used
  2   a bad file, name, argument, option or environment variable
  3   the function cannot be fused, and would fall back to NumPy
  4   the function, or the import of its file, has raised an exception
  70  a fault in Plait"""

_ARGUMENTS = """\
each ARGUMENT is one of:
  f32[4096,1024]   an array of normal floats, of integers from 0 to 9, or of bools
  f64[1000]:0..1   the same, uniform from the first bound up to the second
  f32[?,1024]      an extent that is known only at run time (explain only)
  data.npy         the array in a file
  0.5  None  'f32(2)'  '(0,1)'  '[f32[3],f32[3]]'  '"text"'
  axis=-1          a keyword, with any of these or a bare word

example:
  plait {} model.py:softmax 'f32[4096,1024]' axis=-1"""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(Status.USAGE, f"plait: error: {message} (see {self.prog} --help)\n")


def _seconds(text: str) -> float:
    try:
        if 0 <= float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds")


def _parser() -> argparse.ArgumentParser:
    layout = argparse.RawDescriptionHelpFormatter
    parser = _Parser(prog="plait", description=plait.__doc__, epilog=_STATUSES, formatter_class=layout)
    parser.add_argument("--version", action="version", version=f"plait {plait.__version__}")
    commands = parser.add_subparsers(title="commands", dest="command", required=True)

    def command(name: str, about: str) -> argparse.ArgumentParser:
        sentence = f"{about[0].upper()}{about[1:]}."
        return commands.add_parser(name, help=about, description=sentence, formatter_class=layout)

    def on_a_function(name: str, about: str) -> argparse.ArgumentParser:
        # Its arguments are what argparse leaves over, so they may start with a minus or follow an option.
        made = command(name, about)
        made.usage, made.epilog = "%(prog)s FUNCTION [ARGUMENT ...] [options]", _ARGUMENTS.format(name)
        made.add_argument("function", metavar="FUNCTION", help="file.py:name or package.module:name")
        targets = [target for target in TARGETS if target != "eager"]
        made.add_argument("--target", choices=targets, help="default: PLAIT_TARGET, or else cpu")
        made.add_argument("--traceback", action="store_true", help="show all of an exception's traceback")
        return made

    demo = command("demo", "fuse some NumPy functions, check their results, and time them beside NumPy")
    demo.add_argument("--quick", action="store_true", help="use small arrays, and time them only briefly")
    explaining = on_a_function("explain", "show a function's kernels, their schedules and the bytes moved")
    explaining.add_argument("--source", choices=explain.STAGES, help="show this stage's text instead")
    timing = on_a_function("bench", "check a function against NumPy, and time both")
    timing.add_argument("--seconds", type=_seconds, default=1.0, help="how long to time each; default: 1")
    command("doctor", "say what Plait finds on this machine, and compile a kernel")
    caching = command("cache", "show, trim or clear the disk cache")
    actions = ("info", "trim", "clear")
    caching.add_argument("action", nargs="?", choices=actions, default="info", help="default: info")
    caching.add_argument("size", nargs="?", help="what trim leaves, such as 100M; default: the limit")
    return parser


def _run(options: argparse.Namespace, words: list[str]) -> int:
    if options.command == "doctor":  # which reports bad settings among the rest
        return doctor.run()
    try:
        threads.num_threads(), host_target(), disk.limit()
        target = getattr(options, "target", None) or default_target()
    except (ValueError, plait.PlaitError) as error:
        raise UsageError(in_one_line(error)) from error
    target = "cpu" if target in (AUTOMATIC, "eager") else target
    match options.command:
        case "explain":
            return explain.run(options.function, words, target, options.source)
        case "bench":
            return bench.run(options.function, words, target, options.seconds)
        case "cache":
            return cache.run(options.action, options.size)
    from plait.cli import demo  # here, because it alone needs rich

    return demo.run(quick=options.quick)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    options, words = parser.parse_known_args(arguments)
    for word in words:
        if not hasattr(options, "function") or re.match(r"-(?![\d.]|inf$)", word):
            parser.exit(Status.USAGE, f"plait: error: {options.command} does not take {word!r}\n")
    try:
        status = _run(options, words)
        sys.stdout.flush()
        return status
    except KeyboardInterrupt:
        return Status.INTERRUPTED
    except BrokenPipeError:  # as under `head`. The interpreter would fail again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return Status.BROKEN_PIPE
    except (Exception, SystemExit) as error:  # A script may well exit as it is imported.
        status, text = diagnosed(error)
        if status == Status.FAULT or getattr(options, "traceback", False):
            traceback.print_exception(error)
        print(f"plait: error: {text}", file=sys.stderr)
        return status
