#!/usr/bin/env python3
"""Measure what `compute_with` gains: the same schedule with and without that one call.

Both kernels keep a value for a later pass. Without `compute_with`, a loop that only loads fills the
buffer; with it, the loads are interleaved with the first reduction. `fuse` is there for comparison.

The programs take turns in shuffled rounds in one process. A time is the median of the rounds' medians,
and a gain the median of the ratios within each round. Results are checked against float64 NumPy.
"""

from __future__ import annotations

import random
import statistics

import numpy as np
from race import median_time

import plait

ROUNDS = 21


def outer_normalisation(x):
    mean, _, _ = plait.welford(x.astype(np.float32), (0, 1, 2), keepdims=True)
    return (x.astype(np.float32) - mean).astype(np.float16)


def schedule_outer(shape, interleave):
    """The cached input is persistent across the grid."""
    with plait.Fusion() as f:
        x = f.input(shape, "float16")
        mean, _, _ = plait.welford(x.astype(np.float32), (0, 1, 2), keepdims=True)
        f.output(out := (x.astype(np.float32) - mean).astype(np.float16))
    s = plait.Schedule(f)
    cache = s[x].cache_after()
    # [blocks, groups of rows, vectors of channels, 16 distant rows, lanes]
    s[out].merge(0).merge(0).split(1, 32).split(0, 16, inner=False).split(1, 32, inner=False)
    s[out].reorder([1, 2, 3, 0, 4])
    s.transform_like(s[out])
    s[out].parallelize(0, "block.x").parallelize(3, "unroll").parallelize(4, "vector")
    s.parallelize_like(s[out])
    s[mean].rfactor([3])
    s.inline_most()
    s[out].stream_stores()
    if interleave:
        cache.compute_with(-1, best_effort=True)
    return s.compile()


def layer_norm(h, weight, bias):
    mean = h.mean(-1, keepdims=True)
    var = np.square(h - mean).mean(-1, keepdims=True)
    return (h - mean) * (1 / np.sqrt(var + 1e-5)) * weight + bias, mean, var


def residual_layer_norm(x, residual, weight, bias):
    return layer_norm(x + residual, weight, bias)[0]


def schedule_rows(shape, interleave):
    """The sum of input and residual is persistent in each row."""
    with plait.Fusion() as f:
        x, residual, weight, bias = (
            f.input(each, "float32") for each in (shape, shape, shape[1:], shape[1:])
        )
        out, mean, var = layer_norm(h := x + residual, weight, bias)
        f.output(out)
    s = plait.Schedule(f)
    s[h].split(1, 64).split(1, 16)  # [rows, chains, steps, lanes]
    s.transform_like(s[h])
    s[h].parallelize(0, "block.x").parallelize(3, "vector")
    s.parallelize_like(s[h])
    for reduction in (mean, var):
        s[reduction].rfactor([2])
        s[reduction].rfactor([2])
    s.inline_most()
    if np.prod(shape) > 1 << 21:
        s[out].stream_stores()
    if interleave:
        s[h].compute_with(-1, best_effort=True)
    return s.compile()


def cases():
    rng = np.random.default_rng(0)
    shape = (256, 14, 14, 512)
    x = rng.standard_normal(shape, np.float32).astype(np.float16)
    yield "outer Welford f16", outer_normalisation, schedule_outer, [x], 2e-3
    for shape in ((8192, 768), (128, 768)):
        arguments = [rng.standard_normal(each, np.float32) for each in (shape, shape, shape[1:], shape[1:])]
        yield "residual layer norm", residual_layer_norm, schedule_rows, arguments, 1e-5


def main():
    print(f"{'microseconds':42}{'without':>10}{'with':>10}{'gain':>8}{'fuse':>10}")
    for name, formula, schedule, arguments, tolerance in cases():
        shape = arguments[0].shape
        programs = [schedule(shape, False), schedule(shape, True), plait.fuse(formula, strict=True)]
        expected = formula(*[x.astype(np.float64) for x in arguments])
        for program in programs:
            np.testing.assert_allclose(program(*arguments), expected, rtol=tolerance, atol=tolerance)
        times = [[], [], []]
        for _ in range(ROUNDS):
            for k in random.sample(range(3), 3):
                times[k].append(median_time(lambda p=programs[k], a=arguments: p(*a)))
        without, together, fused = (statistics.median(each) * 1e6 for each in times)
        gain = statistics.median(a / b for a, b in zip(*times[:2], strict=True)) - 1
        print(
            f"{f'{name} {list(shape)}':42}{without:10.1f}{together:10.1f}{gain:8.0%}{fused:10.1f}", flush=True
        )


if __name__ == "__main__":
    main()
