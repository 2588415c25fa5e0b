"""Nothing goes stale: whatever a function reads is checked at each call."""

import abc
import argparse
import collections
import contextlib
import copy
import dataclasses
import enum
import functools
import itertools
import math
import operator
import os
import sys
import types
import typing

import numpy as np
import pytest
from fusing import X, assert_same, follows, strict, traces  # noqa: F401

import plait

# ruff: noqa: F811


def module(text, name="made_in_a_test", **names):
    """Its functions have no source text."""
    made = types.ModuleType(name)
    vars(made).update(np=np, **names)
    exec(text, vars(made))
    return made


def setter(owner, name, value):
    return lambda: setattr(owner, name, value)


def storer(container, key, value):
    return lambda: operator.setitem(container, key, value)


def test_closures_of_one_factory_differ():
    def make(scale):
        return strict(lambda x: x * scale)

    for scale in (2, 3, 2.5):
        assert_same(make(scale)(X), X * scale)


def test_global_is_rebound_to_values_that_compare_equal():
    m = module("k = 1\ndef f(x): return x * k")
    changes = [setter(m, "k", value) for value in (1.0, True, np.float32(1), 0.0, -0.0)]
    follows(m.f, *changes, args=(np.array([True, False]),))


def test_global_shadows_a_builtin_and_is_deleted():
    m = module("def f(x): return abs(-x)")
    follows(m.f, setter(m, "abs", np.square), lambda: delattr(m, "abs"))


def test_deleted_global_raises_name_error():
    m = module("k = 2\ndef f(x): return x * k")
    f = strict(m.f)
    f(X)
    del m.k
    with pytest.raises(NameError):
        f(X)


def test_cell_is_rebound():
    k = 2

    def change():
        nonlocal k
        k = 5

    follows(lambda x: x * k, change)


def test_helper_in_another_module():
    lib = module("k = 2\ndef g(x, a=1, *, b=2): return x * k + a * b\ndef h(x, a=1, *, b=2): return x - k")
    follows(
        lambda x: lib.g(x),
        setter(lib, "k", 3),
        setter(lib.g, "__defaults__", (7,)),
        storer(lib.g.__kwdefaults__, "b", 9),
        setter(lib.g, "__code__", lib.h.__code__),
        setter(lib, "g", np.negative),
    )


def test_code_of_the_fused_function_is_replaced():
    m = module("def f(x): return x + 1\ndef g(x): return x + 2")
    follows(m.f, setter(m.f, "__code__", m.g.__code__))


def test_function_attributes():
    def g(x):
        return x * getattr(g, "k", 1)

    follows(g, setter(g, "k", 2), setter(g, "k", 3))


def test_numpy_itself_is_patched(monkeypatch):
    follows(lambda x: np.negative(x), lambda: monkeypatch.setattr(np, "negative", np.square))


def test_imports_inside_the_function(monkeypatch):
    lib = module("k = 2", "imported_late")
    monkeypatch.setitem(sys.modules, "imported_late", lib)

    def f(x):
        import numpy.linalg
        from imported_late import k

        return numpy.abs(x) * k * numpy.ones(3).sum()

    other = module("k = 9", "imported_late")
    follows(f, setter(lib, "k", 3), storer(sys.modules, "imported_late", other))


def test_array_namespace_is_the_captured_numpy():
    assert_same(strict(lambda x: x * (x.__array_namespace__() is np))(X), X)
    with pytest.raises(plait.TraceError, match="random"):
        strict(lambda x: x + x.__array_namespace__().random.rand())(X)


def test_environment_is_read_at_each_call(monkeypatch):
    monkeypatch.delenv("A_SCALE", raising=False)
    follows(
        lambda x: x * float(os.environ.get("A_SCALE", "1")),
        lambda: monkeypatch.setenv("A_SCALE", "2"),
        lambda: monkeypatch.setenv("A_SCALE", "3"),
    )


def test_captured_array_is_a_hidden_input(traces):
    m = module("w = np.ones(3)\ndef f(x): return x * (w * 2)")
    follows(m.f, lambda: m.w.fill(4), setter(m, "w", np.arange(3.0)))
    assert len(traces) == 1
    follows(m.f, setter(m, "w", np.ones((2, 1), np.float32)), setter(m, "w", np.arange(6.0)[::-2]))


