"""Python loops over time steps: their kernels are shared, and a trace has a limit."""

import numpy as np
import pytest
from fusing import strict

import plait
from plait import compiler
from plait.compiler.kernels import counts


def rod(u, steps):
    for _ in range(steps):
        u[1:-1] += 0.1 * (u[2:] - 2 * u[1:-1] + u[:-2])
    return u


def plate(u, steps):
    u = u.reshape(-1, 20).copy()
    for _ in range(steps):
        u[1:-1, 1:-1] = 0.25 * (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2])
    return u


def ring(u, steps):
    for _ in range(steps):
        u = u + 0.1 * (np.roll(u, 1) + np.roll(u, -1) - 2 * u)
    return u


def staggered(e, steps):
    e, h = e.copy(), np.zeros_like(e)
    for _ in range(steps):
        h[:-1] += 0.5 * (e[1:] - e[:-1])
        e[1:] += 0.5 * (h[1:] - h[:-1])
    return e


def driven(u, steps):
    for t in range(steps):
        new = np.zeros_like(u)
        new[1:-1] = 0.5 * (u[2:] + u[:-2])
        new[0] = np.sin(0.1 * t + 1)
        u = new
    return u


def kernels_for(function, size, steps):
    x = np.random.default_rng(0).random(size)
    compiler.clear_memory()
    before = counts.total()
    np.testing.assert_array_equal(strict(function)(x.copy(), steps), function(x.copy(), steps))
    return counts.total() - before


@pytest.mark.parametrize("size", [400, 60_000])
@pytest.mark.parametrize("function", [rod, plate, ring, staggered, driven])
def test_many_steps_compile_as_much_as_two(function, size):
    steps = 1000 if (function, size) == (rod, 60_000) else 50
    few = 3 if function is staggered else 2  # its first step reads zeros, and its last does not keep `h`
    assert 0 < kernels_for(function, size, steps) <= kernels_for(function, size, few)


def test_pointwise_steps_stay_fused():
    def oscillate(x):
        v = x * 0
        for _ in range(100):
            v = v - 0.01 * x
            x = x + 0.01 * v
        return x

    assert len(strict(oscillate).compile(np.ones(60_000)).kernels) <= 2


def test_filling_an_array_row_by_row_is_linear():
    def history(x, steps):
        out = np.empty((steps + 1, len(x)))
        out[0] = x
        for t in range(steps):
            out[t + 1] = 3.5 * out[t] * (1 - out[t])
        return out

    x = np.linspace(0, 1, 50)
    np.testing.assert_array_equal(strict(history)(x, 100), history(x, 100))
    few, many = (strict(history).compile(x, n).source("graph").count("\n") for n in (50, 100))
    assert many < 2.1 * few


def test_a_trace_stops_at_its_limit():
    def endless(x, steps):
        for _ in range(steps):
            x += 1
        return x

    with pytest.raises(plait.TraceError, match="more than 50,000 operations"):
        strict(endless)(np.zeros(1), 10**12)
    with pytest.warns(plait.FallbackWarning, match="more than 50,000 operations"):
        assert plait.fuse(endless)(np.zeros(1), 60_000) == 60_000
