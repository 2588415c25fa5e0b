"""PyTorch and CuPy with arrays in the stand-in's memory, as far as the tests use them.

PyTorch is the real one, for the CPU, and takes a tensor for a CUDA one by its address.
"""

import contextlib
import ctypes
import sys
import threading
import types
import weakref

import ml_dtypes
import numpy as np
import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor

from fake_cuda.machine import join

_pointer = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_TENSOR, _DEVICE, _NDIM, _CODE, _STRIDES = 32, 8, 16, 20, 32  # offsets, after dlpack.h
_CPU, _CUDA = 1, 2


def _field(capsule, offset, kind):
    return kind.from_address(_pointer(capsule, b"dltensor_versioned") + _TENSOR + offset)


def _taken(producer, stream):
    """Its capsule, as if of host memory."""
    capsule = producer.__dlpack__(stream=stream or 1, max_version=(1, 0))
    device = _field(capsule, _DEVICE, ctypes.c_int32 * 2)
    assert tuple(device) == producer.__dlpack_device__() and device[0] == _CUDA
    device[:] = _CPU, 0
    return capsule


class _Library:
    def __init__(self, driver):
        self.driver, self.machine, self._thread = driver, driver.machine, threading.local()

    @property
    def current(self):
        """By device, where it is not the default."""
        return vars(self._thread).setdefault("streams", {})

    def stream(self, device):
        return self.current[device].inner if device in self.current else self.machine.legacy[device]

    def handle(self, device):
        return self.stream(device).handle if device in self.current else 0

    @contextlib.contextmanager
    def using(self, stream):
        before = dict(self.current)
        self.current[stream.inner.device] = stream
        try:
            yield stream
        finally:
            self._thread.streams = before

    def allocate(self, size, device):
        """It is given back in the order of the stream that is current now, as both libraries do it."""
        with self.driver.lock:
            allocation = self.machine.allocate(max(size, 16), self.stream(device), is_pooled=False)
        memory = np.frombuffer((ctypes.c_ubyte * allocation.size).from_address(allocation.start), np.uint8)
        weakref.finalize(memory, self._free, allocation).atexit = False
        return memory

    def _free(self, allocation):
        with self.driver.lock:
            self.machine.free(allocation, allocation.stream)

    def access(self, address, is_write):
        with self.driver.lock:
            if (allocation := self.machine.find(address)) is not None:
                stream = self.stream(allocation.stream.device)
                self.machine.run("a library's operation", stream, [allocation], [allocation] * is_write)
                if not is_write:
                    self.machine.wait_on_host(stream.clock)


def install(driver):
    _patch_torch(_Library(driver))
    sys.modules["cupy"] = _make_cupy(_Library(driver))


def _patch_torch(library):
    machine, base = library.machine, torch._C.TensorBase
    real_empty_strided, real_from_dlpack = torch.empty_strided, torch.from_dlpack
    real_dlpack_device = torch.Tensor.__dlpack_device__

    def allocation_of(tensor):
        if isinstance(tensor, FakeTensor | FunctionalTensor) or torch._is_functional_tensor(tensor):
            return None  # torch.compile's, without memory
        is_plain = base.is_cpu.__get__(tensor) and tensor.layout is torch.strided and not tensor.is_nested
        return machine.find(tensor.untyped_storage().data_ptr()) if is_plain else None

    class Stream:
        def __init__(self, device=0):
            self.inner = machine.new_stream(device)
            self.cuda_stream = self.inner.handle

        def wait_stream(self, other):
            join(self.inner.clock, machine.record(other.inner))

    def empty_strided(shape, strides, *, dtype=None, device="cpu", **options):
        if (device := torch.device(device)).type != "cuda" or torch._guards.active_fake_mode():
            return real_empty_strided(shape, strides, dtype=dtype, device=device, **options)
        size = (
            1 + sum(max(n - 1, 0) * step for n, step in zip(shape, strides, strict=True))
        ) * dtype.itemsize
        if size > library.driver.capacity:
            raise torch.OutOfMemoryError("CUDA out of memory")
        memory = torch.from_numpy(library.allocate(size, device.index or 0))
        return memory.view(dtype).as_strided(shape, strides).data  # which Dynamo does not take for a view

    def copy_(tensor, source):
        library.access(tensor.untyped_storage().data_ptr(), is_write=True)
        return base.copy_(tensor, source)

    def cuda(tensor, device=0):
        strides = torch.empty_like(tensor).stride()
        return empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=f"cuda:{device}").copy_(tensor)

    def cpu(tensor):
        library.access(tensor.untyped_storage().data_ptr(), is_write=False)
        return tensor.clone() if tensor.is_cuda else tensor

    def numpy(tensor, force=False):
        if tensor.is_cuda:
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        return base.numpy(tensor, force=force)

    def device_of(tensor):
        return (
            torch.device("cuda", tensor.get_device())
            if allocation_of(tensor)
            else base.device.__get__(tensor)
        )

    def from_dlpack(producer):
        kind, device = producer.__dlpack_device__()
        return real_from_dlpack(_taken(producer, library.handle(device)) if kind == _CUDA else producer)

    torch.Tensor.is_cuda = property(lambda x: base.is_cuda.__get__(x) or allocation_of(x) is not None)
    torch.Tensor.is_cpu = property(lambda tensor: base.is_cpu.__get__(tensor) and not tensor.is_cuda)
    torch.Tensor.device = property(device_of)
    torch.Tensor.get_device = lambda tensor: allocation_of(tensor).stream.device if tensor.is_cuda else -1
    torch.Tensor.record_stream = lambda tensor, stream: allocation_of(tensor).recorded.append(stream.inner)
    torch.Tensor.__dlpack_device__ = lambda t: (_CUDA, t.get_device()) if t.is_cuda else real_dlpack_device(t)
    torch.Tensor.copy_, torch.Tensor.cuda, torch.Tensor.cpu, torch.Tensor.numpy = copy_, cuda, cpu, numpy
    torch.empty_strided, torch.from_dlpack = empty_strided, from_dlpack
    torch._C._cuda_getCurrentRawStream = library.handle
    torch.cuda.Stream, torch.cuda.stream = Stream, library.using
    torch.cuda.current_stream = lambda device=0: types.SimpleNamespace(inner=library.stream(device))
    torch.cuda.is_initialized = lambda: True
    torch.cuda.synchronize = lambda: machine.wait_on_host(machine.everything(0))


