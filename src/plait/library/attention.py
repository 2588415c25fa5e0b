"""Flash attention: `softmax(scores) @ v`, a tile of scores at a time, in memory that is linear in the length.

Each program takes a block of queries through all keys. Its tiles are transposed, so that vectors run along
the queries: a maximum or a sum over the keys then never crosses lanes, and keys and values are read in place.
On a GPU a transpose costs nothing, and each product is turned round: a warp then has whole queries, so their
weights are the next product's left factor in the very registers that they lie in.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

import ml_dtypes
import numpy as np

import plait.lang as pl
from plait.auto.anchors import guess
from plait.base.dtypes import F16, F32, F64, HALVES, DType
from plait.base.sizes import Shape, Size, cdiv, exact_quotient, product
from plait.cpu.target import Target
from plait.graph.ir import Map, Node
from plait.lang.recording import replay
from plait.lang.vector import node_of, size_vector
from plait.library.batches import Index, Tile, unravel

Masking: TypeAlias = Literal["chosen", "added"]
"""Whether a masked score is chosen in place of the logit, or still depends on it."""

_WIDEST = 256  # features or columns in a tile: more are taken in turns
_KEYS, _FEW_KEYS = 64, 16
_FEW_QUERIES = 4  # these would leave most lanes idle, so their products run along features and columns
_MANY_QUERIES = 256  # so many keys usually come with them that reading those less often pays
_NARROW_GAIN = 2.0**-10  # brings the greatest weight, 2**24, into the range of float16
_LIFT = 2.0**14  # does the same for normalised weights, which float16's range would otherwise cut short
_UNDERFLOW = {F32: -110.0, F64: -750.0}  # below these, exp gives 0


@dataclass(frozen=True, slots=True)
class AttentionShape:
    """`dtype` is that of the softmax, and `wide` that of the result's sum: float32 or float64.

    `weights` is the dtype in which a GPU may do the second product.
    """

    batch: Shape
    queries: Size
    keys: Size
    features: Size
    columns: Size
    dtype: DType
    wide: DType
    weights: DType


class Blocks(NamedTuple):
    queries: int
    keys: int
    features: int
    columns: int
    turns: bool  # whether the features may not fit in one tile
    stages: int = 1
    on_gpu: bool = False  # there the products have the queries as their rows


class Hooks(Protocol):
    """A factor's tile is zero beyond the end of the axis that is summed."""

    shifted: bool  # whether the softmax subtracts the maximum
    widened: bool  # whether NumPy multiplies half-precision values by float32 weights
    masking: Masking | None  # None without a mask, or if `score` is not monotonic

    def load_q(self, batch: Index, feature: Any, query: Any, tile: Tile, /) -> pl.Vector: ...
    def load_k(self, batch: Index, key: Any, feature: Any, tile: Tile, /) -> pl.Vector: ...
    def load_v(self, batch: Index, key: Any, column: Any, tile: Tile, /) -> pl.Vector: ...
    def score(self, batch: Index, key: Any, query: Any, tile: Tile, /) -> Callable[[Any], pl.Vector]:
        """The function from a tile of `k @ q`, or one number for all of it, to the scaled and masked tile."""
        ...

    def finish(self, batch: Index, query: Any, column: Any, result: pl.Vector, /) -> None: ...


def blocking(shape: AttentionShape, target: Target, masked: bool) -> Blocks:
    """Tiles so small that a program's own stay in the first-level cache, unless each must be tested."""
    lanes = target.vector_bytes // max(shape.dtype.itemsize, shape.wide.itemsize)
    queries, few_keys = guess(shape.queries), guess(shape.keys) <= _FEW_KEYS
    rows = next((n for n in (1, 2, _FEW_QUERIES) if queries <= n), lanes * 2)
    if queries > _MANY_QUERIES:
        rows = lanes * (8 if masked else 4)
    keys = _FEW_KEYS if few_keys else _KEYS * (rows if rows <= _FEW_QUERIES else 1)
    features, columns = (_covering(size) for size in (shape.features, shape.columns))
    turns = not isinstance(shape.features, int) or shape.features > features
    return Blocks(rows, keys, features, columns, turns)


def _covering(size: Size) -> int:
    if not isinstance(size, int):
        return 64
    return next((n for n in (16, 32, 64, 96, 128, 192) if size <= n), _WIDEST)


