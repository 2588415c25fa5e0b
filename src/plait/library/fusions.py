"""Traces the fusion of a product, in the form that `auto/products.py` gives it, into a library kernel."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from types import MappingProxyType
from typing import Any

import numpy as np

import plait.lang as pl
from plait.auto.anchors import guess
from plait.base.dag import postorder
from plait.base.dtypes import BOOL, F32, HALVES, wide
from plait.base.sizes import Shape, exact_quotient
from plait.base.source import without_lines
from plait.cuda.target import Gpu
from plait.graph.ir import Cast, Contract, Graph, Input, Map, Node, free_symbols, strides_of
from plait.graph.printer import names
from plait.lang.arguments import Argument
from plait.lang.recording import replay, trace_kernel
from plait.lang.vector import size_vector
from plait.library import attention, gemm, gpu
from plait.library.batches import Index, Tile
from plait.runtime.targets import Machine
from plait.tiles.ir import TileKernel

_MONOTONIC = {
    "add": (0, 1),
    "subtract": (0, 1),
    "multiply": (0, 1),
    "divide": (0,),
    "negative": (0,),
    "where": (1, 2),
}
"""The operations that are, with the arguments in which they are."""


def is_product(fusion: Graph) -> bool:
    return any(isinstance(node.op, Contract) for node in fusion.nodes)


def library_kernel(fusion: Graph) -> Gemm | Attention:
    *others, last = [node for node in fusion.nodes if isinstance(node.op, Contract)]
    return Attention(fusion, others[0], last) if others else Gemm(fusion, last)


def _cone(*roots: Node) -> list[Node]:
    """What computes these element by element."""
    return postorder(roots, lambda node: () if isinstance(node.op, Contract) else node.args)


class _Kernel:
    """Each array of the fusion is a buffer with the batch axes, and the two along which its tiles lie."""

    name: str
    shape: Any

    def __init__(self, fusion: Graph, product: Node, factors: Mapping[Node, tuple[int, int]]) -> None:
        self.fusion, self.product, self.rank = fusion, product, len(product.shape) - 2
        self.axes = {node: (0, 1) for node in fusion.nodes}
        # A computed factor lies as its largest array does, and the product takes it transposed.
        self.flipped = {root for root, axes in factors.items() if self.is_computed_across(root, axes[0])}
        for root, (rows, columns) in factors.items():
            self.axes |= dict.fromkeys(
                _cone(root), (columns, rows) if root in self.flipped else (rows, columns)
            )
        self.buffers: dict[Node, pl.Buffer] = {}

    def is_computed_across(self, factor: Node, rows: int) -> bool:
        cone = _cone(factor)
        if any(isinstance(node.op, Contract) for node in cone) or len(cone) == 1:
            return False
        arrays = [node for node in cone if isinstance(node.op, Input)]
        largest = max(arrays, key=lambda node: sum(extent != 1 for extent in node.shape))
        return strides_of(largest)[self.rank + rows] == 1

    def describe(self, blocks: Any) -> str:
        sizes = [
            f"{name}={size}"
            for name, size in asdict(self.shape).items()
            if name not in ("dtype", "wide", "weights")
        ]
        shown = {"on_gpu": False, "stages": blocks.stages > 1}
        tiles = [f"{name}={size}" for name, size in blocks._asdict().items() if shown.get(name, True)]
        return f"{self.name} with {', '.join(sizes)}; in tiles of {', '.join(tiles)}"

    def own(self, node: Node, sizes: Shape) -> Shape:
        return (*sizes[: self.rank], *[sizes[self.rank + axis] for axis in self.axes[node]])

    def traced(self, body: Callable[[], None], grid: Shape) -> TileKernel:
        name = names(self.fusion)
        arrays = {node: node.op.strides for node in self.fusion.inputs if isinstance(node.op, Input)}
        arrays |= {output.node: output.placement for output in self.fusion.outputs}
        arguments = [
            Argument(
                name[x], x.dtype, self.own(x, x.shape), self.own(x, strides), x not in self.fusion.inputs
            )
            for x, strides in arrays.items()
        ]

        def function(*buffers: pl.Buffer) -> None:
            self.buffers = dict(zip(arrays, buffers, strict=True))
            body()

        with without_lines():
            return trace_kernel(function, arguments, grid, sizes=free_symbols(self.fusion))

    def evaluate(
        self,
        roots: Sequence[Node],
        index: Index,
        tile: Tile,
        known: Mapping[Node, Any] = MappingProxyType({}),
    ) -> dict[Node, pl.Vector]:
        """Their tiles at `index`, with an extent of 1 where they repeat, and those of all that they need."""
        values = dict(known)
        for node in postorder(roots, lambda node: () if node in known else node.args):
            if node in known:
                continue
            if isinstance(node.op, Input):
                moves = [extent != 1 for extent in self.own(node, node.shape)]
                at = [i if move else 0 for i, move in zip(index, moves, strict=True)]
                shape = [n if move else 1 for n, move in zip(tile, moves[-2:], strict=True)]
                values[node] = pl.load(self.buffers[node], at, shape if any(moves[-2:]) else ())
            else:
                values[node] = replay(node, *[values[arg] for arg in node.args])
        return values

    def factor(self, node: Node, summed: int) -> Callable[[Index, Any, Any, Tile], pl.Vector]:
        """What loads tiles of a factor. They are zero beyond the end of their axis `summed`."""
        flipped = node in self.flipped
        summed = 1 - summed if flipped else summed

        def load(batch: Index, i: Any, j: Any, tile: Tile) -> pl.Vector:
            value: Any = self.evaluate([node], (*batch, i, j), tile)[node]
            ragged = exact_quotient(node.shape[-1], tile[summed]) is None
            if ragged and not all(isinstance(each.op, Input | Cast) for each in _cone(node)):
                inside = (i, j)[summed] + pl.arange(tile[summed]) < size_vector(node.shape[-1])
                value = np.where(inside if summed else inside[:, None], value, np.zeros((), node.dtype)[()])
            return value if value.shape == tile else pl.constant(tile, value.dtype, value)

        return (lambda batch, i, j, tile: load(batch, j, i, (tile[1], tile[0])).T) if flipped else load

    def finish(self, batch: Index, i: Any, j: Any, result: pl.Vector) -> None:
        outputs, index = [output.node for output in self.fusion.outputs], (*batch, i, j)
        rows, columns = result.shape
        values = self.evaluate(
            outputs, index, (rows, columns), {self.product: result.astype(self.product.dtype)}
        )
        for node in outputs:
            pl.store(self.buffers[node], index, values[node])


class Gemm(_Kernel):
    name = "GEMM"

    def __init__(self, fusion: Graph, product: Node) -> None:
        a, b = product.args
        super().__init__(fusion, product, {a: (0, 2), b: (2, 1)})
        self.symmetric = product.op == Contract(symmetric=True)
        *batch, m, n = product.shape
        plain = isinstance(a.op, Input) and isinstance(b.op, Input)
        axes = (a, -1), (b, -2), (a, -3)
        contiguous = [isinstance(x.op, Input) and x.op.strides[axis] == 1 for x, axis in axes]
        self.shape = gemm.GemmShape(tuple(batch), m, n, a.shape[-1], a.dtype, plain, *contiguous)

    def blocking(self, target: Machine) -> gemm.Blocks:
        if isinstance(target, Gpu):
            return gpu.gemm_blocks(self.shape, target, square=self.symmetric)
        blocks = gemm.blocking(self.shape, target)
        if not self.symmetric:
            return blocks
        side = 256 if guess(self.shape.m) > 1024 else 128 if guess(self.shape.m) > 384 else 64
        return blocks._replace(rows=side, columns=side)

    def trace(self, blocks: Any) -> TileKernel:
        (a, b), shape = self.product.args, self.shape

        def whole() -> None:
            gemm.gemm(shape, blocks, self.factor(a, 1), self.factor(b, 0), self.finish)

        def upper() -> None:
            gemm.gemm(shape, blocks, self.factor(a, 1), self.factor(b, 0), self.finish_twice)

        def half() -> None:  # the blocks are square, and those below the diagonal mirror those above
            pl.cond(pl.program_id(1) <= pl.program_id(2), upper)

        return self.traced(half if self.symmetric else whole, gemm.grid(shape, blocks))

    def finish_twice(self, batch: Index, i: Any, j: Any, result: pl.Vector) -> None:
        self.finish(batch, i, j, result)
        pl.cond(i != j, lambda: self.finish(batch, j, i, result.T))


class Attention(_Kernel):
    name = "flash attention"

    def __init__(self, fusion: Graph, logits: Node, product: Node) -> None:
        (q, k), (scores, v) = logits.args, product.args
        super().__init__(fusion, product, {q: (3, 0), k: (2, 3), v: (2, 1), scores: (2, 0)})
        assert isinstance(product.op, Contract)
        self.logits, self.scores, self.shifted = logits, scores, product.op.softmax == "shifted"
        self.load_q, self.load_k, self.load_v = self.factor(q, 0), self.factor(k, 1), self.factor(v, 0)
        self.chain = [logits]  # what depends on the logits
        for node in _cone(scores):
            self.chain += [node] * any(arg in self.chain for arg in node.args)
        self.sides = [arg for node in self.chain[1:] for arg in node.args if arg not in self.chain]
        masks = [side for side in self.sides if side.shape[-1:] not in ((), (1,))]
        self.masking: attention.Masking | None = None
        if masks and self.is_monotonic():
            self.masking = "chosen" if any(mask.dtype == BOOL for mask in masks) else "added"
        *batch, m, n = product.shape
        # Values that are only widened are loaded as they are. If the result is narrowed again, two numbers
        # of that precision are enough for a weight.
        widened = isinstance(v.op, Cast) and v.dtype == F32 and v.args[0].dtype in HALVES
        self.values = v.args[0] if widened else v
        narrowed = all(output.node.dtype == self.values.dtype for output in fusion.outputs)
        self.flipped |= {self.values} if v in self.flipped else set()
        weights = self.values.dtype if narrowed else v.dtype
        dtypes = wide(scores.dtype), wide(product.dtype), weights
        self.widened = widened
        self.shape = attention.AttentionShape(tuple(batch), m, v.shape[-1], q.shape[-1], n, *dtypes)

    def is_monotonic(self) -> bool:
        for node in self.chain[1:]:
            varying = [k for k, arg in enumerate(node.args) if arg in self.chain]
            allowed = _MONOTONIC.get(node.op.name, ()) if isinstance(node.op, Map) else (0,)
            if len(varying) > 1 or varying[0] not in allowed or node.dtype.kind in "biu":
                return False
        return True

    def score(self, batch: Index, key: Any, query: Any, tile: Tile) -> Callable[[Any], pl.Vector]:
        index = (*batch, key, query)
        sides = self.evaluate(self.sides, index, tile)

        def apply(logits: Any) -> pl.Vector:
            known = sides | {self.logits: logits.astype(self.logits.dtype)}
            return self.evaluate([self.scores], index, tile, known)[self.scores]

        return apply

    def blocking(self, target: Machine) -> attention.Blocks:
        if isinstance(target, Gpu):
            keys = self.logits.args[1]
            plain = isinstance(keys.op, Input) and isinstance(self.values.op, Input)
            sides = [node for node in _cone(*self.sides) if isinstance(node.op, Input)]
            return gpu.attention_blocks(self.shape, keys.dtype, [x.dtype for x in sides], plain, target)
        return attention.blocking(self.shape, target, self.masking is not None)

    def trace(self, blocks: Any) -> TileKernel:
        shape = self.shape
        if blocks.on_gpu:
            self.load_v = self.factor(self.values, 0)
        return self.traced(lambda: attention.attention(shape, blocks, self), attention.grid(shape, blocks))
