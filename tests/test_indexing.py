"""Indexing with arrays, compiled: what is fused, and that no index can reach outside its table."""

import numpy as np
import pytest
import test_mutation as mutation
from fusing import strict
from guard_pages import guarded
from targets import SOURCE
from test_mutation import programs
from tracing import agree, cases, compiled, sample

import plait
import plait.lang as pl
from plait.compiler.kernels import counts

RNG = np.random.default_rng(0)
TABLE, ROWS = sample(37), sample((37, 24), seed=1)
IDS = RNG.integers(-37, 37, 101)


def kernels(fn, *args):
    return strict(fn).compile(*args).kernels


@pytest.mark.parametrize(
    "fn",
    cases(
        """
        t[i] * 2 + t[-1 - i]
        w[i] + 1
        w.T[:, i]
        w[::-2, 3:20:5][i // 2]
        w[i, i % 24]
        w[i[:, None], i[:7] // 2].max(0)
        (w * 2)[i].argmax(1)
        t[i[i]], (t > 0)[i], t.astype("f2")[i], i.astype("i1")[i]
        np.concatenate([t[i], t, w[i, 0]])
        np.take(w.T, i * 24)
        np.take(w.T, i[:3] * 24)
        np.take_along_axis(w, w.argmax(1, keepdims=True), 1) - w
        np.take(t, i * 1000, mode="wrap"), np.take(t, i * 3, mode="clip")
        t[t.argmax()] - t[i[0]]
        w[:, [2, 1, 0]]
        np.take(np.arange(37.0), i), np.linspace(0, 1, 37)[i]
        w.round()[i] @ w.round().T
        (w.round() @ w.round().T)[i, i]
        """,
        "t, w, i",
    ),
)
def test_gives_what_numpy_gives(fn):
    assert agree(fn, TABLE, ROWS, np.where(abs(IDS) > 36, 0, IDS), how=compiled)


def test_vectors_that_pick_one_element_beside_those_that_pick_several():
    index = np.concatenate([np.arange(37).repeat(70), IDS])
    assert agree(lambda t, i: (t[i], (t > 0)[i], t[::-1][i]), guarded(TABLE), index, how=compiled)


@pytest.mark.host
def test_the_simulator_gives_the_same():
    def fn(x, i, v):
        np.add.at(x, i, v.cumsum(0))
        y = x[i] * 2
        y[i, 1] = np.interp(v[:, 0], np.arange(40.0), np.arange(40.0) ** 2)
        return y

    mutation.agree(fn, lambda: (ROWS.round()[::-1, 1::2], *arguments()[1:]), strict(fn).on("sim"))


