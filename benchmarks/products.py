#!/usr/bin/env python3
"""Measure float32 products of 1024 x 1024 matrices against the machine's peak rate of multiply-adds.

The peak is that of a kernel that does nothing else, on the same threads. The contenders take turns in
shuffled rounds in one process, each after the threads of the last have gone to sleep. A round's time is its
median call. Whatever else shares the caches slows the products but not the peak, so both the best round and
the median one are given.
"""

from __future__ import annotations

import random
import statistics

import numpy as np
from peak import peak_kernel
from race import median_time, settle

import plait
import plait.lang as pl

SIZE, ROUNDS = 1024, 21
BLOCKS = [{"bm": m, "bn": n, "bk": k} for m, n in ((64, 64), (128, 128), (512, 64)) for k in (32, 128, 512)]


@plait.kernel("(m,k),(k,n)->(m,n)", grid=lambda m, n, bm, bn: (pl.cdiv(m, bm), pl.cdiv(n, bn)))
def gemm(a, b, c, *, bm=64, bn=64, bk=32, stages=3):
    i, j = pl.program_id(0) * bm, pl.program_id(1) * bn

    @pl.for_loop(0, a.shape[1], bk, init_args=[pl.constant((bm, bn), "float32", 0)], stages=stages)
    def loop(k, acc):
        return pl.dot(pl.load(a, (i, k), (bm, bk)), pl.load(b, (k, j), (bk, bn)), acc)

    pl.store(c, (i, j), loop[0])


def main():
    a, b = np.random.default_rng(0).standard_normal((2, SIZE, SIZE), np.float32)
    fused = plait.fuse(lambda a, b: a @ b, strict=True)
    tuned = plait.autotune(BLOCKS)(gemm)
    calls = {
        "a @ b, fused": lambda: fused(a, b),
        "a @ b, NumPy's BLAS": lambda: a @ b,
        "the plain kernel, autotuned": lambda: tuned(a, b),
        "the plain kernel, 64 x 64 x 32": lambda: gemm(a, b),
    }
    expected = a.astype(np.float64) @ b
    for name, call in calls.items():
        assert np.abs(call() - expected).max() < 1e-5 * np.abs(expected).max(), name
    calls["peak"], done = peak_kernel(2 * SIZE**3)
    times = {name: [] for name in calls}
    for _ in range(ROUNDS):
        for name in random.sample(list(calls), len(calls)):
            settle()
            times[name].append(median_time(calls[name]))
    times["peak"] = [seconds * 2 * SIZE**3 / done for seconds in times["peak"]]
    print(f"{'':32}{'best round, ms':>16}{'of the peak':>13}{'median round':>16}{'of the peak':>13}")
    for name, each in times.items():
        typical = statistics.median(peak / own for peak, own in zip(times["peak"], each, strict=True))
        best = f"{min(each) * 1e3:16.2f}{min(times['peak']) / min(each):13.1%}"
        print(f"{name:32}{best}{statistics.median(each) * 1e3:16.2f}{typical:13.1%}")


if __name__ == "__main__":
    main()
