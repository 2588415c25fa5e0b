"""Random NumPy programs over random shapes, strides and dtypes.

An exact program has one right answer, bit for bit: it sums only small whole numbers, which every order
of addition gets right. An inexact one also uses elementary functions and sums of any numbers.
"""

import contextlib
import functools
import math
from dataclasses import dataclass

import ml_dtypes
import numpy as np
from guard_pages import guarded

DTYPES = [np.dtype(code) for code in "?bhilBHILeddfffff"]
DTYPES.append(np.dtype(ml_dtypes.bfloat16))
EXTENTS = [0, 1, 1, 2, 2, 3, 3, 4, 5, 6, 7, 8, 9, 12, 15, 16, 17, 24, 31, 32, 33, 50, 64, 65, 100, 130]
LONG_EXTENTS = [256, 600, 1024, 1100, 2500, 5000, 20_001]
MOST_ELEMENTS = 400_000

UNARY = [
    np.negative,
    np.abs,
    np.sqrt,
    np.floor,
    np.rint,
    np.square,
    np.sign,
    np.isnan,
    np.logical_not,
    np.invert,
]
BINARY = [
    *[np.add, np.subtract, np.multiply] * 4,
    *[np.divide, np.floor_divide, np.remainder, np.less, np.equal, np.greater_equal, np.logical_and],
    *[np.bitwise_and, np.bitwise_xor, np.left_shift, np.right_shift],
]


def is_float(dtype):
    return dtype.kind not in "biu"


def whole(x):
    """Small whole numbers, in a dtype that holds their sums."""
    if not is_float(x.dtype):
        return x
    return np.where(np.abs(x) < 8, np.rint(x), 1).astype(np.float64 if x.itemsize == 8 else np.float32)


def unsigned_zero(x):
    """Which of 0.0 and -0.0 is the extreme depends on the order, in NumPy too."""
    return x + x.dtype.type(0) if is_float(x.dtype) else x


def convert(x, dtype):
    """NumPy's own casts of floats that an integer cannot hold differ between machines."""
    if is_float(x.dtype) and dtype.kind in "iu":
        x = np.where(np.abs(x) < 100, np.abs(x), 3)
    return x.astype(dtype)


EXACT_REDUCTIONS = [
    lambda x, **k: unsigned_zero(np.sum(whole(x), **k)),
    lambda x, **k: unsigned_zero(np.sum(whole(x), **k)),
    lambda x, **k: unsigned_zero(np.mean(whole(x.astype(np.float32)), **k)),
    lambda x, **k: np.prod(np.where(x > 0, 1, -1) * (2 if x.size < 9 else 1), **k),
    lambda x, **k: unsigned_zero(np.max(x, **k)),
    lambda x, **k: unsigned_zero(np.min(x, **k)),
    np.argmax,
    np.argmin,
    np.any,
    np.all,
]


def pointwise(rng, x, exact):
    dtype, number = rng.choice(DTYPES), rng.choice([2, 3, 0.5, 1.25, True])
    unary, binary = rng.choice(UNARY if exact else [np.exp, np.tanh, np.sin]), rng.choice(BINARY)
    return rng.choice([
        lambda x, y, z: unary(x),
        lambda x, y, z: binary(x, y),
        lambda x, y, z: binary(y, x),
        lambda x, y, z: binary(x, number),
        lambda x, y, z: unsigned_zero(np.maximum(x, y)),
        lambda x, y, z: np.where(x > y, y, z),
        lambda x, y, z: convert(x, dtype),
        lambda x, y, z: x / 3 / (y * y + 1) / 7 / 1.5 / 9 / 11,  # dear enough to be stored if used twice
    ])  # fmt: skip


def reduction(rng, x, exact):
    reduce = rng.choice(EXACT_REDUCTIONS if exact else [np.sum, np.sum, np.mean, np.var, np.max, np.argmax])
    axes = [k for k in range(x.ndim) if rng.random() < 0.5] or [-1]
    axis = None if rng.random() < 0.15 else axes[-1] if reduce in (np.argmax, np.argmin) else tuple(axes)
    keepdims = rng.random() < 0.5
    if rng.random() < 0.5:
        return lambda x, y, z: x - reduce(x, axis=axis, keepdims=True)
    return lambda x, y, z: reduce(x, axis=axis, keepdims=keepdims)


