"""The arguments' types choose between running in place and launching, for every kind of operation."""
# ruff: noqa: F811

import collections
import dataclasses
import operator
import pickle
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import scipy.special
import torch
from kernel_helpers import gemm
from streaming import PATIENCE, A, held, like_first, other, same, softmax, stream, value  # noqa: F401

import plait
import plait.lang as pl
from plait.cpu import jit
from plait.graph.ops import OPS

FLOATS = np.array([[0.25, 0.5, -0.75], [1.5, np.nan, 0.0]], np.float32)
INTS = np.array([[1, 2, 3], [0, 5, 6]], np.int32)
WITHOUT_UFUNC = {"clip": (np.clip, 3), "where": (np.where, 3)}


def agrees(stream, function, *arrays):
    """NumPy's result on Tensors, the very same bits from one launch, and a kernel behind both."""
    with np.errstate(all="ignore"):
        expected = function(*arrays)
    before = stream.launches
    with plait.profile(quiet=True) as profile:
        now = function(*map(plait.tensor, arrays))
        later = function(*map(stream.put, arrays))
        stream.synchronize()
    assert stream.launches == before + 1
    results = [each if isinstance(each, tuple | list) else [each] for each in (expected, now, later)]
    for right, tensor, promise in zip(*results, strict=True):
        assert type(tensor) is plait.Tensor
        np.testing.assert_allclose(tensor.numpy(), right, rtol=1e-6, strict=True)
        same(value(promise), tensor.numpy())
    return {event.thread for event in profile.events if event.kind == "kernel"}


@pytest.mark.parametrize("name", [name for name in OPS if name != "weight"])
def test_every_row_of_the_op_table(stream, name):
    ufunc = getattr(scipy.special, name) if OPS[name].special else OPS[name].ufunc
    function, count = WITHOUT_UFUNC[name] if ufunc is None else (ufunc, ufunc.nin)
    base = INTS if ufunc is not None and not any(loop[0] == "f" for loop in ufunc.types) else FLOATS
    operands = (FLOATS, INTS) if name == "ldexp" else [np.roll(base, k) for k in range(count)]
    threads = agrees(stream, function, *operands)
    assert len(threads) == 2


BINARY = "add sub mul truediv floordiv mod pow and_ or_ xor lshift rshift lt le gt ge eq ne"


@pytest.mark.parametrize("function", [divmod, *[getattr(operator, name) for name in BINARY.split()]])
def test_operators(stream, function):
    agrees(stream, function, INTS, INTS[::-1].copy())
    agrees(stream, lambda x: function(3, x), INTS)
    agrees(stream, lambda x: function(INTS[::-1].copy(), x), INTS)


EXPRESSIONS = """
    -x; +x; abs(x); ~x; x.T; x.mT; x.real; x.imag; x[1]; x[::-1, None, 1:]; x[0, 1]; x.all(); x.any(0);
    x.argmax(1); x.argmin(); x.max(axis=0, keepdims=True); x.mean(); x.min(); x.prod(1); x.std();
    x.sum((0, 1)); x.var(ddof=1); x.astype("float16"); x.clip(1, 4); x.conj(); x.conjugate(); x.copy();
    x.round(-1); x.flatten(); x.ravel("F"); x.reshape(3, -1); x.squeeze(); x.swapaxes(0, 1);
    x.transpose(1, 0); np.sum(x, axis=1); np.add.reduce(x); np.concatenate([x, INTS]); np.zeros_like(x);
    np.stack((INTS, x), axis=1); np.split(x, 3, axis=1); np.broadcast_to(x, (2, 2, 3)); np.linalg.norm(x);
    np.multiply.outer(x, x); np.diff(x); np.where(INTS > 2, 0.5, x); x @ INTS.T; x.dot(INTS.T);
    np.einsum("ij,kj", x, x); np.float32(2) * x; plait.welford(x, 1)
"""


