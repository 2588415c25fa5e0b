"""Writes into temporaries, views and arguments, against NumPy."""

import copy
import sys
import textwrap

import numpy as np
import pytest
from fusing import falls_back, strict, traces  # noqa: F401
from tracing import assert_same, sample

import plait


def programs(text, parameters="x, y"):
    """A test parameter for each line: the function with those statements."""
    found = []
    for line in textwrap.dedent(text).strip().splitlines():
        scope = {"np": np, "copy": copy}
        exec(f"def f({parameters}):\n    " + line.replace(" ;; ", "\n    "), scope)
        found.append(pytest.param(scope["f"], id=line))
    return found


def agree(function, make, fused=None):
    """On what it returns or raises, and on what becomes of its arguments and of the memory around them."""
    theirs, ours, fused = make(), make(), fused or strict(function)
    try:
        with np.errstate(all="ignore"):
            expected = function(*theirs)
    except (ValueError, TypeError, IndexError, OverflowError) as error:
        with pytest.raises(type(error)):
            fused(*ours)
    else:
        found = fused(*ours)
        assert_same(found, expected)
        for a, b in zip(*[r if isinstance(r, tuple) else (r,) for r in (found, expected)], strict=True):
            for c, d in zip(ours, theirs, strict=True):
                assert (a is c, np.shares_memory(a, c)) == (b is d, np.shares_memory(b, d))
    for a, b in zip(ours, theirs, strict=True):
        if isinstance(a, np.ndarray):
            np.testing.assert_array_equal(*[x if x.base is None else x.base for x in (a, b)], strict=True)


def plain():
    return sample((6, 10)).round(), sample((6, 10), seed=1).round()


def strided():
    return np.asfortranarray(sample((8, 21)).round())[6:0:-1, 1::2], sample((6, 10), seed=1).round()


ARGUMENTS = """
    x += y; return x
    x *= 2; x -= y; x **= 2
    x[1:] = x[:-1]
    x[:, :-1] += x[:, 1:]; return x[2]
    x[::-1] = x
    x[0] = 1; x[-1] = y[0]; x[:, 3] = 7; return x.sum(0)
    x[2, 3] = y[1, 1]; x[2, 3] += 1; return x[2, 3], x[2, 4]
    x[1::2, ::3] -= 1; x[::2] = y[0]; return x * 1
    old = x.copy(); x[...] = y; y[:] = old
    v = x[1:4]; before = v + 0; x[2:] = 0; return before, v + 0, v
    x.T[2:5] = y.T[:3]; x[None, 1, ::-2] = y[0, :5]
    x += y; y += x; x -= y * 2
    x += y; y *= 3
    x -= x.max(1, keepdims=True)
    x[:, :6] -= x[:, :6].max(0)[:, None]
    new = x + y; change = abs(new - x).max(); x[:] = new; return change
    return np.add(x, y, out=x), np.multiply(y, 2, y)
    np.divide(1, y, out=x, where=y != 0); np.negative(x[0], out=y[1:3], where=[[True], [False]])
    return np.divmod(x, 3, out=(y, None))
    np.copyto(x, y[0], where=y > 0); y.fill(2); np.copyto(y[0], 5)
    np.clip(x, -1, 2, out=x); np.maximum.reduce(y, axis=0, out=x[0])
    for i in range(1, 6): x[i] = x[i - 1] / 2 + y[i]
    for i in range(6): x[i, i] = 0
    for row in x: row *= 2
    x[:0] = 1; x[3:3] += 1; return x + y
    x[0] = [1, 2, 3, 4, 5, 6, 7, 8, 9, y[0, 0]]; x[1] = y[None, None, 0]
    np.fill_diagonal(x, 0); np.fill_diagonal(y.T, x[0, :4], wrap=True); return x + 1
    x.flat[::7] = y[0, :3]; x.flat[3:5] = y[1]; return x.flat[5], x.flat[[1, -2]], x.flat[::9], sum(y[0].flat)
    v = x.view(); v[0] = 1; np.require(y, requirements="C")[0] = 2; return v
    a, b = np.meshgrid(x[0], y[:, 0]); a += 1; return a * b, *np.meshgrid(x[0], [1, 2], sparse=True)
"""


@pytest.mark.parametrize("make", [plain, strided])
@pytest.mark.parametrize("function", programs(ARGUMENTS))
def test_changed_arguments(function, make):
    agree(function, make)


