"""Products have NumPy's shapes, dtypes, memory orders and errors. The compiler takes no part here."""

import itertools

import numpy as np
import pytest
from tracing import DTYPES, agree, cases, layouts, sample

import plait


def whole(shape, dtype="f4", seed=0):
    """Small whole numbers, whose sums are exact in any order. None is 0, so no sum has an uncertain sign."""
    values = np.random.default_rng(seed).choice([1, 2, 3], shape)
    return np.asarray(values > 1 if np.dtype(dtype).kind == "b" else values, dtype)


SHAPES = [
    (),
    (1,),
    (3,),
    (0,),
    (3, 3),
    (2, 3),
    (3, 2),
    (3, 1),
    (1, 3),
    (3, 0),
    (0, 3),
    (2, 3, 3),
    (4, 1, 3, 3),
]
PRODUCTS = cases(
    """
    a @ b
    np.dot(a, b)
    a.dot(b)
    np.inner(a, b)
    np.vdot(a, b)
    np.outer(a, b)
    np.vecdot(a, b)
    np.matvec(a, b)
    np.vecmat(a, b)
    np.tensordot(a, b, 0)
    np.tensordot(a, b, 1)
    np.tensordot(a, b if b.ndim > 1 else a)
    np.einsum("...i,...i", a, b)
    np.einsum("i...,...j->j...", a, b)
    np.linalg.outer(a, b)
    """,
    "a, b",
)


@pytest.mark.parametrize("fn", PRODUCTS)
def test_shapes_and_their_errors(fn):
    assert sum(agree(fn, whole(a), whole(b, seed=1)) for a, b in itertools.product(SHAPES, SHAPES)) > 8


@pytest.mark.parametrize("fn", PRODUCTS[:-1])
def test_dtypes(fn):
    assert (
        sum(agree(fn, whole((3, 3), a), whole((3, 3), b)) for a, b in itertools.product(DTYPES, DTYPES)) > 100
    )


@pytest.mark.parametrize("fn", PRODUCTS[:-1])
def test_memory_orders(fn):
    arrays = [x.copy("K") if 0 not in x.strides else x for x in layouts((3, 3, 3))[:9]]
    for a, b in itertools.product(arrays, arrays):
        assert agree(fn, np.ceil(abs(a), out=a), np.ceil(abs(b), out=b))


@pytest.mark.parametrize(
    "fn",
    cases("""
        x @ [[1, 2]] * 1
        x @ [1, 2, 3, 4]
        np.ones((5, 3)) @ x
        np.dot(x, 2)
        np.dot(2.5, x.T)
        np.inner(x.T, np.float32(2))
        x @ 2
        np.matmul(x, x.mT, dtype="f8")
        np.matmul(x, x.mT, dtype="i4")
        np.matmul(x, x.mT, dtype="i4", casting="unsafe")
        np.matmul(x, x.mT, order="F")
        np.matmul(x, x, axes=[(0, 2), (2, 0), (1, 0)])
        np.matmul(x, x, axes=[(0, 2)])
        np.matmul(x, x.mT, out=x[..., :3] + 1)
        np.matmul(x, x.mT, out=x + 1)
        np.matmul(x[:, :1], x.mT, out=x[..., :3] + 1)
        (x + 1).__imatmul__(x.mT @ x)
        (x + 1).__imatmul__(x.mT[..., :1])
        np.linalg.matmul(x, x.mT)
        np.vecdot(x, x, axis=1)
        np.vecdot(x, x, axis=0, keepdims=True)
        np.vecdot(x, x[0], keepdims=True)
        np.vecdot(x, x.T, axes=[0, -1])
        np.vecdot(x, x, axis=3)
        np.linalg.vecdot(x, x, axis=1)
        np.matvec(x, x[0], axes=[(0, 1), (0,), (0,)])
        np.tensordot(x, x, ([0, 2], [0, 2]))
        np.tensordot(x, x.T, ([-1, 0], [0, -1]))
        np.tensordot(x, x, (1, 1))
        np.tensordot(x, x, ([0], [1]))
        np.tensordot(x, x, ([0, 0], [0, 0]))
        np.tensordot(x, x, ([0], [0, 1]))
        np.tensordot(x, x, 4)
        np.linalg.tensordot(x, x, axes=3)
        np.einsum("bij,bkj->bik", x, x)
        np.einsum("bij, bkj", x, x)
        np.einsum("bij,bKj", x, x)
        np.einsum("bij,ckl->kb", x, x)
        np.einsum("bij,bij->", x, x)
        np.einsum("bij,bij->jib", x, x[:, :1])
        np.einsum("bij,bij->b", x, x[:, :1])
        np.einsum("bii,bij->ij", x[..., :3], x)
        np.einsum("iii,->i", x[:, :2, :2], 3)
        np.einsum("bii,bij->ij", x, x)
        np.einsum("bij,bjk->bik", x, x)
        np.einsum("bij,bkj->bikz", x, x)
        np.einsum("bij,bkj->bii", x, x)
        np.einsum("ij,bkj->bik", x, x)
        np.einsum("...j,...j->", x, x)
        np.einsum("bij,bkj->bik", x, x, dtype="f8", order="F")
        np.einsum("bij,bkj->bik", x, x, dtype="i4")
        np.einsum("bij,bkj->bik", x, x, optimize=True)
        np.einsum(x, [0, 1, 2], x, [0, 30, 2], [30, 0, 1])
        np.einsum(x, [..., 27, 2], x, [..., 1, 2])
        np.einsum(x, [0, 1, 60], x, [0, 1, 60])
        np.einsum("bij->jb", x)
        np.einsum("bij->", x)
        np.einsum("bij->jib", x)
        np.einsum("bii", x[..., :3])
        np.einsum("bii->ib", x[..., 1:])
        np.einsum("ibi->bi", x[..., ::-2] * 2)
        np.einsum("...ii->...i", x[..., :3] + 1) * 2
        np.einsum("iii->i", x[:, :2, :2])
        np.einsum("bii->bi", x)
    """),
)
def test_options(fn):
    agree(fn, whole((2, 3, 4)))


def test_a_mismatch_is_a_shape_error_with_the_line():
    with pytest.raises(plait.ShapeError, match=r"(?s)\(2,3\) and \(4,5\).*a @ b"):
        plait.fuse(lambda a, b: a @ b).compile(sample((2, 3)), sample((4, 5)))


def test_a_fusion_has_a_product_as_a_sum_that_can_be_scheduled():
    with plait.Fusion() as f:
        y = f.input((None, 20), "float32") @ f.input((20, 30), "float32")
        f.output(y)
    s = plait.Schedule(f)
    s[y].reorder([0, 2, 1]).split(-1, 8).parallelize(-1, "vector")
    a, b = whole((7, 20)), whole((20, 30))
    np.testing.assert_array_equal(s.compile()(a, b), a @ b, strict=True)
