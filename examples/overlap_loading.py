#!/usr/bin/env python3
"""Load the next batch from disk while a stream computes the present one.

The two loops differ in one call: the second gives the model a TensorAsync, so the call returns at once.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np

import plait

WIDTH = 1024


@plait.fuse
def layer(x, gain):
    x = (x - x.mean(axis=-1, keepdims=True)) / np.sqrt(x.var(axis=-1, keepdims=True) + 1e-5)
    return np.tanh(x * gain) + np.sin(x)


@plait.op(out=lambda x, gains: plait.Spec((x.shape[1],), x.dtype))
def model(x, gains):
    for gain in gains:
        x = layer(x, gain)
    return x.mean(axis=0)


def load(path):
    with np.load(path) as archive:
        return archive["pixels"].astype(np.float32)


def in_turn(paths, gains):
    total = 0
    for path in paths:
        total = total + model(plait.tensor(load(path)), gains)
    return total.numpy()


def overlapped(paths, gains):
    # A short queue keeps the loader from running far ahead, and so bounds the batches in memory.
    with plait.Stream("cpu", max_pending=4) as stream:
        total = 0
        for path in paths:
            total = total + model(stream.put(load(path)), gains)
        return total.result().numpy()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", type=int, default=16)
    parser.add_argument("--rows", type=int, default=2048)
    parser.add_argument("--trace", help="save a Chrome trace of the overlapped loop here")
    options = parser.parse_args()

    plait.set_num_threads(1)  # one core computes and another loads
    rng = np.random.default_rng(0)
    gains = plait.tensor(rng.standard_normal((4, WIDTH), np.float32))
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, f"batch{k}.npz") for k in range(options.batches)]
        for path in paths:
            np.savez_compressed(path, pixels=rng.integers(0, 64, (options.rows, WIDTH), np.uint8))
        results = []
        for loop in (in_turn, overlapped):
            loop(paths[:2], gains)  # compiles
            start = time.perf_counter()
            results.append(loop(paths, gains))
            print(f"{loop.__name__:12}{(time.perf_counter() - start) * 1e3:8.1f} ms")
        np.testing.assert_array_equal(*results)
        print("Both give the same result.")
        if options.trace:
            with plait.profile(options.trace):
                overlapped(paths, gains)


if __name__ == "__main__":
    main()
