"""The tiles of the library's kernels on a GPU, from its processors and its shared memory."""

from __future__ import annotations

from collections.abc import Sequence

from plait.auto.anchors import guess
from plait.auto.tiling import covering
from plait.base.dtypes import HALVES, DType
from plait.base.sizes import Size, product
from plait.cuda.target import RESERVED_SHARED, Gpu
from plait.library import attention, gemm

_LEAST_SIDE = 16  # of a tensor core's square
_LINE = 128  # bytes
_MOST_STAGES, _ENOUGH_STAGES = 4, 3
_PARTIALS = 8 << 10  # bytes of shared memory that are left for reductions across warps


def _side(size: Size, most: int) -> int:
    return min(max(covering(guess(size)), _LEAST_SIDE), most)


def _half_a_processor(gpu: Gpu) -> int:
    """With two blocks resident, one computes while the other waits at a barrier."""
    return gpu.shared_per_processor // 2 - RESERVED_SHARED


def gemm_blocks(shape: gemm.GemmShape, gpu: Gpu, *, square: bool) -> gemm.Blocks:
    """The largest blocks that leave few processors idle, and the deepest steps that can be pipelined."""
    itemsize, batch = shape.dtype.itemsize, guess(product(shape.batch))
    # A computed factor passes through registers, beside the result.
    side = 64 if itemsize > 4 or not shape.plain else 128
    rows, columns = _side(shape.m, side), _side(shape.n, side)
    m, n = guess(shape.m), guess(shape.n)
    while batch * -(-m // rows) * -(-n // columns) < gpu.processors * 3 // 4 and max(rows, columns) > 32:
        rows, columns = (rows // 2, columns) if rows > columns else (rows, columns // 2)
    if square:
        rows = columns = min(rows, columns, 64)
    # Small blocks need longer steps to keep as many bytes in flight.
    deepest = _LINE // itemsize if shape.dtype in HALVES else 16
    depth = _side(shape.k, deepest * (1 if not shape.plain else max(128 // (rows + columns), 1) ** 2))
    depth = min(depth, 128)

    def versions() -> int:
        return _half_a_processor(gpu) // ((rows + columns) * depth * itemsize)

    while versions() < _ENOUGH_STAGES and depth > _LEAST_SIDE:
        depth //= 2
    once = isinstance(shape.k, int) and shape.k <= depth
    return gemm.Blocks(rows, columns, depth, once, min(versions(), _MOST_STAGES) if shape.plain else 1)


def attention_blocks(
    shape: attention.AttentionShape, factors: DType, sides: Sequence[DType], plain: bool, gpu: Gpu
) -> attention.Blocks:
    """A warp has 16 queries. `sides` are the dtypes of the arrays that scale and mask the scores.

    Keys and values are `plain` if they are loaded and not computed.
    """
    widest = 64 if shape.wide.itemsize > 4 or factors.itemsize > 4 else 128
    features, columns = (
        _side(size, widest) if isinstance(size, int) else 64 for size in (shape.features, shape.columns)
    )
    turns = not isinstance(shape.features, int) or shape.features > features
    queries, keys = _side(shape.queries, 64), _side(shape.keys, 64)
    if shape.dtype.itemsize > 4 or (
        columns > 64 and (sides or shape.weights not in HALVES)
    ):  # for the registers
        keys = min(keys, 32)
    stages = 2 if plain and not turns else 1
    ours, theirs = factors.itemsize, shape.weights.itemsize

    def shared_bytes() -> int:
        tick = keys * (features * ours + columns * theirs)
        tick += keys * queries * sum(dtype.itemsize for dtype in sides) * (stages > 1)
        return queries * features * ours * (1 + turns) + tick * stages + _PARTIALS

    while shared_bytes() > _half_a_processor(gpu) and keys > 32:
        keys //= 2
    while shared_bytes() > gpu.shared_per_block * 3 // 4 and (stages > 1 or queries > _LEAST_SIDE):
        stages, queries = 1, queries // (1 if stages > 1 else 2)
    return attention.Blocks(queries, keys, features, columns, turns, stages, on_gpu=True)
