"""A second suite for race.py: other axes, odd sizes, short rows, float64 and strided inputs.

    python benchmarks/race.py --suite awkward

A formula takes its strided views itself, so that every contender has to read the same memory.
"""

from __future__ import annotations

from functools import partial

from workloads import EPS, Workload, matmul, rms_norm, softmax


def standardised(xp, x, axis):
    return (x - xp.mean(x, axis=axis, keepdims=True)) / xp.sqrt(xp.var(x, axis=axis, keepdims=True) + EPS)


def batch_norm_nchw(xp, x, weight, bias):
    return standardised(xp, x, (0, 2, 3)) * weight[:, None, None] + bias[:, None, None]


def group_norm(xp, x, weight, bias):
    unit = standardised(xp, x.reshape(x.shape[0], 32, -1), -1).reshape(x.shape)
    return unit * weight[:, None, None] + bias[:, None, None]


def z_scores(xp, table):
    return standardised(xp, table, 0)


def unit_vectors(xp, points):
    return points / xp.sqrt(xp.sum(points * points, axis=-1, keepdims=True))


def cosine_transposed(xp, a, b):
    return xp.sum(a * b.T, axis=-1) / xp.sqrt(xp.sum(a * a, axis=-1) * xp.sum(b * b, axis=0))


def rms_norm_strided(xp, x, weight):
    return rms_norm(xp, x[:, 1::2], weight)


def blend(xp, front, back):
    alpha = xp.clip(front[..., 3:], 0, 1)
    return front[..., :3] * alpha + back * (1 - alpha)


def logistic_loss(xp, score, label):
    return xp.log(1 + xp.exp(-xp.abs(score))) + xp.where(score > 0, score, 0.0) - score * label


def laplacian(xp, u):
    c = slice(1, -1)
    near = u[2:, c, c] + u[:-2, c, c] + u[c, 2:, c] + u[c, :-2, c] + u[c, c, 2:] + u[c, c, :-2]
    return near - 6 * u[c, c, c]


def max_pool(xp, x):
    n, channels, height, width = x.shape
    return xp.max(x.reshape(n, channels, height // 2, 2, width // 2, 2), axis=(3, 5))


def complex_product(xp, a, b):
    (x, y), (u, v) = (a[:, :1], a[:, 1:]), (b[:, :1], b[:, 1:])
    return xp.concatenate([x * u - y * v, x * v + y * u], axis=-1)


def downsample(xp, image):
    return (image[::3, ::3] + image[1::3, 1::3] + image[2::3, 2::3]) / 3


def gram(xp, a, b):
    return a.T @ b


WORKLOADS = [
    Workload(
        "softmax_columns", "norm", partial(softmax, axis=0), ((1000, 3001),), lambda F, x: F.softmax(x, 0)
    ),
    Workload(
        "softmax_classes", "norm", partial(softmax, axis=1), ((64, 19, 57, 55),), lambda F, x: F.softmax(x, 1)
    ),
    Workload(
        "batch_norm_nchw",
        "norm",
        batch_norm_nchw,
        ((32, 67, 55, 55), (67,), (67,)),
        lambda F, x, w, b: F.batch_norm(x, None, None, w, b, True),
    ),
    Workload(
        "group_norm",
        "norm",
        group_norm,
        ((8, 320, 33, 33), (320,), (320,)),
        lambda F, x, w, b: F.group_norm(x, 32, w, b),
    ),
    Workload("z_scores_f64", "norm", z_scores, ((200_003, 13),), dtype="float64"),
    Workload("unit_vectors", "norm", unit_vectors, ((1_000_003, 3),), lambda F, x: F.normalize(x, dim=-1)),
    Workload("cosine_transposed", "norm", cosine_transposed, ((1501, 2003), (2003, 1501))),
    Workload("rms_norm_strided", "norm", rms_norm_strided, ((3001, 2002), (1001,))),
    Workload("blend", "map", blend, ((1080, 1921, 4), (1080, 1921, 3))),
    Workload("logistic_loss_f64", "map", logistic_loss, ((2_000_003,),) * 2, dtype="float64"),
    Workload("laplacian", "map", laplacian, ((161, 163, 165),)),
    Workload("max_pool", "map", max_pool, ((8, 64, 110, 110),), lambda F, x: F.max_pool2d(x, 2)),
    Workload("complex_product", "map", complex_product, ((1_500_001, 2),) * 2),
    Workload("downsample_f64", "map", downsample, ((2001, 3003),), dtype="float64"),
    Workload(
        "matmul_f64", "dot", matmul, ((701, 903), (903, 555)), dtype="float64", multiply_adds=701 * 903 * 555
    ),
    Workload("gram", "dot", gram, ((5003, 301), (5003, 257)), multiply_adds=5003 * 301 * 257),
    Workload("matmul_small_batched", "dot", matmul, ((20_000, 7, 9), (20_000, 9, 5))),
    Workload("matvec", "dot", matmul, ((4001, 3001), (3001,))),
]
