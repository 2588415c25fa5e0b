"""The rules for index arrays, searching and cumulative operations, against NumPy, without compiling."""

import itertools

import numpy as np
import pytest
from test_mutation import programs
from tracing import DTYPES, agree, cases, layouts, sample, trace

from plait.graph.ir import Gather

X = sample((4, 5, 6))
INDEX = np.array([[3, -4, 0], [1, 1, -1]])


def random_key(rng, shape):
    """A function from the traced index arrays to a key, and those arrays. Some keys are wrong."""
    picked = tuple(rng.choice([0, 1, 2, 3, 4], rng.integers(1, 4), p=[0.03, 0.17, 0.3, 0.3, 0.2]))
    parts, arrays, axis = [], [], 0

    def indices(extent, own):
        bound = max(extent + (rng.random() < 0.03), 1)
        values = rng.integers(-bound, bound, own).astype(rng.choice(["i8", "i4", "i1"]))
        return np.asarray(values, order=rng.choice(["C", "F"]))

    while axis < len(shape) and (not parts or rng.random() < 0.85):
        kind, extent = rng.integers(11), shape[axis]
        own = tuple(n if rng.random() < 0.8 else 1 for n in picked[rng.integers(len(picked)) :])
        if kind < 3:
            parts.append({"traced": len(arrays)})
            arrays.append(indices(extent, own))
        elif kind == 3:
            constant = indices(extent, own)
            parts.append(constant.tolist() if rng.random() < 0.5 else constant)
        elif kind == 4:
            parts.append(int(indices(extent, ())))
        elif kind == 5:
            parts.append([None, True, False, ..., ..., None][rng.integers(6)])
            axis += rng.integers(len(shape) - axis) - 1 if parts[-1] is ... else -1
        elif kind == 6:
            parts.append(rng.random(shape[axis : axis + rng.integers(1, 3)]) < 0.4)
            axis += parts[-1].ndim - 1
        else:
            parts.append(slice(*[[None, None, 1, -1, 2][k] for k in rng.integers(5, size=3)]))
        axis += 1
    return lambda given: tuple(given[p["traced"]] if type(p) is dict else p for p in parts), arrays


def random_cases(seed, count=150):
    rng = np.random.default_rng(seed)
    for _ in range(count):
        shape = tuple(rng.choice(6, rng.integers(1, 5), p=[0.02, 0.1, 0.22, 0.22, 0.22, 0.22]))
        order = rng.permutation(len(shape))
        x = sample(shape).transpose(order).copy().transpose(np.argsort(order))
        yield rng, x, *random_key(rng, shape)


@pytest.mark.parametrize("seed", range(6))
def test_random_keys(seed):
    valid = [
        agree(lambda x, *given, key=key: x[key(given)], x, *arrays)
        for _, x, key, arrays in random_cases(seed)
    ]
    assert len(valid) // 2 < sum(valid) < len(valid)


@pytest.mark.parametrize("how", ["assign", "augment", "at"])
@pytest.mark.parametrize("seed", range(6, 9))
def test_random_assignments(seed, how):
    def fn(x, value, *given):
        y = x.copy("K")
        if how == "assign":
            y[key(given)] = value
        elif how == "augment":
            y[key(given)] += value
        else:
            # NumPy reads past the end of a vector that it must broadcast for a vector's indices.
            np.subtract.at(y, key(given), value if y.ndim > 1 else value.sum())
        return y

    valid = []
    for rng, x, key, arrays in random_cases(seed, 100):
        try:
            shape = np.shape(x[key(arrays)])
        except IndexError:
            shape = ()
        value = sample([n if rng.random() < 0.8 else 1 for n in shape[rng.integers(2) :]], seed=1)
        valid.append(agree(fn, x.round(), value.round(), *arrays))
    assert len(valid) // 2 < sum(valid) < len(valid)


