#!/usr/bin/env python3
"""Race Plait against its peers on the same workloads, in one run.

    python benchmarks/race.py [NAME_OR_GROUP ...] [--only plait,torch,...] [--json FILE]

Each contender lives in its own process and hands over only when its threads have stopped spinning.
They take turns in shuffled rounds, so drift in the machine's speed reaches all of them. A contender's
time is the median call of its best round, and counts only if its result on fresh random inputs agrees
with float64 NumPy. Where PyTorch has a native operator, `torch` and `inductor` use it and
`inductor_raw` compiles the formula. A row in which a peer is missing or fails is marked incomplete.

glibc is told to keep freed memory, so that the race measures kernels and not page faults;
--default-malloc shows what a user who tunes nothing gets. The `copy` column is a guide to the memory
floor: a threaded copy that moves as many bytes as the inputs and outputs hold. A kernel that only
reads, or that streams its stores, can beat it. The `peak` column is the arithmetic floor of a product: a
kernel that does as many multiply-adds and nothing else.

A second table has first calls, imports aside. `plait` starts from an empty disk cache, in a process that
has run the earlier workloads, like its peers. `plait_cached` is the very first call of a new process that
finds the workload in the disk cache. Inductor keeps its own cache from run to run.

The exit status is 1 if Plait failed or gave a wrong result.
"""

from __future__ import annotations

import argparse
import functools
import importlib.util
import json
import math
import multiprocessing
import os
import random
import statistics
import sys
import tempfile
import time
import types
from concurrent.futures import ProcessPoolExecutor

import numpy as np

KEEP_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_ARENA_MAX": "1", "MALLOC_TRIM_THRESHOLD_": str(1 << 34)}
PEERS = ("numpy", "torch", "inductor", "inductor_raw", "jax")
FLOORS = {"copy": "torch", "peak": "plait"}
NEEDS = {"plait": "plait", **dict.fromkeys(PEERS, "torch"), "numpy": "numpy", "jax": "jax", **FLOORS}
SHARED_NAMES = "exp log sqrt tanh sin cos arcsin clip where abs swapaxes concatenate float16 float32"
TOLERANCE = {"float16": 2e-3, "float32": 3e-5, "float64": 1e-10}


def torch_namespace():
    import torch

    def reduction(fn, **fixed):
        return lambda x, axis=None, keepdims=False: fn(x, dim=axis, keepdim=keepdims, **fixed)

    xp = types.ModuleType("xp")
    for name in SHARED_NAMES.split():
        setattr(xp, name, getattr(torch, name))
    xp.max, xp.min = reduction(torch.amax), reduction(torch.amin)
    xp.sum, xp.mean = reduction(torch.sum), reduction(torch.mean)
    xp.var = reduction(torch.var, correction=0)
    xp.astype = lambda x, dtype: x.to(dtype)
    return xp


