"""Traces with symbolic extents are right wherever their condition holds."""

import itertools
import warnings

import numpy as np
import pytest
from tracing import agree, assert_same, call, cases, compiled, sample, trace

import plait
from plait.base.errors import TraceError
from plait.base.sizes import Symbol, symbols

N, M = Symbol("n0"), Symbol("n1")

FORMULAS = cases("""
    x - x.max(1, keepdims=True), x.argmin(0), x.max(initial=0)
    x.sum(0), x.mean(1), x.var(ddof=1), x.std(0), x.any(1)
    x / x.shape[0], x / np.sqrt(x.shape[-1]), x * x.shape[1] ** -0.5, x.astype("i1") + x.size
    x.shape, x.size // 2, x.shape[0] / 2, x.nbytes, -x.shape[0], x.astype("u1") < x.shape[0] - 3
    x[1:] - x[:-1], x[::2, ::-1] + 1, x[-2:, :3] * 2, x[0, -1], x[:, 4:1:-2] + 1
    x[: x.shape[0] // 2] + 1, x[x.shape[0] - 1], (x + 1)[:, x.shape[1] // 2 :], x[1:, None]
    x.reshape(-1) + 1, x.reshape(x.shape[1], x.shape[0]), x.T.reshape(-1, x.shape[0]), x.T.ravel()
    x.reshape(x.shape[0], -1, 2).sum(-1)
    x.reshape(x.shape[0] // 2, 2, x.shape[1]).sum(1)
    x + x.T
    x + np.arange(4)
    np.concatenate([x, x[:1]]), np.stack([x, x], 1), np.concatenate([x, x.T], None)
    np.broadcast_to(x[:1], x.shape), np.zeros_like(x), np.ones_like(x, shape=x.shape[::-1])
    x.squeeze() + 1, x[None].squeeze(0), np.expand_dims(x, 1)
    x + 1 if x.shape[0] > 2 else x - 1
    x + 1 if x.shape[0] == x.shape[1] else x - 1
    x + 1 if x.size else x.T
    x.astype(int) ** (x > 0).astype(int)
""")


def flattened(fn):
    def flat(x):
        result = fn(x)
        parts = result if isinstance(result, tuple) else [result]
        return [leaf for part in parts for leaf in (part if isinstance(part, tuple) else [part])]

    return flat


def numpys(fn, x):
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        return fn(x)


@pytest.mark.parametrize("fn", FORMULAS)
def test_every_size_that_meets_the_condition_gives_numpys_result(fn):
    traced = trace(fn := flattened(fn), ((N.size, M.size), "f8"))
    covered = 0
    for n, m in itertools.product([0, 1, 2, 3, 4, 6], repeat=2):
        x, sizes = sample((n, m), "f8"), {N: n, M: m}
        if traced.condition is None or traced.condition([x], sizes):
            assert_same(call(traced, x, sizes=sizes), numpys(fn, x), [x], ulps=8)
            covered += 1
    assert covered >= 3


@pytest.mark.parametrize("fn", FORMULAS)
def test_compiled_from_a_spec(fn):
    program = compiled(fn := flattened(fn)).compile(plait.Spec((None, None), "f8"))
    for shape in [(4, 4), (6, 4), (1, 4), (0, 4)]:
        agree(fn, sample(shape, "f8") // 1, how=lambda _: program, ulps=8)


def test_plain_formulas_assume_nothing():
    traced = trace(lambda x: (x - x.mean(1, keepdims=True))[::-1].reshape(-1), ((N.size, 8), "f4"))
    assert traced.condition is None or all(traced.condition([None], {N: n}) for n in (2, 3, 1000))
    assert trace(lambda x: (x * x).sum(0) + x.var(), ((N.size, 8), "f4")).condition is None


def test_extents_assumed_equal_become_one_symbol():
    traced = trace(lambda x, y: -y[1:] + x[1:], ((N.size,), "f4"), ((M.size,), "f4"))
    assert symbols(*[extent for node in traced.graph.nodes for extent in node.shape]) == {N}
    assert [traced.condition([None, None], {N: 5, M: m}) for m in (5, 4, 1)] == [True, False, False]


@pytest.mark.parametrize("fn", cases("len(x)\nmath.sqrt(x.shape[0])\nrange(x.shape[0])\nnp.zeros(x.shape)"))
def test_the_value_of_a_symbolic_extent_is_not_made_up(fn):
    with pytest.raises(TraceError, match="known only at run time"):
        trace(fn, ((N.size,), "f4"))


def test_an_extent_that_overflows_the_dtype_fails_the_condition():
    traced = trace(lambda x: x + x.shape[0], ((N.size,), "i1"))
    assert [traced.condition([None], {N: n}) for n in (127, 128)] == [True, False]
