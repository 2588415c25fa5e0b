"""The libraries whose arrays may be on a GPU, behind one interface."""

import contextlib
import functools

import ml_dtypes
import numpy as np
import pytest

import plait


@functools.cache
def why_no_gpu():
    try:
        plait.tensor(0, "cuda")
    except plait.DeviceError as error:
        return error.problem
    return None


class Torch:
    def __init__(self):
        self.module = torch = pytest.importorskip("torch")
        try:
            torch.zeros(1).cuda()
        except (AssertionError, RuntimeError):
            pytest.skip("PyTorch has no CUDA")
        self.kind = torch.Tensor

    def _host(self, array):
        if array.dtype == ml_dtypes.bfloat16:
            return self.module.from_numpy(array.view(np.int16).copy()).view(self.module.bfloat16)
        return self.module.from_numpy(array.copy())

    def put(self, array):
        return self._host(array).cuda()

    def get(self, array):
        assert isinstance(array, self.kind) and array.is_cuda
        host = array.detach().cpu()
        if host.dtype is self.module.bfloat16:
            return host.view(self.module.int16).numpy().view(ml_dtypes.bfloat16)
        return host.numpy()

    def write(self, array, values):
        array.copy_(self._host(values))

    def new_stream(self):
        return self.module.cuda.stream(self.module.cuda.Stream())


class CuPy:
    def __init__(self):
        self.module = pytest.importorskip("cupy")
        self.kind = self.module.ndarray

    def put(self, array):
        return self.module.asarray(array)

    def get(self, array):
        assert isinstance(array, self.kind)
        return array.get()

    def write(self, array, values):
        array.set(values)

    def new_stream(self):
        return self.module.cuda.Stream(non_blocking=True)


class Plait:
    kind = plait.Tensor

    def put(self, array):
        return plait.tensor(array, "cuda")

    def get(self, array):
        assert type(array) is plait.Tensor and array.device.startswith("cuda:")
        return array.numpy()

    def write(self, array, values):
        array[...] = values

    def new_stream(self):
        return contextlib.nullcontext()


@pytest.fixture(params=[Torch, CuPy, Plait], ids=["torch", "cupy", "plait"])
def lib(request, monkeypatch):
    monkeypatch.delenv("PLAIT_TARGET", raising=False)
    return request.param()


@pytest.fixture(params=[Torch, CuPy], ids=["torch", "cupy"])
def foreign(request, monkeypatch):
    monkeypatch.delenv("PLAIT_TARGET", raising=False)
    return request.param()


def normal(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def softmax(x):
    e = np.exp(x - x.max(axis=-1, keepdims=True))
    return e / e.sum(axis=-1, keepdims=True)