@pytest.mark.parametrize("text", EXPRESSIONS.split(";"), ids=str.strip)
def test_methods_and_functions(stream, text):
    agrees(stream, lambda x: eval(text.strip(), globals(), {"x": x}), INTS)


def test_questions_about_shapes_launch_nothing(stream):
    x = stream.put(A)
    assert (np.shape(x), np.ndim(x), np.size(x), np.result_type(x, 1.0), len(x)) == ((4, 16), 2, 64, "f4", 4)
    assert stream.launches == 0


@pytest.mark.parametrize("target", ["cpu", "sim", "eager"])
def test_a_fused_function_is_one_launch_on_any_target(stream, target):
    function = plait.fuse(lambda x, s: {"y": softmax(x * s), "rest": (x.sum(), "text")}).on(target)
    with held(stream):
        result = function(stream.put(A), 2.0)
        y, (total, text) = result["y"], result["rest"]
        assert (y.shape, y.dtype, y.device, y.done(), total.shape, text) == (
            (4, 16),
            "f4",
            "cpu",
            0,
            (),
            "text",
        )
    assert stream.launches == 2
    same(value(y), function(A, 2.0)["y"])
    same(value(total), function(A, 2.0)["rest"][0])


def test_tracing_happens_in_the_caller_and_compiling_on_the_device_thread(stream, monkeypatch):
    threads, compile_object = [], jit.compile_object

    def noting(*args, **kwargs):
        threads.append(threading.current_thread())
        return compile_object(*args, **kwargs)

    monkeypatch.setattr(jit, "compile_object", noting)
    with held(stream):
        y = plait.fuse(lambda x: (x * 0.7310 + 3).max(axis=0)[:11])(stream.put(A))
        assert (y.shape, threads) == ((11,), [])
    same(value(y), (A * 0.7310 + 3).max(axis=0)[:11])
    assert threads and threading.current_thread() not in threads


def test_a_caller_does_not_wait_while_the_device_thread_compiles_the_same_function(stream, monkeypatch):
    entered, gate, compile_object = threading.Event(), threading.Event(), jit.compile_object

    def slow(*args, **kwargs):
        entered.set()
        assert gate.wait(PATIENCE)
        return compile_object(*args, **kwargs)

    monkeypatch.setattr(jit, "compile_object", slow)
    function, x = plait.fuse(lambda x: np.cbrt(x) * 0.1357), stream.put(A)
    first = plait.launch_op(function, x, out=x)
    assert entered.wait(PATIENCE)
    second = function(x)
    gate.set()
    same(value(first), value(second))


Pair = collections.namedtuple("Pair", "a b")


@pytest.mark.parametrize("kind", ["fuse", "op"])
@pytest.mark.parametrize(
    ("pack", "unpack"),
    [
        (lambda a, b: (a, b), tuple),
        (lambda a, b: [a, [b]], lambda p: (p[0], p[1][0])),
        (lambda a, b: {"a": a, "b": b}, lambda p: (p["a"], p["b"])),
        (lambda a, b: collections.OrderedDict(a=a, b=b), lambda p: (p["a"], p["b"])),
        (Pair, lambda p: (p.a, p.b)),
    ],
)
def test_the_first_promise_in_any_container_picks_the_stream(stream, other, kind, pack, unpack):
    def subtract(*, pair):
        a, b = unpack(pair)
        return a - b

    function = plait.fuse(subtract, strict=True) if kind == "fuse" else plait.op(subtract, out=A)
    x, y = stream.put(A), other.put(A * 3)
    assert type(function(pair=pack(plait.tensor(A), A))) is plait.Tensor
    for a, b, home, factor in ((x, y, stream, -2), (y, x, other, 2), (A, y, other, -2)):
        before = home.launches
        result = function(pair=pack(a, b))
        assert (result.stream, home.launches) == (home, before + 1)
        np.testing.assert_allclose(value(result), A * factor, rtol=1e-6)


