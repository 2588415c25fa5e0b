"""`Tensor`, and its exchange with NumPy, PyTorch and JAX."""

import copy
import gc
import itertools
import pickle
import weakref

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import torch
from streaming import A, same, softmax, stream, value  # noqa: F401

import plait
import plait.lang as pl
from plait.base.dtypes import SHORT_NAMES

each_dtype = pytest.mark.parametrize("dtype", SHORT_NAMES, ids=str)
JAX_DTYPES = [dtype for dtype in SHORT_NAMES if dtype.itemsize < 8]  # its default has no wider ones


def address(tensor):
    return tensor.numpy().ctypes.data


def aligned(dtype):
    """JAX copies what does not start on 64 bytes."""
    memory = np.zeros(256, np.uint8)
    array = memory[-memory.ctypes.data % 64 :][: 6 * dtype.itemsize].view(dtype).reshape(2, 3)
    array[...] = np.arange(6).reshape(2, 3)
    return array


def test_a_tensor_shares_an_arrays_memory_but_not_its_shape():
    array = np.zeros((2, 3))
    t = plait.tensor(array)
    array[0, 1] = 5
    array.shape = (6,)
    t.numpy().shape = (3, 2)
    np.asarray(t)[1, 2] = 7
    assert (t.shape, t.dtype, t.device, t.ndim, t.size, t.nbytes, len(t)) == (
        (2, 3),
        "f8",
        "cpu",
        2,
        6,
        48,
        2,
    )
    assert t.tolist() == [[0, 5, 0], [0, 0, 7]] == array.reshape(2, 3).tolist()
    assert not np.shares_memory(np.array(t), array)
    assert plait.tensor(t) is t


def test_it_has_nothing_of_a_promise():
    t = plait.tensor(A)
    assert [name for name in ("result", "done", "__await__", "stream", "wait") if hasattr(t, name)] == []
    assert not isinstance(t, plait.TensorAsync)


@each_dtype
def test_pytorch_both_ways(dtype):
    array = aligned(dtype)
    theirs = torch.from_dlpack(plait.tensor(array.T))
    assert (theirs.data_ptr(), str(theirs.dtype)) == (array.ctypes.data, f"torch.{dtype}")
    assert theirs.tolist() == array.T.tolist()
    back = plait.tensor(theirs)
    assert address(back) == array.ctypes.data
    same(back.numpy(), array.T)


@pytest.mark.parametrize("dtype", JAX_DTYPES, ids=str)
def test_jax_both_ways(dtype):
    array = aligned(dtype)
    theirs = jnp.from_dlpack(plait.tensor(array))
    assert theirs.unsafe_buffer_pointer() == array.ctypes.data
    same(np.asarray(theirs), array)
    own = jnp.arange(6).astype(dtype)
    ours = plait.tensor(own)
    assert address(ours) == own.unsafe_buffer_pointer()
    same(ours.numpy(), own)
    with pytest.raises(ValueError, match="read-only"):
        ours[0] = 1


def test_numpy_through_dlpack():
    array = np.arange(6.0)
    view = np.from_dlpack(plait.tensor(array))
    assert view.flags.writeable and np.shares_memory(view, array)
    assert not np.from_dlpack(plait.tensor(A)).flags.writeable
    assert not np.shares_memory(np.from_dlpack(plait.tensor(array), copy=True), array)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_launchs_result_goes_to_either_library_without_a_copy(stream, dtype):  # noqa: F811
    t = (stream.put(np.ones(1 << 14, dtype)) + stream.put(np.ones((), dtype))).result()
    assert torch.from_dlpack(t).data_ptr() == jnp.from_dlpack(t).unsafe_buffer_pointer() == address(t)
    assert float(jnp.from_dlpack(t)[5]) == 2