@pytest.mark.parametrize(
    "fn",
    programs(
        """
        y = x.copy(); y[[2, 0, 2], 1] = x[:3, 0]; y[..., [5, 3, 1, 0]] *= 2; y[[0, 1], [1, 2]] = 7; return y
        y = x.copy(); y[[0, 4]] = 1; return y
        y = x.copy(); y[i] = x[:2]; return y
        y = x.copy(); y[i[0]] = [1, 2, 3, 4, 5, 6]; y[0, i] = y[1, i[::-1]]; return y
        y = x.copy(); y[[i[0, 0], 1]] = 0; y[i[0, 0], i[0, 1], 2] += 1; return y
        y = x.copy(); y[np.ones((4, 5, 6), bool)] = np.ones((1, 1)); return y
        y = x.copy(); row = y[i[0, 0]]; row[1:] += 1; y[:, 0] = 9; return row + 0, y
        y = x.copy(); row = y[i[0, 0], ::2]; part = row.T[1]; y *= 2; return part + 0, y
        y = x.copy(); y[i[0, 0]] -= x[0]; row = y[i[0, 0, ...]]; row[0] = 1; return y, row
        y = x.copy(); np.put(y, i * 30, x[0, 0, :4]); y.T.put(i, [1, 2]); y.put([7, -1], x); return y
        y = x.T.copy("K"); y.put([7, -1], x[0, 0, 0]); np.put(y, i * 99, 3, "wrap"); return y
        y = x.T.copy("K"); y.put(i * 99, 4, "clip"); return y
        y = x.T.copy("K"); y.put(i * 40, 1); return y
        y = x.T.copy("K"); y.put(120, 1); return y
        y = x.copy(); y.put(i * 99, []); y.put([], 1); y[0, 0, 0, ...].put(i * 0, i); return y
        y = x[:0].copy(); y.put(i, 1); return y
        y = x.copy(); y.put(i * 1.0, 1); return y
        y = x[:2, 0].copy(); np.put_along_axis(y, i, x[1, :2, :3], 1); return y
        y = x[:2, 0].copy(); np.put_along_axis(y, i[0], 5, None); return y
        y = x.copy(); np.put_along_axis(y, y.argmax(1, keepdims=True), 0, 1); return y
        y = x[0].copy(); np.put_along_axis(y, i, 0, 1); return y
        y = x[0].copy(); np.fill_diagonal(y, i); z = x[0].T * 1; np.fill_diagonal(z, 0); return y, z
        y = x.reshape(40, 3).copy(); np.fill_diagonal(y, [1, 2], True); return y
        y = x[:, :4, :4].copy(); np.fill_diagonal(y, x[0, 0, 0]); return y
        y = x.copy(); np.fill_diagonal(y, 0); return y
        y = np.zeros_like(x[0, :, 0]); np.add.at(y, i, x[0, :2, :3]); np.add.at(y, [0, 0], i[0, 0]); return y
        y = x.copy(); np.add.at(y, i, 0.1); np.maximum.at(y, (0, i), 3); np.multiply.at(y, 1, x[0]); return y
        y = i.copy(); np.add.at(y, i % 2, 1.5); np.bitwise_xor.at(y, (0, 1), 5); return y
        y = x.copy(); np.add.at(y, i, x); return y
        y = x.copy(); np.take(x, i[0], 0, y[1:]); np.cumsum(x[0], 1, out=y[0]); return y
        y = x.astype("f8"); return np.cumsum(x, 1, out=y), np.add.accumulate(x * 3, out=y * 1)
        y = x.astype("f2"); return np.cumsum(x, 1, out=y)
        y = x.astype("f8"); return np.cumulative_sum(x[:3], axis=0, out=y, include_initial=True)
        y = x.copy(); return np.take(x, i[0], 0, y)
        y = i * 1; return np.take(x, i, out=y)
        y = x[0, :2, :3].copy(); return np.choose(i % 2, [1.5, y], y)
        """,
        "x, i",
    ),
)
def test_assignments(fn):
    agree(fn, X, INDEX)


@pytest.mark.parametrize(
    "fn",
    cases(
        """
        x[i[0, 0], i[0, 1], i[1, 2]]
        x[i[0, 0], 2, ..., 1].copy()
        x[i[0, 0, ...]]
        x[i[0, 0], :, i]
        x[0, 0, 0, i]
        x[..., i, ...]
        x[i * 1.0]
        x[i, 1.0]
        x[i, i.T]
        x[[]]
        x[[0.0]]
        x[[4]]
        x[(0, 1), (2, 3)]
        x[range(3)]
        x[[True, False]]
        x[[-1, 0, 1, 2, 3, 3, 3, 2, 1, 0]]
        x[:, [4, 2, 0], None, 1]
        x[np.array([2**64 - 1], "u8")]
        x.take(i), x.take(i, 1), x.take(i[0, 0]), x.take(2, -1), x.T.take([1, 0], 1)
        np.take(x, i > 0, 2)
        np.take(x, i * 1.0)
        np.take(x, i, 3)
        np.take(x, i * 2, 0)
        np.take(x, i * 9, 1, mode="wrap"), np.take(x, i * 2, 1, mode="clip")
        np.take(x, [-9, 9], 1, mode="wrap"), np.take(x, [-9, 9], 1, mode="clip"), np.take(x, 500, mode="clip")
        np.take(x, i, mode="other")
        np.take(x[:0], i, 0)
        np.take(x[:0], i, 0, mode="clip")
        np.take(x[:0], i[:0], 0)
        np.take(x[:0], i, 1)
        np.take(x[0, 0, 0], i * 0)
        np.take_along_axis(x[:2, 0], i, 1), np.take_along_axis(x[:1, 0], i, -1)
        np.take_along_axis(x[0, :, :3], i, 0), np.take_along_axis(x[0, :, :2], i.T, 0)
        np.take_along_axis(x[0], i[:1], 1), np.take_along_axis(x.T, i[0], None)
        np.take_along_axis(x, i, 0)
        np.take_along_axis(x[0], i, 1)
        np.take_along_axis(x[:2, 0], i * 1.0, 1)
        np.take_along_axis(x[:2, 0], i * 2, 1)
        np.choose(i % 3, [x[0, 0, :3], 2, x[:2, :1, 0]]), (i > 0).choose([1.5, i]), (i & 1).choose(1, 2)
        np.choose(i, x[:, 0, :3], mode="wrap"), np.choose(i.T, x[:, 0, :2], mode="clip")
        np.choose(i, x[:, 0, :3])
        np.choose(i * 1.0, [1, 2])
        np.choose([0, 1, 0], [i, x[0, 0, :3]]), np.choose(i[0, 2], [1, 2])
        np.repeat(x, [2, 0, 1, 3], 0), x.T.repeat([2], 1), np.repeat(i, np.arange(6))
        np.repeat(x, [2, 1], 0)
        np.repeat(x, [2, -1, 1, 1], 0)
        """,
        "x, i",
    ),
)
def test_cases(fn):
    agree(fn, X, INDEX)


