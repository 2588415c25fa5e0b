"""For mypy alone. An `assert_type` fails unless it infers exactly that, and an unused `ignore` fails too."""

from typing import Any, assert_type

import numpy as np
from numpy.typing import NDArray

import plait
from plait import Tensor, TensorAsync

Array = NDArray[np.float32]


@plait.fuse
def bare(x):
    return x


@plait.fuse(strict=True)
def scale(x: Array, w: Array, s: float = 1.0) -> Array:
    return x * w


@plait.fuse
def pair(x: Array) -> tuple[Array, Array]:
    return x, x


@plait.fuse
def total(xs: list[Array]) -> Array:
    return xs[0]


@plait.op(out=lambda x, w: plait.Spec((x.shape[0], w.shape[1]), x.dtype))
def block(x: Tensor, w: Tensor) -> Tensor:
    return scale(x @ w, w)


@plait.kernel("(n),(n)->(n)")
def kernel(x, y, z): ...


class Layer:
    @plait.fuse
    def fused(self, x: Array) -> Array:
        return x

    @plait.op(out=lambda self, x: x)
    def composed(self, x: Tensor) -> Tensor:
        return x


async def usage(a: Array, stream: plait.Stream, layer: Layer) -> None:
    t, x = assert_type(plait.tensor(a), Tensor), assert_type(stream.put(a), TensorAsync)
    assert_type(x.result(), Tensor)
    assert_type(await x, Tensor)

    assert_type(bare(t), Tensor)
    assert_type(bare(x), TensorAsync)
    assert_type(bare(a), Any)
    assert_type(scale(a, a), Array)
    assert_type(scale(t, a, 2.0), Tensor)
    assert_type(scale(a, t, s=2.0), Tensor)
    assert_type(scale(x, t), TensorAsync)
    assert_type(scale(a, x), TensorAsync)
    assert_type(scale(t, w=x), TensorAsync)
    assert_type(scale.on("eager")(x, x), TensorAsync)
    assert_type(scale.compile(a, a)(x, a), TensorAsync)
    assert_type(pair(t), tuple[Tensor, Tensor])
    assert_type(pair(x), tuple[TensorAsync, TensorAsync])
    assert_type(total([t, t]), Tensor)
    assert_type(total([x, x]), TensorAsync)
    assert_type(kernel(t, t), Tensor)
    assert_type(kernel(t, x, block=8), TensorAsync)
    assert_type(block(t, t), Tensor)
    assert_type(block(t, x), TensorAsync)
    assert_type(layer.fused(a), Array)
    assert_type(layer.fused(x), TensorAsync)
    assert_type(layer.composed(t), Tensor)
    assert_type(layer.composed(x), TensorAsync)
    assert_type(plait.launch_op(block, x, t, out=x), TensorAsync)

    assert_type(t + t, Tensor)
    assert_type(2 * t - a, Tensor)
    assert_type(a * t, Tensor)
    assert_type(t + x, TensorAsync)
    assert_type(x @ t, TensorAsync)
    assert_type(1.0 / -x, TensorAsync)
    assert_type(t > 0, Tensor)
    assert_type(x == 0, TensorAsync)
    assert_type(abs(t).T[0].sum(axis=0), Tensor)
    assert_type(abs(x).T[0].sum(axis=0), TensorAsync)
    assert_type(divmod(x, 2), tuple[TensorAsync, TensorAsync])
    exact: Tensor = np.exp(t)  # an Any, unless the plugin is on
    assert_type(exact, Tensor)
    assert_type(plait.fuse(np.exp)(x), TensorAsync)

    scale(a)  # type: ignore[call-overload]
    t.result()  # type: ignore[attr-defined]
    x.numpy()  # type: ignore[attr-defined]
    await t  # type: ignore[misc]
    plait.launch_op(block, x)  # type: ignore[call-overload]
