"""What cannot be traced runs as plain NumPy, and does whatever it does exactly once a call."""

import collections
import dataclasses
import datetime
import functools
import heapq
import io
import itertools
import os
import random
import time
import types
import warnings

import numpy as np
import pytest
from fusing import X, assert_same, falls_back, strict, traces  # noqa: F401

import plait
import plait.entry

# ruff: noqa: F811

calls = 0


def branchy(x):
    if x.max() > 1:
        return x / x.max()
    return x


def test_one_warning_with_the_line_and_the_remedy(traces):
    f = plait.fuse(branchy)
    with pytest.warns(
        plait.FallbackWarning, match=r"(?s)test_fallback.py:\d+ +if x.max\(\) > 1:.*np.where"
    ) as w:
        for x in (X, X / 100, X, X):
            assert_same(f(x), branchy(x))
    assert len(w) == len(traces) == 1
    assert w[0].filename == __file__


@pytest.mark.parametrize("method", ["compile", "explain"])
def test_compile_and_explain_never_fall_back(method):
    with pytest.raises(plait.TraceError, match=r"if x\.max"):
        getattr(plait.fuse(branchy), method)(X)


def test_new_sizes_do_not_each_cost_a_trace(traces):
    f = plait.fuse(branchy)
    with pytest.warns(plait.FallbackWarning):
        for n in range(1, 200):
            assert_same(f(np.arange(n * 1.0)), branchy(np.arange(n * 1.0)))
    assert len(traces) < 12


def test_only_the_calls_that_need_it_fall_back(traces):
    cfg = types.SimpleNamespace(training=True)
    f = plait.fuse(lambda x: x * np.random.rand() if cfg.training else x * 2)
    with pytest.warns(plait.FallbackWarning):
        f(X)
    cfg.training = False
    assert_same(f(X), X * 2)
    assert len(traces) == 2


generator = np.random.default_rng(0)


@pytest.mark.parametrize(
    "draw",
    [
        lambda: np.random.rand(3),
        lambda: np.random.default_rng().random(),
        lambda: generator.normal(size=3),
        lambda: random.random(),
        lambda: random.gauss(0, 1),
        random.Random(1).random,
    ],
)
def test_random_numbers_are_new_at_each_call(draw):
    a, b, c = falls_back(lambda x: x + draw(), X, match=r"(?s)random numbers.*test_fallback.py")
    assert (a != b).all() and (b != c).all()


def test_the_attempt_draws_nothing():
    rng, twin = np.random.default_rng(1), np.random.default_rng(1)
    assert_same(
        falls_back(lambda x: x + rng.random(), X, match="random"), [X + twin.random() for _ in range(3)]
    )


@pytest.mark.parametrize(
    "read",
    [
        lambda: time.time(),
        lambda: datetime.datetime.now().microsecond,
        lambda: os.getpid(),
        lambda: os.path.getsize(__file__),
        lambda: np.datetime64("now").astype(int),
        lambda: len(globals()),
        lambda: eval("calls"),
        lambda: len(np.fromfile(__file__, np.uint8)),
        np.frompyfunc(lambda: calls, 0, 1),
    ],
)
def test_the_outside_world(read):
    falls_back(lambda x: x + read(), X, match="test_fallback.py")


def test_file_is_read_at_each_call(tmp_path):
    path = tmp_path / "scale"
    f = plait.fuse(lambda x: x * int(path.read_text()))
    with pytest.warns(plait.FallbackWarning):
        for k in (2, 3):
            path.write_text(str(k))
            assert_same(f(X), X * k)


@pytest.mark.parametrize("make", [itertools.count, lambda: iter(range(9)), lambda: (i for i in range(9))])
def test_captured_iterator_advances_once_a_call(make):
    numbers = make()
    assert_same(falls_back(lambda x: x + next(numbers), X, match="next"), [X, X + 1, X + 2])


def test_method_with_state():
    class Momentum:
        m = 0.0

        def step(self, g):
            self.m = 0.9 * self.m + g
            return self.m

    plain = Momentum()
    assert_same(falls_back(Momentum().step, X, match=r"self.m = 0.9"), [plain.step(X) for _ in range(3)])