def view(rng, x, exact):
    order, k = rng.sample(range(x.ndim), x.ndim), rng.randrange(max(x.ndim, 1))
    pieces = [slice(None)] * 4 + [
        slice(1, None),
        slice(None, -1),
        slice(None, None, -1),
        slice(1, None, 2),
        0,
        -1,
    ]
    index = tuple(rng.choice(pieces) for _ in range(x.ndim))
    factor, before = rng.choice([2, 3, 4, 8]), (slice(None),) * k
    return rng.choice([
        lambda x, y, z: np.transpose(x, order),
        lambda x, y, z: x[index],
        lambda x, y, z: x[(*before, None)],
        lambda x, y, z: x[(*before, slice(1, None))] + x[(*before, slice(None, -1))],
        lambda x, y, z: x.reshape(*x.shape[:k], -1, *x.shape[k + 2 :]),
        lambda x, y, z: x.reshape(*x.shape[:k], -1, factor, *x.shape[k + 1 :]),
        lambda x, y, z: x.reshape(*x.shape[:k], factor, -1),
        lambda x, y, z: x.reshape(y.shape),
        lambda x, y, z: x.reshape(x.shape[::-1]),
        lambda x, y, z: np.broadcast_to(x, (factor, *x.shape)),
        lambda x, y, z: np.concatenate([x, y, x], k),
        lambda x, y, z: np.concatenate([x[(*before, slice(factor, None))], x[(*before, slice(factor))]], k),
        lambda x, y, z: np.stack([x, y, z][:factor], k - 1),
    ])  # fmt: skip


def positions(x, extent):
    """Indices from -extent to extent - 1. Nothing is valid for an empty axis."""
    if not extent:
        raise IndexError
    return convert(x, np.dtype("i4")) * 7 % (2 * extent) - extent


def indexed(rng, x, exact):
    """Gathers, scans and scatters, at indices that are made from the data."""
    k, count, mode = rng.randrange(max(x.ndim, 1)), rng.choice([1, 3, 8, 21]), rng.choice(["wrap", "clip"])
    before, running = (slice(None),) * k, rng.choice([np.maximum, np.fmin, np.logical_xor])
    ufunc, constant = (
        rng.choice([np.add, np.subtract, np.bitwise_xor]),
        [rng.randint(-2, 1) for _ in range(count)],
    )

    def few(y, extent):
        return positions(y.ravel()[:count], extent)

    def assign(x, y, z):
        x, key = x.copy(), (*before, few(y, x.shape[k]))
        x[key] = np.flip(x[key], k) + x.dtype.type(1)
        return x

    def update(x, y, z):
        x, key = whole(x).copy(), (*before, few(y, x.shape[k]))
        ufunc.at(x, key, x[key])
        return x

    return rng.choice([
        lambda x, y, z: x[(*before, few(y, x.shape[k]))],
        lambda x, y, z: x[(*before, constant)],
        lambda x, y, z: x.ravel()[positions(y, x.size)],
        lambda x, y, z: x[few(y, x.shape[0])[:, None], ..., None, few(z, x.shape[-1])],
        lambda x, y, z: np.take(x, few(y, 40), k, mode=mode),
        lambda x, y, z: np.take_along_axis(x, positions(x, x.shape[k]), k),
        lambda x, y, z: unsigned_zero(np.cumsum(whole(x), k)),
        lambda x, y, z: unsigned_zero(np.cumsum(whole(x))),
        lambda x, y, z: unsigned_zero(running.accumulate(x, k)),
        assign,
        update,
    ])  # fmt: skip


def array(seed, shape, dtype, layout, writeable=False):
    """Values with ties, zeros and a few NaNs and infinities, against a guard page."""
    rng = np.random.default_rng(seed)
    order, steps, at_end = layout
    spaced = [shape[k] * abs(steps[k]) or min(shape[k], 1) for k in order]
    values = rng.standard_normal(spaced) * 4
    values = np.where(rng.random(spaced) < 0.3, np.rint(values), values)
    if is_float(dtype) and seed % 3 == 0:
        values = np.where(rng.random(spaced) < 0.02, rng.choice([np.nan, np.inf, -np.inf], spaced), values)
    values = np.asarray(values if is_float(dtype) else np.rint(values * 9).astype(np.int64)).astype(dtype)
    strided = values.transpose(np.argsort(order))[(*[slice(None, None, step or 1) for step in steps], ...)]
    return guarded(strided, at_end) if writeable else np.broadcast_to(guarded(strided, at_end), shape)


