#!/usr/bin/env python3
"""Measure what a hand-written kernel costs beyond its work: a warm call, and compiling a loop."""

from __future__ import annotations

import os
import tempfile
import timeit

import numpy as np

import plait
import plait.lang as pl


@plait.kernel("(n)->(16)")
def total(x, y, *, trips):
    @pl.for_loop(trips, init_args=[pl.constant((16,), "float32", 0)])
    def loop(i, acc):
        return acc + pl.load(x, (i * 16,), (16,))

    pl.store(y, (0,), loop[0])


@plait.kernel("(n),(n)->(n)", grid=lambda n: (pl.cdiv(n, 256),))
def add(x, y, z):
    i = pl.program_id(0) * 256
    pl.store(z, (i,), pl.load(x, (i,), (256,)) + pl.load(y, (i,), (256,)))


def main() -> None:
    x, z = np.ones((2, 64), np.float32)
    for name, call in {"new output": lambda: add(x, x), "given output": lambda: add(x, x, z)}.items():
        print(f"warm call, {name}: {min(timeit.repeat(call, number=1000, repeat=20)) * 1e3:.1f} µs")

    for trips in (2, 10**6):
        seconds = [timeit.timeit(lambda n=trips + k: total.compile(x, trips=n), number=1) for k in range(3)]
        print(f"compiling a loop of {trips:,} trips: {min(seconds) * 1e3:.0f} ms")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["PLAIT_CACHE_DIR"]:
        main()
