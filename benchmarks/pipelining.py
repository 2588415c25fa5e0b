#!/usr/bin/env python3
"""Measure what pipelining gains: `fuse` as it is, against `fuse` with heuristics that may not pipeline.

    python benchmarks/pipelining.py [NAME ...]

Both stream their stores where the heuristics choose to, and the one without a pipeline gets the plain
prefetches of any kernel. The last rows are a plain GEMM kernel with `stages=1` and `stages=3`.

The programs take turns in shuffled rounds in one process. A time is the median of the rounds' medians,
and a gain the median of the ratios within each round. Results are checked against float64 NumPy.
"""

from __future__ import annotations

import functools
import os
import random
import statistics
import sys
import tempfile
from unittest import mock

import numpy as np
from products import gemm
from race import TOLERANCE, error_of, median_time
from workloads import WORKLOADS

import plait
from plait.auto.heuristics import auto_schedule
from plait.compiler import clear_memory, counts

ROUNDS = 15
NAMES = (
    "softmax", "log_sum_exp", "add_layer_norm", "rms_norm", "layer_norm_backward",
    "batch_norm_nhwc", "batch_norm_nhwc_f16",
)  # fmt: skip


def program_of(formula, inputs, pipelined):
    """From empty caches, whose keys do not tell the two apart."""
    heuristics = functools.partial(auto_schedule, pipelined=pipelined)
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, PLAIT_CACHE_DIR=folder),
        mock.patch("plait.compiler.backend.auto_schedule", heuristics),
    ):
        clear_memory()
        compiles = counts["compiles"]
        program = plait.fuse(lambda *a: formula(np, *a), strict=True).compile(*inputs)
        assert counts["compiles"] > compiles and ("prefetch" in program.source("loops")) == pipelined
    return functools.partial(program, *inputs)


def fused_cases(names):
    for workload in (w for w in WORKLOADS if w.name in names):
        inputs = workload.inputs(0)
        calls = [program_of(workload.formula, inputs, pipelined) for pipelined in (False, True)]
        expected = workload.formula(np, *[x.astype(np.float64) for x in inputs])
        yield workload.name, calls, expected, workload.dtype


def gemm_cases(names):
    for m, k, n in [(1024, 1024, 1024), (64, 4000, 4000)] * ("gemm" in names):
        a, b = (np.random.default_rng(0).standard_normal(shape, np.float32) for shape in ((m, k), (k, n)))
        calls = [functools.partial(gemm, a, b, stages=stages) for stages in (1, 3)]
        yield f"gemm {m}x{k}x{n}", calls, a.astype(np.float64) @ b, "float32"


def main():
    names = sys.argv[1:] or (*NAMES, "gemm")
    if unknown := set(names) - {*NAMES, "gemm"}:
        sys.exit(f"unknown: {', '.join(sorted(unknown))}. Choose from {', '.join(NAMES)}, gemm")
    print(f"{'microseconds':24}{'without':>10}{'with':>10}{'gain':>8}")
    for cases in (fused_cases(names), gemm_cases(names)):
        for name, calls, expected, dtype in cases:
            for call in calls:
                assert error_of(call(), expected, dtype) <= TOLERANCE[dtype], f"{name} gives a wrong result"
            times = [[], []]
            for _ in range(ROUNDS):
                for k in random.sample(range(2), 2):
                    times[k].append(median_time(calls[k], budget=0.04))
            without, pipelined = (statistics.median(each) * 1e6 for each in times)
            gain = statistics.median(a / b for a, b in zip(*times, strict=True))
            print(f"{name:24}{without:10.1f}{pipelined:10.1f}{gain:7.2f}x", flush=True)


if __name__ == "__main__":
    main()
