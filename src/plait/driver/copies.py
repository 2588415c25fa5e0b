"""Copies between any two layouts of one shape, in device memory."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from plait.base.sizes import Symbol
from plait.cuda.module import ENTRY, Module
from plait.driver.api import cu
from plait.driver.functions import Launcher
from plait.driver.queues import Queue

_THREADS = 256
_WAVES = 4


class _Axis(NamedTuple):
    extent: int
    to: int  # strides, in bytes
    source: int


def copy(
    queue: Queue,
    shape: Sequence[int],
    itemsize: int,
    to: tuple[int, Sequence[int]],
    source: tuple[int, Sequence[int]],
) -> None:
    """Each side is an address and strides in bytes, and they do not overlap. Inside `with device`."""
    if 0 in shape:
        return
    # An element wider than a word is a row of them, since it need only be aligned as a word is.
    word = math.gcd(itemsize, 8, to[0], source[0])
    axes = _merged([*map(_Axis, shape, to[1], source[1]), _Axis(itemsize // word, word, word)])
    count = math.prod(axis.extent for axis in axes)
    if all(axis.to == axis.source == word for axis in axes):
        cu.cuMemcpyDtoDAsync(to[0], source[0], count * word, queue.handle)
        return
    gpu = queue.device.gpu
    blocks = min(-(-count // _THREADS), _WAVES * gpu.resident_blocks(_THREADS, 0))
    sizes = [
        blocks,
        count,
        *[n for axis in axes for n in (axis.extent, axis.to // word, axis.source // word)],
    ]
    Launcher(queue.device, _module(len(axes), word), sizes)(queue.handle, (to[0], source[0]), 0)


def _merged(axes: Sequence[_Axis]) -> list[_Axis]:
    """As few as possible, the destination's innermost first. Where it repeats an element, one write does."""
    merged: list[_Axis] = []
    for axis in sorted((axis for axis in axes if axis.extent > 1 and axis.to), key=lambda a: abs(a.to)):
        if merged and axis[1:] == tuple(step * merged[-1].extent for step in merged[-1][1:]):
            merged[-1] = merged[-1]._replace(extent=merged[-1].extent * axis.extent)
        else:
            merged.append(axis)
    return merged


@functools.cache
def _module(rank: int, word: int) -> Module:
    names = ["blocks", "count", *[f"{name}{k}" for k in range(rank) for name in ("n", "to", "from")]]
    steps = "".join(
        f"        a += rest % n{k} * to{k}; b += rest % n{k} * from{k}; rest /= n{k};\n" for k in range(rank)
    )
    element, sizes = f"u{8 * word}", ", ".join(f"long long {name}" for name in names)
    source = f"""#include "hardware.cuh"

extern "C" __global__ void {ENTRY}({element}* to, const {element}* from, {sizes}, unsigned char* workspace) {{
    for (i64 i = i64(blockIdx.x) * {_THREADS} + threadIdx.x; i < count; i += blocks * {_THREADS}) {{
        i64 rest = i, a = 0, b = 0;
{steps}        store(to + a, load(from + b));
    }}
}}
"""
    symbols = tuple(Symbol(name, None) for name in names)
    return Module(source, 2, symbols, symbols[0].size, _THREADS)