@pytest.mark.parametrize("fn", cases("x[..., [2, 1, 0]]\nx[np.arange(4)[::-1]]\nx.take([0, 0, 3], 1)"))
def test_a_short_constant_index_needs_no_gather(fn):
    assert not any(isinstance(node.op, Gather) for node in trace(fn, X).graph.nodes)


SPECIAL = np.array([np.nan, -np.inf, np.inf, -0.0, 0.0, 1, 2, 2.5, 3, 50, -50])


@pytest.mark.parametrize("length", [1, 2, 3, 7, 24, 25, 27, 32, 33])
@pytest.mark.parametrize("ends", [(-20, 40), (-np.inf, np.inf), (-20, np.nan)])
def test_searching(length, ends):
    table = np.sort(np.r_[ends, sample(length, "f8").round()][:length])
    x = np.r_[SPECIAL, table, table + 0.25]
    for side in ("left", "right"):
        assert agree(lambda a, v, side=side: (a.searchsorted(v, side), np.searchsorted(a, v[3])), table, x)
    if not np.isnan(table).any():
        for bins, right in itertools.product((table, table[::-1]), (False, True)):
            assert agree(lambda x, bins, right=right: np.digitize(x, bins, right), x, bins)
            assert agree(lambda x, bins=bins, right=right: np.digitize(x, bins, right), x)
        for fp in (sample(length, "f4"), np.resize([1, np.inf, np.inf, 2, np.nan, 3, -0.0], length)):
            assert agree(lambda *args: (np.interp(*args), np.interp(*args, -1, args[0][5])), x, table, fp)


@pytest.mark.parametrize(
    "fn",
    cases(
        """
        np.searchsorted([-3, 0.1, 4], x.T), np.searchsorted(np.arange(40), x.astype("i1"))
        np.searchsorted(x[0, 0, :1], 0.5)
        np.searchsorted([1, 2], x, "middle")
        np.digitize(x, x[0, 0])
        np.digitize(x, [1, 3, 2])
        np.digitize(x[0, 0, 0], [1, 2, 3])
        np.interp(x.T, [-5, 0, 5], [1, 4, 2]), np.interp(x[0, 0, 0], [0, 1], [1, 2])
        np.interp(0.5, [0, 1], x[0, 0, :2])
        """
    ),
)
def test_searching_cases(fn):
    agree(fn, X)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    "fn",
    cases(
        """
        x.cumsum(), np.cumprod(x, 1), np.nancumsum(x, 0), np.nancumprod(x)
        x.cumsum(0, "f8"), x.cumsum(1, bool)
        np.maximum.accumulate(x), np.fmin.accumulate(x, 1), np.logical_xor.accumulate(x, -1)
        np.bitwise_and.accumulate(x, 1)
        """
    ),
)
def test_cumulative_dtypes(fn, dtype):
    agree(fn, sample((3, 4), dtype))


@pytest.mark.parametrize(
    "fn",
    cases(
        """
        x.cumsum(), x.cumsum(0), x.cumprod(-1), np.nancumsum(x, 1), np.add.accumulate(x, (1,))
        np.cumulative_sum(x, axis=1, include_initial=True), np.cumulative_prod(x[0, 0], include_initial=True)
        np.cumulative_sum(x[0, 0, 0]), np.cumulative_prod(x[:0], axis=0, include_initial=True)
        x[0, 0, 0].cumsum(), x[0, 0, 0, ...].cumsum(0), x[:0].cumsum(), x[:1].cumsum(0)
        np.cumulative_sum(x)
        x.cumsum(3)
        x.cumsum((0, 1))
        np.add.accumulate(x, None)
        np.add.accumulate(x[0, 0, 0])
        """
    ),
)
def test_cumulative_layouts(fn):
    for x in layouts():
        agree(fn, x)
