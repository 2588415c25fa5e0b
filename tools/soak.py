"""Check that a process holds its memory over many shapes and many functions. It needs Linux's /proc.

    python tools/soak.py [--shapes 10000] [--functions 3000]

Every call has a new shape, or is of a new function with a kernel of its own, and is compared with NumPy.
Memory rises until the caches are full, which for kernels takes 1,024 functions. The exit status is 1 if it
still rises over the last third of either run: by a twentieth for the resident set, or a tenth for the code.
"""

from __future__ import annotations

import argparse
import gc
import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

import plait

_REPORTS = 6
_UNARY = ("abs(x)", "x * x", "np.tanh(x)", "x - x.max(-1, keepdims=True)", "x + x.mean(0)", "x[::-1] + x")


def _softmax(x):
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


_FUSED = [
    plait.fuse(function, strict=True)
    for function in (_softmax, lambda x: x * 2 + 1, lambda x: x - x.mean(0), lambda x: np.tanh(x @ x.T))
]


def _check(fused, shape: tuple[int, int]) -> None:
    x = np.random.default_rng(0).uniform(-1, 1, shape)
    np.testing.assert_allclose(fused(x), fused.on("eager")(x), rtol=1e-9, atol=1e-9)


def new_shape(number: int) -> None:
    """Late shapes are no larger than early ones, up to 101 * 103 of them."""
    rows, rest = number % 101, number // 101
    _check(_FUSED[number % len(_FUSED)], (2 + rows, 2 + rest // 103 * 103 + (rest + 37 * rows) % 103))


def new_function(number: int) -> None:
    first, second = _UNARY[number % len(_UNARY)], _UNARY[number // len(_UNARY) % len(_UNARY)]
    scope = {"np": np}
    exec(f"def function(x):\n x = {first} + {number}.5 / 1000\n return {second}", scope)
    _check(plait.fuse(scope["function"], strict=True), (20, 50))


def held() -> tuple[float, float]:
    """MiB of the resident set, and of executable memory that belongs to no file."""
    gc.collect()
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")
    maps = [line.split() for line in Path("/proc/self/maps").read_text().splitlines()]
    spans = [fields[0].split("-") for fields in maps if "x" in fields[1] and len(fields) == 5]
    return resident / 2**20, sum(int(high, 16) - int(low, 16) for low, high in spans) / 2**20


def soak(what: str, step: Callable[[int], None], count: int) -> bool:
    marks = []
    for part in range(_REPORTS):
        for number in range(count * part // _REPORTS, done := count * (part + 1) // _REPORTS):
            step(number)
        marks.append(held())
        print(f"{done:>7,} {what}: {marks[-1][0]:.1f} MiB resident, {marks[-1][1]:.1f} of code", flush=True)
    (resident, code), (last_resident, last_code) = marks[-1 - _REPORTS // 3], marks[-1]
    return last_resident <= 1.05 * resident and last_code <= 1.1 * code


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--shapes", type=int, default=10_000)
    parser.add_argument("--functions", type=int, default=3000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as os.environ["PLAIT_CACHE_DIR"]:
        holds = soak("shapes", new_shape, options.shapes) & soak("functions", new_function, options.functions)
    print("memory holds" if holds else "memory still rises")
    return not holds


if __name__ == "__main__":
    sys.exit(main())
