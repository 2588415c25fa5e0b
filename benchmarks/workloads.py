"""The workloads that speed is judged on.

Each is written once, the way a user would write it, against a NumPy-like namespace `xp`.
`native` is the best single call or idiom that PyTorch has for the same result.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

EPS = 1e-5


@dataclass(frozen=True)
class Workload:
    name: str
    group: str
    formula: Callable[..., Any]
    shapes: tuple[tuple[int, ...], ...]
    native: Callable[..., Any] | None = None
    dtype: str = "float32"
    multiply_adds: int = 0  # of its products

    def inputs(self, seed: int) -> list[np.ndarray]:
        rng = np.random.default_rng(seed)
        return [rng.standard_normal(s, np.float32).astype(self.dtype) for s in self.shapes]


def softmax(xp, x, axis=-1):
    e = xp.exp(x - xp.max(x, axis=axis, keepdims=True))
    return e / xp.sum(e, axis=axis, keepdims=True)


def log_sum_exp(xp, x):
    m = xp.max(x, axis=-1, keepdims=True)
    return xp.log(xp.sum(xp.exp(x - m), axis=-1, keepdims=True)) + m


def add_layer_norm(xp, x, residual, weight, bias):
    h = x + residual
    mean = xp.mean(h, axis=-1, keepdims=True)
    var = xp.var(h, axis=-1, keepdims=True)
    return (h - mean) / xp.sqrt(var + EPS) * weight + bias


def rms_norm(xp, x, weight):
    return x / xp.sqrt(xp.mean(x * x, axis=-1, keepdims=True) + EPS) * weight


def batch_norm_nhwc(xp, x, weight, bias):
    h = xp.astype(x, xp.float32) if x.dtype == xp.float16 else x
    mean = xp.mean(h, axis=(0, 1, 2), keepdims=True)
    var = xp.var(h, axis=(0, 1, 2), keepdims=True)
    return xp.astype((h - mean) / xp.sqrt(var + EPS) * weight + bias, x.dtype)


def layer_norm_backward(xp, dy, x, weight):
    rstd = 1 / xp.sqrt(xp.var(x, axis=-1, keepdims=True) + EPS)
    unit = (x - xp.mean(x, axis=-1, keepdims=True)) * rstd
    g = dy * weight
    along = xp.mean(g * unit, axis=-1, keepdims=True)
    dx = (g - xp.mean(g, axis=-1, keepdims=True) - unit * along) * rstd
    return dx, xp.sum(dy * unit, axis=0), xp.sum(dy, axis=0)


def bias_gelu(xp, x, bias):
    h = x + bias
    return 0.5 * h * (1 + xp.tanh(math.sqrt(2 / math.pi) * (h + 0.044715 * h * h * h)))


def swiglu(xp, gate, up):
    return gate / (1 + xp.exp(-gate)) * up


def adam(xp, p, g, m, v):
    m = 0.9 * m + 0.1 * g
    v = 0.999 * v * v + 0.001 * g * g
    return p - 1e-3 * m / (xp.sqrt(v) + 1e-2), m, v


def rope(xp, x, cos, sin):
    return x * cos + xp.concatenate([-x[..., 64:], x[..., :64]], axis=-1) * sin


def haversine(xp, lat1, lon1, lat2, lon2):
    a = xp.sin((lat2 - lat1) / 2) ** 2
    b = xp.cos(lat1) * xp.cos(lat2) * xp.sin((lon2 - lon1) / 2) ** 2
    return 2 * xp.arcsin(xp.sqrt(xp.clip(a + b, 0, 1)))


def stencil(xp, u):
    return 0.2 * (u[1:-1, 1:-1] + u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:])


def nearest(xp, points, centres):
    d = points[:, None, :] - centres[None, :, :]
    return xp.min(xp.sum(d * d, axis=-1), axis=-1)


def transpose_add(xp, a, b):
    return a + b.T


def matmul(xp, a, b):
    return a @ b


def linear(xp, x, w, bias):
    return x @ w.T + bias


def linear_gelu(xp, x, w, bias):
    return bias_gelu(xp, x @ w, bias)


def attention(xp, q, k, v):
    return softmax(xp, q @ xp.swapaxes(k, -1, -2) / math.sqrt(q.shape[-1])) @ v


def _batch_norm(F, x, weight, bias):
    return F.batch_norm(x.permute(0, 3, 1, 2), None, None, weight.float(), bias.float(), True).permute(
        0, 2, 3, 1
    )


def _layer_norm_backward(F, dy, x, weight):
    aten, shape = F.torch.ops.aten, x.shape[-1:]
    _, mean, rstd = aten.native_layer_norm(x, shape, None, None, EPS)
    return aten.native_layer_norm_backward(dy, x, shape, mean, rstd, weight, weight, [True] * 3)


def _softmax(F, x):
    return F.softmax(x, -1)


def _add_layer_norm(F, x, residual, weight, bias):
    return F.layer_norm(x + residual, x.shape[-1:], weight, bias)


_IMAGES = ((256, 14, 14, 512), (512,), (512,))

WORKLOADS = [
    Workload("softmax", "norm", softmax, ((4096, 1024),), _softmax),
    Workload("softmax_short", "norm", softmax, ((65536, 50),), _softmax),
    Workload("log_sum_exp", "norm", log_sum_exp, ((256, 50257),), lambda F, x: x.logsumexp(-1, True)),
    Workload("add_layer_norm", "norm", add_layer_norm, ((8192, 768),) * 2 + ((768,),) * 2, _add_layer_norm),
    Workload(
        "add_layer_norm_small", "norm", add_layer_norm, ((128, 768),) * 2 + ((768,),) * 2, _add_layer_norm
    ),
    Workload(
        "rms_norm", "norm", rms_norm, ((2048, 4096), (4096,)), lambda F, x, w: F.rms_norm(x, w.shape, w, EPS)
    ),
    Workload("batch_norm_nhwc", "norm", batch_norm_nhwc, _IMAGES, _batch_norm),
    Workload("batch_norm_nhwc_f16", "norm", batch_norm_nhwc, _IMAGES, _batch_norm, "float16"),
    Workload(
        "layer_norm_backward",
        "norm",
        layer_norm_backward,
        ((8192, 768),) * 2 + ((768,),),
        _layer_norm_backward,
    ),
    Workload(
        "bias_gelu",
        "map",
        bias_gelu,
        ((2048, 3072), (3072,)),
        lambda F, x, b: F.gelu(x + b, approximate="tanh"),
    ),
    Workload("swiglu", "map", swiglu, ((1024, 4096),) * 2, lambda F, g, u: F.silu(g) * u),
    Workload("adam", "map", adam, ((4_000_000,),) * 4),
    Workload("rope", "map", rope, ((32, 1024, 128), (1024, 128), (1024, 128))),
    Workload("haversine_f64", "map", haversine, ((1_000_000,),) * 4, dtype="float64"),
    Workload("stencil_f64", "map", stencil, ((2000, 2000),), dtype="float64"),
    Workload("nearest", "map", nearest, ((20000, 8), (256, 8))),
    Workload("transpose_add", "map", transpose_add, ((2048, 2048),) * 2),
    Workload("matmul", "dot", matmul, ((1024, 1024),) * 2, multiply_adds=1024**3),
    Workload("matmul_ragged", "dot", matmul, ((1000, 777), (777, 1111)), multiply_adds=1000 * 777 * 1111),
    Workload("matmul_skinny", "dot", matmul, ((8, 2048), (2048, 4096)), multiply_adds=8 * 2048 * 4096),
    Workload(
        "linear",
        "dot",
        linear,
        ((128, 768), (3072, 768), (3072,)),
        lambda F, x, w, b: F.linear(x, w, b),
        multiply_adds=128 * 768 * 3072,
    ),
    Workload(
        "linear_gelu",
        "dot",
        linear_gelu,
        ((512, 768), (768, 3072), (3072,)),
        lambda F, x, w, b: F.gelu(b.addmm(x, w), approximate="tanh"),
        multiply_adds=512 * 768 * 3072,
    ),
    Workload(
        "attention",
        "dot",
        attention,
        ((1, 12, 1024, 64),) * 3,
        lambda F, q, k, v: F.scaled_dot_product_attention(q, k, v),
        multiply_adds=2 * 12 * 1024 * 1024 * 64,
    ),
    Workload("tiny", "call", softmax, ((4, 16),), _softmax),
]
