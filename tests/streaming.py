"""What the tests of tensors and streams share."""

import contextlib
import threading
import time

import numpy as np
import pytest

import plait

PATIENCE = 120  # seconds after which a wait counts as a hang
A = np.random.default_rng(0).standard_normal((4, 16), np.float32)
A.flags.writeable = False
SCALAR = plait.Spec((), "float32")


@plait.fuse(strict=True)
def softmax(x):
    e = np.exp(x - x.max(axis=-1, keepdims=True))
    return e / e.sum(axis=-1, keepdims=True)


def like_first(x, *args, **kwargs):
    return plait.Spec(x.shape, x.dtype)


def value(y):
    assert type(y) is plait.TensorAsync
    tensor = y.result(PATIENCE)
    assert type(tensor) is plait.Tensor
    assert (tensor.shape, tensor.dtype, tensor.device) == (y.shape, y.dtype, y.device)
    return tensor.numpy()


def same(actual, expected):
    np.testing.assert_array_equal(actual, np.asarray(expected), strict=True)


@pytest.fixture
def stream():
    with plait.Stream("cpu") as opened:
        yield opened


@pytest.fixture
def other():
    with plait.Stream("cpu") as opened:
        yield opened


@contextlib.contextmanager
def held(stream):
    """The device thread is inside a launch, the one that this yields, until the block ends."""
    entered, gate = threading.Event(), threading.Event()

    def hold():
        entered.set()
        assert gate.wait(PATIENCE)
        return np.float32(0)

    try:
        zero = plait.launch_op(hold, out=plait.Spec((), "float32"), stream=stream)
        assert entered.wait(PATIENCE)
        yield zero
    finally:
        gate.set()


@plait.op(out=like_first)
def fail(x, error=None):
    raise error or KeyError("lost key")


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)
