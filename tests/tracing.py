"""Compares a traced function with NumPy in everything that a caller can observe."""

import copy
import itertools
import math
import warnings

import ml_dtypes
import numpy as np
import pytest
from graph_evaluator import evaluator

import plait
from plait.graph.verify import verify_graph
from plait.trace import Tracer

bfloat16 = np.dtype(ml_dtypes.bfloat16)
INTEGERS = [np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)]
FLOATS = [np.dtype("f2"), bfloat16, np.dtype("f4"), np.dtype("f8")]
DTYPES = [np.dtype(bool), *INTEGERS, *FLOATS]


def sample(shape, dtype="f4", seed=0):
    values = np.random.default_rng(seed).uniform(-9, 9, shape)
    dtype = np.dtype(dtype)
    return np.asarray(
        values > 0 if dtype.kind == "b" else abs(values) if dtype.kind == "u" else values, dtype
    )


def whole(shape, dtype):
    """Small whole numbers, whose sums are exact in any order."""
    return sample(shape, "i1").astype(dtype)


def layouts(shape=(2, 3, 4)):
    """Arrays of one shape in every axis order, and reversed, stepped and broadcast."""
    x = sample(shape)
    orders = itertools.permutations(range(len(shape)))
    permuted = [x.transpose(order).copy().transpose(np.argsort(order)) for order in orders]
    stepped = np.repeat(x, 2, -1)[..., ::2]
    cropped = np.concatenate([x, x], 1)[:, : shape[1]]
    stretched = [np.broadcast_to(x[:, :1], shape), np.broadcast_to(permuted[-1][:1], shape)]
    return [*permuted, x[::-1], permuted[-1][:, ::-1], stepped, cropped, *stretched]


def _leaves(result):
    return list(result) if isinstance(result, tuple | list) else [result]


def trace(fn, *args):
    """Floats and NumPy scalars become numbers, and a `(shape, dtype)` pair stands for an array."""

    def stand_in(arg):
        if isinstance(arg, np.ndarray):
            return tracer.array(arg.shape, arg.dtype, [stride // arg.itemsize for stride in arg.strides])
        return tracer.array(*arg) if isinstance(arg, tuple) else tracer.number(arg)

    with Tracer() as tracer:
        result = tracer.finish(_leaves(fn(*map(stand_in, args))))
    verify_graph(result.graph)
    return result


def call(traced, *args, sizes=None):
    sizes = sizes or {}
    assert traced.condition is None or traced.condition(args, sizes)
    return traced.bind(evaluator(traced.graph, sizes), sizes)(*args)


def evaluated(fn):
    return lambda *args: call(trace(fn, *args), *args)


def compiled(fn):
    return plait.fuse(fn, strict=True)


def _axis_order(array):
    return sorted((i for i in range(array.ndim) if array.shape[i] > 1), key=lambda i: -abs(array.strides[i]))


def _is_read_only(array):
    return memoryview(array.real.view(f"u{array.real.itemsize}")).readonly


def _assert_values(got, expected, ulps):
    if expected.dtype not in FLOATS:
        return np.testing.assert_array_equal(got, expected)
    a, b = got.astype("f8"), expected.astype("f8")
    if ulps:
        info = ml_dtypes.finfo(expected.dtype)
        tolerance = {"rtol": ulps * float(info.eps), "atol": ulps * float(info.smallest_subnormal)}
        return np.testing.assert_allclose(a, b, **tolerance)
    np.testing.assert_array_equal(a, b)
    np.testing.assert_array_equal(np.signbit(a) & (a == a), np.signbit(b) & (b == b))


def assert_same(got, expected, args=(), ulps=0):
    got, expected = _leaves(got), _leaves(expected)
    for a, b in zip(got, expected, strict=True):
        assert type(a) is type(b)
        if not isinstance(b, np.ndarray | np.generic):
            assert repr(a) == repr(b)
            continue
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        _assert_values(a, b, ulps)
        if isinstance(b, np.ndarray) and b.size:
            assert _axis_order(a) == _axis_order(b)
            assert _is_read_only(a) == _is_read_only(b)
    pairs = [(a, b) for a, b in zip([*got, *args], [*expected, *args], strict=True) if type(b) is np.ndarray]
    for (a, b), (c, d) in itertools.combinations(pairs, 2):
        assert (a is c) == (b is d)
        assert np.shares_memory(a, c) == np.shares_memory(b, d)


def agree(fn, *args, how=evaluated, ulps=0):
    """`fn` gives what NumPy gives, or raises what NumPy raises. Returns whether it gave a result."""
    try:
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            expected = fn(*args)
    except (ValueError, TypeError, IndexError, ArithmeticError, AttributeError) as error:
        with pytest.raises(type(error)):
            how(fn)(*args)
        return False
    assert_same(how(fn)(*args), expected, args, ulps)
    return True


def cases(text, parameters="x"):
    """A test parameter for each line: the function that returns that expression."""
    lines = [line.strip() for line in text.strip().splitlines()]
    scope = {"np": np, "copy": copy, "math": math, "bfloat16": bfloat16}
    return [pytest.param(eval(f"lambda {parameters}: ({line})", scope), id=line) for line in lines]
