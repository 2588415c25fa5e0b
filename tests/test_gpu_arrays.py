"""Fused functions, kernels and programs on arrays that are on a GPU. They also run on the stand-in."""

import copy
import pickle
import threading

import ml_dtypes
import numpy as np
import pytest
from gpu_libraries import Torch, foreign, lib, normal, softmax  # noqa: F401
from numpy.testing import assert_allclose, assert_array_equal

import plait
import plait.lang as pl

# ruff: noqa: F811
pytestmark = pytest.mark.gpu
A, B = normal(12, 40), normal(12, 40, seed=1)
fused_softmax, axpy = plait.fuse(softmax), plait.fuse(lambda s, x, y: s * x + y)


@plait.kernel("(n),()->(n)", grid=lambda n, block: (pl.cdiv(n, block),))
def accumulate(x, scale, out, *, block=64):
    at = (pl.program_id(0) * block,)
    pl.store(out, at, pl.load(out, at, (block,)) + pl.load(x, at, (block,)) * scale)


def test_results_are_of_the_arguments_kind(lib):
    x = lib.put(A)
    for _ in range(2):
        assert_allclose(lib.get(fused_softmax(x)), softmax(A), rtol=1e-5)
    assert type(fused_softmax(A)) is np.ndarray
    assert fused_softmax(plait.tensor(A)).device == "cpu"


@pytest.mark.parametrize("dtype", [bool, np.int8, np.int64, np.float16, ml_dtypes.bfloat16, np.float64])
def test_dtypes_and_numbers(lib, dtype):
    a, add = (A * 9).astype(dtype), plait.fuse(lambda x, s: x + s)
    for s in map(np.dtype(dtype).type, (3, 0)):
        found = lib.get(add(lib.put(a), s))
        assert found.dtype == dtype and found.tobytes() == (a + s).tobytes()
    if dtype is np.float64:
        assert_array_equal(lib.get(add(lib.put(a), 1 / 3)), a + 1 / 3)


@pytest.mark.parametrize(
    "view", [lambda x: x.T, lambda x: x[::2, 1::3], lambda x: x[1:, 1:], lambda x: x[:0]]
)
def test_strided_arguments(lib, view):
    x, y = lib.put(A), lib.put(B)
    axpy(2.0, x, y)
    found = axpy(2.0, view(x), view(y))
    assert tuple(found.shape) == view(A).shape
    if view(A).size:
        assert_array_equal(lib.get(found), 2 * view(A) + view(B))


def test_reversed_arguments_and_results(lib):
    x = lib.put(A)
    assert_array_equal(lib.get(plait.fuse(lambda x: x[::-1, ::-2])(x)), A[::-1, ::-2])
    if not isinstance(lib, Torch):
        assert_array_equal(lib.get(axpy(2.0, x[::-1], x)), 2 * A[::-1] + A)


def test_an_unaligned_window_after_an_aligned_one(lib):
    flat = normal(1030)
    x = lib.put(flat)
    for start in (0, 1, 4, 2):
        window = slice(start, start + 1024)
        assert_array_equal(lib.get(axpy(2.0, x[window], x[:1024])), 2 * flat[window] + flat[:1024])


def test_results_that_are_views_share_memory(lib):
    x = lib.put(A)
    same, row, turned, y, piece = plait.fuse(lambda x: (x, x[3], x.T, y := x + 1, y.reshape(-1)[5:9]))(x)
    assert same is x
    lib.write(x, B)
    lib.write(y, A)
    assert_array_equal(lib.get(row), B[3])
    assert_array_equal(lib.get(turned), B.T)
    assert_array_equal(lib.get(piece), A.reshape(-1)[5:9])


def test_reductions_and_constants_come_back_on_the_gpu(lib):
    total, ones, wide, count = plait.fuse(lambda x: (x.max(), np.ones(3), np.broadcast_to(x[0], (2, 40)), 7))(
        lib.put(A)
    )
    assert (lib.get(total), lib.get(ones).tolist(), count) == (A.max(), [1, 1, 1], 7)
    assert_array_equal(lib.get(wide), A[[0, 0]])


def test_captured_arrays_never_go_stale(lib):
    weight, table = lib.put(B), np.arange(40, dtype=np.float32)
    fn, x = plait.fuse(lambda x: x * weight + table + np.linspace(0, 1, 40, dtype="f")), lib.put(A)
    for values in (B, A):
        lib.write(weight, values)
        table += 1
        assert_array_equal(lib.get(fn(x)), A * values + table + np.linspace(0, 1, 40, dtype="f"))


def test_mixed_devices_and_host_targets_are_refused(lib):
    x = lib.put(A)
    for call in (
        lambda: axpy(2.0, x, B),
        lambda: axpy(2.0, plait.tensor(B), x),
        lambda: plait.fuse(lambda pair: pair[0] + pair[1])([x, B]),
        lambda: accumulate(x[0], 1.0, B[0].copy()),
    ):
        with pytest.raises(plait.DeviceError, match=r"on '(cpu|cuda:0)' cannot be used on"):
            call()
    for target in ("cpu", "sim", "cuda-emu"):
        with pytest.raises(plait.DeviceError, match="takes host arrays"):
            fused_softmax.on(target)(x)