@dataclass
class Program:
    extents: list
    inputs: list  # the seed, the places in `extents` of the shape, the dtype and the layout of each
    steps: list
    results: list

    def arguments(self, grow=lambda extent: extent):
        extents = [grow(extent) for extent in self.extents]
        return [
            array(seed, tuple(1 if k is None else extents[k] for k in dims), dtype, layout)
            for seed, dims, dtype, layout in self.inputs
        ]

    def variations(self):
        """Arguments of other sizes, as far as the program takes them."""
        longest = sorted(self.extents)[-2:][0]
        for more in (8, 16, 24):
            arguments = self.arguments(lambda extent, more=more: extent + more * (extent >= max(longest, 9)))
            if max(x.size for x in arguments) <= 2 * MOST_ELEMENTS:
                try:
                    self.function()(*arguments)
                except (ValueError, IndexError):
                    continue
                yield arguments

    def function(self):
        steps, results = tuple(self.steps), tuple(self.results)

        def run(*values):
            for step, (i, j, k) in steps:
                values = (*values, step(values[i], values[j], values[k]))
            return tuple(values[k] for k in results)

        return run


def random_program(rng, exact=True, indexing=True):
    kinds = [pointwise, pointwise, reduction, view]
    kinds += [*kinds, indexed] if indexing else []
    extents = [rng.choice(EXTENTS) for _ in range(rng.randint(1, 4))]
    for _ in range(rng.choice([0, 1, 1, 2])):
        extents[rng.randrange(len(extents))] = rng.choice(LONG_EXTENTS)
    while math.prod(extent or 1 for extent in extents) > MOST_ELEMENTS:
        extents[extents.index(max(extents))] //= 4
    program = Program(extents, [], [], [])
    for number in range(rng.randint(1, 3)):
        dims = list(range(len(extents)))
        if number and rng.random() < 0.5:
            dims = [k if rng.random() < 0.7 else None for k in dims][rng.randint(0, len(dims)) :]
        order = rng.sample(range(len(dims)), len(dims)) if rng.random() < 0.25 else list(range(len(dims)))
        steps = [rng.choice([-1, 2, -2, 3, 0]) if rng.random() < 0.12 else 1 for _ in dims]
        dtype = rng.choice(DTYPES if exact else DTYPES[-8:-1])
        program.inputs.append((rng.randrange(1000), dims, dtype, (order, steps, rng.random() < 0.7)))
    values = program.arguments()
    for _ in range(rng.randint(1, 14)):
        picks = (
            max(len(values) - rng.choice([1, 1, 1, 2, 3]), 0),
            *(rng.randrange(len(values)) for _ in "yz"),
        )
        step = rng.choice(kinds)(rng, values[picks[0]], exact)
        if (
            math.prod(map(max, zip(*[((1,) * 8 + values[k].shape)[-8:] for k in picks], strict=True)))
            > 8 * MOST_ELEMENTS
        ):
            continue
        try:
            result = step(*[values[k] for k in picks])
        except (TypeError, ValueError, IndexError, OverflowError):
            continue
        if result.size <= 3 * MOST_ELEMENTS and result.ndim < 7 and result.dtype in DTYPES:
            values.append(result)
            program.steps.append((step, picks))
    program.results = [
        len(values) - 1,
        *(rng.randrange(len(values)) for _ in range(rng.choice([0, 0, 1, 3]))),
    ]
    return program


def assert_same_bits(got, expected):
    """NaN payloads aside."""
    for ours, theirs in zip(got, expected, strict=True):
        assert (type(ours), ours.shape, ours.dtype) == (type(theirs), theirs.shape, theirs.dtype)
        if is_float(ours.dtype):
            ours, theirs = (
                np.where(np.isnan(x), np.nan, x.astype(np.float64)).view(np.int64) for x in (ours, theirs)
            )
        np.testing.assert_array_equal(ours, theirs)