def test_array_and_mutable_defaults():
    def f(x, w=np.ones(3), options={"k": 2}):  # noqa: B006, B008
        return x * w * options["k"]

    w, options = f.__defaults__
    follows(f, lambda: w.fill(3), storer(options, "k", 5))


def test_captured_array_is_also_the_argument():
    w = X.copy()
    f = strict(lambda x: x + w if x is w else x - w)
    for x in (X, w, X, w):
        assert_same(f(x), f.__wrapped__(x))


def test_changing_float_stops_costing_traces(traces):
    cfg = types.SimpleNamespace(rate=0.5, betas=(0.9, 0.5))

    def step():
        cfg.rate += 1
        cfg.betas = (cfg.rate / 8, 0.5)

    follows(lambda x: x * cfg.rate + (1 - cfg.betas[0]), *[step] * 10)
    assert len(traces) == 2


def test_changing_float_whose_value_is_needed():
    cfg = types.SimpleNamespace(s=1.0)
    changes = [setter(cfg, "s", s) for s in (4.0, -1.0, 9.0, 4.0)]
    follows(lambda x: x * math.sqrt(cfg.s) if cfg.s > 0 else -x, *changes)


def test_subscripts(traces):
    table = {"a": 1, "b": [2, 3], "unread": 0}
    f = strict(lambda x, key: x * table["a"] + table[key][-1] + table.get("c", 0) + ("d" in table))
    f(X, "b")
    table["unread"] = 1
    f(X, "b")
    assert len(traces) == 1
    changes = (
        storer(table, "a", 5),
        lambda: table["b"].append(7),
        storer(table, "c", 1),
        storer(table, "d", 0),
    )
    follows(f.__wrapped__, *changes, args=(X, "b"))


@pytest.mark.parametrize(
    "total",
    [
        lambda d: sum(d.values()),
        lambda d: sum(d[key] for key in d),
        lambda d: sum({**d}.values()),
        lambda d: (lambda **kw: sum(kw.values()))(**d),
        lambda d: sum(({} | d).values()),
        lambda d: sum(copy.deepcopy(d).values()),
    ],
)
@pytest.mark.parametrize("kind", [dict, collections.OrderedDict, collections.Counter, collections.UserDict])
def test_whole_mappings(total, kind):
    table = kind(a=1, b=2)
    follows(lambda x: x * total(table), storer(table, "a", 5), storer(table, "c", 1), lambda: table.pop("b"))


def test_sets_deques_and_long_lists():
    axes, recent, long = {0}, collections.deque([1, 2], 2), list(range(1000))
    follows(
        lambda x: x.sum(tuple(axes)) * recent[0] + long[500],
        lambda: axes.add(1),
        lambda: recent.append(9),
        storer(long, 500, 0),
    )


def test_lists_reach_numpy():
    parts, shape = [np.ones((1, 3)), np.zeros((1, 3))], [-1, 3]
    follows(
        lambda x: np.concatenate([x, np.concatenate(parts)]).reshape(shape),
        lambda: parts.append(X),
        storer(shape, 1, 2),
        lambda: parts[0].fill(8),
    )


def test_containers_that_hold_themselves():
    loop = [2]
    loop.append({"loop": loop})
    follows(lambda x: x * loop[1]["loop"][0], storer(loop, 0, 3))


def test_dict_with_attributes():
    class Config(dict):
        __getattr__ = dict.__getitem__

    cfg = Config(k=2)
    follows(lambda x: x * cfg.k, storer(cfg, "k", 3))


class Layer(abc.ABC):
    gain = 1

    def __call__(self, x):
        return self.forward(x) * self.gain

    @abc.abstractmethod
    def forward(self, x): ...


class Scale(Layer):
    def __init__(self, w):
        self.w = w

    def forward(self, x):
        return x * self.w


class Shifted(Scale):
    def forward(self, x):
        return super().forward(x) + 1


class Stack(Layer):
    def __init__(self, *layers):
        self.layers = list(layers)

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


def test_model_of_layers(monkeypatch):
    first = Scale(np.full(3, 2.0))
    model = Stack(first, Shifted(3))
    follows(
        model,
        lambda: first.w.fill(5),
        lambda: model.layers.append(first),
        lambda: model.layers.reverse() or model.layers.append(np.negative),
        lambda: monkeypatch.setattr(Layer, "gain", 2),
        lambda: monkeypatch.setattr(Shifted, "gain", 4, raising=False),
        setter(first, "gain", 7),
        setter(first, "forward", np.square),
        lambda: delattr(first, "gain"),
        lambda: monkeypatch.setattr(Scale, "forward", lambda self, x: x - self.w),
        setter(model.layers[1], "__class__", Scale),
    )


