#!/usr/bin/env python3
"""Measure how the first call, which traces and compiles, grows with the number of operations.

`chain` repeats four operations, so its kernels can be shared. `random` draws each operation, its
operands and its constants at random, so they cannot. Each measurement is made in a new process with an
empty disk cache, after a trivial function has started the runtime. Results are checked against NumPy.
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import random
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np

import plait

# One operation each, with NumPy's very bits. `a` is the last value, `b` a recent one, `x` an input.
OPERATIONS = (
    lambda a, b, x, c: a + x,
    lambda a, b, x, c: c - a,
    lambda a, b, x, c: a * c,
    lambda a, b, x, c: a / (1 + c),
    lambda a, b, x, c: np.abs(a),
    lambda a, b, x, c: np.minimum(a, b),
    lambda a, b, x, c: np.maximum(a, b),
    lambda a, b, x, c: np.copysign(a, b),
)


def chain(operations):
    def function(x, y):
        for _ in range(operations // 4):
            x = np.abs(x * 0.75 + y) - 0.5
        return x

    return function


def tangle(operations):
    """Every operation uses the one before, so that none is dead, and some an earlier one too."""
    rng = random.Random(0)
    steps = [(rng.choice(OPERATIONS), rng.randrange(7), rng.uniform(0.5, 1)) for _ in range(operations)]

    def function(x, y):
        recent = [x, y] * 4
        for operation, other, constant in steps:
            recent = [*recent[1:], operation(recent[-1], recent[other], (x, y)[other % 2], constant)]
        return recent[-1]

    return function


FUNCTIONS = {"chain": chain, "random": tangle}


def measure(name, operations):
    """The seconds of the first call, and the number of kernels."""
    x, y = np.random.default_rng(0).standard_normal((2, 1000), np.float32)
    function = FUNCTIONS[name](operations)
    with tempfile.TemporaryDirectory() as os.environ["PLAIT_CACHE_DIR"]:
        plait.fuse(lambda a: a + a, strict=True)(x)
        fused = plait.fuse(function, strict=True)
        start = time.perf_counter()
        result = fused(x, y)
        seconds = time.perf_counter() - start
        np.testing.assert_array_equal(result, function(x, y))
        return seconds, len(fused.compile(x, y).kernels)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("operations", nargs="*", type=int, default=[100, 300, 1000, 3000, 10_000])
    args = parser.parse_args()
    print(f"{'function':10}{'operations':>12}{'kernels':>10}{'first call, ms':>17}{'us an operation':>18}")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as fresh:
        for name in FUNCTIONS:
            for operations in args.operations:
                seconds, kernels = fresh.submit(measure, name, operations).result()
                each = seconds / operations * 1e6
                print(f"{name:10}{operations:12}{kernels:10}{seconds * 1e3:17.0f}{each:18.0f}", flush=True)


if __name__ == "__main__":
    main()
