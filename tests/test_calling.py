"""Arguments, results, methods, tensors, threads and the cache of a fused function."""

import collections
import copy
import dataclasses
import functools
import gc
import inspect
import math
import os
import pickle
import threading
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from fusing import X, assert_same, falls_back, strict, traces  # noqa: F401

import plait
import plait.entry

# ruff: noqa: F811

Pair = collections.namedtuple("Pair", "a b")


@dataclasses.dataclass
class Config:
    k: float
    w: np.ndarray


@plait.fuse(strict=True)
def scaled(x: np.ndarray, k: int = 2, *, shift=0.0) -> np.ndarray:
    """Scale and shift."""
    return x * k + shift


def agrees(function, *args, **kwargs):
    fused = strict(function)
    for _ in range(2):
        assert_same(fused(*args, **kwargs), function(*args, **kwargs))


def test_keeps_name_doc_and_signature():
    assert (scaled.__name__, scaled.__doc__, scaled.__module__) == ("scaled", "Scale and shift.", __name__)
    assert inspect.signature(scaled) == inspect.signature(scaled.__wrapped__)
    assert repr(scaled) == "<fused scaled>"


def test_pickles_and_copies():
    assert pickle.loads(pickle.dumps(scaled)) is scaled is copy.deepcopy(scaled)
    square = strict(np.square)
    square(X)
    assert_same(pickle.loads(pickle.dumps(square))(X), X * X)


def test_needs_a_function():
    with pytest.raises(TypeError, match="takes a function"):
        plait.fuse(True)


def test_keywords_and_defaults():
    assert_same(scaled(X), X * 2)
    assert_same(scaled(X, 3), X * 3)
    assert_same(scaled(k=4, x=X), X * 4)
    assert_same(scaled(X, shift=X), X * 3)
    order = strict(lambda **parts: np.stack(list(parts.values())))
    assert_same(order(args=X, kwargs=-X), np.stack([X, -X]))
    assert_same(order(kwargs=-X, args=X), np.stack([-X, X]))


def test_nested_arguments_and_results():
    def f(tree, pair):
        (a, [b, inner]), s = tree["parts"], tree["s"]
        return {
            "sum": [a + b, (inner["c"] * s,)],
            3: Pair(pair.b, pair.a.sum()),
            "rest": (None, "text", 1, s / 2),
        }

    agrees(f, {"parts": (X, [X + 1, {"c": X.T}]), "s": 0.5}, Pair(X * 2, 7))


def test_results_are_new_at_each_call():
    def f(x):
        shared = [np.zeros(2)]
        return shared, shared, Config(1.0, x * 2), types.SimpleNamespace(y=-x), collections.OrderedDict(a=1)

    fused = strict(f)
    first = fused(X)
    first[0][0] += 1
    first[0].append(None)
    a, b, config, space, ordered = fused(X)
    assert a is b
    assert_same([a, type(config), config.w, space.y, ordered], [[np.zeros(2)], Config, X * 2, -X, f(X)[4]])


def test_arguments_come_back_as_themselves():
    args = X, [1], {"a": 1}, Config(1.0, X), object(), threading.Lock(), agrees
    assert all(a is b for a, b in zip(strict(lambda *args: args)(*args), args, strict=True))


def test_views_of_arguments_stay_views():
    assert np.shares_memory(strict(lambda x: x.T[1:])(X), X)


def test_floats_cost_no_trace(traces):
    f = strict(lambda x, s, more: x * s + more["t"][0])
    for i in range(5):
        assert_same(f(X, i / 3, {"t": [np.float32(i)]}), X * (i / 3) + i)
    assert len(traces) == 1


def test_floats_whose_value_is_needed():
    f = strict(lambda x, s: x * math.sqrt(s) if s > 0 else -x)
    for s in (4.0, 9.0, -1.0, 4.0):
        assert_same(f(X, s), f.__wrapped__(X, s))


def test_values_that_compare_equal_differ():
    f, x = strict(lambda x, k: x * k), np.array([True, False])
    for k in (1, 1.0, True, np.float32(1), np.int8(1), np.True_, 1, True):
        assert_same(f(x, k), x * k)


def test_static_arguments():
    def f(x, index, dtype, how):
        return getattr(np, how)(x[index].astype(dtype))

    fused = strict(f)
    for index in (slice(1), slice(None, None, -1), (..., 1), (None, 0), 1):
        for dtype, how in ((np.float32, "sum"), (np.dtype("int8"), "max"), (int, "max")):
            assert_same(fused(X, index, dtype, how), f(X, index, dtype, how))


