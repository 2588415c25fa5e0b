#!/usr/bin/env python3
"""Measure what streams cost: the caller's time for a launch, overlap with Python work, and memory.

A launch is timed beside `ThreadPoolExecutor.submit` of the same work, in turns, both while the worker is held
up and while it runs and so competes for the GIL. Every result is checked against NumPy.
"""

from __future__ import annotations

import argparse
import resource
import statistics
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import plait
import plait.lang as pl

HELD = 1000  # launches that fit in a stream's queue
RUNNING = 5000  # enough for the threads to take many turns with the GIL, and for the queue to fill


@plait.fuse(strict=True)
def softmax(x):
    e = np.exp(x - x.max(axis=-1, keepdims=True))
    return e / e.sum(axis=-1, keepdims=True)


@plait.op(out=lambda x: plait.Spec(x.shape, x.dtype))
def softmax_op(x):
    return softmax(x)


@plait.kernel("(m,n)->(m,n)", grid=lambda m: (m,))
def double(x, y):
    at = pl.program_id(0), 0
    pl.store(y, at, pl.load(x, at, (16,)) * 2)


@plait.fuse(strict=True)
def heavy(x):
    for _ in range(8):
        x = np.sin(x) + 1
    return x


def seconds(function):
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def launch_costs(rounds):
    array = np.random.default_rng(0).standard_normal((4, 16), np.float32)
    spec, expected = plait.Spec(array.shape, array.dtype), softmax.on("eager")(array)
    with plait.Stream() as stream, ThreadPoolExecutor(1) as pool:
        x = stream.put(array)
        ways = {
            "ThreadPoolExecutor.submit": (lambda: pool.submit(softmax, array), expected),
            "fused function": (lambda: softmax(x), expected),
            "kernel": (lambda: double(x), array * 2),
            "operator": (lambda: x * 2.0, array * 2),
            "NumPy function": (lambda: np.exp(x), np.exp(array)),
            "plait.op": (lambda: softmax_op(x), expected),
            "launch_op": (lambda: plait.launch_op(softmax, x, out=spec), expected),
        }

        def batch(name, held):
            (launch, right), gate = ways[name], threading.Event()
            if held:
                pool.submit(gate.wait)
                plait.launch_op(lambda: gate.wait() and None, out=(), stream=stream)
            start = time.perf_counter()
            results = [launch() for _ in range(HELD if held else RUNNING)]
            elapsed = time.perf_counter() - start
            gate.set()
            np.testing.assert_allclose(results[-1].result(), right, rtol=1e-5)
            return elapsed / len(results) * 1e6

        times = {(name, held): [] for name in ways for held in (True, False)}
        for _ in range(rounds + 1):
            for key, samples in times.items():
                samples.append(batch(*key))
    median = {key: statistics.median(samples[1:]) for key, samples in times.items()}
    print(f"{'the cost of a launch':28}{'worker held':>20}{'worker running':>20}")
    for name in ways:
        cells = [(median[name, held], median["ThreadPoolExecutor.submit", held]) for held in (True, False)]
        print(f"{name:28}" + "".join(f"{ours:10.2f} us {ours / theirs:5.2f}x" for ours, theirs in cells))


def count(n):
    total = 0
    for i in range(n):
        total += i


def overlap(rounds):
    plait.set_num_threads(1)
    print(f"\n{'kernel':>10}{'Python':>10}{'together':>10}   of the longer")
    for size in (1 << 20, 1 << 22, 1 << 24):
        array = np.linspace(0, 1, size, dtype=np.float32)
        with plait.Stream() as stream:
            x = stream.put(array)
            np.testing.assert_allclose(heavy(x).result()[::997], heavy.on("eager")(array[::997]), rtol=1e-5)

            def kernel(x=x):
                heavy(x).result()

            steps = int(min(seconds(kernel) for _ in range(3)) / seconds(lambda: count(10**6)) * 10**6)

            def python(steps=steps):
                count(steps)

            def together(x=x):
                y = heavy(x)
                python()
                y.result()

            samples = [[seconds(way) for way in (kernel, python, together)] for _ in range(rounds)]
        medians = [statistics.median(column) for column in zip(*samples, strict=True)]
        print("".join(f"{t * 1e3:7.1f} ms" for t in medians) + f"{medians[2] / max(medians[:2]):15.2f}x")


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (
        1 << (20 if sys.platform == "darwin" else 10)
    )


def memory(launches):
    """A chain that goes back and forth between two streams, with results large enough for the pool."""
    step = plait.fuse(lambda here, x: x + here, strict=True)
    print(f"{'launches':>10}{'peak memory':>16}")
    with plait.Stream() as first, plait.Stream() as second:
        ones = [stream.put(np.int32(1)) for stream in (first, second)]
        x = first.put(np.zeros(4096, np.int32))
        for tenth in range(1, 11):
            for i in range(launches // 10):
                x = step(ones[i // 100 % 2], x)
            assert (x.result().numpy() == launches // 10 * tenth).all()
            if tenth in (1, 5, 10):
                print(f"{first.launches + second.launches:10,}{peak_megabytes():12.1f} MiB")
    print()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help="any of memory, launch and overlap; by default all")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--launches", type=int, default=1_000_000)
    options = parser.parse_args()
    parts = {  # Memory goes first, since it reads the peak of the whole process.
        "memory": lambda: memory(options.launches),
        "launch": lambda: launch_costs(options.rounds),
        "overlap": lambda: overlap(options.rounds),
    }
    if unknown := set(options.parts) - set(parts):
        parser.error(f"there is no part {unknown.pop()!r}")
    for name, part in parts.items():
        if name in (options.parts or parts):
            part()


if __name__ == "__main__":
    main()