def test_fallback_and_eager_go_through_the_host(lib):
    def shift(x, y):
        if x.max() > 0:
            x[1:] = y[:-1]
        return np.sort(y, axis=0), y[::2], x

    x, expected = lib.put(A), A.copy()
    with pytest.warns(plait.FallbackWarning):
        ordered, view, same = plait.fuse(shift)(x, x[:])
    assert_array_equal(lib.get(ordered), shift(expected, expected[:])[0])
    assert_array_equal(lib.get(x), expected)
    lib.write(x, B)
    assert same is x
    assert_array_equal(lib.get(view), B[::2])
    assert_array_equal(lib.get(fused_softmax.on("eager")(x)), softmax(B))
    assert_array_equal(lib.get(accumulate.on("eager")(x[0], 2.0)), B[0] * 2)


def test_kernel_outputs(lib):
    a = normal(200)
    x = lib.put(a)
    out = accumulate(x, 2.0)
    for _ in range(2):
        assert accumulate(x, 1.0, out) is out
    assert_array_equal(lib.get(out), 2 * a + a + a)
    accumulate(x[:100], 1.0, out=out[::2], block=32)
    assert_array_equal(lib.get(out)[::2], (2 * a + a + a)[::2] + a[:100])
    accumulate(x[:-1], 1.0, x[1:])
    assert_array_equal(lib.get(x)[1:], a[1:] + a[:-1])


def test_kernel_tables_and_failures(lib):
    @plait.kernel("(n),()->(n)")
    def stepping(x, step, out):
        @pl.for_loop(0, x.shape[0], step)
        def loop(i):
            pl.store(out, (i,), pl.load(x, (i,), (4,)) * np.float32([1, 2, 4, 8]))

    x = lib.put(A[0])
    assert_array_equal(lib.get(stepping(x, 4)), A[0] * np.tile([1, 2, 4, 8], 10))
    for fn in (stepping, plait.fuse(lambda x, step: stepping(x + 1, step))):
        with pytest.raises(plait.ShapeError, match="step"):
            fn(x, lib.put(np.array(0)))