def test_new_objects_at_each_call_cost_no_trace(traces):
    f = strict(lambda x, cfg, act: act(x * cfg.k + cfg.w))
    for i in range(6):
        w = np.full(3, i)
        assert_same(f(X, Config(i / 2, w), lambda y, w=w: y - w), X * (i / 2))
    assert len(traces) == 2  # the second finds that cfg.k changes


def test_same_array_twice():
    f = strict(lambda a, b: a * b if a is b else a - b)
    for args in ((X, X), (X, X + 1), (X, X), (X, X.view())):
        assert_same(f(*args), f.__wrapped__(*args))
    many = strict(lambda *xs: xs[0] * sum(x is xs[0] for x in xs))
    others = [X + i for i in range(7)]
    assert_same([many(X, *others, X + 9), many(X, *others, X)], [X, X * 2])


class Model:
    k = 3

    def __init__(self, w):
        self.w = w

    @strict
    def method(self, x):
        """Weigh."""
        return x * self.w

    @classmethod
    @strict
    def outside(cls, x):
        return x * cls.k

    @strict
    @classmethod
    def inside(cls, x):
        return x * cls.k

    @strict
    @staticmethod
    def static(x):
        return -x

    def __call__(self, x):
        return self.method(x) + self.outside(x) + self.inside(x) + self.static(x)


def test_methods(traces):
    for i in range(3):
        assert_same(Model(np.full(3, i)).method(X), X * i)
    assert len(traces) == 1
    model = Model(2)
    assert_same([Model.outside(X), model.inside(X), Model.inside(X), model.static(X)], [X * 3] * 3 + [-X])
    assert_same(
        [Model.method(model, X), model.method.on("eager")(X), model.method.compile(X)(X)], [X * 2] * 3
    )
    assert (model.method.__name__, model.method.__doc__, model.method.__self__) == ("method", "Weigh.", model)
    assert list(inspect.signature(model.method).parameters) == ["x"]


def test_methods_are_equal_as_pythons_are():
    model = Model(2)
    assert model.method == model.method != Model(2).method
    assert model.method != model.inside == Model.inside
    assert len({model.method, model.method}) == 1


@pytest.mark.parametrize(
    "function",
    [np.negative, np.max, abs, functools.partial(np.multiply, X + 1), functools.partial(scaled, k=5), scaled],
)
def test_other_callables(function):
    agrees(function, X)


def test_fused_functions_are_inlined(traces):
    model, program = Model(2), scaled.compile(X)
    bound = model.method
    f = strict(lambda x: model(x) + bound(x) + scaled(program(x)) + plait.fuse(lambda y: y * 2)(x))
    traces.clear()
    assert_same(f(X), X * 15)
    assert len(traces) == len(f.compile(X).kernels) == 1
    model.w = 3
    assert_same(f(X), X * 17)


def unaligned(x):
    array = np.zeros(x.nbytes + 1, np.uint8)[1:].view(x.dtype).reshape(x.shape)
    array[...] = x
    return array


def field(x):
    array = np.zeros(x.shape, [("value", x.dtype), ("pad", "i4")])["value"]
    array[...] = x
    return array


def read_only(x):
    return np.broadcast_to(x[:1], x.shape)


LAYOUTS = [unaligned, field, read_only, np.asfortranarray, lambda x: x.astype(">f8"), lambda x: x[::-1, ::-1]]
LAYOUTS += [lambda x: x.repeat(2, 1)[:, ::2], np.transpose]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_after_compiling_for_a_plain_array(layout):
    f = strict(lambda x: (x * 2 + 1, x.sum(0)))
    for x in (X, layout(X), layout(X + 1), X):
        assert_same(f(x), f.__wrapped__(x))


def test_strides_that_no_element_uses_do_not_matter(traces):
    f = strict(lambda x: x * 2)
    for x in (np.ones((1, 3)), np.ones((4, 9))[:1, :3], np.ones(3)[None], np.ones((3, 1)).T):
        assert_same(f(x), x * 2)
    assert_same(f(pickle.loads(pickle.dumps(x))), x * 2)  # an equal dtype that is another object
    assert len(traces) == 1


def test_memmap(tmp_path):
    x = np.memmap(tmp_path / "x", np.float32, "w+", shape=(4, 3))
    x[:] = 2
    assert_same(scaled(x), np.full((4, 3), 4, np.float32))


def test_spec_is_no_argument_for_a_call():
    with pytest.raises(TypeError, match="holds no data"):
        scaled(plait.Spec((2, 3), float))


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "int64"])
def test_torch_in_torch_out(torch, dtype):
    f = strict(lambda x: {"y": x + x, "max": x.max(), "view": x[1:], "n": x.ndim})
    for x in (torch.arange(6).reshape(2, 3), torch.arange(6).reshape(2, 3).T):
        x = x.to(getattr(torch, dtype))
        out = f(x)
        torch.testing.assert_close(out, {"y": x + x, "max": x.max(), "view": x[1:], "n": 2}, rtol=0, atol=0)
        assert out["view"].data_ptr() == x[1:].data_ptr()
    assert type(f(np.ones((2, 3), getattr(ml_dtypes, dtype, dtype)))["y"]) is np.ndarray