def test_global_counter(traces):
    def f(x):
        global calls
        calls += 1
        return x * 2

    before = calls
    falls_back(f, X, match=r"(?s)global `calls`.*calls \+= 1", calls=200)
    assert calls == before + 200
    assert len(traces) < 12


def test_nonlocal_counter():
    count = 0

    def f(x):
        nonlocal count
        count += 1
        return x * count

    assert_same(falls_back(f, X, match=r"count \+= 1"), [X, X * 2, X * 3])


@dataclasses.dataclass(frozen=True)
class Frozen:
    log: tuple = ()


def holder():
    class Holder:
        log = ()

    return Holder


def function_with_log():
    def function(): ...

    function.log = ()
    return function


def module_with_log():
    made = types.ModuleType("made")
    made.log = ()
    return made


def extend_log(owner, y):
    owner.log += (y,)


STORES = {
    "append": (list, lambda c, y: c.append(y), lambda c: c),
    "list.append": (list, lambda c, y: list.append(c, y), lambda c: c),
    "heap": (list, lambda c, y: heapq.heappush(c, (len(c), y)), lambda c: [y for _, y in c]),
    "deque": (collections.deque, lambda c, y: c.append(y), list),
    "dict": (dict, lambda c, y: c.update({len(c): y}), lambda c: list(c.values())),
    "defaultdict": (lambda: collections.defaultdict(list), lambda c, y: c[0].append(y), lambda c: c[0]),
    "nested": (lambda: ({"a": []},), lambda c, y: c[0]["a"].append(y), lambda c: c[0]["a"]),
    "class": (holder, extend_log, lambda c: c.log),
    "instance": (lambda: holder()(), extend_log, lambda c: c.log),
    "namespace": (lambda: types.SimpleNamespace(log=()), extend_log, lambda c: c.log),
    "function": (function_with_log, extend_log, lambda c: c.log),
    "module": (module_with_log, extend_log, lambda c: c.log),
    "type(self)": (lambda: holder()(), lambda c, y: extend_log(type(c), y), lambda c: c.log),
    "frozen": (Frozen, lambda c, y: object.__setattr__(c, "log", (*c.log, y)), lambda c: c.log),
    "vars": (Frozen, lambda c, y: vars(c).update(log=(*c.log, y)), lambda c: c.log),
}


@pytest.mark.parametrize("as_argument", [False, True])
@pytest.mark.parametrize("name", STORES)
def test_stores_happen_once_a_call_and_hold_real_arrays(name, as_argument):
    make, store, read = STORES[name]
    container = make()
    if as_argument:
        falls_back(lambda x, c: store(c, x * 2), X, container, match="stores into")
    else:
        falls_back(lambda x: store(container, x * 2), X, match="stores into")
    assert_same(list(read(container)), [X * 2] * 3)


def test_store_that_the_function_hides_from_the_tracer():
    log = []

    def f(x):
        try:  # noqa: SIM105
            log.append(1)
        except Exception:
            pass
        return x * 2

    falls_back(f, X, match="log.append")
    assert log == [1, 1, 1]


def test_argument_is_untouched_by_the_attempt():
    def f(x):
        x += 1
        return branchy(x)

    x = X.copy()
    falls_back(f, x, match="test_fallback.py")
    assert_same(x, X + 3)


def test_cached_property_is_filled_by_the_first_call():
    class Model:
        @functools.cached_property
        def w(self):
            return np.arange(3.0)

    model = Model()
    falls_back(lambda x: x * model.w, X, match="stores into")
    assert_same(strict(lambda x: x * model.w)(X), X * np.arange(3.0))


def test_print_runs_only_while_tracing(capsys):
    f = strict(lambda x: print("tracing", x.shape, sep=":") or x * 2)
    for _ in range(3):
        f(X)
    assert capsys.readouterr().out == "tracing:(2, 3)\n"


def test_print_runs_once_a_call_in_a_fallback(capsys):
    falls_back(lambda x: print("called") or branchy(x), X, match="if")
    assert capsys.readouterr().out == "called\n" * 3


