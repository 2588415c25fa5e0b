"""The workloads in Triton, as its users would write them. `KERNELS` has them by their formulas' names.

Arrays are packed. Products are tuned, and in float32 stay float32, as everybody else's do.
"""

import math
import os

import torch
import triton
import triton.language as tl
from workloads import EPS

_BLOCK = 1024


def _tuned(key, names, *choices):
    """Each choice has the values of `names`, and then the warps and the stages."""
    configs = [
        triton.Config(dict(zip(names, values, strict=True)), num_warps=warps, num_stages=stages)
        for *values, warps, stages in choices
    ]
    return triton.autotune(configs[-1:] if os.environ.get("TRITON_INTERPRET") else configs, key)


@triton.jit
def _softmax(x, y, n, BLOCK: tl.constexpr):
    at, inside = tl.program_id(0) * n + tl.arange(0, BLOCK), tl.arange(0, BLOCK) < n
    row = tl.load(x + at, inside, other=float("-inf"))
    e = tl.exp(row - tl.max(row, 0))
    tl.store(y + at, e / tl.sum(e, 0), inside)


@triton.jit
def _add_layer_norm(x, residual, weight, bias, y, n, EPS: tl.constexpr, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0) * n + columns, columns < n
    h = tl.load(x + at, inside, other=0.0) + tl.load(residual + at, inside, other=0.0)
    h = tl.where(inside, h - tl.sum(h, 0) / n, 0.0)
    unit = h * tl.rsqrt(tl.sum(h * h, 0) / n + EPS)
    tl.store(y + at, unit * tl.load(weight + columns, inside) + tl.load(bias + columns, inside), inside)


@triton.jit
def _rms_norm(x, weight, y, n, EPS: tl.constexpr, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0) * n + columns, columns < n
    h = tl.load(x + at, inside, other=0.0)
    tl.store(y + at, h * tl.rsqrt(tl.sum(h * h, 0) / n + EPS) * tl.load(weight + columns, inside), inside)


def _by_rows(kernel, **constants):
    def call(x, *others):
        y, n = torch.empty_like(x), x.shape[-1]
        block = triton.next_power_of_2(n)
        kernel[(len(x),)](x, *others, y, n, **constants, BLOCK=block, num_warps=min(max(block // 256, 1), 8))
        return y

    return call


@triton.jit
def _bias_gelu(x, bias, y, count, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    h = tl.load(x + at, at < count) + tl.load(bias + at % n)
    # (1 + tanh(u)) / 2 is sigmoid(2u), and the factor is 2 sqrt(2 / pi).
    tl.store(y + at, h * tl.sigmoid(1.5957691216057308 * (h + 0.044715 * h * h * h)), at < count)


@triton.jit
def _swiglu(gate, up, y, count, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    g = tl.load(gate + at, at < count)
    tl.store(y + at, g * tl.sigmoid(g) * tl.load(up + at, at < count), at < count)


def _by_elements(kernel):
    def call(x, other):
        y = torch.empty_like(x)
        kernel[(triton.cdiv(x.numel(), _BLOCK),)](x, other, y, x.numel(), x.shape[-1], BLOCK=_BLOCK)
        return y

    return call


@_tuned(
    ["m", "n", "k"], ["BM", "BN", "BK"],
    (128, 256, 64, 8, 3), (128, 128, 64, 4, 4), (128, 128, 32, 8, 3), (16, 64, 64, 4, 4), (64, 64, 32, 4, 4),
)  # fmt: skip
@triton.jit
def _matmul(a, b, c, m, n, k: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    rows = (tl.program_id(0) * BM + tl.arange(0, BM))[:, None]
    columns = (tl.program_id(1) * BN + tl.arange(0, BN))[None, :]
    total = tl.zeros((BM, BN), tl.float32)
    for start in range(0, k, BK):
        terms = start + tl.arange(0, BK)
        left = tl.load(a + rows * k + terms[None, :], (rows < m) & (terms[None, :] < k), other=0.0)
        right = tl.load(b + terms[:, None] * n + columns, (terms[:, None] < k) & (columns < n), other=0.0)
        total = tl.dot(left, right, total, input_precision="ieee")
    tl.store(c + rows * n + columns, total.to(c.dtype.element_ty), (rows < m) & (columns < n))


def matmul(a, b):
    (m, k), n = a.shape, b.shape[1]
    c = a.new_empty((m, n))
    _matmul[lambda tiles: (triton.cdiv(m, tiles["BM"]), triton.cdiv(n, tiles["BN"]))](a, b, c, m, n, k)
    return c


@_tuned(["n", "D"], ["BM", "BN"], (128, 128, 8, 3), (128, 64, 8, 3), (64, 64, 4, 3), (64, 32, 4, 2))
@triton.jit
def _attention(q, k, v, out, n: tl.constexpr, scale, D: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr):
    features = tl.program_id(1) * n * D + tl.arange(0, D)[None, :]
    rows = (tl.program_id(0) * BM + tl.arange(0, BM))[:, None]
    queries = tl.load(q + rows * D + features, rows < n, other=0.0)
    peak = tl.full((BM,), float("-inf"), tl.float32)
    mass, total = tl.zeros((BM,), tl.float32), tl.zeros((BM, D), tl.float32)
    for start in range(0, n, BN):
        keys = start + tl.arange(0, BN)
        at, inside = keys[:, None] * D + features, keys[:, None] < n
        scores = tl.dot(queries, tl.trans(tl.load(k + at, inside, other=0.0)), input_precision="ieee")
        scores = tl.where(keys[None, :] < n, scores * scale, float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
        values = tl.load(v + at, inside, other=0.0)
        total = tl.dot(weights.to(values.dtype), values, total * decay[:, None], input_precision="ieee")
        mass, peak = mass * decay + tl.sum(weights, 1), higher
    tl.store(out + rows * D + features, (total / mass[:, None]).to(out.dtype.element_ty), rows < n)


def attention(q, k, v):
    out, (n, d) = torch.empty_like(q), q.shape[-2:]
    heads, scale = q.numel() // (n * d), math.log2(math.e) / math.sqrt(d)
    _attention[lambda tiles: (triton.cdiv(n, tiles["BM"]), heads)](q, k, v, out, n, scale, D=d)
    return out


KERNELS = {
    "softmax": _by_rows(_softmax),
    "add_layer_norm": _by_rows(_add_layer_norm, EPS=EPS),
    "rms_norm": _by_rows(_rms_norm, EPS=EPS),
    "bias_gelu": _by_elements(_bias_gelu),
    "swiglu": _by_elements(_swiglu),
    "matmul": matmul,
    "attention": attention,
}