def test_torch_result_with_negative_strides(torch):
    assert strict(lambda x: x[::-1])(torch.arange(3)).tolist() == [2, 1, 0]


def test_torch_grad_is_never_lost_silently(torch):
    f, x = plait.fuse(lambda x: x * 2), torch.ones(3, requires_grad=True)
    assert not f(x.detach()).requires_grad
    with torch.no_grad():
        assert f(x).tolist() == [2, 2, 2]
    with pytest.warns(plait.FallbackWarning, match="requires grad"):
        f(x).sum().backward()
    assert x.grad.tolist() == [2, 2, 2]


def test_torch_fallback_runs_numpy(torch):
    def f(x):
        return x.astype(np.int32) if x.max(axis=0) > 0 else x

    assert falls_back(f, torch.ones(2), match="if")[0].dtype == torch.int32


def test_threads_make_the_first_call_at_once(traces):
    f, barrier = strict(lambda x: x * 3 + 1), threading.Barrier(8)

    def call(i):
        barrier.wait()
        return f(X + i)

    with ThreadPoolExecutor(8) as pool:
        assert_same(list(pool.map(call, range(8))), [(X + i) * 3 + 1 for i in range(8)])
    assert len(traces) == 1


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning", "ignore:.*fork:RuntimeWarning")
@pytest.mark.host
def test_fork_while_another_thread_compiles(monkeypatch):
    f, inside, forked = strict(lambda x: x * 5), threading.Event(), threading.Event()
    compile_graph, parent = plait.entry.compile_graph, os.getpid()

    def slow(*args, **kwargs):
        inside.set()
        assert os.getpid() != parent or forked.wait(60)
        return compile_graph(*args, **kwargs)

    monkeypatch.setattr(plait.entry, "compile_graph", slow)
    with ThreadPoolExecutor(1) as pool:
        pending = pool.submit(f, X)
        assert inside.wait(60)
        if (child := os.fork()) == 0:
            try:
                threading.Timer(60, os._exit, (2,)).start()
                os._exit(0 if (f(X) == X * 5).all() else 1)
            finally:
                os._exit(3)
        forked.set()
        assert_same(pending.result(), X * 5)
    assert os.waitpid(child, 0)[1] == 0


def test_recursion_through_the_fused_name():
    @strict
    def power(x, n):
        return x if n == 1 else x * power(x, n - 1)

    assert_same(power(X, 3), X * X * X)


def test_recursion_in_a_fallback():
    @plait.fuse
    def halve(x):
        return halve(x / 2) if x.max() > 1 else x

    with pytest.warns(plait.FallbackWarning):
        assert_same(halve(X), X / 8)


def test_cache_keeps_many_shapes_and_is_bounded(traces):
    f = strict(lambda x, n: x.shape[0] + n)
    for _ in range(2):
        assert [f(np.empty(n), 1) for n in range(100)] == list(range(1, 101))
    assert len(traces) == 100
    for n in range(600):
        f(X, n)
    traces.clear()
    f(X, 598)
    f(np.empty(0), 1)
    assert len(traces) == 1


def test_arguments_are_not_kept_alive():
    f, cfg, x = strict(lambda x, cfg: x * cfg.w), Config(1.0, np.ones(3)), X.copy()
    references = [weakref.ref(value) for value in (x, cfg, cfg.w)]
    gc.disable()
    try:
        f(x, cfg)
        del x, cfg
        assert [reference() for reference in references] == [None] * 3
    finally:
        gc.enable()


def test_targets(capsys):
    f = strict(lambda x: print(type(x.tolist())) or x)
    eager = f.on("eager")
    assert eager(X) is eager(X) is X
    assert capsys.readouterr().out == "<class 'list'>\n" * 2
    with pytest.raises(plait.TraceError):
        eager.on("cpu")(X)
    with pytest.raises(plait.PlaitError, match=r"(?s)no target 'tpu'.*eager"):
        f.on("tpu")


def test_target_from_the_environment(monkeypatch, traces):
    monkeypatch.setenv("PLAIT_TARGET", "eager")
    assert_same(strict(np.negative)(X), -X)
    assert not traces
    assert_same(strict(np.negative).on("cpu")(X), -X)
    assert len(traces) == 1
    monkeypatch.setenv("PLAIT_TARGET", "tpu")
    with pytest.raises(plait.PlaitError, match="PLAIT_TARGET"):
        strict(np.negative)(X)
