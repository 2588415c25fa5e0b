"""What the tracer refuses, how it says so, and how it binds."""

import contextlib
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from tracing import agree, cases, sample, trace

from plait.base.errors import ShapeError, TraceError
from plait.trace import Tracer, current, is_traced


@pytest.mark.parametrize(
    "fn",
    cases("""
        x if x.max() > 1 else -x
        float(x.sum())
        int(x[0, 0])
        math.exp(x.sum())
        x.sum().item()
        x.tolist()
        f"{x.sum():.2f}"
        1 in x
        np.asarray(x)
        np.array([x, x])
        np.float32(x.sum())
        np.arange(9)[x.argmax()]
        np.unique(x)
        np.linalg.eig(x)
        np.where(x)[0].size
        len(x[x > 0])
        x[: x.argmax()]
        x.sum(axis=x.argmax())
        np.add(x, 1, out=x)
        x.sum(0, out=np.empty(3))
        x.__iadd__(1)
        x.T.__imul__(2)
        np.zeros((3, 3)).__iadd__(x)
        x.__setitem__(0, 1)
        setattr(x + 1, "shape", (9,))
        x.astype(">f4")
        x.astype(str)
        x.astype(np.longdouble)
        x == None
        x + np.ma.masked_array([1, 2, 3])
        np.ma.masked_array([1, 2, 3]) + x
        x * np.zeros(3, "m8[s]")
        x + np.ones((3, 3)).view(np.matrix)
        np.concatenate([x, np.ma.zeros((3, 3))])
    """),
)
def test_what_has_no_fused_form_is_refused_even_if_the_error_is_swallowed(fn):
    def swallowing(x):
        with contextlib.suppress(Exception):
            fn(x)
        return x

    def translating(x):
        try:
            return fn(x)
        except Exception:
            raise KeyError from None

    for function in (fn, swallowing, translating):
        with pytest.raises(TraceError) as caught:
            trace(function, sample((3, 3)))
        assert caught.value.line.file == "<string>"
        assert caught.value.remedy


@pytest.mark.parametrize("real", [np.ones((2, 2), "f4"), np.float32(1)], ids=["array", "scalar"])
def test_every_attribute_works_or_is_refused(real):
    for name in dir(real):
        with Tracer() as tracer, contextlib.suppress(TraceError):
            x = tracer.array((2, 2), "f4")
            try:
                expected = getattr(real, name)
                if not name.startswith("_") and callable(expected):
                    getattr(real.copy(), name)()
            except (TypeError, ValueError, AttributeError):
                continue
            attribute = getattr(x if real.ndim else x.sum(), name)
            if not name.startswith("_") and callable(expected):
                attribute()


def test_mistakes_and_nodes_have_the_users_line():
    def fn(x, y):
        z = np.sqrt(x)
        return z + y

    first = fn.__code__.co_firstlineno
    nodes = trace(fn, sample(3), sample(3)).graph.nodes
    assert [node.line.number for node in nodes[2:]] == [first + 1, first + 2]
    with pytest.raises(ShapeError, match=r"(?s)shapes \(3,\) \(4,\).*return z \+ y"):
        trace(fn, sample(3), sample(4))
    with pytest.raises(IndexError, match=r"(?s)index 3 is out of bounds.*x\[3\]"):
        trace(lambda x: x[3], sample(3))


def test_a_value_that_outlived_its_trace_is_refused():
    kept = []
    trace(lambda x, s: kept.extend([x + 1, s]), sample(3), 0.5)
    for value in kept:
        assert "traced" in repr(value)
        for use in (lambda v: v + 1, lambda v: trace(lambda x: x * v, sample(3)), float):
            with pytest.raises(TraceError, match="after its trace has ended"):
                use(value)
        with pytest.raises(TraceError, match="after its trace has ended"):
            trace(lambda v=value: v)


def test_a_value_on_another_thread_is_refused():
    def fn(x):
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(current).result() is None
            pool.submit(np.sqrt, x)
        return x

    with pytest.raises(TraceError, match="another thread"):
        trace(fn, sample(3))


def test_printing_and_pickling():
    with Tracer() as tracer:
        x = tracer.array((2, 3), "f4")
        assert (current(), is_traced(x), is_traced(np.ones(1))) == (tracer, True, False)
        assert f"{x} {x.sum()!r}" == "<traced float32[2, 3]> <traced float32[]>"
        with pytest.raises(TraceError):
            pickle.dumps(x)
    assert current() is None


def test_constants_of_any_layout():
    swapped, stretched = np.arange(3, dtype=">f4"), np.broadcast_to(np.arange(3.0)[:, None], (3, 3))
    assert agree(lambda x: (x + swapped, x * stretched, x[0] - np.eye(3).T[::-1]), sample((3, 3)))


def test_a_plain_trace_binds_to_the_runner_itself():
    def run(*inputs):
        raise AssertionError

    assert trace(lambda x, y: (x + y, x * 2), sample(3), sample(3)).bind(run, {}) is run


def test_other_leaves_pass_through():
    assert agree(lambda x: (None, "text", x + 1, 3), sample(3))


def test_long_chains_need_no_recursion():
    def fn(x, s):
        view = x
        for _ in range(3000):
            x, s, view = x * 0.5 + 1, s * 0.5 + 1, view[::-1]
        return x * s, view

    assert agree(fn, sample(3), 0.5)