def grid(shape: AttentionShape, blocks: Blocks) -> Shape:
    return product(shape.batch), cdiv(shape.columns, blocks.columns), cdiv(shape.queries, blocks.queries)


def attention(shape: AttentionShape, blocks: Blocks, hooks: Hooks) -> None:
    """The body of a kernel with that `grid`.

    A query whose result is not finite is computed once more with the final weights, as NumPy has them.
    Whether an infinite value gives infinity or NaN depends on those, and unnormalised sums overflow sooner.
    """
    program = _Program(shape, blocks, hooks)
    row = (1, blocks.queries)
    # The least finite number in place of -inf: scores of -inf then give weights of 0, and a row of them 0/0.
    least = pl.constant(row, shape.dtype, np.finfo(shape.dtype).min if hooks.shifted else 0)
    usual = pl.constant(row, shape.dtype, program.gain)

    def sweep(left: Any, normalised: Any, top: Any, gain: Any, _: Any) -> tuple[Any, ...]:
        top, total, acc = program.sweep(top, gain)
        result = np.where(
            normalised, acc if program.lift == 1 else acc / program.lift, acc / total.astype(shape.wide)
        )
        spoilt = (left == 2) & (~np.isfinite(result)).any(0, keepdims=True) & (total > 0) & program.inside()
        # The other queries only repeat themselves, so that no first result need be kept meanwhile.
        top, gain = np.where(spoilt, top, least), np.where(spoilt, usual * program.lift / total, usual)
        return np.where(spoilt.any(), 1, 0), spoilt, top, gain, result

    result = pl.constant((blocks.columns, blocks.queries), shape.wide, 0)
    start = [pl.constant((), "int64", 2), pl.constant(row, "bool", False), least, usual, result]
    result = pl.while_loop(lambda left, *_: left > 0, sweep, start)[-1]
    hooks.finish(program.batch, program.query, program.column, result.T)


def _weights(x: pl.Vector) -> pl.Vector:
    """`exp(x)` for `x <= 0`, times a constant."""
    return replay(Node(Map("weight"), (node_of(x),), x.shape, x.dtype), x)


def _two_halves(weights: Any, dtype: DType) -> tuple[Any, Any]:
    """Two half-precision tiles whose sum has nearly twice their digits.

    Both are positive wherever the weight is, since an infinite value would otherwise give NaN.
    """
    limits = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
    least = np.where(weights > 0, np.float32(limits.smallest_subnormal), np.float32(0))
    high = (weights * (1 - float(limits.eps)) + least).astype(dtype)
    rest = weights - high.astype(F32)
    return high, np.where(rest < least, least, rest).astype(dtype)