TEMPORARIES = """
    t = x * 2; v = t[1:]; t += 1; v[:, 0] = 5; return t, v
    t = x + y; f = t.reshape(-1); f[7:33:3] = 0; t[1] += 1; return f + 0
    t = x + y; t.reshape(3, 20).T[4:15, 1] = y[0, 0]; return t
    t = x.T.reshape(-1); t[:5] = 0; return t, x
    t = x / 3 / y / 7 / y / 9 / y / 5; t[0, 0] = 1; t[:, 4] = y[:, 0]; return t
    t = x + 0; np.einsum("ii->i", t[:, :6])[:] = 0; return t
    t = x + 0; s = t[0, 0]; t[0] = 9; s += 1; return s, t
    t = x + 0; b = np.broadcast_to(t[0], (3, 10)); t += 1; return b * 1
    t = x.astype("i2"); t[0] = 2.9; t[1] = y[0]; t[2] = True; t[3] += 1; return t
    x.ravel()[3:17] = 0; x.reshape(5, 12)[1, ::5] += 1
    out = np.empty((6, 10, 3), x.dtype); out[..., 0] = x; out[..., 1] = y; out[..., 2] = x * y; return out
    out = np.empty(20); out[::2] = x[0]; out[1::2] = y[0]; return out
    out = np.zeros(21); out[::2] = 1; out[1::3] = y[0, :7]; out[19::-4] += x[0, :5]; return out
    out = np.zeros(x.shape); alias = out[2:]; out += x; return alias * 2
    out = np.ones((8, 12), order="F"); out[1:-1, 1:-1] = x; return out
    out = np.full(10, 7); out[2] = 3; n = int(out[2]); out[:n] = x[0, :n]; return out
    m = np.eye(6); m[0, 1] = x[0, 0]; return m @ y
    t = np.arange(10.0); u = t[::2]; t *= x[0]; return u
    t = np.linspace(0, 1, 10) * 2; np.add(t, x[0], out=t); return t
    t = np.zeros(4); u = t[1:]; return t, u
    t = np.zeros(10); a, b = np.broadcast_arrays(x, t); t[0] = x[0, 0]; return a + b
    t = np.zeros_like(x); t[1:] = y[:-1]; e = np.empty_like(x, dtype="i4"); e[:] = 3; return t + e
    t = np.full((2, 10), x[0]); t[0] = 0; return t, np.full(3, y[0, 0], "f8")
    t = np.zeros(()); t += x[0, 0]; t[()] *= 2; return t
    t = np.zeros(10); t.fill(x[0, 0]); c = copy.copy(t); t[0] = 1; return t, c
    t = np.zeros((3, 3)); t.flat[::4] = 2; t[0, 1] = x[0, 0]; return t
"""


@pytest.mark.parametrize("function", programs(TEMPORARIES))
def test_temporaries_and_buffers(function):
    agree(function, plain)


CONVERSIONS = """
    return np.asarray(x), np.asanyarray(x), np.array(x), np.array(x, copy=None), np.asarray(x, "f8")
    return np.ascontiguousarray(x), np.ascontiguousarray(x.T), np.asfortranarray(x), np.asarray(x, order="F")
    return np.array(x, ndmin=4, copy=None), np.asarray(x[0, 0]), np.ascontiguousarray(x[0, 0])
    return np.array([x, y]), np.array([[x[0, 0], 1], [2.5, y[0, 0]]]), np.asarray((x[0], range(10)), "i2")
    return np.max([x, y], axis=0), np.sum((x[0], y[0])), x[0, :2] + [y[0, 0], 1]
    return x * np.isscalar(x) + np.isscalar(x[0, 0]) + 2 * np.isscalar(np.zeros(()))
    t = np.array([1.0, 2.0]); return x * (t[1] if t.sum() > 2 and type(t) is np.ndarray else 0)
    np.asarray(x)[0] = 1; np.array(y)[0] = 1; np.ascontiguousarray(x.T)[1] = 1
    xp = x.__array_namespace__(); t = xp.zeros(10, dtype=x.dtype); t[1:] = xp.asarray(x)[0, 1:]; return t
"""


@pytest.mark.parametrize("function", programs(CONVERSIONS))
def test_conversions(function):
    agree(function, plain)


MISTAKES = """
    x[0] = y
    x[0] += y
    x[7] = 0
    x[0, 0] = y[0]
    t = x.astype("i4"); t += y
    t = x.astype("u1"); t[0] = 300
    t = x.astype("i4"); t[0] = np.nan
    np.copyto(x.astype("i4"), y)
    np.add(x, y, out=x, where=y)
    np.add(x, y, out=x[0, 0])
    np.broadcast_to(x, (2, 6, 10))[0] = 1
    x[0, 0][...] = 1
    return np.array([x, y[0]])
    return np.array(x, "f8", copy=False)
"""


