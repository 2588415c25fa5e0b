"""For mypy with the plugin `plait.mypy`, as typed_usage.py is for mypy alone."""

from typing import Any, assert_type

import numpy as np
from numpy.typing import NDArray

from plait import Tensor, TensorAsync


def usage(a: NDArray[np.float32], t: Tensor, x: TensorAsync) -> None:
    assert_type(np.exp(np.tanh(t)), Tensor)
    assert_type(np.exp(np.tanh(x)), TensorAsync)
    assert_type(np.add(t, x), TensorAsync)
    assert_type(np.maximum(a, t), Tensor)
    assert_type(np.matmul(x, a), TensorAsync)
    assert_type(np.add.reduce(x), TensorAsync)
    assert_type(np.divmod(x, 2), tuple[TensorAsync, TensorAsync])
    assert_type(np.sum(t), Tensor)
    assert_type(np.sum(x, axis=0, keepdims=True), TensorAsync)
    assert_type(np.mean(t, axis=-1), Tensor)
    assert_type(np.argmax(x), TensorAsync)
    assert_type(np.where(t > 0, x, 0), TensorAsync)
    assert_type(np.clip(t, 0, 1), Tensor)
    assert_type(np.reshape(x, (2, -1)), TensorAsync)
    assert_type(np.einsum("ij,jk", t, t), Tensor)
    assert_type(np.concatenate([x, x]), TensorAsync)
    assert_type(np.stack((a, t)), Tensor)
    assert_type(np.split(x, 2), list[TensorAsync])
    assert_type(a * t, Tensor)
    assert_type(a @ x, TensorAsync)
    assert_type(np.float32(2) * x, TensorAsync)
    assert_type(a < t, Tensor)

    # These give no tensors.
    assert_type(np.ndim(x), int)
    assert_type(np.shape(x), tuple[int, ...])
    assert_type(np.allclose(t, a), bool)
    assert_type(np.asarray(t, np.float32), NDArray[np.float32])
    assert_type(np.sum(a), np.float32)
    assert_type(np.exp(t, out=a), NDArray[Any])