def test_tuning_leaves_the_outputs_alone(lib, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("PLAIT_CACHE_DIR", str(tmp_path))
    tuned, a = plait.autotune([{"block": 32}, {"block": 128}])(accumulate), normal(200)
    out = lib.put(np.ones(200, np.float32))
    tuned(lib.put(a), 2.0, out)
    assert "the fastest of 2" in capsys.readouterr().err
    assert_array_equal(lib.get(out), 1 + 2 * a)
    inside = plait.fuse(lambda x, s: tuned(x + 1, s, x * 3)[::2] - accumulate(x, s)[::2])
    assert_array_equal(lib.get(inside(lib.put(a), 2.0)), (a * 3 + (a + 1) * 2 - a * 2)[::2])


def test_programs(lib):
    with plait.Fusion() as f:
        x = f.input((None, 40), "float32")
        f.output(softmax(x))
    x = lib.put(A)
    programs = [
        plait.Schedule.auto(f, x).compile(),
        plait.Schedule.auto(f, target="cuda-sm80").compile(),
        fused_softmax.on("cuda").compile(plait.Spec((None, 40), "float32")),
    ]
    for program in programs:
        assert program.kernels[0].registers > 0
        assert_allclose(lib.get(program(x)), softmax(A), rtol=1e-5)
        assert_allclose(lib.get(program(x[::3])), softmax(A[::3]), rtol=1e-5)
        assert_allclose(program(A), softmax(A), rtol=1e-5)
        with pytest.raises(plait.ShapeError):
            program(x.T)
    assert "__global__" in fused_softmax.compile(x).source("cuda")
    assert_array_equal(lib.get(accumulate.compile(x[0], 1.0)(x[1], 2.0)), 2 * A[1])
    with pytest.raises(plait.DeviceError, match="takes host arrays"):
        plait.Schedule(f).compile(target="cpu")(x)


def test_attention(lib):
    q, k, v = (normal(2, 70, 32, dtype=np.float16, seed=seed) for seed in range(3))
    found = lib.get(plait.attention(*map(lib.put, (q, k, v)), causal=True))
    assert_allclose(found, plait.attention.on("eager")(q, k, v, causal=True), atol=4e-3)


def test_host_arrays_keep_their_strides_and_are_written_in_place():
    big, out = normal(64, 64), np.ones(128, np.float32)
    for view in (big.T, big[::-1, ::-2], big[::8, 3:6], np.broadcast_to(big[0], (3, 64))):
        found = axpy.on("cuda")(2.0, view, view)
        assert_array_equal(found, 2 * view + view)
        assert found.strides == (2 * view + view).strides
    window = out[::-2]
    assert accumulate.on("cuda")(big[:, 0], 1.0, window) is window
    assert_array_equal(out[::-2], 1 + big[:, 0])
    assert_array_equal(out[::2], 1)


def test_calls_follow_the_current_stream(foreign):
    for _ in range(2):
        with foreign.new_stream():
            x = foreign.put(A)
            y = axpy(2.0, x, x)
            foreign.write(x, B)
            z = accumulate(x[0], 2.0)
            t = plait.tensor(x) + y
            assert_array_equal(foreign.get(y), 3 * A)
            assert_array_equal(foreign.get(z), 2 * B[0])
        assert_array_equal(t.numpy(), B + 3 * A)


def test_threads_share_a_function(lib):
    fn, results = plait.fuse(lambda x, s: x * s), {}

    def work(k):
        with lib.new_stream():
            results[k] = [lib.get(fn(lib.put(A), float(k))) for _ in range(5)]

    threads = [threading.Thread(target=work, args=(k,)) for k in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for k in range(4):
        assert_array_equal(results[k], [A * k] * 5)


def test_a_torch_result_can_be_recorded_on_another_stream():
    lib = Torch()
    torch, other = lib.module, lib.module.cuda.Stream()
    y = axpy(2.0, x := lib.put(A), x)
    other.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(other):
        z = axpy(2.0, y, y)
        y.record_stream(other)
        del y
        assert_array_equal(lib.get(z), 2 * (3 * A) + 3 * A)


def test_torch_parameters_need_no_grad():
    lib = Torch()
    weight = lib.module.nn.Parameter(lib.put(A))
    with lib.module.no_grad():
        assert not axpy(2.0, weight, weight).requires_grad
        assert_array_equal(lib.get(plait.fuse(lambda w: w.T[1:])(weight)), A.T[1:])
    with pytest.raises(plait.TraceError, match="requires grad"):
        plait.fuse(lambda w: w + 1, strict=True)(weight)
    with pytest.warns(plait.FallbackWarning, match="requires grad"):
        assert axpy(2.0, weight, weight).requires_grad


def test_tensors_share_memory_through_dlpack(foreign):
    x = foreign.put(A)
    t = plait.tensor(x)
    assert t.device == "cuda:0" and t.__dlpack_device__() == (2, 0)
    t[0] = B[0]
    assert_array_equal(foreign.get(x)[0], B[0])
    y = (t * 2).astype(ml_dtypes.bfloat16)
    with foreign.new_stream():
        theirs, reversed_ = foreign.module.from_dlpack(y), foreign.module.from_dlpack(t[::-1])
        del y
        assert_array_equal(foreign.get(theirs)[1], (A[1] * 2).astype(ml_dtypes.bfloat16))
        assert_array_equal(foreign.get(reversed_)[0], A[-1])
    assert_array_equal(np.from_dlpack(t, device="cpu")[1:], A[1:])
    with pytest.raises(BufferError):
        np.from_dlpack(t, device="cpu", copy=False)


def test_a_tensor_behaves_as_an_array():
    t, a = plait.tensor(A, "cuda"), A.copy()
    first, rows = t[0, 0], t[[2, 0]]
    for x in (t, a):
        x[1:] = x[:-1]
        x[0, ::2] = 3
        x[[4, 5]] = x[6]
        x[7] = (x[8] > 0)[None]
        x += x[3]
        x[:, 2] *= 2.5
        np.negative(x[9], out=x[10])
    assert_array_equal(np.asarray(t), a)
    assert (float(first), rows.tolist(), rows.device) == (A[0, 0], A[[2, 0]].tolist(), "cuda:0")
    for other in (np.sort(t), pickle.loads(pickle.dumps(t)), copy.copy(t), t.T.T):
        assert other.device == "cuda:0" and "cuda:0" in repr(other)
        assert_array_equal(np.sort(other.numpy()), np.sort(a))
    assert_array_equal(plait.tensor(t, "cpu").numpy(), a)
    assert plait.tensor(t, "cuda") is t and not t.numpy().flags.writeable
    with pytest.raises(TypeError, match="same_kind"):
        plait.tensor([1], "cuda").__iadd__(0.5)
    z = plait.tensor(np.arange(6) * (1 + 2j), "cuda")
    assert_array_equal((z[::-2] * 2).numpy(), np.arange(6)[::-2] * (2 + 4j))


def test_an_op_runs_in_place(lib):
    block = plait.op(lambda x, y: np.sort(fused_softmax(x) + y), out=lambda x, y: x)
    assert_allclose(lib.get(block(lib.put(A), lib.put(B))), np.sort(softmax(A) + B), atol=1e-6)


def test_exhausted_memory(lib):
    outer, x = plait.fuse(lambda x: x[:, None, None] + x[:, None] + x), lib.put(normal(8192))
    with pytest.raises(plait.DeviceError, match=r"(?s)cannot allocate 2,199,023,255,552 bytes.*Drop arrays"):
        outer(x)
    assert_array_equal(lib.get(axpy(1.0, x, x)), 2 * normal(8192))


def test_a_profile_times_kernels_on_their_stream(lib):
    fused_softmax(x := lib.put(A))
    with plait.profile(quiet=True) as profile:
        fused_softmax(x)
    (event,) = [event for event in profile.events if event.kind == "kernel"]
    assert event.thread.startswith("cuda:0 stream")
    assert 0 < event.end_ns - event.start_ns < 1e9
