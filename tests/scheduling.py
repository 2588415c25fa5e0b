"""Small fusions with their stages, and checks that the tests of scheduling share."""

import contextlib

import numpy as np
import pytest
from numpy.testing import assert_allclose

import plait


def normal(*shape, dtype="float32"):
    return np.random.default_rng(len(shape)).standard_normal(shape).astype(dtype)


class Case:
    """`function` returns its values in a tuple, the last `outputs` of them being the results."""

    def __init__(self, function, *shapes, dtype="float32", outputs=1):
        self.function, self.shapes, self.dtype, self.outputs = function, shapes, dtype, outputs
        with plait.Fusion() as self.fusion:
            inputs = [self.fusion.input(shape, dtype) for shape in shapes]
            values = function(*inputs)
            self.fusion.output(*values[-outputs:])
        self.s = plait.Schedule(self.fusion)
        self.stages = [self.s[value] for value in (*inputs, *values)]

    def check(self, *arguments):
        """The program, once it has given NumPy's result."""
        arguments = arguments or [normal(*shape, dtype=self.dtype) for shape in self.shapes]
        program = self.s.compile()
        got = program(*arguments)
        expected = self.function(*arguments)[-self.outputs :]
        tolerance = 4e-3 if self.dtype == "float16" else 2e-5
        for ours, theirs in zip(got if self.outputs > 1 else [got], expected, strict=True):
            assert_allclose(ours, np.asarray(theirs), rtol=tolerance, atol=tolerance, strict=True)
        return program

    @contextlib.contextmanager
    def refuses(self, message):
        """The call raises, and leaves the schedule as it was."""
        scheduler = self.s._scheduler
        before = dict(scheduler.flow.nests), list(scheduler.steps), str(self.s)
        with pytest.raises(plait.ScheduleError, match=message):
            yield
        assert (scheduler.flow.nests, scheduler.steps, str(self.s)) == before


def softmax(x):
    """Its stages are v1 (exp), v2 (sum) and v3 (divide)."""
    e = np.exp(x)
    total = e.sum(-1, keepdims=True)
    return e, total, e / total


def chain(x):
    """Its stages are v1 (exp), v2 (negative) and v3 (tanh)."""
    a = np.exp(x)
    b = -a
    return a, b, np.tanh(b)


def extents(stage):
    return [axis.extent for axis in stage.axes]


def kinds(stage):
    return [axis.kind for axis in stage.axes]