def test_arithmetic_and_the_bounds_check_share_the_kernel_of_the_gather():
    def fn(table, index, y):
        return table[index // 2] * 2 + y

    index, y = RNG.integers(-74, 74, 40_000), sample(40_000)
    assert len(kernels(fn, TABLE, index, y)) == 1
    assert agree(fn, TABLE, index, y, how=compiled)
    index[-1] = 74
    with pytest.raises(IndexError, match="out of bounds"):
        strict(fn)(TABLE, index, y)


def test_a_computed_table_is_stored_first():
    assert len(kernels(lambda t, i: np.exp(t)[i % 37], TABLE, IDS)) == 2


@pytest.mark.parametrize(
    "index",
    cases(
        "x % 37\nx.clip(0, 36)\nx & 31\nnp.where(x > 0, 1, -37)\n(x > 0) * 36\nnp.minimum(x.astype('u1'), 36)"
    ),
)
def test_an_index_that_cannot_be_outside_is_not_checked(index):
    assert "any(" not in strict(lambda t, i: t[index(i)]).compile(TABLE, IDS).source("graph")
    assert "any(" in strict(lambda t, i: t[index(i)]).compile(TABLE[:31], IDS).source("graph")


def test_rows_are_copied_with_vector_loads():
    program = strict(lambda w, i: w[i]).compile(sample((500, 64)), RNG.integers(0, 500, 1000))
    text = program.source(SOURCE)
    assert "load_vector<4" in text if SOURCE == "cuda" else "gather" not in text


@pytest.mark.parametrize("at_end", [False, True])
@pytest.mark.parametrize(
    "fn", cases("w[i]\nw[::-1, 0][i]\nw[i, i]\nnp.take_along_axis(w, i[:37, None], 1)", "w, i")
)
def test_no_index_reaches_outside_its_table(fn, at_end):
    table, fused = guarded(ROWS, at_end), strict(fn)
    for bad in (37, -38, 2**31, -(2**31), 2**40, 2**61, 2**63 - 1, -(2**63)):
        for place in (0, 36):
            index = np.zeros(37, "i8")
            index[place] = bad
            with pytest.raises(IndexError, match="out of bounds"):
                fused(table, guarded(index, at_end))
    np.testing.assert_array_equal(fused(table, guarded(index * 0 - 1, at_end)), fn(table, index * 0 - 1))


@pytest.mark.parametrize("index", [2**64 - 1, 2**63, 37, 36])
def test_unsigned_indices_wrap_as_in_numpy(index):
    agree(lambda t, i: t[i], guarded(TABLE), np.array([0, index], "u8"), how=compiled)


def test_an_empty_table():
    empty = guarded(np.zeros((0, 4), "f4"))
    assert agree(lambda t, i: t[i], empty, IDS[:0], how=compiled)
    assert not agree(lambda t, i: t[i], empty, IDS, how=compiled)


def test_lengths_known_only_at_run_time():
    specs = plait.Spec((None, 24), "float32"), plait.Spec((None,), "int64")
    program = strict(lambda w, i: w[i].cumsum(0)).compile(*specs)
    for rows, count in ((37, 101), (5, 1)):
        index = IDS[:count] % rows - 2
        np.testing.assert_allclose(program(ROWS[:rows], index), ROWS[:rows][index].cumsum(0), atol=1e-4)
    with pytest.raises(IndexError):
        program(guarded(ROWS[:5]), IDS)


def test_new_table_lengths_need_no_new_kernels():
    fused, compiles = strict(lambda t, i: t[i] - 7), []
    for length in range(40, 50):
        table = sample(length)
        np.testing.assert_array_equal(fused(table, IDS), table[IDS] - 7)
        compiles.append(counts["compiles"])
    assert compiles[-1] == compiles[2]


@pytest.mark.parametrize("length", [5, 100])
def test_searching(length):
    def fn(x, xp, fp):
        return np.interp(x, xp, fp), np.searchsorted(xp, x), np.digitize(x, xp[::-1])

    xp = np.sort(sample(length, "f8"))
    x = np.concatenate([sample(50, "f8") * 1.2, xp, [np.nan, np.inf, -np.inf]])
    assert agree(fn, x, guarded(xp), guarded(sample(length, "f8", 2)), how=compiled)


@pytest.mark.parametrize("fn", cases("np.searchsorted(t, x)\nnp.interp(x, t, t * 2)", "x, t"))
def test_a_table_that_is_not_sorted_is_left_to_numpy(fn):
    with pytest.warns(plait.FallbackWarning, match="not sorted"):
        np.testing.assert_array_equal(plait.fuse(fn)(ROWS, TABLE), fn(ROWS, TABLE))


@pytest.mark.parametrize("fn", cases("x[x.astype(int)]\nx.cumsum()\nnp.take(x, x.astype(int))"))
def test_hand_schedules_and_tiles_refuse(fn):
    with pytest.raises(plait.TraceError, match="has no form in a Fusion"), plait.Fusion() as f:
        fn(f.input((8,), "float32"))

    @plait.kernel("(n)->(n)")
    def kernel(x, y):
        pl.store(y, (0,), fn(pl.load(x, (0,), (8,))))

    with pytest.raises(plait.TraceError, match=r"no form for tiles|use pl\.gather"):
        kernel(np.zeros(8, "f4"))


def arguments():
    return guarded(ROWS.round()[::-1, 1::2]), IDS.clip(-37, 36), sample((101, 12), seed=3).round()


@pytest.mark.parametrize(
    "fn",
    programs(
        """
        x[i] = v
        x[i] += v; return x.sum(0)
        x[i, 3] = v[:, 0]; x[1:][i // 2, ::2] = 5; np.add.at(x.T, i % 12, v[:, :1])
        x[i] = v; x[0] = 1
        x[i[0]] *= 2
        np.maximum.at(x, (i, i % 12), v[:, 1]); return v[i]
        y = x * 2; y[i] = v; return y + 1
        y = np.zeros(37); np.add.at(y, i, v[:, 0]); return y
        y = np.zeros((40, 40)); np.fill_diagonal(y, x[0]); np.put(y, i, 2); return y
        np.fill_diagonal(x, 0); np.put(v, i, x[1])
        x[i] = v; x[i * 2] = 0
        x[i] = v; return v[i * 9]
        np.add.at(x, i, v); np.add.at(x, i, v)
        x[i[:37]] = x[::-1]
        i[i] = i[::-1]
        x[i] = v; v *= 2; i += 1
        v += 1; x[i.astype("i1")] = v; x[i.astype("u8"), 0] = 2
        x[...] = x[i[:37]]
        x[...] = x.cumsum(0)[::-1]; v[...] = v.cumsum(1)
        x += x[i[:37]]; i[...] = i[i]
        y = x[i]; x *= 2; return y, x[i]
        """,
        "x, i, v",
    ),
)
def test_assignments(fn):
    """If a check fails, NumPy runs the function from the start, and so makes the writes before the error."""
    mutation.agree(fn, lambda: (ROWS.round()[::-1, 1::2], *arguments()[1:]))


@pytest.mark.parametrize("bad", [37, -38, 2**40, 2**62, -(2**63)])
def test_no_assignment_reaches_outside_or_outlasts_an_error(bad):
    def fn(x, i, v):
        x[i] = v

    x, index, values = arguments()
    index[50], before = bad, x.copy()
    with pytest.raises(IndexError, match="out of bounds"):
        strict(fn)(x, index, values)
    np.testing.assert_array_equal(x, before)
    with pytest.raises(IndexError, match="out of bounds"):
        strict(lambda x, i, v: fn(y := x * 2, i, v) or y)(x, index, values)


def test_values_that_share_memory_with_the_target_are_read_first():
    def fn(x, i, v):
        x[i] = v

    mutation.agree(fn, lambda: (x := np.arange(200.0), IDS % 37 + 40, x[10:111]))


def test_a_few_indices_into_an_argument_copy_none_of_it():
    def fn(x, i, v):
        x[i] += v
        np.add.at(x[1:], i, 1)

    text = strict(fn).explain(np.zeros(1_000_003, "f4"), IDS[:3], TABLE[:3])
    assert "1000003] = " not in text and "# f32[100000" not in text
    assert text.count("in place") == 2
