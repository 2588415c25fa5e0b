import itertools

import numpy as np
import pytest
from tracing import DTYPES, agree, assert_same, bfloat16, cases, compiled, evaluated, layouts, sample, trace

import plait
from plait.graph.ir import Map, Reduce

NAMES = [
    "sum",
    "prod",
    "mean",
    "var",
    "std",
    "min",
    "max",
    "amin",
    "amax",
    "ptp",
    "argmin",
    "argmax",
    "any",
    "all",
    "count_nonzero",
]


def whole(shape, dtype):
    """Small whole numbers, whose sums and products are exact in any order."""
    return (sample(shape, "u1") % 3).astype(dtype)


def ulps(name):
    return 8 if name in ("var", "std") else 0


@pytest.mark.parametrize("name", NAMES)
def test_every_dtype(name):
    for dtype in DTYPES:
        fn = getattr(np, name)
        agree(lambda x, fn=fn: (fn(x), fn(x, 1)), whole((3, 4), dtype), ulps=ulps(name))


@pytest.mark.parametrize("name", NAMES)
def test_axes_and_empty_arrays(name):
    for shape in [(), (3,), (2, 1, 4), (0,), (0, 3), (3, 0)]:
        for axis in [None, 0, -1, 1, (), (0, -1), (0, 0), 3, [0], 1.0, np.int8(0)]:

            def fn(x, axis=axis):
                return [getattr(np, name)(x, axis=axis, keepdims=keep) for keep in (False, True)]

            agree(fn, whole(shape, "f4"), ulps=ulps(name))


