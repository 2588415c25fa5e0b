"""A kernel inside a fused function: objects as its constants, and arrays that it captures."""

import collections
import dataclasses
import enum
import types

import numpy as np
import pytest
from fusing import strict
from numpy.testing import assert_array_equal

import plait
import plait.lang as pl

X = np.arange(8.0)
Named = collections.namedtuple("Named", "slope offset")


@dataclasses.dataclass
class Line:
    slope: float
    offset: float


class Steepness(enum.Enum):
    LOW, HIGH = 2.0, 3.0
    slope, offset = property(lambda self: self.value), property(lambda self: 1.0)


@plait.kernel("(n)->(n)")
def affine(x, out, *, line):
    pl.store(out, (0,), pl.load(x, (0,), (8,)) * line.slope + line.offset)


@plait.kernel("(n)->(n)")
def mapped(x, out, *, function):
    pl.store(out, (0,), function(pl.load(x, (0,), (8,))))


@pytest.mark.parametrize(
    "make", [Named, Line, lambda a, b: types.SimpleNamespace(slope=a, offset=b), lambda a, b: Steepness(a)]
)
def test_an_object_is_handed_on(make):
    fused = strict(lambda x, line: affine(x, line=line))
    for slope in 2.0, 3.0, 2.0:
        assert_array_equal(fused(X, make(slope, 1.0)), X * slope + 1)


def test_an_object_that_changes_does_not_go_stale():
    line = Line(0.0, 1.0)
    fused = strict(lambda x: affine(x, line=line))
    for line.slope in 2.0, 3.0, 4.0:
        assert_array_equal(fused(X), X * line.slope + 1)


def test_a_function_follows_its_closure():
    def scaled(v):
        return v * slope

    fused = strict(lambda x: mapped(x, function=scaled))
    for slope in 2.0, 3.0, 4.0:
        assert_array_equal(fused(X), X * slope)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, slope: affine(x, line=Named(slope, 0.0)),
        lambda x, slope: affine(x, line=types.SimpleNamespace(slope=slope, offset=0.0)),
        lambda x, slope: mapped(x, function=lambda v: v * slope),
    ],
)
def test_an_object_may_be_made_inside(function):
    fused = strict(function)
    for slope in 2.0, 3.0, 4.0:
        assert_array_equal(fused(X, slope), X * slope)


@pytest.mark.parametrize("tuned", [False, True])
@pytest.mark.parametrize("way", ["closure", "constant"])
def test_a_kernel_sees_what_the_function_wrote_into_an_array_that_it_captures(way, tuned):
    table = np.ones(8)

    @plait.kernel("(n)->(n)")
    def capturing(x, out, *, line=None, block=8):
        pl.store(out, (0,), pl.load(x, (0,), (block,)) * table)

    @plait.kernel("(n)->(n)")
    def given(x, out, *, line, block=8):
        pl.store(out, (0,), pl.load(x, (0,), (block,)) * line.slope)

    kernel, line = (capturing, None) if way == "closure" else (given, Line(table, 0.0))
    kernel = plait.autotune([{"block": 8}])(kernel) if tuned else kernel

    def step(x, state):
        state += 1
        return kernel(x, line=line)

    fused = plait.fuse(step)
    assert_array_equal(fused(X, np.ones(8)), X)
    with pytest.warns(plait.FallbackWarning, match="a kernel that captures it"):
        assert_array_equal(fused(X, table[:]), X * 2)
        assert_array_equal(fused(X, table), X * 3)
    assert_array_equal(strict(step)(X, np.ones(8)), X * 3)
