"""Attention's time and memory as the sequence grows, and its time with masks, beside PyTorch's.

    python benchmarks/attention.py

The memory is the most that a call holds at once, by `tracemalloc`: the result, scratch and workspace.
"""

from __future__ import annotations

import importlib.util
import time
import tracemalloc
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from workloads import attention

import plait

FEATURES = 64


def best(call: Callable[[], Any], rounds: int = 5) -> float:
    times = []
    for _ in range(rounds + 1):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times)


def peak_bytes(call: Callable[[], Any]) -> int:
    tracemalloc.start()
    call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def inputs(heads: int, length: int, shared: int | None = None) -> list[np.ndarray]:
    rng = np.random.default_rng(0)
    return [rng.standard_normal((1, n, length, FEATURES), "f4") for n in (heads, *[shared or heads] * 2)]


def growth() -> None:
    fused = plait.fuse(lambda *arrays: attention(np, *arrays), strict=True)
    print(f"one head of {FEATURES} features, float32, written as softmax(q @ k.mT / 8) @ v")
    print(f"{'length':>8}{'ms':>10}{'peak MiB':>10}{'the scores would take':>24}")
    for length in (1024, 2048, 4096, 8192, 16384):
        q, k, v = arrays = inputs(1, length)
        wide = [x.astype("f8") for x in (q[..., -64:, :], k, v)]
        np.testing.assert_allclose(fused(*arrays)[..., -64:, :], attention(np, *wide), 1e-4, 1e-5)
        call, scores = partial(fused, *arrays), length**2 * 4 / 2**20
        print(f"{length:8}{best(call, 2) * 1e3:10.1f}{peak_bytes(call) / 2**20:10.2f}{scores:24.0f}")


def masks() -> None:
    import torch

    rng = np.random.default_rng(1)
    cases: dict[str, tuple[list[np.ndarray], Any, bool]] = {
        "no mask": (inputs(12, 1024), None, False),
        "causal": (inputs(12, 1024), None, True),
        "causal, 3 shared heads": (inputs(12, 1024, 3), None, True),
        "half the keys are padding": (inputs(12, 1024), np.arange(1024)[None] < 512, False),
        "random bool mask": (inputs(12, 1024), rng.random((1024, 1024)) < 0.5, False),
        "added bias": (inputs(12, 1024), rng.standard_normal((1024, 1024), "f4"), False),
    }
    print(f"\n{'12 heads of 1,024, ms':28}{'plait':>8}{'torch':>8}")
    for name, (arrays, mask, causal) in cases.items():
        ours = partial(plait.attention, *arrays, mask, causal=causal)
        tensors = [None if x is None else torch.from_numpy(x) for x in (*arrays, mask)]
        shared = arrays[0].shape != arrays[1].shape
        theirs = partial(
            torch.nn.functional.scaled_dot_product_attention, *tensors, is_causal=causal, enable_gqa=shared
        )
        np.testing.assert_allclose(ours(), theirs().numpy(), 1e-4, 1e-5)
        time.sleep(0.3)  # until PyTorch's threads have stopped spinning
        print(f"{name:28}{best(ours) * 1e3:8.1f}{best(theirs) * 1e3:8.1f}")


if __name__ == "__main__":
    growth()
    if importlib.util.find_spec("torch"):
        masks()
