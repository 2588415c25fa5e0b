"""For tests of kernels: the fixture that runs them on every target, and small kernels to share."""

import numpy as np
import pytest
from targets import TARGETS

import plait
import plait.lang as pl


@pytest.fixture(params=TARGETS)
def target(request, monkeypatch):
    """Kernels that the test defines run on this target."""
    monkeypatch.setenv("PLAIT_TARGET", request.param)
    return request.param


def randoms(shape, dtype="float32", seed=0):
    values = np.random.default_rng(seed).standard_normal(shape)
    return (values if np.dtype(dtype).kind not in "iub" else np.abs(values * 20)).astype(dtype)


def on_tiles(function, *arrays):
    """`function` of whole arrays as tiles. Its result decides the output's shape and dtype."""
    seen = []

    def tiles(buffers):
        return [pl.load(buffer, (0,) * buffer.ndim, buffer.shape) for buffer in buffers]

    def spell(shape):
        return f"({','.join(map(str, shape))})"

    inputs = ",".join(spell(array.shape) for array in arrays)

    @plait.kernel(f"{inputs}->()")
    def probe(*buffers):
        result = function(*tiles(buffers[:-1]))
        seen.append(plait.Spec(result.shape, result.dtype))

    probe.on("eager")(*arrays)

    @plait.kernel(f"{inputs}->{spell(seen[0].shape)}", out=seen[0])
    def run(*buffers):
        result = function(*tiles(buffers[:-1]))
        assert plait.Spec(result.shape, result.dtype) == seen[0]
        pl.store(buffers[-1], (0,) * result.ndim, result)

    return run(*arrays)


def assert_same(found, expected):
    expected = np.asarray(expected)
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_array_equal(*[x.astype("f8") if x.dtype.kind == "V" else x for x in (found, expected)])


@plait.kernel("(n),(n)->(n)", grid=lambda n, block: (pl.cdiv(n, block),))
def add(x, y, z, *, block=16):
    i = pl.program_id(0) * block
    pl.store(z, (i,), pl.load(x, (i,), (block,)) + pl.load(y, (i,), (block,)))


@plait.kernel("(m,k),(k,n)->(m,n)", grid=lambda m, n, bm, bn: (pl.cdiv(m, bm), pl.cdiv(n, bn)))
def gemm(a, b, c, *, bm=16, bn=16, bk=8):
    i, j = pl.program_id(0) * bm, pl.program_id(1) * bn

    @pl.for_loop(0, a.shape[1], bk, init_args=[pl.constant((bm, bn), "float32", 0)], stages=3)
    def loop(k, acc):
        return pl.dot(pl.load(a, (i, k), (bm, bk)), pl.load(b, (k, j), (bk, bn)), acc)

    pl.store(c, (i, j), loop[0])


@plait.kernel("(m,n)->(m,n)", grid=lambda m, n: (pl.cdiv(m, 4), pl.cdiv(n, 8)))
def double(x, y):
    at = pl.program_id(0) * 4, pl.program_id(1) * 8
    pl.store(y, at, pl.load(x, at, (4, 8)) * 2)