@pytest.mark.parametrize("pool", [True, False], ids=["pool", "nothing compiled yet"])
def test_small_results_too_go_to_jax_without_a_copy(stream, monkeypatch, pool):  # noqa: F811
    @plait.kernel("(n)->(n)")
    def keep(x, y):
        pl.store(y, (0,), pl.load(x, (0,), (8,)))

    with plait.Fusion() as fusion:
        fusion.output(fusion.input((None,), "float32") + 0)
    program, made = plait.Schedule(fusion).compile(), []
    if not pool:
        monkeypatch.setattr("plait.runtime.memory._pooled", None)
    for size in range(1, 9):
        x = stream.put(np.arange(size, dtype=np.float32))
        calls = (abs, keep, program)
        made += [x.result(), *[call(x).result() for call in calls], *[call(x.result()) for call in calls]]
    for t in made:
        assert jnp.from_dlpack(t).unsafe_buffer_pointer() == address(t)
        same(t.numpy(), np.arange(t.size, dtype=np.float32))


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
@pytest.mark.parametrize("take", [torch.from_dlpack, lambda t: t.__dlpack__(), plait.tensor])
def test_memory_lives_as_long_as_its_last_holder(dtype, take):
    array = np.ones(8, dtype)
    array.flags.writeable = False
    owner, holder = weakref.ref(array), take(plait.tensor(array))
    del array
    gc.collect()
    assert owner() is not None
    del holder
    assert owner() is None


def test_negative_strides_are_exported_as_a_copy():
    t = plait.tensor(np.arange(4.0)[::-1])
    assert torch.from_dlpack(t).tolist() == [3, 2, 1, 0]
    with pytest.raises(BufferError, match="negative strides"):
        t.__dlpack__(copy=False)


def test_pending_negation_in_pytorch_is_not_lost():
    assert plait.tensor(torch.tensor([1 + 2j]).conj().imag).tolist() == [-2]


@pytest.mark.parametrize(
    "data",
    [
        np.arange(4, dtype=">f4"),
        np.frombuffer(bytes(1) + np.arange(4.0).tobytes(), offset=1),
        [0, 1, 2, 3],
        range(4),
        memoryview(bytes(range(4))),
    ],
)
def test_other_data(data):
    assert (plait.tensor(data) * 2).tolist() == [0, 2, 4, 6]


@pytest.mark.parametrize(
    "data",
    ["text", None, np.array(["a"]), np.ma.array([1.0], mask=[1]), torch.ones(2, dtype=torch.float8_e5m2)],
)
def test_what_is_not_numbers_is_refused(data):
    with pytest.raises(TypeError, match="Tensor"):
        plait.tensor(data)


def test_constructors_point_to_the_right_call():
    with pytest.raises(TypeError, match=r"plait\.tensor"):
        plait.Tensor(A)
    with pytest.raises(TypeError, match=r"stream\.put"):
        plait.TensorAsync(A)


class OnGpu:
    def __dlpack_device__(self):
        return 2, 1

    def __dlpack__(self, **options):
        raise AssertionError("its memory must not be asked for")


def test_devices(stream):  # noqa: F811
    assert plait.tensor(A, device=torch.device("cpu")).device == "cpu"
    for make in (lambda: plait.tensor(A, "tpu"), lambda: plait.Stream("tpu")):
        with pytest.raises(plait.DeviceError, match=r"no device 'tpu'\n.*test_tensor.py.*\nThe devices are"):
            make()
    x, t = stream.put(A), plait.tensor(A)
    add = plait.fuse(lambda a, b: a + b)
    op = plait.op(lambda a, b: a + b, out=lambda a, b: a)
    for foreign, name in ((OnGpu(), "cuda:1"), (torch.empty(4, 16, device="meta"), "meta")):
        for use in (*[plait.tensor] * (name == "meta"), stream.put, lambda f: op(x, f), lambda f: op(t, f)):
            with pytest.raises(plait.DeviceError, match=f"on '{name}' cannot be used on 'cpu'"):
                use(foreign)
        for ours in (x, t):
            for call in (add, lambda a, b: add(b, a), np.add, lambda a, b: a + b):
                with pytest.raises(plait.DeviceError, match=f"on '{name}'"):
                    call(ours, foreign)
    assert stream.launches == 0


