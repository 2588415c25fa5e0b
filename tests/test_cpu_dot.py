"""`pl.dot` on the CPU: every form of the microkernel, at every edge, for every vector width."""

import os
import random
import re

import numpy as np
import pytest
from guard_pages import guarded
from ml_dtypes import bfloat16

import plait
import plait.lang as pl

EXAMPLES = int(os.environ.get("PLAIT_TEST_EXAMPLES", 100)) // 4


def tiled(wide, looped):
    """Programs start `shift` before the matrices, so that there are edges on every side."""

    def grid(m, n, bm, bn, shift):
        return pl.cdiv(m + shift, bm), pl.cdiv(n + shift, bn)

    @plait.kernel("(m,k),(k,n)->(m,n)", grid=grid)
    def product(a, b, c, *, bm, bn, bk, shift):
        i, j = pl.program_id(0) * bm - shift, pl.program_id(1) * bn - shift

        def step(k, acc=None):
            return pl.dot(pl.load(a, (i, k), (bm, bk)), pl.load(b, (k, j), (bk, bn)), acc)

        if looped:
            zeros = pl.constant((bm, bn), wide, 0)
            pl.store(c, (i, j), pl.for_loop(-shift, a.shape[1], bk, [zeros])(step)[0])
        else:
            pl.store(c, (i, j), step(-shift))

    return product


def matrix(rng, rows, columns, dtype):
    """Small whole numbers, whose sums are exact in any order."""

    def numbers(*shape):
        return np.random.default_rng(rng.getrandbits(32)).integers(-4, 5, shape).astype(dtype)

    layout = rng.choice(["rows", "rows", "columns", "columns", "stepped"])
    if layout == "stepped":
        return guarded(numbers(2 * rows, 3 * columns)[::-2, ::3], rng.random() < 0.5)
    return guarded(
        numbers(rows, columns) if layout == "rows" else numbers(columns, rows).T, rng.random() < 0.5
    )


@pytest.mark.parametrize("vector_bytes", ["16", "32", "64"])
@pytest.mark.parametrize("seed", range(EXAMPLES))
def test_random_tiles_of_random_matrices(seed, vector_bytes, monkeypatch):
    monkeypatch.setenv("PLAIT_VECTOR_BYTES", vector_bytes)
    rng = random.Random(f"{seed} {vector_bytes}")
    m, n = (rng.choice([1, 2, 3, 7, 16, 33, 64, 130, 310]) for _ in range(2))
    bm, bn = (rng.choice([1, 2, 3, 5, 8, 12, 13, 16, 30, 64, 70, 300]) for _ in range(2))
    k, shift, looped = rng.choice([0, 1, 5, 32, 100, 600, 2100]), rng.choice([0, 0, 3]), rng.random() < 0.5
    bk = rng.choice([1, 7, 16, 64, 300, 1100]) if looped else k + shift + rng.choice([1, 8, 40])
    dtype = np.dtype(rng.choice(["float32", "float32", "float64", "float16", bfloat16, "int32"]))
    wide = np.dtype("float32") if dtype.itemsize == 2 else dtype
    a, b, c = matrix(rng, m, k, dtype), matrix(rng, k, n, dtype), matrix(rng, m, n, wide)
    tiled(wide, looped)(a, b, c, bm=bm, bn=bn, bk=bk, shift=shift)
    np.testing.assert_array_equal(c, a.astype("f8") @ b.astype("f8"))


@pytest.mark.parametrize("rows", [2, 16])
@pytest.mark.parametrize("order", ["C", "F"])
def test_zeros_beyond_an_edge_still_meet_infinities(rows, order):
    @plait.kernel("(m,k),(l,n)->(16,16)")
    def product(a, b, c):
        pl.store(c, (0, 0), pl.dot(pl.load(a, (0, 0), (rows, 32)), pl.load(b, (0, 0), (32, 16))))

    a, b = np.ones((1, 20), "float32"), np.ones((24, 10), "float32", order=order)
    b[22, 3] = b[0, 4] = np.inf
    expected = np.zeros((16, 16), "float32")
    expected[0, :10], expected[:rows, 3:5], expected[0, 4] = 20, np.nan, np.inf
    np.testing.assert_array_equal(product(a, b), expected)


def test_an_edge_changes_no_bit():
    rng = np.random.default_rng(0)
    a, b = rng.standard_normal((64, 700), "float32"), rng.standard_normal((700, 64), "float32")
    product, tiles = tiled("float32", looped=True), {"bm": 32, "bn": 32, "bk": 600, "shift": 0}
    np.testing.assert_array_equal(product(a[:37], b[:, :41], **tiles), product(a, b, **tiles)[:37, :41])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_microkernel_keeps_its_sums_in_registers(dtype):
    spec = plait.Spec((None, None), dtype)
    program = tiled(dtype, looped=True).compile(spec, spec, bm=96, bn=64, bk=256, shift=0)
    blocks = re.split(r"\n\.?LBB\w+:", program.source("asm"))
    hottest = max(blocks, key=lambda block: len(re.findall("vfmadd|fmla|mulp", block)))
    loop = re.split(r"\n\s+(?:j\w+|b\.\w+)\s", hottest)[0]
    assert len(re.findall("vfmadd|fmla|mulp", loop)) >= 48
    assert not re.search(r"mm\d+, -?\d*\(%rsp\)|str\s+q", loop)


@pytest.mark.parametrize("rows", [4, 6, 12, 24, 48])
def test_low_and_wide_tiles(rows):
    rng = np.random.default_rng(rows)
    a, b = (guarded(rng.integers(-4, 5, shape).astype("float32")) for shape in ((rows + 1, 150), (150, 530)))
    found = tiled("float32", looped=False)(a, b, bm=rows, bn=512, bk=160, shift=0)
    np.testing.assert_array_equal(found, a @ b)