def window(rng, shape):
    """A chain of views, as a function."""

    def part(n):
        start, step = rng.choice([0, 0, 1, 2, n // 2]), rng.choice([1, 1, 1, 1, 2, 3, -1, -2])
        length = rng.choice([n, n - 1, n - 2, n // 2, 1])
        some = slice(start, start + length) if step == 1 else slice(start or None, None, step)
        return rng.choice([slice(None)] * 3 + [some] * 4 + [rng.randrange(-n, n) if n else some])

    steps, probe = [], np.empty(shape, bool)
    for _ in range(rng.choice([0, 1, 1, 1, 2, 3])):
        index, order = (*map(part, probe.shape), ...), rng.sample(range(probe.ndim), probe.ndim)
        step = rng.choice([
            *[lambda x, index=index: x[index]] * 5,
            lambda x, order=order: x.transpose(order),
            lambda x: x[..., None],
            lambda x: x.reshape(-1),
            lambda x: x.reshape(x.shape[::-1]),
        ])  # fmt: skip
        steps.append(step)
        probe = step(probe)
    return lambda x: functools.reduce(lambda view, step: step(view), steps, x)


def statement(rng):
    """It takes two arrays of one shape and the list of all values, and may change the first."""
    axis = rng.choice([None, 0, -1])

    def rows(y):
        return positions(y[(slice(None), *[0] * (y.ndim - 1))], y.shape[0] if y.ndim else 0)

    return rng.choice([
        lambda x, y, values: x.__setitem__(..., y),
        lambda x, y, values: x.__setitem__(..., 3),
        lambda x, y, values: x.__iadd__(y),
        lambda x, y, values: x.__imul__(2),
        lambda x, y, values: np.subtract(y, x, out=x, where=y > 0),
        lambda x, y, values: np.copyto(x, y // 3, casting="unsafe", where=x < y),
        lambda x, y, values: x.__isub__(y.max(axis, keepdims=True)),
        lambda x, y, values: x.__setitem__(x > y, 1),
        lambda x, y, values: x.__setitem__(x > y, y[x > y] * 3 - x[x > y]),
        lambda x, y, values: x.__setitem__(rows := (y % 2 == 0).any(-1), x[rows] + y[rows] * 2),
        lambda x, y, values: np.putmask(x, y < 0, y // 2),
        lambda x, y, values: values.append(np.asarray(x[y > 0].sum(dtype=x.dtype))),
        lambda x, y, values: x.__setitem__(..., x // 3 // (y | 1) // 5 + y),  # dear enough to be stored
        lambda x, y, values: x.__setitem__(..., y[rows(x)]),
        lambda x, y, values: x.__setitem__(rows(y), y),
        lambda x, y, values: np.add.at(x, rows(y), y),
        lambda x, y, values: x.__iadd__(y.cumsum(axis or 0, x.dtype)),
        lambda x, y, values: values.append(x[rows(y)]),
        lambda x, y, values: values.append(x),
        lambda x, y, values: values.append(np.asarray(x + y)),
        lambda x, y, values: values.append(np.asarray(x.sum(axis, x.dtype))),
        lambda x, y, values: values.append(np.ones(x.shape, x.dtype)),
    ])  # fmt: skip


def random_mutation(rng):
    """A function of integers that writes through views, and a maker of its arguments."""
    shape = [rng.choice(EXTENTS[1:]) for _ in range(rng.randint(1, 3))]
    if rng.random() < 0.3:
        shape[rng.randrange(len(shape))] = rng.choice(LONG_EXTENTS)
    while math.prod(shape) > MOST_ELEMENTS // 2:
        shape[shape.index(max(shape))] //= 4
    dtype, inputs = np.dtype(rng.choice("bhiiil")), []
    for seed in range(rng.randint(1, 3)):
        order = rng.sample(range(len(shape)), len(shape)) if rng.random() < 0.25 else range(len(shape))
        inputs.append((seed, shape, dtype, (order, [rng.choice([1] * 6 + [-1, 2]) for _ in shape], True)))

    def arguments():
        return [array(*each, writeable=True) for each in inputs]

    values, steps = arguments(), []
    for _ in range(rng.randint(1, 9)):
        i = rng.randrange(len(values))
        first, step = window(rng, values[i].shape), statement(rng)
        for _ in range(20):
            j = rng.choice([i, rng.randrange(len(values))])
            second = rng.choice([first, window(rng, values[j].shape), window(rng, values[j].shape)])
            with contextlib.suppress(ValueError, IndexError):
                x, y = first(values[i]), second(values[j])
                if x.shape == y.shape:
                    step(x, y, values)
                    steps.append((step, first, i, second, j))
                    break
    steps, results = tuple(steps), tuple(k for k in range(len(inputs), len(values)) if rng.random() < 0.7)

    def run(*arguments):
        values = [*arguments]
        for step, first, i, second, j in steps:
            step(first(values[i]), second(values[j]), values)
        return tuple(values[k] for k in results)

    return run, arguments
