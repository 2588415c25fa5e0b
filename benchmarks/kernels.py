#!/usr/bin/env python3
"""Measure hand-written kernels: the manual's plain GEMM against BLAS, a warm call, and compiling a loop.

The two products take turns, with a pause before each so that the other's threads have gone to sleep. A time
is the median of the rounds' medians, and a ratio the median of the ratios within each round.
"""

from __future__ import annotations

import os
import statistics
import tempfile
import time
import timeit

import numpy as np
from race import median_time

import plait
import plait.lang as pl

ROUNDS = 7
PAUSE = 0.15  # seconds
BLOCKS = [(64, 64, 32), (128, 128, 64), (128, 128, 256), (256, 256, 128), (256, 256, 256)]


@plait.autotune([{"bm": bm, "bn": bn, "bk": bk} for bm, bn, bk in BLOCKS])
@plait.kernel("(m,k),(k,n)->(m,n)", grid=lambda m, n, bm, bn: (pl.cdiv(m, bm), pl.cdiv(n, bn)))
def gemm(a, b, c, *, bm=64, bn=64, bk=32):
    i, j = pl.program_id(0) * bm, pl.program_id(1) * bn

    @pl.for_loop(0, a.shape[1], bk, init_args=[pl.constant((bm, bn), "float32", 0)], stages=3)
    def loop(k, acc):
        return pl.dot(pl.load(a, (i, k), (bm, bk)), pl.load(b, (k, j), (bk, bn)), acc)

    pl.store(c, (i, j), loop[0])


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


def after_a_pause(function, *args):
    time.sleep(PAUSE)
    return median_time(lambda: function(*args))


def main() -> None:
    a, b = np.random.default_rng(0).standard_normal((2, 1024, 1024), np.float32)
    np.testing.assert_allclose(gemm(a, b), a.astype(np.float64) @ b, atol=1e-3)
    rounds = [(after_a_pause(gemm, a, b), after_a_pause(np.matmul, a, b)) for _ in range(ROUNDS)]
    ours, blas = (statistics.median(times) * 1e3 for times in zip(*rounds, strict=True))
    ratio = statistics.median(mine / theirs for mine, theirs in rounds)
    print(f"GEMM 1024³, autotuned: {ours:.1f} ms, BLAS {blas:.1f} ms, {ratio:.2f}× its time")  # noqa: RUF001

    x, z = a[0, :64].copy(), b[0, :64].copy()
    for name, call in {"new output": lambda: add(x, x), "given output": lambda: add(x, x, z)}.items():
        print(f"warm call, {name}: {min(timeit.repeat(call, number=1000, repeat=20)) * 1e3:.1f} µs")

    for trips in (2, 10**6):
        seconds = [timeit.timeit(lambda n=trips + k: total.compile(x, trips=n), number=1) for k in range(3)]
        print(f"compiling a loop of {trips:,} trips: {min(seconds) * 1e3:.0f} ms")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["PLAIT_CACHE_DIR"]:
        main()