def test_property_slots_and_getattr():
    class Slotted:
        __slots__ = ("a", "b")

        @property
        def twice(self):
            return self.a * 2

        def __getattr__(self, name):
            return len(name)

    s, name = Slotted(), "a"
    s.a = 1
    follows(
        lambda x: x * s.twice + s.b + getattr(s, name),
        setter(s, "a", np.arange(3.0)),
        setter(s, "b", 5),
        setter(Slotted, "twice", property(lambda self: 0)),
        lambda: delattr(s, "b"),
    )


def test_class_attributes_and_methods():
    class Base:
        w = np.ones(3)
        k = 2

        @classmethod
        def scale(cls, x):
            return x * cls.k * (cls.w + 1)

        @staticmethod
        def shift(x):
            return x + Base.k

    class Child(Base):
        pass

    follows(
        lambda x: Child.shift(Child.scale(x)) + vars(Child).get("extra", 0),
        lambda: Base.w.fill(3),
        setter(Base, "k", 3),
        setter(Child, "k", 9),
        setter(Child, "extra", 1),
    )


def test_operator_is_added_to_a_class():
    class Switch:
        pass

    switch = Switch()
    follows(lambda x: x if switch else -x, setter(Switch, "__bool__", lambda self: False))


@pytest.mark.parametrize("kind", [types.SimpleNamespace, argparse.Namespace])
def test_namespaces(kind):
    cfg = kind(k=2)
    follows(
        lambda x: x * cfg.k + hasattr(cfg, "extra") + len(vars(cfg)) * (cfg == kind(k=3)) * 10,
        setter(cfg, "k", 3),
        setter(cfg, "extra", None),
    )


@pytest.mark.parametrize("options", [{}, {"frozen": True}, {"slots": True}])
def test_dataclasses(options):
    @dataclasses.dataclass(**options)
    class Config:
        w: np.ndarray
        k: int = 1
        names: list = dataclasses.field(default_factory=list)

    cfg = Config(np.ones(3), 2)

    def f(x):
        other = dataclasses.replace(cfg, k=cfg.k + 1)
        match other:
            case Config(w, k):
                return x * w * k + copy.copy(cfg).k + len(repr(Config(0))) + len(dataclasses.fields(cfg))

    follows(f, lambda: cfg.w.fill(2), lambda: object.__setattr__(cfg, "k", 7))


def test_enums():
    k = [2]

    class Act(enum.Enum):
        SQUARE = "square"
        NEGATE = "negate"

        def apply(self, x):
            return x * x * k[0] if self is Act.SQUARE else -x

    class Axis(enum.IntEnum):
        ROWS = 0
        COLUMNS = 1

    def f(x):
        y = cfg.act.apply(x) + len(cfg.act.name + cfg.act.value) + len(list(Act)) + (Act("square") == cfg.act)
        return y.sum(cfg.axis) * isinstance(cfg.axis, enum.Enum), cfg.act

    cfg = types.SimpleNamespace(act=Act.SQUARE, axis=Axis.ROWS)
    follows(f, storer(k, 0, 3), setter(cfg, "act", Act.NEGATE), setter(cfg, "axis", Axis.COLUMNS))


def test_objects_made_by_the_function_read_globals_too():
    m = module("""
import typing
w = np.ones(3)
class Pair(typing.NamedTuple):
    a: object
    b: object = 1
    def total(self): return self.a + self.b * w
def f(x):
    class Local(Pair):
        k = w * 2
        def total(self): return super().total() * self.k
    return Local(x)._replace(b=2).total()
""")
    follows(m.f, lambda: m.w.fill(3))


def test_types_look_as_they_are():
    T = typing.TypeVar("T")

    class Box(typing.Generic[T], collections.abc.Sized):
        def __len__(self):
            return 1

    def f(x, s, box, items, table):
        exact = type(x) is np.ndarray, type(s) is float, type(box) is Box, type(items) is list
        loose = isinstance(box, collections.abc.Sized), isinstance(Box, type), isinstance(box, Layer)
        return (
            exact,
            loose,
            len(box),
            type(table) is dict,
            isinstance(x, np.random.Generator),
            type(box),
            type(x),
        )

    args = X, 0.5, Box(), [1], {}
    assert_same(strict(f)(*args), f(*args))