def test_scalars_and_text():
    t = plait.tensor(np.arange(3))
    assert (float(t[2]), int(t.sum()), bool(t[0]), [7, 8][t[1]], t[1].item()) == (2, 3, False, 8, 1)
    assert f"{t.mean():.2f}" == "1.00"
    assert 2 in t and 3 not in t
    assert repr(t) == "tensor([0, 1, 2], shape=(3,), dtype=int64, device='cpu')"
    assert (t == None) is False  # noqa: E711
    assert round(t.mean() / 3, 2) == 0.33
    with pytest.raises(TypeError):
        t + "a"
    with pytest.raises(TypeError, match="requires grad"):
        t + torch.ones(3, requires_grad=True)


def test_writes_reach_the_shared_memory():
    array = np.zeros(4)
    t = alias = plait.tensor(array)
    t[1:3] = plait.tensor([1.0, 2.0])
    t += 1
    t[t > 2] = 9
    assert np.multiply(t, 2, out=t) is t is alias
    assert array.tolist() == [2, 4, 18, 2]
    host = before = np.ones(4)
    host += t
    assert host is before and host.tolist() == [3, 5, 19, 3]


def test_copies_and_pickles_are_independent():
    t = plait.tensor(np.ones(3, ml_dtypes.bfloat16))
    for made in (copy.copy(t), copy.deepcopy(t), pickle.loads(pickle.dumps(t))):
        assert type(made) is plait.Tensor and address(made) != address(t)
        same(made.numpy(), t.numpy())


def test_what_has_no_fused_form_runs_in_numpy_without_a_warning():
    t = plait.tensor(A)
    for function in (np.median, np.unique, np.fft.rfft, np.add.accumulate, lambda x: x[[2, 0]], np.sort):
        result = function(t)
        assert type(result) is plait.Tensor
        same(result.numpy(), function(A))
    assert np.allclose(t, A) is True
    same((plait.tensor([1j]) * 2).numpy(), [2j])


def test_fused_functions_give_what_they_are_given():
    t, expected = plait.tensor(A), softmax(A)
    for target in ("cpu", "eager"):
        result = softmax.on(target)(t)
        assert type(result) is plait.Tensor
        np.testing.assert_allclose(result, expected, rtol=1e-6)
    assert type(softmax(A)) is np.ndarray
    both = plait.fuse(lambda d, b: {"sum": (d["a"] + b).sum(), "view": d["a"].T, "b": b, "n": 3}, strict=True)
    for target, b in itertools.product(("cpu", "eager"), (A, torch.ones(4, 16), jnp.ones((4, 16)))):
        result = both.on(target)({"a": t}, b)
        assert [type(item) for item in result.values()] == [plait.Tensor] * 3 + [int]
        assert address(result["view"]) == address(t)


def test_a_captured_tensor_is_a_hidden_input():
    w = plait.tensor(np.ones(3))
    scale = plait.fuse(lambda x: x * w, strict=True)
    assert scale(plait.tensor([1.0, 2.0, 3.0])).tolist() == [1, 2, 3]
    w[0] = 5
    same(scale(np.ones(3)), [5.0, 1, 1])
    w = plait.tensor(np.zeros((2, 3)))
    assert scale(np.ones(3)).shape == (2, 3)


def test_a_fallback_keeps_the_types():
    @plait.fuse
    def shrink(x):
        return x / x.max() if x.max() > 1 else x

    with pytest.warns(plait.FallbackWarning):
        result = shrink(plait.tensor([1.0, 4.0]))
    assert type(result) is plait.Tensor and result.tolist() == [0.25, 1]