def test_print_to_a_file_is_a_store():
    log = io.StringIO()
    falls_back(lambda x: print("called", file=log), X, match="a file")
    assert log.getvalue() == "called\n" * 3


@pytest.mark.parametrize(
    "x",
    [np.ma.masked_greater(X, 4), X.astype("G"), X.astype(object), X.view(np.recarray), X.astype("m8[s]")],
    ids=["masked", "long complex", "object", "subclass", "timedelta"],
)
def test_arrays_that_cannot_be_fused(x):
    result = falls_back(lambda x: x * 2, x, match="cannot be fused")[0]
    assert type(result) is type(x) and result.tolist() == (x * 2).tolist()


def test_a_fallback_for_one_dtype_does_not_cover_others(traces):
    f = plait.fuse(lambda x: x * 2)
    with pytest.warns(plait.FallbackWarning):
        f(X.astype(object))
    assert_same(f(X), X * 2)
    assert len(traces) == 2


def test_object_with_array_behaviour_of_its_own():
    class Frame:
        def __array_ufunc__(self, ufunc, method, *inputs):
            return "frame"

        def __array__(self, dtype=None, copy=None):
            return X

    assert falls_back(lambda x: np.exp(x), Frame(), match="not a NumPy array") == ["frame"] * 3


def test_dict_that_is_read_past_its_methods():
    table = {"k": 2}
    assert_same(falls_back(lambda x: x * dict.get(table, "k", 1), X, match="dict")[0], X * 2)


def test_error_that_names_a_stand_in():
    with pytest.raises(plait.TraceError, match="memoryview"):
        plait.fuse(lambda x: memoryview(x)).compile(X)
    assert falls_back(lambda x: memoryview(x).nbytes, X, match="memoryview") == [48] * 3


def test_error_that_only_the_plain_function_can_judge():
    def f(x):
        try:
            return memoryview(x).nbytes
        except TypeError:
            raise RuntimeError("no buffer") from None

    assert falls_back(f, X, match="no buffer") == [48] * 3


def test_result_that_cannot_be_rebuilt():
    assert_same(falls_back(lambda x: lambda: x * 2, X, match="returns a function")[0](), X * 2)


class Refused(Exception):
    pass


@pytest.mark.parametrize("is_strict", [False, True])
def test_users_exceptions_propagate(is_strict):
    def f(x):
        raise Refused(x.ndim)

    fused = plait.fuse(f, strict=is_strict)
    for call in (fused, fused, fused.compile):
        with pytest.raises(Refused, match="2"):
            call(X)


def test_store_before_an_exception_happens_once():
    log = collections.deque()

    def f(x):
        log.append(1)
        return x + np.ones(7)

    with pytest.raises(ValueError, match="broadcast"), pytest.warns(plait.FallbackWarning):
        plait.fuse(f)(X)
    assert list(log) == [1]


@pytest.mark.parametrize(
    ("function", "error"),
    [(lambda x: x + x.T, plait.ShapeError), (lambda x: x[5], IndexError), (lambda x: x & x, TypeError)],
)
def test_numpys_errors_propagate_with_the_line(function, error):
    with pytest.raises(error, match=r"test_fallback\.py"):
        plait.fuse(function)(X)


def test_wrong_number_of_arguments():
    with pytest.raises(TypeError, match="missing 1 required"):
        plait.fuse(branchy)()


@pytest.mark.parametrize("error", [AssertionError, KeyError, plait.TraceError])
def test_fault_of_the_compiler_is_no_fallback(monkeypatch, error):
    def broken(*args, **kwargs):
        raise error("a fault")

    monkeypatch.setattr(plait.entry, "compile_graph", broken)
    with pytest.raises(error, match="a fault"):
        plait.fuse(lambda x: x * 2)(X)


def test_value_that_never_reads_the_same_twice():
    restless, numbers = types.ModuleType("restless"), itertools.count()
    restless.__getattr__ = lambda name: next(numbers)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        f = plait.fuse(lambda x: x * 0 + restless.n)
        assert (f(X) < f(X)).all()
