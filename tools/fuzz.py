"""Run the tests' random cases by number, in far greater numbers than `make test` does.

    python tools/fuzz.py graphs --first 0 --cases 20000 [--target cuda-emu]

A case depends only on its kind, its number and the tests' generators. Each failure is printed with its
number, and the exit status is 1 if there was one. Schedules and pipelines on "cpu" also run on "sim".
"""

from __future__ import annotations

import argparse
import faulthandler
import gc
import importlib
import os
import random
import sys
import tempfile
import traceback
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

KINDS: dict[str, tuple[str, str, Callable[[int], Any]]] = {
    "graphs": ("test_random_graphs", "check_program", random.Random),
    "mutations": ("test_random_graphs", "check_mutation", random.Random),
    "normalisations": ("test_random_graphs", "check_normalisations", random.Random),
    "schedules": ("test_random_schedules", "check_one", random.Random),
    "pipelines": ("test_random_pipelines", "check_one", int),
    "kernels": ("test_random_kernels", "test_random_kernel", int),
}
"""The module of the tests, its function that checks one case, and what makes its argument."""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("kind", choices=KINDS)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--cases", type=int, default=1000)
    parser.add_argument("--target", choices=["cpu", "sim", "cuda-emu", "cuda"], default="cpu")
    options = parser.parse_args()
    os.environ["PLAIT_TARGET"] = os.environ["PLAIT_TEST_TARGET"] = options.target
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
    faulthandler.enable()
    gc.set_threshold(100_000)  # collecting as often as usual takes a tenth of the time
    warnings.simplefilter("ignore", RuntimeWarning)
    module, name, argument = KINDS[options.kind]
    check, failed = getattr(importlib.import_module(module), name), []
    with tempfile.TemporaryDirectory() as os.environ["PLAIT_CACHE_DIR"]:
        for number in range(options.first, options.first + options.cases):
            os.environ["PLAIT_VECTOR_BYTES"] = str(16 << number % 3)
            print(f"case {number}", end="\r", file=sys.stderr, flush=True)  # for a crash, which ends the run
            try:
                check(argument(number))
            except Exception:
                failed.append(number)
                print(f"case {number} failed\n{traceback.format_exc()}", flush=True)
    print(f"{options.kind} on {options.target}: {options.cases} cases from {options.first}, failed: {failed}")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
