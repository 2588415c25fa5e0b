"""Fused functions and kernels on a real Dask cluster: the example's two worker processes, on loopback."""

import os
import runpy
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import plait
import plait.lang as pl

da = pytest.importorskip("dask.array")
distributed = pytest.importorskip("distributed")

EXAMPLE = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "larger_than_memory.py"))
X = np.random.default_rng(0).standard_normal((48, 40))


@pytest.fixture(scope="module")
def client():
    # Dask puts its workers' variables into this process's environment too.
    with (
        mock.patch.dict(os.environ),
        EXAMPLE["local_cluster"]() as cluster,
        distributed.Client(cluster) as made,
    ):
        yield made


def test_every_task_brings_a_copy_and_each_worker_traces_once_for_each_function(client):
    def scaled(gain):
        weights = np.arange(40.0) * gain
        return plait.fuse(lambda x: x * weights + gain, strict=True)

    @plait.kernel("(m,n)->(m,n)", lambda m: (m,))
    def doubled(x, y):
        pl.store(y, (pl.program_id(0), 0), pl.load(x, (pl.program_id(0), 0), (40,)) * 2)

    def task(function):
        with plait.profile(quiet=True) as profile:
            result = function(X)
        return result, sum(event.kind == "trace" for event in profile.events)

    cases = [(scaled(gain), X * (np.arange(40.0) * gain) + gain) for gain in (2, 3)] + [(doubled, X * 2)]
    for worker in client.nthreads():
        for turn in range(3):
            for function, expected in cases:
                result, traces = client.submit(task, function, workers=worker, pure=False).result()
                assert np.array_equal(result, expected) and traces == (turn == 0)


def test_map_overlap(client):
    def blur(x):
        out = x.copy()
        out[1:-1, 1:-1] = (x[:-2, 1:-1] + x[2:, 1:-1] + x[1:-1, :-2] + x[1:-1, 2:]) / 4
        return out

    blurred = da.from_array(X, chunks=(24, 20)).map_overlap(plait.fuse(blur, strict=True), 1, "none")
    assert np.array_equal(client.compute(blurred).result(), blur(X))


def test_an_array_that_is_larger_than_the_workers_memory(client):
    before, rows = client.run(os.getpid), 1 << 17
    column = da.arange(rows, chunks=1024)[:, None]
    x = column.map_blocks(lambda block: np.repeat(block, 1024, 1), chunks=(1024, 1024))
    assert x.nbytes > 2.5 * EXAMPLE["MEMORY_LIMIT"]
    total = client.compute(x.map_blocks(plait.fuse(lambda x: 2 * x + 1, strict=True)).sum()).result()
    assert total == 1024 * rows**2
    assert client.run(os.getpid) == before  # none was restarted for its memory


def test_a_worker_does_not_start_threads(client):
    def work():
        from plait.runtime import threads

        plait.fuse(lambda x: x * x + 1, strict=True)(np.ones(1 << 21))
        return threads.num_threads(), threads._ready.value

    assert list(client.run(work).values()) == [(1, 1)] * 2


def test_an_error_comes_back_with_its_class_and_the_users_line(client):
    branching = plait.fuse(lambda x: x if x.max() > 1 else -x, strict=True)
    with pytest.raises(plait.TraceError, match="needs the value of an array") as caught:
        client.submit(branching, X).result()
    assert caught.value.line.number == branching.__wrapped__.__code__.co_firstlineno
    assert "np.where" in caught.value.remedy
    with pytest.raises(ValueError, match="broadcast"):
        client.submit(plait.fuse(lambda x: x + x.T, strict=True), X).result()


def test_the_example(client, capsys):
    EXAMPLE["compare"](client, 20 << 20)
    assert "in 3 chunks" in capsys.readouterr().out