def test_a_promise_that_the_function_does_not_read_still_makes_a_launch(stream):
    double = plait.fuse(lambda d: d["a"] * 2, strict=True)
    t = plait.tensor(A)
    for _ in range(2):
        assert type(double({"a": t, "b": t})) is plait.Tensor
        same(value(double({"a": t, "b": stream.put(A)})), A * 2)


@plait.op(out=lambda x, depth: x)
def nested(x, depth):
    assert type(x) is plait.Tensor
    return nested(softmax(x) + 1, depth - 1) if depth else x


def test_a_composition_of_any_depth_is_one_launch(stream):
    y = nested(stream.put(A), 50)
    same(value(y), nested(plait.tensor(A), 50).numpy())
    assert stream.launches == 1


def test_an_op_gives_what_it_is_given():
    for given, kind in ((A, np.ndarray), (plait.tensor(A), plait.Tensor), (torch.tensor(A), torch.Tensor)):
        result = nested(given, 1)
        assert type(result) is kind
        same(np.asarray(result), softmax(A) + 1)
    assert pickle.loads(pickle.dumps(nested)) is nested


def test_methods(stream):
    class Layer:
        w = plait.tensor(np.full(16, 2, np.float32))

        @plait.fuse(strict=True)
        def scale(self, x):
            return x * self.w

        @plait.op(out=lambda self, x: x)
        def __call__(self, x):
            return self.scale(x) + 1

    same(value(Layer().scale(stream.put(A))), A * 2)
    same(value(Layer()(stream.put(A))), A * 2 + 1)
    assert stream.launches == 2


def scaling(settings, **options):
    @plait.kernel("(m,n),()->(m,n)", grid=lambda m, n, rows: (pl.cdiv(m, rows),), **options)
    def scale(x, s, y, *, rows=2):
        at = pl.program_id(0) * rows, 0
        pl.store(y, at, pl.load(x, at, (rows, 16)) * s * settings["gain"])

    return scale


@pytest.mark.parametrize("target", ["cpu", "sim", "eager"])
def test_kernels(stream, target):
    scale, t, x = scaling({"gain": 2}).on(target), plait.tensor(A), stream.put(A)
    two = stream.put(np.float32(2))
    for _ in range(2):  # the second time, each call is a known one
        now = scale(t, 2.0)
        assert type(now) is plait.Tensor
        same(now.numpy(), A * 4)
        before = stream.launches
        results = [scale(x, 2.0), scale(x, s=2, rows=3), scale(t, two), scale(torch.tensor(A), two, None)]
        results += [scale(np.repeat(A, 2, 1)[:, ::2], two), scale(A.astype(">f4"), two)]
        assert stream.launches == before + len(results)
        for y in results:
            same(value(y), A * 4)
        for view in (x.T, x[::-1, ::2], t.T, A.T):
            same(value(scale(view, two)), np.asarray(value(view) if type(view) is type(x) else view) * 4)
    out = plait.tensor(np.empty_like(A))
    assert scale(t, 1.0, out) is out
    same(out.numpy(), A * 2)


def test_a_kernel_that_would_write_an_argument_of_a_launch(stream):
    scale, x = scaling({"gain": 2}), stream.put(A)
    inside = plait.fuse(lambda x, y: scale(x, 1.0, y))
    for out in (A.copy(), plait.tensor(A.copy()), stream.put(A)):
        for call in (lambda y: scale(x, 1.0, y), lambda y: scale(x, 1.0, y=y), lambda y: inside(x, y)):
            with pytest.raises(plait.LaunchError, match=r"(?s)test_overloads.py.*read-only"):
                call(out)
    with pytest.raises(plait.LaunchError):
        scale(A, 1.0, x)
    with pytest.raises(plait.ShapeError, match="signature"):
        scale(stream.put(A[0]), 1.0)
    assert stream.launches == 0
    with pytest.raises(plait.LaunchError, match="read-only"):
        plait.launch_op(scale, x, 1.0, x, out=x).result()


