"""The functions of `plait demo`: ordinary NumPy, with nothing in it for Plait's sake."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = Any


def softmax(x: Array) -> Array:
    e = np.exp(x - x.max(axis=-1, keepdims=True))
    return e / e.sum(axis=-1, keepdims=True)


def layer_norm(x: Array, residual: Array, weight: Array, bias: Array) -> Array:
    h = x + residual
    mean, variance = h.mean(axis=-1, keepdims=True), h.var(axis=-1, keepdims=True)
    return (h - mean) / np.sqrt(variance + 1e-5) * weight + bias


def gelu(x: Array) -> Array:
    return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


def standardise(table: Array) -> Array:
    return (table - table.mean(axis=0)) / table.std(axis=0)


def haversine(lat1: Array, lon1: Array, lat2: Array, lon2: Array) -> Array:
    a = np.sin((lat2 - lat1) / 2) ** 2 + np.cos(lat1) * np.cos(lat2) * np.sin((lon2 - lon1) / 2) ** 2
    return 2 * 6371.0 * np.arcsin(np.sqrt(np.clip(a, 0, 1)))


def heat_step(u: Array) -> Array:
    centre = u[1:-1, 1:-1]
    return centre + 0.1 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4 * centre)


def nearest(points: Array, centres: Array) -> Array:
    return np.sqrt(((points[:, None, :] - centres[None, :, :]) ** 2).sum(axis=-1).min(axis=-1))


@dataclass(frozen=True)
class Example:
    function: Callable[..., Array]
    dtype: str
    shapes: tuple[tuple[int, ...], ...]


def examples(rows: int) -> list[Example]:
    """`rows` scales every example's first axis."""
    return [
        Example(softmax, "float32", ((4 * rows, 1024),)),
        Example(layer_norm, "float32", ((4 * rows, 768), (4 * rows, 768), (768,), (768,))),
        Example(gelu, "float32", ((rows, 3072),)),
        Example(standardise, "float64", ((32 * rows, 64),)),
        Example(haversine, "float64", ((1000 * rows,),) * 4),
        Example(heat_step, "float64", ((2 * rows, 2000),)),
        Example(nearest, "float32", ((8 * rows, 8), (256, 8))),
    ]