def prepare(contender, workload, inputs):
    """Return a call without arguments that computes the workload and waits for the result."""
    if contender == "numpy":
        return functools.partial(workload.formula, np, *inputs)
    if contender in ("plait", "peak"):
        from peak import peak_kernel

        import plait
        from plait.runtime import cores

        if "PLAIT_NUM_THREADS" not in os.environ:  # or `plait` and `peak` would share the cores
            plait.set_num_threads(cores.available())
        if contender == "peak":  # in float32, of which a vector holds twice as many as of float64
            return peak_kernel(workload.multiply_adds * (4 if workload.dtype == "float64" else 2))[0]
        formula = workload.formula
        return functools.partial(plait.fuse(lambda *a: formula(np, *a), strict=True), *inputs)
    if contender == "jax":
        import jax

        jax.config.update("jax_enable_x64", workload.dtype == "float64")
        jitted = jax.jit(functools.partial(workload.formula, jax.numpy))
        arrays = [jax.device_put(a) for a in inputs]
        return lambda: jax.block_until_ready(jitted(*arrays))
    import torch

    if contender == "copy":
        moved = sum(a.nbytes for a in [*inputs, *as_list(workload.formula(np, *inputs))])
        source = torch.ones(moved // 8)
        return functools.partial(torch.neg, source, out=torch.empty_like(source))
    if workload.native and contender != "inductor_raw":
        fn = functools.partial(workload.native, torch.nn.functional)
    else:
        fn = functools.partial(workload.formula, torch_namespace())
    if contender != "torch":
        torch.compiler.reset()
        fn = torch.compile(fn, dynamic=False)
    return functools.partial(fn, *(torch.from_numpy(a).clone() for a in inputs))


def as_list(result):
    return list(result) if isinstance(result, (tuple, list)) else [result]


def error_of(result, expected, dtype):
    """The largest error of any element, relative to the largest expected one."""
    worst = 0.0
    for got, want in zip(as_list(result), as_list(expected), strict=True):
        got = np.asarray(got)
        if got.shape != want.shape or got.dtype != dtype or not np.isfinite(got).all():
            return math.inf
        worst = max(worst, float(np.abs(got - want).max() / np.abs(want).max()))
    return worst


def settle():
    """Wait, for a second at most, until this process's threads are idle."""
    for _ in range(100):
        before = time.process_time()
        time.sleep(0.01)
        if time.process_time() - before < 0.002:
            return


def median_time(call, budget=0.06):
    start = time.perf_counter()
    call()
    batch = max(1, int(2e-4 / (time.perf_counter() - start)))
    samples = []
    while len(samples) < 3 or time.perf_counter() - start < budget:
        before = time.perf_counter()
        for _ in range(batch):
            call()
        samples.append((time.perf_counter() - before) / batch)
    return statistics.median(samples)


def enter(contender, workload, seed, expected):
    """Return the contender's call, the time of its first run, and its error."""
    inputs = workload.inputs(seed + (contender == "plait"))
    call = prepare(contender, workload, inputs)
    start = time.perf_counter()
    result = call()
    seconds = time.perf_counter() - start
    if contender == "plait":  # new values in the same arrays: nothing may be remembered
        for array, values in zip(inputs, workload.inputs(seed), strict=True):
            array[...] = values
        result = call()
    return call, seconds, 0.0 if contender in FLOORS else error_of(result, expected, workload.dtype)


def load(suite):
    return {w.name: w for w in importlib.import_module(suite).WORKLOADS}


def first_call(suite, name):
    workload = load(suite)[name]
    call = prepare("plait", workload, workload.inputs(0))
    settle()
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def cached_first_call(suite, name):
    """The median over three new processes, after one that fills the cache with what a new one asks for."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as fresh:
        return statistics.median([fresh.submit(first_call, suite, name).result() for _ in range(4)][1:])


def serve(contender, suite, pipe):
    workloads = load(suite)
    call = None
    while message := pipe.recv():
        if message == "time":
            reply = median_time(call)
        else:
            name, seed, expected = message
            try:
                call, *reply = enter(contender, workloads[name], seed, expected)
            except Exception as error:
                reply = f"{type(error).__name__}: {error}"[:160]
        settle()
        pipe.send(reply)


def race(workload, pipes, rounds):
    seed = random.getrandbits(32)
    expected = workload.formula(np, *(a.astype(np.float64) for a in workload.inputs(seed)))
    settle()
    peers = {p for p in PEERS if workload.native or p != "inductor_raw"}
    row = {"group": workload.group, "first_call": {}, "error": {}, "failed": {}}
    for contender, pipe in pipes.items():
        if contender in PEERS and contender not in peers:
            continue
        if contender == "peak" and not workload.multiply_adds:
            continue
        pipe.send((workload.name, seed, expected))
        reply = pipe.recv()
        if isinstance(reply, str):
            row["failed"][contender] = reply
        elif reply[1] > TOLERANCE[workload.dtype]:
            row["failed"][contender] = f"wrong result: relative error {reply[1]:.1e}"
        else:
            row["first_call"][contender], row["error"][contender] = reply
    seconds = row["seconds"] = dict.fromkeys(row["error"], math.inf)
    for _ in range(rounds):
        for contender in random.sample(list(seconds), len(seconds)):
            pipes[contender].send("time")
            seconds[contender] = min(seconds[contender], pipes[contender].recv())
    row["complete"] = peers <= set(seconds)
    if "plait" in pipes and (ran := peers & set(seconds)):
        row["speedup"] = min(seconds[p] for p in ran) / seconds.get("plait", math.inf)
    return row


def report_speed(rows):
    for group in dict.fromkeys(row["group"] for row in rows.values()):
        ratios = [row["speedup"] for row in rows.values() if row["group"] == group and "speedup" in row]
        if ratios:
            mean = statistics.geometric_mean(ratios) if all(ratios) else 0.0
            print(f"{group}: geometric mean {mean:.2f}, worst {min(ratios):.2f}")


def report_first_calls(rows):
    times = {name: row["first_call"] for name, row in rows.items()}
    medians = {}
    for contender in ("plait", "plait_cached", "jax", "inductor"):
        if seconds := [row[contender] for row in times.values() if contender in row]:
            medians[contender] = statistics.median(seconds)
    print(f"\n{'first call, ms':22}" + "".join(f"{c:>13}" for c in medians))
    for name, row in {**times, "median": medians}.items():
        print(f"{name:22}" + "".join(f"{row.get(c, math.nan) * 1e3:13.1f}" for c in medians))
    for contender in ("plait", "plait_cached"):
        if {contender, "jax"} <= set(medians):
            print(f"{contender}: median first call {medians[contender] / medians['jax']:.2f} of JAX's")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--only", default=",".join(NEEDS))
    parser.add_argument("--suite", default="workloads", help="the module that holds WORKLOADS")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--default-malloc", action="store_true")
    parser.add_argument("--no-first-calls", action="store_true", help="leave the second table out")
    parser.add_argument("--json")
    args = parser.parse_args()
    workloads = load(args.suite)
    known = {*workloads, *(w.group for w in workloads.values())}
    for given, choices in ((args.names, known), (args.only.split(","), NEEDS)):
        if unknown := sorted(set(given) - set(choices)):
            parser.error(f"unknown: {', '.join(unknown)}. Choose from {', '.join(sorted(choices))}")
    if not args.default_malloc:
        os.environ.update(KEEP_MEMORY)
    for slowing in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
        os.environ.pop(slowing, None)

    cold_cache = tempfile.TemporaryDirectory()
    os.environ["PLAIT_CACHE_DIR"] = cold_cache.name

    context = multiprocessing.get_context("spawn")
    pipes = {}
    for contender in args.only.split(","):
        if importlib.util.find_spec(NEEDS[contender]):
            pipes[contender], far_end = context.Pipe()
            context.Process(target=serve, args=(contender, args.suite, far_end)).start()
            far_end.close()

    rows = {}
    print(f"{'microseconds':22}" + "".join(f"{c:>13}" for c in pipes) + "  best peer / plait")
    try:
        for workload in workloads.values():
            if args.names and not {workload.name, workload.group} & set(args.names):
                continue
            row = rows[workload.name] = race(workload, pipes, args.rounds)
            cells = "".join(f"{row['seconds'].get(c, math.nan) * 1e6:13.1f}" for c in pipes)
            mark = "" if row["complete"] else " (incomplete)"
            print(f"{workload.name:22}{cells}  {row.get('speedup', math.nan):.2f}{mark}", flush=True)
            for contender, why in row["failed"].items():
                print(f"    {contender}: {why}")
    finally:
        for pipe in pipes.values():
            pipe.send(None)
    report_speed(rows)
    if not args.no_first_calls:
        for name, row in rows.items():
            if "plait" in row["first_call"]:
                row["first_call"]["plait_cached"] = cached_first_call(args.suite, name)
        report_first_calls(rows)
    if args.json:
        with open(args.json, "w") as file:
            json.dump(rows, file, indent=1)
    return int(any("plait" in row["failed"] for row in rows.values()))


if __name__ == "__main__":
    sys.exit(main())