@pytest.mark.parametrize("target", ["cpu", "sim", "eager"])
def test_a_kernel_that_stores_to_an_input_is_refused_at_the_call(stream, target):
    @plait.kernel("(m,n)->(m,n)")
    def clear(x, y):
        pl.store(x, (0, 0), pl.load(y, (0, 0), (4, 16)))

    for call in (clear.on(target), plait.fuse(lambda x: clear(x) + 1).on(target)):
        with pytest.raises(plait.LaunchError, match=r"(?s)stores to `x`.*test_overloads.py"):
            call(stream.put(A))
    assert stream.launches == 0


@pytest.mark.parametrize("inside", [False, True], ids=["alone", "fused"])
def test_a_tuned_kernels_grid_and_out_are_asked_at_the_call(stream, inside):
    settings = {}

    @plait.autotune([{"unused": 1}, {"unused": 2}])
    @plait.kernel(
        "(m,n)->(m,n)", grid=lambda: settings["rows"], out=lambda x: plait.Spec(x.shape, settings["dtype"])
    )
    def first_rows(x, y, *, unused):
        pl.store(y, (pl.program_id(0), 0), pl.load(x, (pl.program_id(0), 0), (16,)))

    call = plait.fuse(lambda x: first_rows(x) * 2) if inside else first_rows
    x, cases, results = stream.put(A), [(4, "float32"), (1, "float32"), (4, "float64"), (2, "float32")], []
    with held(stream):
        for settings["rows"], settings["dtype"] in cases:
            results.append(call(x))
    for y, (rows, dtype) in zip(results, cases, strict=True):
        same(value(y), np.where(np.arange(4)[:, None] < rows, A * (1 + inside), 0).astype(dtype))


@pytest.mark.parametrize("tuned", [False, True])
def test_a_kernel_is_traced_at_the_call_and_compiled_on_the_device_thread(stream, tuned):
    settings, x = {"gain": 0}, stream.put(A)
    scale = plait.autotune([{"rows": 1}, {"rows": 4}])(scaling(settings)) if tuned else scaling(settings)
    results = []
    with plait.profile(quiet=True) as profile:
        with held(stream):
            for gain in (2, 2, 3):
                settings["gain"] = gain
                results.append((scale(x, 1.0), plait.fuse(lambda x: scale(x.T + 0, 1.0).T)(x), A * gain))
        for y, inside, expected in results:
            same(value(y), expected)
            same(value(inside), expected)
    threads = {(event.kind, event.thread == threading.current_thread().name) for event in profile.events}
    assert ("trace", True) in threads and ("compile", False) in threads
    assert not threads & {("trace", False), ("compile", True), ("kernel", True)}


def test_a_kernels_out_may_depend_on_a_number(stream):
    @plait.kernel("(n),()->(k)", out=lambda x, count: plait.Spec((count,), x.dtype))
    def head(x, count, y):
        pl.store(y, (0,), pl.load(x, (0,), (16,)))

    for count in (3, 5, 3):
        same(value(head(stream.put(A[0]), count)), A[0, :count])


def test_the_composition_of_the_manual(stream):
    @plait.op(out=lambda x, w: plait.Spec((x.shape[0], w.shape[1]), x.dtype))
    def block(x, w):
        return softmax(gemm(x, w)) + softmax(x @ w)

    assert len(agrees(stream, block, A, A.T.copy())) == 2
    assert len(agrees(stream, plait.fuse(block.__wrapped__, strict=True), A, A.T.copy())) == 2
    assert len(agrees(stream, gemm.compile(A, A.T), A, A.T.copy())) == 2


def test_programs(stream):
    with plait.Fusion() as f:
        x = f.input((None, 16), "float32")
        f.output(x.sum(axis=0), x * 2)
    fused = plait.fuse(lambda x: (x.sum(axis=0), x * 2))
    for program in (plait.Schedule(f).compile(), fused.compile(plait.Spec((None, 16), "float32"))):
        agrees(stream, program, A[:3])
        with pytest.raises(plait.ShapeError, match="compiled for"):
            program(stream.put(A.T))
    assert softmax.explain(stream.put(A)) == softmax.explain(A)
    agrees(stream, softmax.compile(stream.put(A)), A)


