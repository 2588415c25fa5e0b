"""Scalar arguments: a new value needs no new trace, unless the function looked at it."""

import copy
import math

import numpy as np
import pytest
from tracing import DTYPES, agree, assert_same, call, cases, compiled, sample, trace


def holds(traced, *args):
    return traced.condition is None or traced.condition(args, {})


REPLAYED = cases(
    """
    x * s, s - x, x / s, x > s, x // s, s % x
    x * (1 - s), x + -s * 2, x * (1 / (1 - s**3)), x * abs(s - 5) ** 0.5, x * 2**s
    x * np.sqrt(s), x + np.maximum(s, 0.3), x * np.clip(s, 0.2, 0.8), x * (np.float32(3) * s)
    x + s // 0.25 + s % 0.25 + divmod(2, s)[1] + round(s, 1) + s.real + copy.deepcopy(s)
    np.where(x > 0, s, x), np.where(s, x, 0), x.clip(-s, s), np.full_like(x, s), x.max(initial=s)
    np.arange(4) * s + x, np.where([True, False], s, 0), np.stack([x[0], s])
    s, s + 1, np.exp(s), np.divmod(s, 2)[0], isinstance(s, float), np.ndim(s), np.result_type(x, s)
    x * 2 if s > 0 else x
    """,
    "x, s",
)


@pytest.mark.parametrize("fn", REPLAYED)
@pytest.mark.parametrize("kind", [float, np.float32, np.float64])
def test_one_trace_serves_other_values(fn, kind):
    for dtype in ("i2", "f2", "f4", "f8"):
        x = sample(4, dtype)
        traced = trace(fn, x, kind(0.75))
        for s in map(kind, (0.75, 1 / 3, 0.9)):
            with np.errstate(all="ignore"):
                expected = fn(x, s)
            assert_same(call(traced, x, s), expected, [x])


@pytest.mark.parametrize("fn", REPLAYED)
def test_compiled(fn):
    fused, x = compiled(fn), sample(4)
    for s in (0.75, 1 / 3):
        assert_same(fused(x, s), fn(x, s), [x])


def test_numbers_promote_as_the_real_ones_do():
    for dtype in DTYPES:
        for s in (0.1, 1e300, np.float32(0.1), np.int8(-3), np.uint64(7), np.True_):
            agree(lambda x, s: (x + s, s * x, x < s, np.where(x, s, x)), sample(3, dtype), s)


@pytest.mark.parametrize(
    "fn",
    cases(
        """
        x * float(s)
        x * math.sqrt(s)
        x * np.float32(s)
        x * np.asarray(s)
        x * {0.25: 2}.get(s, 3)
        x * len(f"{s:.2f}")
        x * len(str(s))
        x * s.as_integer_ratio()[1]
        x * np.linspace(0, s, 4)
        x * np.full(4, s)
        x * [s, 1, 1, 1]
        x.var(ddof=s)
        """,
        "x, s",
    ),
)
def test_a_value_that_was_read_is_in_the_condition(fn):
    x = sample(4)
    assert agree(fn, x, 0.25)
    assert not holds(trace(fn, x, 0.25), x, 0.375)


def test_a_comparison_guards_only_its_outcome():
    x = sample(4)
    traced = trace(lambda x, s: x * s if s > 1 and math.floor(s) < 9 else x, x, 2.25)
    assert [holds(traced, x, s) for s in (2.75, 3.0, 1.0, math.nan)] == [True, False, False, False]


def test_zeros_differ_and_nans_match():
    x = sample(4)
    zero, nan = (trace(lambda x, s: x * float(s), x, s) for s in (0.0, math.nan))
    assert [holds(zero, x, s) for s in (0.0, -0.0, math.nan)] == [True, False, False]
    assert [holds(nan, x, s) for s in (float("nan"), 0.0)] == [True, False]


def test_python_errors_and_types_are_replayed():
    def careful(x, s):
        try:
            return x * (1 / s)
        except ZeroDivisionError:
            return x + 1

    x = sample(4)
    assert not holds(trace(careful, x, 2.0), x, 0.0)
    assert not holds(trace(careful, x, 0.0), x, 2.0)
    assert not holds(trace(lambda x, s: (1 / s, x)[1], x, 2.0), x, 0.0)
    assert not holds(trace(lambda x, s: x * s**0.5, x, 2.0), x, -2.0)
    assert not holds(trace(lambda x, s: x * 10.0**s, x, 2.0), x, 400.0)
    assert agree(careful, x, 0.0)
    assert agree(lambda x, s: x * abs(s**0.5), x, -4.0)
    assert not agree(lambda x, s: x * (1 / s), x, 0.0)


def test_a_run_time_exponent_gives_numpys_special_cases():
    x = np.array([-np.inf, -0.0, 0.3, 7.0], "f4")
    general = trace(lambda x, s: x**s, x, 1.7)
    assert holds(general, x, 2.3)
    for s in (2.0, 0.5, -1.0):
        assert not holds(general, x, s)
        assert not holds(trace(lambda x, s: x**s, x, s), x, 1.7)
        assert agree(lambda x, s: (x**s, np.power(x, s)), x, s)


def test_a_number_enters_the_graph_once_in_the_dtype_in_use():
    graph = trace(lambda x, s: (x * s + s) * (1 - s), sample(4, "f2"), 0.5).graph
    assert [(node.shape, node.dtype) for node in graph.inputs[1:]] == [((), np.float16)] * 2


def test_equal_arithmetic_on_a_number_is_one_input():
    traced = trace(lambda x, s: x * (1 - s) + (1 - s) + s * 0.0 + s * -0.0, sample(4), 0.5)
    assert len(traced.graph.inputs) == 4
    assert traced.condition is None


def test_a_numpy_integer_can_index():
    x = sample(4)
    assert agree(lambda x, i: (x[i], x[:i] * i, i.dtype, copy.copy(i)), x, np.int64(2))
    assert not holds(trace(lambda x, i: x[i], x, np.int64(2)), x, np.int64(1))