def _make_cupy(library):
    machine = library.machine

    class ndarray:
        def __init__(self, view):
            self._view, self.shape, self.dtype, self.strides = view, view.shape, view.dtype, view.strides
            self.device = types.SimpleNamespace(id=0)

        def __getitem__(self, key):
            return ndarray(self._view[key])

        @property
        def T(self):
            return ndarray(self._view.T)

        def set(self, array):
            library.access(self._view.ctypes.data, is_write=True)
            self._view[...] = array

        def get(self):
            library.access(self._view.ctypes.data, is_write=False)
            return self._view.copy()

        def __dlpack_device__(self):
            return _CUDA, 0

        def __dlpack__(self, *, stream=None, max_version=None):
            if stream != -1:
                join(machine.stream(stream or 1, 0).clock, machine.record(library.stream(0)))
            is_bfloat = self.dtype == ml_dtypes.bfloat16
            capsule = self._view.view(np.uint16 if is_bfloat else self.dtype).__dlpack__(
                max_version=max_version
            )
            _field(capsule, _DEVICE, ctypes.c_int32).value = _CUDA
            if is_bfloat:
                _field(capsule, _CODE, ctypes.c_uint8).value = 4
            if strides := _field(capsule, _STRIDES, ctypes.POINTER(ctypes.c_uint64)):
                for axis, step in enumerate(self.strides):  # CuPy 14 divides them as unsigned numbers
                    strides[axis] = step % 2**64 // self.dtype.itemsize
            return capsule

    class Stream:
        def __init__(self, non_blocking):
            self.inner = machine.new_stream(0)
            self.ptr = self.inner.handle
            weakref.finalize(self, machine.destroy, self.inner).atexit = False

        def __enter__(self):
            self._before, library.current[0] = dict(library.current), self

        def __exit__(self, *error):
            library.current.clear()
            library.current.update(vars(self).pop("_before"))

    def asarray(array):
        made = ndarray(np.ndarray(array.shape, array.dtype, library.allocate(array.nbytes, 0)))
        made.set(array)
        return made

    def from_dlpack(producer):
        capsule = _taken(producer, library.handle(0))
        if is_bfloat := (code := _field(capsule, _CODE, ctypes.c_uint8)).value == 4:
            code.value = 1
        view = np.from_dlpack(type("Taken", (), {"__dlpack__": lambda self, **options: capsule})())
        return ndarray(view.view(ml_dtypes.bfloat16) if is_bfloat else view)

    cupy = types.ModuleType("cupy")
    cupy.ndarray, cupy.asarray, cupy.from_dlpack = ndarray, asarray, from_dlpack
    cupy.cuda = types.SimpleNamespace(
        Stream=Stream,
        get_current_stream=lambda device_id: library.current.get(device_id, types.SimpleNamespace(ptr=0)),
    )
    return cupy