class _Program:
    def __init__(self, shape: AttentionShape, blocks: Blocks, hooks: Hooks) -> None:
        self.shape, self.blocks, self.hooks = shape, blocks, hooks
        self.batch = unravel(pl.program_id(0), shape.batch)
        self.column, self.query = pl.program_id(1) * blocks.columns, pl.program_id(2) * blocks.queries
        # As a computed tile the queries are transposed once. As a load, each product would pack them anew.
        self.q = self.load_q(0) if blocks.on_gpu else +self.load_q(0)
        # Tensor cores take half-precision weights, whose range only shifted ones are sure to fit.
        self.narrow = blocks.on_gpu and shape.weights in HALVES and hooks.shifted
        self.gain = _NARROW_GAIN if self.narrow else 1
        self.lift = _LIFT if self.narrow and hooks.widened and shape.weights == F16 else 1
        self.skips = hooks.masking is not None and not blocks.turns
        if self.skips and hooks.masking == "added":
            self.reach = abs(self.q).max().astype(F64) * (1.01 * blocks.features)

    def inside(self) -> Any:
        return self.query + pl.arange(self.blocks.queries) < size_vector(self.shape.queries)

    def load_q(self, feature: Any) -> pl.Vector:
        return self.hooks.load_q(self.batch, feature, self.query, (self.blocks.features, self.blocks.queries))

    def load_k(self, key: Any, feature: Any) -> pl.Vector:
        return self.hooks.load_k(self.batch, key, feature, (self.blocks.keys, self.blocks.features))

    def load_v(self, key: Any) -> pl.Vector:
        return self.hooks.load_v(self.batch, key, self.column, (self.blocks.keys, self.blocks.columns))

    def dot(self, a: Any, b: Any, acc: Any = None) -> pl.Vector:
        if not self.blocks.on_gpu:
            return pl.dot(a, b, acc)
        turned: pl.Vector = pl.dot(b.T, a.T, None if acc is None else acc.T).T
        return turned

    def logits(self, key: Any, keys: pl.Vector) -> pl.Vector:
        first, step = self.dot(keys, self.q), self.blocks.features
        if not self.blocks.turns:
            return first

        @pl.for_loop(step, size_vector(self.shape.features), step, init_args=[first])
        def total(feature: Any, acc: pl.Vector) -> pl.Vector:
            return self.dot(self.load_k(key, feature), self.load_q(feature), acc)

        return total[0]

    def sweep(self, top: pl.Vector, gain: pl.Vector) -> tuple[pl.Vector, ...]:
        """Over all keys: the maximum, the sum of the weights, scaled by `gain`, and the weighted sum."""
        shape, blocks = self.shape, self.blocks
        zeros = pl.constant((blocks.columns, blocks.queries), shape.wide, 0)

        start = [top, pl.constant(top.shape, shape.dtype, 0), zeros]

        @pl.for_loop(0, size_vector(shape.keys), blocks.keys, start, blocks.stages)
        def state(key: Any, *carried: Any) -> Any:
            loaded = (self.load_k(key, 0), self.load_v(key)) if blocks.stages > 1 else (None, None)
            if not self.skips:
                return self.update(key, gain, *loaded, *carried)
            # A loop of no trip or one changes the state in place, where a branch would copy it.
            trips = np.where(self.is_idle(key, carried[0]), 0, 1)
            return pl.for_loop(trips, init_args=carried)(
                lambda _, *now: self.update(key, gain, *loaded, *now)
            )

        return state

    def update(
        self, key: Any, gain: Any, keys: Any, values: Any, top: Any, total: Any, acc: Any
    ) -> tuple[Any, ...]:
        """`keys` and `values` are None unless they were loaded ahead."""
        shape, blocks, shifted = self.shape, self.blocks, self.hooks.shifted
        score = self.hooks.score(self.batch, key, self.query, (blocks.keys, blocks.queries))
        tile: Any = score(self.logits(key, self.load_k(key, 0) if keys is None else keys)).astype(shape.dtype)
        if exact_quotient(shape.keys, blocks.keys) is None:
            tile = np.where(key + pl.arange(blocks.keys)[:, None] < size_vector(shape.keys), tile, -np.inf)
        higher = np.maximum(top, tile.max(0, keepdims=True)) if shifted else top
        weights = (_weights(tile - higher) if shifted else np.exp(tile)) * gain
        decay = np.exp(top - higher)
        total, acc = total * decay + weights.sum(0, keepdims=True), acc * decay.astype(shape.wide)
        values = self.load_v(key) if values is None else values
        if self.narrow and self.hooks.widened:
            high, low = _two_halves(weights, shape.weights)
            return higher, total, self.dot(values.T, high, self.dot(values.T, low, acc))
        weights = weights.astype(shape.weights if self.narrow else shape.wide)
        # These products would round `acc` after every few keys.
        if not self.narrow if blocks.on_gpu else blocks.queries <= _FEW_QUERIES:
            return higher, total, acc + pl.dot(weights.T, values).T
        return higher, total, self.dot(values.T, weights, acc)

    def is_idle(self, key: Any, top: pl.Vector) -> Any:
        """Whether these keys would change no bit: all their weights are 0, and all their values finite."""
        least = top + _UNDERFLOW[self.shape.dtype]

        def vanishes(keys: int, *logits: Any) -> Any:
            score = self.hooks.score(self.batch, key, self.query, (keys, self.blocks.queries))
            return reduce(operator.and_, [score(logit) < least for logit in logits]).all()

        def thoroughly() -> Any:
            bound: Any = pl.constant((), F64, np.inf)
            if self.hooks.masking == "added":
                bound = np.abs(self.load_k(key, 0)).max().astype(F64) * self.reach
            # No logit lies beyond the bound, so no score lies above both of the bound's.
            return vanishes(self.blocks.keys, bound, -bound) & ((self.load_v(key) * 0).sum() == 0)

        # Most tiles that count already show it at their first key.
        return pl.cond(vanishes(1, pl.constant((), F64, 0)), thoroughly, lambda: False)