@pytest.mark.parametrize("name", NAMES)
def test_memory_order(name):
    fn = getattr(np, name)
    for x in layouts():
        assert agree(lambda x: (fn(x // 4, 1), fn(x // 4, -1, keepdims=True)), x, ulps=ulps(name))
    for x in layouts():
        assert agree(lambda x: (x.max(1), x.min(0, keepdims=True), x.argmax(2)), x)


@pytest.mark.parametrize("name", NAMES)
def test_compiled(name):
    fn = getattr(np, name)
    x = whole((3, 5, 4), "f4")
    assert agree(lambda x: (fn(x), fn(x, 1, keepdims=True)), x, how=compiled, ulps=ulps(name))


OPTIONS = cases("""
    x.sum(dtype="i1"), x.prod(0, "f8"), x.sum(1, bool), x.prod(dtype=bool), x.sum(dtype="f2")
    x.mean(dtype="f4"), x.mean(0, "i4"), x.var(dtype="f8"), x.std(1, "f4")
    x.var(ddof=1), x.std(0, ddof=0.5), np.var(x, 1, correction=1), x.var(0, ddof=5)
    np.var(x, ddof=1, correction=1)
    np.var(x, 1, mean=x.mean(1, keepdims=True))
    x.sum(initial=5), x.prod(0, initial=2), x.max(initial=1), x.min(1, initial=1), x.sum(initial=2.5)
    x[:0].max(0, initial=1), x[:0].sum(0, initial=3), x[:0].min(1)
    x[:0].sum(initial=None)
    x.sum(where=x > 1), x.prod(0, where=x > 0), x.max(1, where=x < 2, initial=0), x.sum(where=False)
    x.any(0, where=x < 1), x.all(where=[True, False, True, False])
    x.mean(0, where=x > 0), x.var(1, where=x[0] < 2, ddof=1, keepdims=True), x.std(where=x > 0)
    x.max(where=x > 0)
    x.sum(where=x)
    x[0].sum(where=x > 0)
    np.add.reduce(x), np.maximum.reduce(x, axis=None), np.logical_or.reduce(x, 1), np.multiply.reduce(x, 1)
    x[0, 0].sum(), x[0, 0].mean(), x[0, 0].argmax(), x[0, 0].max(keepdims=True), (x * -0.0).sum(())
    x.max(dtype="f8")
    np.linalg.norm(x), np.linalg.norm(x, axis=-1, keepdims=True), np.linalg.norm(x[0], 2)
""")


@pytest.mark.parametrize("fn", OPTIONS)
def test_options(fn):
    for dtype in ("?", "i1", "u4", "f4", "f8"):
        agree(fn, whole((3, 4), dtype), ulps=8)


@pytest.mark.parametrize("fn", OPTIONS)
def test_options_compiled(fn):
    agree(fn, whole((3, 4), "f4"), how=compiled, ulps=8)


@pytest.mark.parametrize("how", [evaluated, compiled])
@pytest.mark.parametrize("dtype", [np.float16, bfloat16])
def test_half_precision_accumulates_in_float32_and_rounds_once(dtype, how):
    def moments(x):
        return x.sum(0), x.mean(0), x.var(0)

    x = np.tile(np.array([[1], [4]], dtype), (2048, 2))
    assert_same(how(moments)(x), [value.astype(dtype) for value in moments(x.astype("f4"))])


def test_a_count_that_float32_cannot_hold_divides_in_float64():
    def division(count):
        nodes = trace(np.mean, ((count,), "f4")).graph.nodes
        return next(node.dtype for node in nodes if node.op == Map("divide"))

    assert (division(2**24 - 1), division(2**24 + 1)) == (np.float32, np.float64)


@pytest.mark.parametrize("keepdims", [False, True])
def test_a_variance_shares_the_mean_beside_it(keepdims):
    graph = trace(lambda x: (x.mean(1, keepdims=keepdims), x.var(1), x.std(1)), sample((3, 4))).graph
    assert sum(isinstance(node.op, Reduce) for node in graph.nodes) == 2


def test_a_result_may_be_a_constant():
    def fn(x):
        return x.sum(), np.full_like(x[0], 12345), x[:0].max(initial=-77), np.full_like(x, 3)

    assert agree(fn, whole(3, "f8"), how=compiled)


@pytest.mark.parametrize(
    "fn",
    cases(
        """
        np.add.reduce(x, 1, out=out[:, 0])
        np.multiply.reduce(x, 1, out=out[:, 0])
        np.maximum.reduce(x, 1, out=out[:, 0])
        np.subtract.reduce(x, 1, out=out[:, 0])
        np.fmin.reduce(x, 1, out=out[:, 0])
        np.logical_or.reduce(x, 1, out=out[:, 0])
        np.logical_xor.reduce(x, 1, out=out[:, 0])
        np.sum(x, 1, out=out[:, 0])
        np.add.accumulate(x, 1, out=out[:, 1:])
        np.minimum.accumulate(x, 1, out=out[:, 1:])
        np.logical_and.accumulate(x, 1, out=out[:, 1:])
        np.cumulative_sum(x, axis=1, out=out, include_initial=True)
        """,
        "x, out",
    ),
)
def test_elements_are_not_cast_to_an_output_before_they_are_reduced(fn):
    values = np.array([[1.5, 2.75, 0.75], [100, -100, 100], [0, -3, 0], [120, 110, 0.5]])
    for source, result in itertools.product(("f8", "f4", "i8", "i1", "?"), repeat=2):
        try:
            agree(lambda x, to=result: fn(x, np.zeros_like(x, to, shape=(4, 4))), values.astype(source))
        except plait.TraceError as error:
            assert "`out=` of dtype" in error.problem and np.dtype(result).kind != "f"


def test_outputs_of_another_dtype_in_compiled_code():
    def fn(x):
        totals, running, parts = np.zeros(1, "f4"), np.zeros(3, "i8"), np.zeros(2, "i8")
        np.add.reduce(x[:2, None], out=totals)
        np.add.accumulate(x[2:], out=running)
        np.add.reduceat(x[2:], [0, 2], out=parts)
        return totals, running, parts

    found = compiled(fn)(np.array([1e8 + 1, -1e8, 1.5, 2.75, 3.5]))
    assert [each.tolist() for each in found] == [[1], [1, 4, 7], [4, 3]]