@pytest.mark.parametrize(
    "view",
    [lambda x: x.T, lambda x: x[::-1, ::3], lambda x: (x + 1).T, lambda x: (x + 1)[:, ::2], lambda x: x[:0]],
)
def test_views_keep_the_strides_and_so_the_bits_of_a_call_in_place(stream, view):
    array = np.random.default_rng(1).standard_normal((300, 70), np.float32)
    first, second = plait.fuse(view, strict=True), plait.fuse(lambda x: (x.sum(0), x.ravel("K")), strict=True)
    now, later = first(plait.tensor(array)), first(stream.put(array))
    assert value(later).strides == now.numpy().strides or not now.size
    for a, b in zip(second(now), second(later), strict=True):
        same(value(b), a.numpy())


def test_a_launch_sees_settings_as_they_were_at_the_call(stream):
    settings = {"scale": 2.0, "rows": 1}
    function = plait.fuse(lambda x: x[: settings["rows"]] * settings["scale"], strict=True)
    x, results = stream.put(A), []
    with held(stream):
        for rows in (1, 2, 2, 3):
            settings.update(rows=rows, scale=settings["scale"] + 1)
            results.append((function(x), A[:rows] * settings["scale"]))
    for y, expected in results:
        same(value(y), expected)


def test_every_array_in_a_result_is_a_promise(stream):
    @dataclasses.dataclass
    class Out:
        parts: tuple

    w = np.ones(2)
    function = plait.fuse(lambda x, b, s: Out((x, b, w, np.arange(2), np.int8(3), s * 2)), strict=True)
    parts = function(stream.put(A), A, 1.5).parts
    for part, expected in zip(parts, (A, A, np.ones(2), np.arange(2), np.int8(3), 3.0), strict=True):
        same(value(part), expected)
    w[0] = 7
    same(value(parts[2]), np.ones(2))


def test_what_cannot_be_traced_cannot_be_launched(stream):
    x = stream.put(A)
    branching = plait.fuse(lambda x: x if x.max() > 1 else -x)
    with pytest.warns(plait.FallbackWarning):
        for rows in (1, 2, 3, 4):  # after which it pauses its attempts to trace
            branching(A[:rows])
    for call in (branching, branching.on("eager"), np.unique, lambda x: x[x > 0]):
        with pytest.raises(plait.TraceError, match=r"(?s)test_overloads.py.*plait\.op"):
            call(x)
    with pytest.raises(plait.ShapeError, match="broadcast"):
        x + np.ones(3)
    with pytest.raises(IndexError):
        x[9]
    assert stream.launches == 1


def test_an_op_is_never_traced():
    with pytest.raises(plait.TraceError, match=r"plait\.op function is never traced"):
        plait.fuse(lambda x: nested(x, 1), strict=True)(A)


def test_a_captured_promise_is_a_dependency_only_of_a_launch(stream, other):
    with held(other) as zero:
        shifted = plait.fuse(lambda x: x + zero)
        y = shifted(stream.put(A))
        with pytest.raises(plait.LaunchError, match="no argument is one"):
            shifted(plait.tensor(A))
    same(value(y), A)


@pytest.mark.parametrize("plugin", ["", "plait.mypy"])
def test_mypy_infers_the_overload(plugin, tmp_path):
    root, settings = Path(__file__).parents[1], tmp_path / "mypy.ini"
    settings.write_text("[mypy]\n" + f"plugins = {plugin}\n" * bool(plugin))
    command = [sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent", "--allow-untyped-defs"]
    options = ["--config-file", settings, "--cache-dir", root / ".mypy_cache" / f"overloads{plugin}"]
    files = ["tests/typed_usage.py", *["tests/typed_numpy.py"] * bool(plugin)]
    done = subprocess.run([*command, *options, *files], cwd=root, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