@pytest.mark.parametrize("function", programs(MISTAKES))
def test_mistakes_raise_as_in_numpy(function):
    with pytest.raises((ValueError, TypeError, IndexError, OverflowError)):
        function(*plain())
    agree(function, plain)


def add_one(x):
    x += 1


def test_a_read_only_array_is_refused_after_compiling_for_another():
    fused, x = strict(add_one), np.zeros(4)
    fused(x)
    x.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        fused(x)
    assert x.tolist() == [1] * 4


@pytest.mark.parametrize("function", programs("x += y\nx[:] = y * 2; x += 1\nreturn np.add(y, y, out=x)"))
def test_arguments_that_overlap_after_compiling_for_others(function):
    fused = strict(function)
    for start in (50_000, 1, 0, 50_000):
        agree(function, lambda: ((a := np.arange(1e5))[start : start + 50_000], a[:50_000]), fused)  # noqa: B023
    agree(function, lambda: [np.arange(50_000.0)] * 2, fused)
    agree(function, lambda: ((a := np.arange(1e5))[::2], a[1::2]), fused)


def test_reading_an_alias_after_a_write_falls_back():
    def f(x, y):
        x += 1
        return y * 1

    a = np.zeros(9)
    assert strict(f)(a[:4], a[4:8]).tolist() == [0] * 4
    results = falls_back(f, a[4:8], a[5:], match="shares its memory")
    assert [r.tolist() for r in results] == [[k, k, k, 0] for k in (1, 2, 3)]


def test_many_arrays_are_checked_for_overlap():
    def f(xs):
        for x in xs:
            x *= 2

    a, fused = np.ones(40), strict(f)
    fused([a[k::8] for k in range(8)])
    assert (a == 2).all()
    with pytest.raises(plait.TraceError, match="shares its memory"):
        fused([a[k % 7 :: 8] for k in range(8)])
    assert (a == 2).all()


@pytest.mark.parametrize(
    "x",
    [
        np.zeros(4, ">f8"),
        np.zeros(33, "u1")[1:].view("f8"),
        np.lib.stride_tricks.as_strided(np.zeros(1), (1, 4), (0, 0)),
    ],
)
def test_writing_an_unusual_array_falls_back(x):
    falls_back(add_one, x, match="unaligned, byte-swapped or overlaps itself")
    assert (x >= 3).all()


@pytest.mark.parametrize("function", programs("""
    return (x.flat == 1) + 0
    f = x[0].flat; return sum(f) + sum(f)
    return x.view("i1") + 1
"""))  # fmt: skip
def test_other_uses_of_flat_and_view_fall_back(function):
    with pytest.warns(plait.FallbackWarning, match="no fused form"):
        agree(function, plain, plait.fuse(function))


@pytest.mark.parametrize("function", programs("""
    x.flat[1:] = y[:-1]
    x[np.arange(9) % 3 > 0] = y[:6]
    np.fill_diagonal(x.reshape(3, 3), y[2::-1])
    np.concatenate([y[4:], y[:4]], out=x)
    np.ptp(y.reshape(3, 3), 0, out=x[:3])
"""))  # fmt: skip
def test_writes_that_numpy_does_not_buffer(function):
    fused = strict(function)
    agree(function, lambda: (np.arange(9.0), np.arange(9.0) ** 2), fused)
    halves = lambda a: function(a[:9], a[9:])  # noqa: E731
    agree(halves, lambda: [np.arange(18.0)])
    for make in (lambda: [np.arange(9.0)] * 2, lambda: (a := np.arange(9.0), a[:])):
        with pytest.warns(plait.FallbackWarning, match="shares (its )?memory"):
            agree(function, make, plait.fuse(function))


@pytest.mark.parametrize("function", programs("""
    x[0] = 1; x[1] = y[0]
    x.fill(y.max())
    return np.array([y[0], 1], x.dtype)
    x[[1]] = y[0] if y.dtype.kind != "f" else 0
"""))  # fmt: skip
def test_a_scalar_that_does_not_fit_a_signed_element(function):
    fused = strict(function)
    for value in (127.9, -128.9, 128.0, -129.0, np.nan, np.inf, 127, 128, -129):
        agree(function, lambda: (np.zeros(2, "i1"), np.array([value])), fused)  # noqa: B023


TOTAL = np.zeros(2)


class Weights:
    shared = np.zeros(2)

    def __init__(self):
        self.w, self.layers, self.named = np.zeros(2), [np.zeros(2)], {"w": np.zeros(2)}