def test_objects_that_cannot_be_looked_into_keep_their_kind():
    def f(*things):
        def annotated(rng: np.random.Generator | None = None):
            return [callable(thing) for thing in things]

        return annotated(), isinstance(things[0], np.random.Generator | None), sys.version_info >= (3, 11)

    things = np.random.default_rng(), iter(()), os.getpid
    assert strict(f)(*things) == f(*things)


def test_copies_of_mappings_keep_their_kind():
    ordered, counts = collections.OrderedDict(a=1), collections.defaultdict(int, a=2)
    follows(lambda x: (ordered.copy(), ordered | {"b": x}, copy.copy(counts)["b"]), storer(ordered, "a", 2))


def test_errstate_as_a_decorator():
    k = [2]
    follows(np.errstate(all="ignore")(lambda x: x * k[0]), storer(k, 0, 3))


def test_subclass_hooks_do_not_run_again():
    seen = []

    class Base:
        def __init_subclass__(cls):
            seen.append(cls)

    class Child(Base):
        k = 2

    assert_same(strict(lambda x: x * Child().k)(X), X * 2)
    assert seen == [Child] == Base.__subclasses__()


def test_ordinary_python():
    k = [2]

    def doubled(function):
        @functools.wraps(function)
        def wrapper(*args, **kwargs):
            return function(*args, **kwargs) * k[0]

        return wrapper

    @contextlib.contextmanager
    def scaled():
        yield k[0]

    @doubled
    def powers(x, n):
        return x if n == 0 else x * powers(x, n - 1)

    add = functools.partial(operator.add, 1)
    first, total = operator.itemgetter(0), operator.methodcaller("sum", axis=0)

    def f(x):
        def rows():
            yield from (x[i] * math.pi for i in range(len(x)))

        seen = {i: row for i, row in enumerate(rows())}
        seen.setdefault(5, np.linspace(0, 1, 3) + np.finfo(x.dtype).eps)
        with scaled() as s, np.errstate(all="ignore"):
            parts = [a * b for a, b in itertools.pairwise(seen.values())]
            return functools.reduce(np.maximum, parts) * s + total(x) + add(first(powers(x, 2)))[np.s_[::-1]]

    follows(f, storer(k, 0, 4))


def test_helper_from_an_installed_package():
    version = pytest.importorskip("packaging.version")
    follows(lambda x: x * version.Version("3.1").major)


def test_cached_helpers():
    size = [3.0]

    @functools.cache
    def table(n):
        return np.arange(n) * size[0]

    def refill():
        size[0] = 4.0
        table.cache_clear()

    follows(lambda x: x * table(x.shape[1]), lambda: table(3).fill(2), refill)


def test_single_dispatch():
    @functools.singledispatch
    def double(x):
        return x * 2

    follows(lambda x: double(x), lambda: double.register(np.ndarray, lambda x: x * 3))


def test_class_that_a_library_made_is_still_the_users():
    made = dataclasses.make_dataclass("Made", [("a", int, dataclasses.field(default_factory=lambda: k[0]))])
    made.b, k = 1, [2]
    follows(lambda x: x * made().a + made.b, storer(k, 0, 3), setter(made, "b", 5))


def test_users_names_never_become_source_text():
    hostile = "a'\"\n)]; raise SystemExit #{0}"
    holder, table = types.SimpleNamespace(**{hostile: 2}), {hostile: 3}
    f = strict(lambda x, **kw: {hostile: x * getattr(holder, hostile) * table[hostile] * kw[hostile]})
    assert_same(f(X, **{hostile: 4}), {hostile: X * 24})


def test_tracing_leaves_users_objects_alone():
    """Another thread would see exactly what this hook sees."""
    m = module("w = np.ones(3)\ndef f(x): return layer(x) * w", layer=Scale(np.ones(3)))
    scopes = vars(m), vars(m.layer), vars(Scale), vars(np)
    before, changed = [list(scope.values()) for scope in scopes], []

    def look(frame, event, arg):
        if frame.f_code.co_name == "forward":
            changed.append(
                any(any(map(operator.is_not, s.values(), b)) for s, b in zip(scopes, before, strict=True))
            )

    sys.setprofile(look)
    try:
        strict(m.f)(X)
    finally:
        sys.setprofile(None)
    assert changed and not any(changed)
