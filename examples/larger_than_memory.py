#!/usr/bin/env python3
"""Reduce an array that is far larger than memory on a Dask cluster, with a plain function and a fused one.

The cluster is two worker processes on this machine. The array is random, and is made a chunk at a time.
"""

import argparse
import time

import dask.array as da
import numpy as np
from distributed import Client, LocalCluster

import plait

WIDTH = 1024
CHUNK_ROWS = 2048  # 8 MiB
MEMORY_LIMIT = 400 << 20  # of each worker


def entropy(logits):
    """Of the softmax of each row."""
    shifted = logits - logits.max(axis=-1, keepdims=True)
    weights = np.exp(shifted)
    total = weights.sum(axis=-1)
    return np.log(total) - (weights * shifted).sum(axis=-1) / total


def local_cluster():
    return LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        memory_limit=MEMORY_LIMIT,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},  # or its HTTP server would take port 8787
    )


def compare(client, size):
    rows = max(int(size) // (4 * WIDTH), 1)
    logits = da.random.default_rng(0).random((rows, WIDTH), np.float32, chunks=(CHUNK_ROWS, WIDTH))
    print(f"{logits.nbytes / 2**30:.1f} GiB in {logits.npartitions} chunks,", end=" ")
    print(f"on workers that may each hold {MEMORY_LIMIT >> 20} MiB")
    results = []
    for name, function in (("NumPy", entropy), ("Plait", plait.fuse(entropy, strict=True))):
        start = time.perf_counter()
        entropies = logits.map_blocks(function, drop_axis=1, meta=np.empty(0, np.float32))
        results.append(client.compute(entropies.mean(dtype=np.float64)).result())
        print(f"{name:8}{time.perf_counter() - start:6.1f} s    mean entropy {results[-1]:.6f}")
    np.testing.assert_allclose(*results, rtol=1e-6)
    print("Both give the same result.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gib", type=float, default=8, help="the size of the array")
    options = parser.parse_args()
    with local_cluster() as cluster, Client(cluster) as client:
        compare(client, options.gib * 2**30)


if __name__ == "__main__":
    main()