def test_an_update_stores_its_array_back():
    module, model = sys.modules[__name__], Weights()

    @strict
    def step(model, g):
        global TOTAL
        model.w -= g
        model.layers[-1] += g
        model.named["w"] += model.w
        for name in model.named:
            model.named[name] *= 2
        TOTAL += g
        module.TOTAL += g

    TOTAL[:] = 0
    for _ in range(2):
        step(model, np.ones(2))
    assert [x[0] for x in (model.w, model.layers[0], model.named["w"], TOTAL)] == [-2, 2, -8, 4]


@pytest.mark.parametrize("function", programs("""
    m.shared += 1
    m.w = m.w + 1
    m.w = m.w[:]
    m.layers[0] = m.w
    m.named["w"] = m.w
    m.named["v"] = m.named["w"]
""", "m"))  # fmt: skip
def test_any_other_store_of_an_array_falls_back(function):
    falls_back(function, Weights(), match="stores into", calls=1)


def test_a_captured_array_is_changed_at_every_call():
    total = np.zeros(3)

    @strict
    def accumulate(x):
        total[:] += x

    for _ in range(3):
        accumulate(np.arange(3.0))
    assert total.tolist() == [0, 3, 6]


def test_a_failed_trace_changes_nothing():
    def f(x):
        x += 1
        return x if x.sum() > 0 else -x

    def mistaken(x):
        x += 1
        x[:2] = x

    x, before = np.zeros(3), dict(vars(np))
    with pytest.raises(plait.ShapeError, match="could not broadcast"):
        strict(mistaken)(x)
    falls_back(f, x, match="`if`")
    assert x.tolist() == [3] * 3
    assert all(vars(np)[name] is value for name, value in before.items())


def test_an_error_in_the_data_leaves_the_arguments_as_numpy_does():
    def f(x, e):
        x += 1
        x **= e
        x += 1

    fused = strict(f)
    for exponent in (2, -1):
        agree(f, lambda: (np.arange(4), np.full(4, exponent)), fused)  # noqa: B023


def test_numbers_go_into_arrays_without_a_new_trace(traces):  # noqa: F811
    def f(x, s):
        m = np.zeros(2)
        m[0] = s
        return x * np.asarray(s) + np.array([s, 1]) + m + np.full(2, s)

    fused = strict(f)
    for s in (1.5, 2.5):
        agree(f, lambda: (np.ones(2, "f4"), s), fused)  # noqa: B023
    assert len(traces) == 1
    branch = strict(lambda x, s: x if np.asarray(s) > 0 else -x)
    assert [branch(np.ones(1), s)[0] for s in (1.0, -1.0)] == [1, -1]


def test_a_real_view_that_escaped_is_never_stale():
    def f(x):
        t = np.zeros(4)
        view = np.lib.stride_tricks.as_strided(t, (2,))
        t[:] = x
        return x[:2] + view

    assert falls_back(f, np.ones(4), match="untraced code has a view")[0].tolist() == [2, 2]


def test_run_time_sizes():
    def f(x):
        out = np.zeros(x.shape[0] + 2)
        out[1:-1] = x
        out[::2] *= 2
        x[1:] = out[2:-1]
        return out

    program = strict(f).compile(plait.Spec((None,), "float64"))
    for n in (0, 1, 2, 3, 8, 101):
        agree(f, lambda: (np.arange(1.0, n + 1),), program)  # noqa: B023


@pytest.mark.host
@pytest.mark.parametrize(
    "function",
    programs("""
    x += y
    np.multiply(y, 2, out=x)
    x[1:-1] *= y[2:]
    x[:, 0] = 1
    x[0] = x[-1]
    x.T[...] /= 2
    x.ravel()[5:] += 1
    np.copyto(x, 0, where=x < y)
    x += y; y *= 3
    x -= x.mean(1, keepdims=True); x /= abs(x).max()
    x += 1; return x.sum()
    x[:, ::2] *= 2; x[:, 1::2] = y[:, ::2]
    np.matmul(y, y, out=x)
    """),
)
def test_no_needless_copy(function):
    x, y = sample((600, 600)), sample((600, 600), seed=1)
    plan = strict(function).compile(x, y)._compiled.plan
    assert sum(np.prod(each.shape) for each in plan.allocations) <= 2 * len(x)
    expected = x.copy(), y.copy()
    function(*expected)
    strict(function)(x, y)
    np.testing.assert_allclose((x, y), expected, rtol=1e-4, atol=1e-2)
