"""Specs, programs, and the examples of the manual page."""

import re
import types

import numpy as np
import pytest
from fusing import X, assert_same, strict, traces  # noqa: F401
from targets import MACHINE_CODE, SOURCE

import plait
from plait import Spec

# ruff: noqa: F811


def centre(x, w):
    return (x - x.sum(axis=-1, keepdims=True)) * w


def integers(*shape, dtype="float32"):
    return np.random.default_rng(0).integers(-9, 9, shape).astype(dtype)


def test_spec_is_a_value():
    assert Spec([np.int64(2), None], np.float32) == Spec((2, None), ">f4") != Spec((2, None), "float64")
    assert {Spec(3, "bfloat16"): 1}[Spec((3,), "bfloat16")] == 1
    assert repr(Spec((None,), "f2")) == "Spec((None,), 'float16')"


@pytest.mark.parametrize(
    ("shape", "dtype", "error", "match"),
    [
        ((-1, 2), "f4", ValueError, "Use None"),
        ((2.0,), "f4", TypeError, "ints and None"),
        ((True,), "f4", TypeError, "ints and None"),
        ("n", "f4", TypeError, "ints and None"),
        ((1,) * 65, "f4", ValueError, "at most 64"),
        ((2,), "complex64", TypeError, "is one of"),
        ((2,), None, TypeError, "is one of"),
        ((2,), "flaot32", TypeError, "flaot32"),
    ],
)
def test_bad_specs(shape, dtype, error, match):
    with pytest.raises(error, match=match):
        Spec(shape, dtype)


def test_any_size_with_one_trace(traces):
    w = integers(5)
    program = plait.fuse(centre).compile(Spec((None, 5), "float32"), w)
    for n in (7, 2, 100, 7):
        assert_same(program(integers(n, 5), w), centre(integers(n, 5), w))
    assert len(traces) == 1


@pytest.mark.parametrize("rows", [0, 1, 3])
@pytest.mark.parametrize(("columns", "weights"), [(0, 0), (1, 1), (4, 4), (4, 1), (1, 4)])
def test_empty_and_broadcasting_sizes(rows, columns, weights):
    program = plait.fuse(centre).compile(Spec((None, None), "float32"), Spec((None,), "float32"))
    x, w = integers(rows, columns), integers(weights)
    assert_same(program(x, w), centre(x, w))


def test_sizes_that_numpy_rejects():
    program = plait.fuse(centre).compile(Spec((None, None), "float32"), Spec((None,), "float32"))
    with pytest.raises(plait.ShapeError, match="broadcast"):
        program(integers(2, 3), integers(4))


@pytest.mark.parametrize("shape", [(None, None), (4, 3)])
def test_any_strides(shape):
    program = plait.fuse(centre).compile(Spec(shape, "float32"), 2.0)
    big = integers(8, 6)
    for x in (big[::2, ::-2], big[:3, :4].T, big[:4, :3].astype(">f4"), np.broadcast_to(big[0, :3], (4, 3))):
        assert_same(program(x, 3.0), centre(x, 3.0))


def test_keywords_and_nesting():
    f = plait.fuse(lambda parts, k: parts["a"] + parts["b"][0] * k)
    program = f.compile({"a": Spec((None, 3), float), "b": [X]}, k=2)
    assert_same(program({"a": X, "b": [X + 1]}, k=2), X * 3 + 2)
    assert_same(program(k=3, parts={"a": X[:1], "b": [X]}), X[:1] + X * 3)
    with pytest.raises(plait.ShapeError, match=re.escape("parts['b'][0]")):
        program({"a": X, "b": [X.T]}, k=2)


@pytest.mark.parametrize(
    "x", [integers(4, 6), integers(5), integers(4, 5, dtype="float64"), [[1.0] * 5], None]
)
@pytest.mark.parametrize("first", [Spec((None, 5), "float32"), integers(4, 5)])
def test_other_shapes_and_dtypes(first, x):
    program = plait.fuse(centre).compile(first, 2.0)
    with pytest.raises(plait.ShapeError, match=r"(?s)compiled for Spec.* as `x`.*test_program.py"):
        program(x, 2.0)


def test_guards_still_hold():
    cfg = types.SimpleNamespace(w=np.ones(3), k=2)
    program = plait.fuse(lambda x: x * cfg.w * cfg.k).compile(Spec((None, 3), float))
    cfg.w[:] = 3
    assert_same(program(X), X * 6)
    cfg.k = 5
    assert_same(program(X), X * 15)


def test_tensors():
    torch = pytest.importorskip("torch")
    program = plait.fuse(np.negative).compile(Spec((None,), "bfloat16"))
    assert program(torch.ones(2, dtype=torch.bfloat16)).tolist() == [-1, -1]
    with pytest.raises(plait.ShapeError):
        program(torch.ones(2))


def test_size_that_the_function_needs():
    with pytest.raises(plait.TraceError, match=r"test_program\.py"):
        plait.fuse(lambda x: sum(x[i] for i in range(x.shape[0]))).compile(Spec((None,), float))


def test_compiling_warms_the_function(traces):
    f = strict(centre)
    f.compile(X, 2.0)
    assert_same(f(X, 3.0), centre(X, 3.0))
    assert len(traces) == 1


def test_kernels_and_sources():
    f = strict(centre)
    program = f.compile(integers(40, 5), 2.0)
    for n in range(2, 6):
        f(integers(n, n), 2.0)
    again = f.compile(Spec((40, 5), "float32"), 2.0)
    assert isinstance(program, plait.Program) and len(program.kernels) == 1
    for stage in ("graph", "loops", SOURCE, MACHINE_CODE):
        assert program.source(stage) == again.source(stage) != ""
    with pytest.raises(ValueError, match="no stage"):
        program.source("ptx" if SOURCE == "llvm" else "asm")
    assert "kernel" in f.explain(Spec((None, 5), "float32"), 2.0).lower()
