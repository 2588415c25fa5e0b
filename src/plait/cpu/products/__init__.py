"""Spells a `Dot` as loops around a microkernel, which keeps a small block of the result in registers.

The order of the sums depends on the tiles' shapes and dtypes and on which strides are 1, never on an edge.
"""

from __future__ import annotations

from plait.cpu.products.common import LOW, THIN, lanes_of
from plait.cpu.products.inner import InnerProduct
from plait.cpu.products.outer import OuterProduct
from plait.cpu.products.small import SmallProduct
from plait.cpu.target import Target
from plait.loops.ir import Block, Dot

_SHALLOW = 64


def expand_dot(dot: Dot, target: Target) -> Block:
    (m, k), n, lanes = dot.a.shape, dot.b.shape[1], lanes_of(dot, target)
    unpacked = dot.b.array.buffer.memory != "local" and dot.b.strides[1] == 1
    if unpacked and m <= LOW and k <= _SHALLOW and n <= lanes * target.registers // 8:
        return SmallProduct(dot, target).loops()
    thin = (m <= THIN and dot.b.strides[0] == 1) or 2 * n <= lanes
    return (InnerProduct if thin and k >= 2 * lanes else OuterProduct)(dot, target).loops()
