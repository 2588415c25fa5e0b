"""How the time and the memory of the race's workloads grow at ten times their size.

    python benchmarks/growth.py [NAME ...]

One axis grows tenfold, from the size that the race has, or from 48 MiB of inputs if that is less. A time is
the median call of the best round. Memory is the most that a call holds at once, by `tracemalloc`: results,
scratch and workspace. The smaller arrays may fit in a cache, so `copy` shows what happens to the time of a
plain pass over as many bytes. Both results are checked against float64 NumPy, which needs about 12 GiB.
"""

from __future__ import annotations

import math
import sys
from dataclasses import replace
from functools import partial

import numpy as np
from attention import peak_bytes
from race import TOLERANCE, as_list, error_of, load, median_time, settle
from workloads import Workload

import plait

FACTOR, MOST_BYTES = 10, 48 << 20
AXES = {
    **dict.fromkeys(["matmul", "matmul_ragged", "matmul_f64"], (0, None)),
    **dict.fromkeys(["transpose_add", "cosine_transposed"], (0, 1)),
    "matmul_skinny": (None, 1),
}
"""The axis of each argument that grows, unless it is the first of all that begin like the first argument."""


def resized(workload: Workload, factor: int) -> Workload:
    shapes, first = workload.shapes, workload.shapes[0]
    alike = [0 if (len(shape), shape[0]) == (len(first), first[0]) else None for shape in shapes]
    excess = max(sum(map(math.prod, shapes)) * np.dtype(workload.dtype).itemsize / MOST_BYTES, 1)
    grown = [
        tuple(math.ceil(n / excess) * factor if k == axis else n for k, n in enumerate(shape))
        for shape, axis in zip(shapes, AXES.get(workload.name, alike), strict=True)
    ]
    return replace(workload, shapes=tuple(grown))


def best_time(call) -> float:
    return min(median_time(call, 0.03) for _ in range(3))


def measure(workload: Workload) -> np.ndarray:
    """The seconds of a call and of the copy, and the bytes of a call."""
    inputs, formula = workload.inputs(0), workload.formula
    call = partial(plait.fuse(lambda *arrays: formula(np, *arrays), strict=True), *inputs)
    results = as_list(call())
    expected = formula(np, *[array.astype(np.float64) for array in inputs])
    assert error_of(results, expected, workload.dtype) <= TOLERANCE[workload.dtype], workload
    moved = np.ones(sum(array.nbytes for array in (*inputs, *results)) // 8, np.float32)
    del results, expected
    copy = partial(plait.fuse(lambda x: -x, strict=True), moved)
    settle()  # until the threads of BLAS have stopped spinning
    return np.array([best_time(call), best_time(copy), peak_bytes(call)])


def main() -> None:
    workloads = load("workloads") | load("awkward")
    print(f"{f'at {FACTOR} times the size':24}{'time':>8}{'copy':>8}{'memory':>8}")
    rows = []
    for name in sys.argv[1:] or workloads:
        small, large = (measure(resized(workloads[name], factor)) for factor in (1, FACTOR))
        rows.append(large / small)
        print(f"{name:24}" + "".join(f"{ratio:8.1f}" for ratio in rows[-1]), flush=True)
    for label, summary in (("median", np.median), ("most", np.max)):
        print(f"{label:24}" + "".join(f"{ratio:8.1f}" for ratio in summary(rows, axis=0)))


if __name__ == "__main__":
    main()
