"""Fused functions and kernels under multiprocessing, joblib, Dask's threads and xarray."""

import json
import sys

import numpy as np
import pytest
from handmade import python

import plait
from plait import compiler
from plait.runtime import cores

X = np.random.default_rng(0).standard_normal((48, 40))


def run_script(path, source, *args):
    """From a file, which spawned workers can import."""
    path.write_text(source)
    launch = f"import os, sys; os.execv(sys.executable, [sys.executable, *{[str(path), *args]!r}])"
    return json.loads(python(launch))


SCRIPT = """
import json, multiprocessing, os, sys, time
import numpy as np
import plait
import plait.lang as pl
from plait.runtime import cores, threads

cores.available = lambda: 6
X = np.arange(float(1 << 20))

@plait.fuse(strict=True)
def affine(x):
    return x * 2 + 1

@plait.kernel("(n)->(n)", lambda n: pl.cdiv(n, 64))
def doubled(x, y):
    i = pl.program_id(0) * 64
    pl.store(y, (i,), pl.load(x, (i,), (64,)) * 2)

def pool_after_work(_=None):
    assert affine(np.arange(float(1 << 20)))[-1] == (1 << 21) - 1
    return threads.explained(), threads._ready.value

def with_pool(method):
    with multiprocessing.get_context(method).Pool(2) as pool:
        assert np.array_equal(pool.map(affine, X.reshape(4, -1)), affine(X).reshape(4, -1))
        assert np.array_equal(pool.apply(doubled, (X[:99],)), X[:99] * 2)
        return pool.map(pool_after_work, range(4), 1)

def with_joblib(_):
    from joblib import Parallel, delayed

    with Parallel(2) as parallel:  # X is large enough to go as a read-only memmap
        results = parallel([delayed(affine)(X), delayed(doubled)(X), delayed(affine.on("eager"))(X)])
        assert np.array_equal(results, [X * 2 + 1, X * 2, X * 2 + 1])
        return parallel(delayed(pool_after_work)() for _ in range(4))

if __name__ == "__main__":
    own = pool_after_work()
    print(json.dumps([own, (with_joblib if sys.argv[1] == "joblib" else with_pool)(sys.argv[1])]))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a worker has one thread")
@pytest.mark.parametrize("way", ["fork", "spawn", "forkserver", "joblib"])
def test_worker_processes_compute_and_share_the_cores(way, tmp_path):
    source = SCRIPT
    if way == "joblib":
        pytest.importorskip("joblib")
        source = source.replace("cores.available = lambda: 6", "")  # Its workers do not import the script.
    # Forked workers inherit this name, and must not pass for multiprocessing's helper.
    ((allowed, _), started), workers = run_script(tmp_path / "my_resource_tracker.py", source, way)
    assert allowed == (cores.available() if way == "joblib" else 6) and started > (allowed > 1)
    for (share, _), started in workers:
        assert started <= share == max(allowed // 2, 1)


HELPERS = """
import importlib, json, multiprocessing, threading, time

def spin():
    while True:
        pass

def helper(pipe):
    while order := pipe.recv():
        if order == "load":
            importlib.import_module("plait")
        elif order == "spin":  # while the main thread sleeps
            threading.Thread(target=spin, daemon=True).start()
        pipe.send(None)

def worker(pipe):
    from plait.runtime import cores, threads

    cores.available = lambda: 12
    while wanted := pipe.recv():
        deadline = time.monotonic() + 10  # a helper that has answered takes a moment to fall asleep
        while (found := threads.num_threads()) != wanted and time.monotonic() < deadline:
            time.sleep(0.01)
        pipe.send(found)

def start(target):
    context = multiprocessing.get_context("spawn")
    near, far = context.Pipe()
    context.Process(target=target, args=(far,), daemon=True).start()
    return lambda message: near.send(message) or near.recv()

if __name__ == "__main__":
    ask, helpers, found = start(worker), [start(helper) for _ in range(3)], []
    for tell in helpers:
        tell("rest")
    for tell, order, wanted in zip(helpers, ["rest", "load", "spin"], [12, 6, 4]):
        tell(order)
        time.sleep(0.2)
        found.append(ask(wanted))
    print(json.dumps(found))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a worker has one thread")
def test_a_worker_shares_the_cores_only_with_processes_that_run_or_have_loaded_plait(tmp_path):
    assert run_script(tmp_path / "script.py", HELPERS) == [12, 6, 4]


def test_dasks_threads_trace_at_once_and_compile_once():
    da = pytest.importorskip("dask.array")

    def formula(x, block_id=None):
        return np.asarray(x) * 3 + np.zeros(x.shape) + block_id[0]

    x, before = da.from_array(X, chunks=(24, 5)), compiler.counts["compiles"]
    fused = x.map_blocks(plait.fuse(formula, strict=True), meta=X[:0, :0])
    assert np.array_equal(
        fused.compute(scheduler="threads", num_workers=8), X * 3 + np.arange(48)[:, None] // 24
    )
    assert fused.name.startswith("formula-") and compiler.counts["compiles"] - before <= 2


def test_dask_infers_the_dtype_and_keeps_functions_apart():
    da = pytest.importorskip("dask.array")
    x = da.from_array(X, chunks=(24, 40))
    above = [x.map_blocks(plait.fuse(lambda x, k=k: x / x.max(1, keepdims=True) > k)) for k in (0, 0.5)]
    assert above[0].dtype == bool
    expected = [X / X.max(1, keepdims=True) > k for k in (0, 0.5)]
    assert np.array_equal(da.stack(above).compute(scheduler="threads"), expected)


@pytest.mark.parametrize("chunks", [None, {"time": 24}])
def test_apply_ufunc(chunks):
    xr = pytest.importorskip("xarray")
    pytest.importorskip("dask.array")

    def anomaly(x, weights, gain):
        return (x - x.max(axis=-1, keepdims=True)) * weights * gain, x.argmax(axis=-1)

    data = xr.DataArray(X.T, dims=("place", "time"), coords={"time": np.arange(48)})
    weights = xr.DataArray(np.arange(40.0), dims="place")

    def applied(function):
        return xr.apply_ufunc(
            function,
            data.chunk(chunks) if chunks else data,
            weights,
            kwargs={"gain": 2.5},
            input_core_dims=[["place"], ["place"]],
            output_core_dims=[["place"], []],
            dask="parallelized",
        )

    for found, expected in zip(applied(plait.fuse(anomaly, strict=True)), applied(anomaly), strict=True):
        assert found.dtype == expected.dtype
        xr.testing.assert_identical(found.compute(scheduler="threads"), expected.compute(scheduler="threads"))


def test_a_whole_dask_array_or_data_array_falls_back_and_names_the_way():
    da, xr = pytest.importorskip("dask.array"), pytest.importorskip("xarray")
    for whole, way in ((da.from_array(X, chunks=24), "map_blocks"), (xr.DataArray(X), "apply_ufunc")):
        with pytest.warns(plait.FallbackWarning, match=way):
            result = plait.fuse(lambda x: np.abs(x) + 1)(whole)
        assert type(result) is type(whole) and np.array_equal(result.compute(scheduler="sync"), abs(X) + 1)
