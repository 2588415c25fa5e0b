"""Calling a kernel: arguments, outputs, constants, programs, what it captures, and from fused functions."""

import argparse
import dataclasses
import functools
import gc
import pickle
import threading
import types
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from guard_pages import guarded
from kernel_helpers import add, assert_same, double, gemm, randoms, target  # noqa: F401
from targets import MACHINE_CODE, SOURCE

import plait
import plait.lang as pl
from plait import ShapeError, Spec
from plait.compiler import counts

X = randoms((10, 18))


def unaligned(array):
    copy = np.zeros(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def in_records(array):
    records = np.zeros(array.shape, [("value", array.dtype), ("flag", "u1")])
    records["value"] = array
    return records["value"]


LAYOUTS = {
    "reversed": lambda x: guarded(x[::-1, ::-1]),
    "stepped": lambda x: guarded(x[::3, ::2], at_end=False),
    "transposed": lambda x: guarded(x.T),
    "a column": lambda x: guarded(x[:, 3:4]),
    "a row": lambda x: guarded(x.T[3:4]),
    "empty": lambda x: guarded(x[:0]),
    "unaligned": unaligned,
    "byte-swapped": lambda x: x.astype(">f4"),
    "odd strides": in_records,
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_layouts(name, target):  # noqa: F811
    kernel = double.on(target)
    assert_same(kernel(X), X * 2)
    x, y = LAYOUTS[name](X), LAYOUTS[name](X * 0)
    assert_same(kernel(x), x.astype("f4") * 2)
    assert kernel(x, y) is y
    np.testing.assert_array_equal(y, x * 2)


def test_other_kinds_of_input(target, tmp_path):  # noqa: F811
    kernel = double.on(target)
    assert_same(kernel(np.broadcast_to(X[0], X.shape)), np.tile(X[0] * 2, (10, 1)))
    assert_same(kernel([[1, 2]]), [[2, 4]])
    mapped = np.memmap(tmp_path / "array", "float32", "w+", shape=X.shape)
    assert kernel(y=mapped, x=X) is mapped
    assert_same(kernel(mapped), X * 4)


def test_gaps_in_an_output_are_left_alone(target):  # noqa: F811
    whole = np.full((10, 36), -1, "float32")
    double.on(target)(X, whole[:, ::2])
    assert_same(whole, np.stack([X * 2, X * 0 - 1], -1).reshape(10, 36))


def test_offsets_beyond_32_bits(target):  # noqa: F811
    x = np.zeros(2**32 + 8, np.int8)[3 :: 2**31]  # its pages are never touched, but for three
    x[:] = 1, 2, 3
    assert_same(add.on(target)(x, x[::-1]), np.int8([4, 4, 4]))


def test_torch_in_torch_out(target):  # noqa: F811
    torch = pytest.importorskip("torch")
    x, y = torch.arange(5, dtype=torch.bfloat16), torch.zeros(5)
    assert torch.equal(add.on(target)(x, x), x * 2)
    assert add.on(target)(x, x, y) is y
    assert y.tolist() == [0, 2, 4, 6, 8]
    loss = (torch.ones(5, requires_grad=True) * y).sum()
    add.on(target)(x, x, y)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with torch.inference_mode():
        assert add.on(target)(x, x, torch.zeros(5)).tolist() == y.tolist()


def test_tensors_and_streams(target):  # noqa: F811
    kernel, x = add.on(target), X[0]
    assert_same(kernel(plait.tensor(x), x).numpy(), x * 2)
    with plait.Stream("cpu") as stream:
        promise = stream.put(x)
        result = kernel(promise, x, block=8)
        assert (result.shape, result.dtype, stream.launches) == (x.shape, x.dtype, 1)
        assert_same(result.result().numpy(), x * 2)
        with pytest.raises(plait.LaunchError):
            kernel(x, x, promise)
        with pytest.raises(ShapeError):
            kernel(promise, x[1:])


@pytest.mark.parametrize("shift", [0, 1, -1, "reversed"])
def test_an_output_that_overlaps_an_input(shift, target):  # noqa: F811
    whole = np.arange(102.0)
    x, z = whole[1:101], whole[100:0:-1] if shift == "reversed" else whole[1 + shift : 101 + shift]
    for _ in range(2):
        expected = x + x
        assert add.on(target)(x, x, z) is z
        assert_same(z, expected)


def test_outputs_start_as_zeros_and_are_never_shared(target):  # noqa: F811
    @plait.kernel("(n)->(n),()")
    def accumulate(x, y, calls):
        pl.store(y, (0,), pl.load(y, (0,), (2,)) + pl.load(x, (0,), (2,)))
        pl.atomic_add(calls, (), 1)

    x = np.full(20_000, 7, "int16")
    for _ in range(2):  # the second gets memory that the first has soiled
        y, calls = accumulate(x)
        assert (y.dtype, y.sum(), calls.shape, calls) == (x.dtype, 14, (), 1)
        y[:] = 1
        del y
    first, second = accumulate(x, None, calls), accumulate(x, calls=calls)
    assert first[1] is second[1] is calls
    assert (first[0].sum(), second[0].sum(), calls) == (14, 14, 3)


def test_scalars(target):  # noqa: F811
    @plait.kernel("(),(n)->(n),()", out=lambda a, x: (x, Spec((), "int64")))
    def scale(a, x, y, width):
        tile = a * pl.load(x, (0,), (4,))
        pl.store(y, (0,), tile)
        pl.store(width, (), tile.itemsize)

    x = X[0, :4]
    for a in (1 / 3, 0.25, 3, True, np.float64(1 / 3), np.array(1 / 3), np.float16(2), np.int64(2)):
        y, width = scale(a, x)
        assert width == (a * x).itemsize
        assert_same(y, (a * x).astype("f4"))
    assert_same(scale(1 / 3, np.ones(4))[0], np.full(4, 1 / 3))
    with pytest.raises(ShapeError, match="does not fit"):
        scale(2**63, x)


def test_a_python_number_does_not_decide_the_output_dtype(target):  # noqa: F811
    assert plait.kernel("(),(n)->(n)")(lambda a, x, y: None)(2.0, X[0]).dtype == "float32"


def test_out_may_depend_on_values(target):  # noqa: F811
    @plait.kernel("(n)->(bins)", out=lambda x: Spec((x.max() + 1,), "int32"))
    def count(x, y, *, n):
        pl.scatter(y, (pl.load(x, (0,), (n,)),), 1, add=True)

    for x in ([0, 1, 1], [4, 1, 1], [0, 1, 1]):
        assert_same(count(np.array(x)), np.bincount(x).astype("int32"))


def test_sizes_and_constants_share_names(target):  # noqa: F811
    @plait.kernel("(n)->(copies, n)", grid=lambda copies: copies)
    def repeat(x, y, *, n, copies=2):
        assert x.shape == (n,)
        pl.store(y, (pl.program_id(0), 0), pl.load(x, (0,), (n,)))

    assert_same(repeat(X[0]), X[[0, 0]])
    assert_same(repeat(X[0, :5], copies=3), X[[0, 0, 0], :5])
    assert_same(repeat(X[0], copies=0), X[:0])


def test_constants_that_compare_equal_are_told_apart(target):  # noqa: F811
    @plait.kernel("->(2)")
    def run(y, *, c):
        value = np.int8(100) * (c[0] if isinstance(c, tuple | list) else c)
        pl.store(y, (0,), np.array([np.copysign(1, value), value.itemsize]))

    given = [0.0, -0.0, 1, 1.0, (1,), (1.0,), [1], np.int16(1), np.int32(1)]
    assert [run(c=c).prod() for c in given] == [8, -8, 1, 8, 1, 8, 1, 2, 4]


def weighted(x, y, *, weights, block=4):
    pl.store(y, (0,), pl.load(x, (0,), (block,)) * weights[0])


@pytest.mark.parametrize("way", ["array", "tensor", "out", "overlap"])
def test_a_call_does_not_see_changes_to_the_list_of_an_earlier_one(way):
    kernel = plait.kernel("(n)->(n)", out=(lambda x: x) if way == "out" else None)(weighted)

    def call(weights):
        x = np.ones(4)
        args = {"tensor": [plait.tensor(x)], "overlap": [x, x]}.get(way, [x])
        return kernel(*args, weights=weights).tolist()

    if way == "overlap":
        kernel(np.ones(4), weights=[2])  # so the trace watches another list than the call keeps
    earlier = [2]
    assert call(earlier) == [2] * 4
    earlier[0] = 3
    assert call([2]) == [2] * 4
    assert call(earlier) == [3] * 4


@pytest.mark.parametrize("blocks", [[4], [4, 8]])
def test_a_launch_keeps_the_contents_that_its_constants_had(blocks):
    kernel = plait.autotune([{"block": block} for block in blocks])(plait.kernel("(n)->(n)")(weighted))
    gate, weights, results = threading.Event(), [0], []
    with plait.Stream() as stream:
        x = plait.launch_op(lambda x: gate.wait(60) and x, stream.put(np.ones(4)), out=Spec((4,), "float64"))
        for weights[0] in (2, 3, 5):
            results.append(kernel(x, weights=weights))
        weights[0] = 7
        gate.set()
        assert [y.result().tolist() for y in results] == [[2] * 4, [3] * 4, [5] * 4]


def test_a_kernel_that_is_tuned_after_a_call_names_no_target(monkeypatch):
    monkeypatch.setenv("PLAIT_TARGET", "sim")
    kernel = plait.kernel("(n)->(n)")(weighted)
    kernel(np.ones(4), weights=[2])
    tuned = plait.autotune([{"block": 4}])(kernel)
    monkeypatch.setenv("PLAIT_TARGET", "cpu")
    assert "define" in tuned.compile(np.ones(4), weights=[2]).source("llvm")


def test_new_sizes_and_strides_cost_no_trace():
    traces = []

    @plait.kernel("(m,n)->(m,n)", grid=lambda m: m)
    def copy(x, y):
        traces.append(x)
        pl.store(y, (pl.program_id(0), 0), pl.load(x, (pl.program_id(0), 0), (18,)))

    for m, n in np.ndindex(5, 5):
        assert_same(copy(X[m::2, :n]), X[m::2, :n])
    assert len(traces) == 1


def test_programs(target):  # noqa: F811
    program = gemm.on(target).compile(Spec((None, 4), "float32"), X[:4], bm=8)
    assert isinstance(program, plait.Program)
    for a, b in ((X, X.T), (X[:0], X.T), (X[:1, ::3], X[:6, :1])):
        np.testing.assert_allclose(program(a, b), a @ b, atol=1e-5)
    with pytest.raises(ShapeError, match="compiled for float32 as `b`, but got float64"):
        program(X, X.T.astype("f8"))
    with pytest.raises(ShapeError, match="compiled for bm=8, but got 4"):
        program(X, X.T, bm=4)
    with pytest.raises(ShapeError, match="where k is 18"):
        program(X, X)


def test_a_program_is_compiled_ahead_and_shows_its_source():
    kernel = plait.kernel(gemm._definition.signature, gemm._definition.grid)(gemm.__wrapped__)
    program = kernel.compile(Spec((None, None), "float32"), Spec((None, None), "float32"), bk=5)
    before = counts.copy()
    program(X, X.T.copy())
    assert counts == before
    (only,) = program.kernels
    assert "dot" in only.source("graph")
    assert "for" in program.source("loops")
    assert "fma" in program.source(SOURCE)
    assert program.source(MACHINE_CODE) == gemm.compile(X[:3], X.T.copy(), bk=5).source(MACHINE_CODE)
    with pytest.raises(ValueError, match="no stage"):
        program.source("tiles")


def test_a_program_fixes_sizes_that_are_constants():
    kernel = plait.kernel("(m,n)->(m)")(lambda x, y, *, n: None)
    program = kernel.compile(Spec((None, 18), "float32"))
    assert program(X).shape == (10,)
    with pytest.raises(ShapeError, match="n is 18 as a constant"):
        program(X.T)
    with pytest.raises(ShapeError, match="cannot be left open"):
        kernel.compile(Spec((3, None), "float32"))


SCALE = 2
settings = types.ModuleType("settings")


@dataclasses.dataclass(slots=True)
class Config:
    inner: dict

    def value(self):
        return self.inner["scale"][0]


def storing(read, **options):
    @plait.kernel("->()", **options)
    def run(y, *, config=None):
        pl.atomic_add(y, (), read() if config is None else config.value())

    return run


def test_nothing_goes_stale(target, monkeypatch):  # noqa: F811
    closed, array, config, namespace = (
        2,
        np.array([2.0, 5.0]),
        Config({"scale": [2]}),
        types.SimpleNamespace(a=2),
    )
    monkeypatch.setattr(settings, "scale", 2, raising=False)

    def helper(offset=0):
        return SCALE + offset

    class Base:
        scale = 2

    class Derived(Base):
        @property
        def value(self):
            return self.scale

    instance = Derived()
    reads = [
        lambda: closed,
        functools.partial(helper, 0),
        plait.fuse(helper),
        lambda: settings.scale,
        lambda: (pl.constant(2, "float64", 1) * array).min(),
        lambda: getattr(namespace, "A".lower()),
        lambda: instance.value,
        config.value,
    ]
    kernels = [*map(storing, reads), functools.partial(storing(None), config=config)]
    kernels.append(storing(lambda: 1, grid=lambda: (closed,)))
    assert [kernel() for kernel in kernels * 2] == [2] * 20
    closed = array[0] = namespace.a = Base.scale = settings.scale = config.inner["scale"][0] = 3
    monkeypatch.setitem(globals(), "SCALE", 3)
    assert [kernel() for kernel in kernels] == [3] * 10


def test_a_factory_makes_kernels_that_differ_in_a_closure(target):  # noqa: F811
    assert [storing(lambda value=value: value)() for value in (1, 2, 1.5)] == [1, 2, 1.5]


def test_a_captured_shape_does_not_guard_the_data():
    array, traces = np.zeros(3), []
    kernel = storing(lambda: traces.append(1) or array.shape[0])
    assert kernel() == 3
    array[0] = 1
    assert (kernel(), len(traces)) == (3, 1)
    array = np.zeros(4)
    assert kernel() == 4


def test_attributes_that_are_not_read_cost_no_trace():
    options, traces = argparse.Namespace(scale=2, step=0, weights=np.zeros(3)), []
    kernel = storing(lambda: traces.append(1) or options.scale * options.weights.size)
    assert kernel() == 6
    options.step = options.weights[0] = 1
    assert (kernel(), len(traces)) == (6, 1)
    options.scale = 3
    assert kernel() == 9


def test_a_call_keeps_no_array_alive(target):  # noqa: F811
    arrays = [X.copy(), X.copy()]
    references = [weakref.ref(array) for array in arrays]
    plait.kernel("(m,n)->(m,n)")(lambda x, y: None)(*arrays)
    del arrays
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_pickling():
    assert pickle.loads(pickle.dumps(add)) is add
    assert pickle.loads(pickle.dumps(add.on("eager"))) is add.on("eager")


def test_first_calls_on_several_threads(target):  # noqa: F811
    kernel, barrier = (
        plait.kernel("(n),(n)->(n)", lambda n: pl.cdiv(n, 16))(add.__wrapped__),
        threading.Barrier(4),
    )

    def call(x):
        barrier.wait()
        return kernel(x, x)

    with ThreadPoolExecutor(4) as pool:
        assert_same(np.stack(list(pool.map(call, X[:4]))), X[:4] * 2)


@pytest.mark.host
def test_a_long_kernel_on_few_elements_releases_the_gil():
    @plait.kernel("->()")
    def count(total):
        pl.for_loop(10**7)(lambda _: pl.atomic_add(total, (), 1))

    def is_seen_midway():
        total, seen = np.zeros((), "int64"), 0
        (thread := threading.Thread(target=count, args=(total,))).start()
        while thread.is_alive() and not (seen := int(total)):
            pass
        thread.join()
        return 0 < seen < total

    assert any(is_seen_midway() for _ in range(20))


def test_inside_a_fused_function(target):  # noqa: F811
    @plait.fuse(strict=True)
    def layer(x, w, bm):
        return np.tanh(gemm(x + 1, w.T, bm=bm)) + double(x[:, :10])

    for x in (X, X[:3], X[:0]):
        expected = np.tanh((x + 1) @ X.T) + x[:, :10] * 2
        np.testing.assert_allclose(layer(x, X, 8), expected, atol=1e-5)
    assert "gemm(bm=8, bn=16, bk=8)" in layer.explain(X, X, 8)
    program = layer.compile(Spec((None, 18), "float32"), X, 8)
    for x in (X, X[:3], X[:0]):
        assert_same(program(x, X, 8), layer(x, X, 8))


def test_a_fused_function_passes_scalars_outputs_and_functions():
    offset = np.arange(4.0)

    @plait.kernel("(),(n)->(n)")
    def update(a, x, y, *, activation):
        pl.store(y, (0,), pl.load(y, (0,), (4,)) + activation(a * pl.load(x, (0,), (4,))) + offset)

    @plait.fuse(strict=True)
    def run(a, x):
        update(a, x, y := x * 10, activation=lambda tile: np.maximum(tile, 0))
        return y

    x = np.array([1.0, -2, 3, -4])
    for a in (2.0, -0.5, -0.5):
        assert_same(run(a, x), x * 10 + np.maximum(a * x, 0) + offset)
        offset[0] += a < 0


def test_a_fused_function_defines_a_kernel_and_raises_its_errors():
    @plait.fuse(strict=True)
    def run(x, step):
        @plait.kernel("(n),()->(n)")
        def every(x, step, y):
            pl.for_loop(0, x.shape[0], step)(lambda i: pl.store(y, (i,), pl.load(x, (i,), ()) * SCALE))

        return every(x, step)

    assert run(np.arange(1, 5), np.int64(2)).tolist() == [2, 0, 6, 0]
    with pytest.raises(ShapeError, match="step of a for_loop is zero"):
        run(np.arange(1, 5), np.int64(0))


def test_a_fused_function_lets_a_kernel_write_its_argument():
    run = plait.fuse(lambda x, y: double(x, y))
    y = np.zeros_like(X)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", plait.FallbackWarning)  # this is about the effect, by any road
        run(X, y)
    assert_same(y, X * 2)
