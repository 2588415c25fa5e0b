"""Runs loop IR on a back end alone. The CPU's is called by ctypes, with a serial stand-in for the pool."""

import ctypes
from dataclasses import replace

import numpy as np
from targets import COMPILED

from plait.base.sizes import Symbol, cdiv
from plait.cpu import jit
from plait.cpu.codegen import EXPORTS, emit
from plait.cpu.target import host_target
from plait.cuda.backend import prepare
from plait.cuda.codegen import emit as emit_cuda
from plait.cuda.ir import ThreadProgram, block_symbol, thread_symbol
from plait.loops.expr import Buffer, holds, index, load
from plait.loops.ir import For, Kernel, Store
from plait.loops.substitute import substitute
from plait.runtime.device_code import DeviceCode
from plait.runtime.launch import runner_on
from plait.runtime.plan import Allocation, Launch, Plan
from plait.runtime.targets import named_target

_I64, _PTR = ctypes.c_int64, ctypes.c_void_p
_TASK = ctypes.CFUNCTYPE(None, _PTR, _I64, _I64, _I64)
_RUN = ctypes.CFUNCTYPE(None, _PTR, _TASK, _PTR, _I64, _I64)
_FENCE = 256
_THREADS = 64


class _Team(ctypes.Structure):
    _fields_ = (("run", _RUN), ("workers", _I64))


class CompiledKernel:
    """Call it with one array for each buffer. `launches` has each block loop's last (count, cost)."""

    def __init__(self, kernel, target=None):
        target = target or host_target()
        self.kernel, self.launches = kernel, []
        self.loaded = jit.load(jit.compile_object(emit(kernel, target), target), EXPORTS)

    def workspace_bytes(self, sizes=(), workers=1):
        function = ctypes.CFUNCTYPE(_I64, _PTR, _I64)(self.loaded.address("workspace_bytes"))
        return function((_I64 * len(sizes))(*sizes), workers)

    def __call__(self, *arrays, sizes=(), workers=3):
        """`sizes` is a sequence in the kernel's order, or a mapping from its symbols."""
        if hasattr(sizes, "keys"):
            sizes = [sizes[symbol] for symbol in self.kernel.sizes]
        assert [array.dtype for array in arrays] == [buffer.dtype for buffer in self.kernel.buffers]
        assert len(sizes) == len(self.kernel.sizes)
        self.launches = []

        def run(team, task, context, count, cost):
            self.launches.append((count, cost))
            for worker in reversed(range(workers if count > 0 else 0)):
                task(context, count * worker // workers, count * (worker + 1) // workers, worker)

        needed = self.workspace_bytes(sizes, workers)
        memory = np.full(needed + 2 * _FENCE + 64, 0xA5, np.uint8)
        start = _FENCE + -memory.ctypes.data % 64
        team = _Team(_RUN(run), workers)
        ctypes.CFUNCTYPE(None, _PTR, _PTR, _PTR, _PTR)(self.loaded.address("kernel"))(
            (_PTR * len(arrays))(*[array.ctypes.data for array in arrays]),
            (_I64 * len(sizes))(*sizes),
            memory.ctypes.data + start,
            ctypes.addressof(team),
        )
        assert (memory[:start] == 0xA5).all() and (memory[start + needed :] == 0xA5).all(), (
            "workspace overrun"
        )


def run_kernel(kernel, *arrays, sizes=(), workers=3, target=None):
    """Compiles and runs `kernel`, which writes to the arrays that stand for its outputs."""
    CompiledKernel(kernel, target)(*arrays, sizes=sizes, workers=workers)


def elementwise_kernel(build, dtypes, lanes):
    """The kernel that maps `build` over `n` elements. `build` gives an expression or a sequence of them."""
    n, i = Symbol("n"), Symbol("i")
    inputs = [Buffer(f"in{k}", np.dtype(dtype), "input") for k, dtype in enumerate(dtypes)]
    at = index(i.size * lanes, 1, lanes)
    mask = holds(n.size - 1 - i.size * lanes, -1, lanes) if lanes > 1 else None
    results = build(*[load(buffer, at, mask) for buffer in inputs])
    results = results if isinstance(results, list | tuple) else [results]
    outputs = [Buffer(f"out{k}", result.dtype, "output") for k, result in enumerate(results)]
    stores = tuple(Store(buffer, at, result, mask) for buffer, result in zip(outputs, results, strict=True))
    return Kernel((*inputs, *outputs), (n,), (For(i, (n.size + lanes - 1) // lanes, "serial", stores),))


def _on_a_gpu(kernel, lanes):
    """The function of an `elementwise_kernel`, with a thread for each iteration."""
    gpu, (n,), (loop,) = named_target(COMPILED), kernel.sizes, kernel.body
    blocks = cdiv(n.size, _THREADS * lanes)
    body = substitute(
        loop.body, {loop.var: block_symbol(blocks).size * _THREADS + thread_symbol(_THREADS).size}
    )
    code = DeviceCode(
        emit_cuda(prepare(ThreadProgram(replace(kernel, body=body), _THREADS, blocks, True), gpu)), gpu
    )
    results = tuple(Allocation((n.size,), b.dtype, (0,)) for b in kernel.buffers if b.memory == "output")
    slots = tuple(range(len(kernel.buffers)))
    plan = Plan(len(slots) - len(results), results, (Launch(code, slots, (n.size,)),), slots[-len(results) :])

    def call(*arrays):
        arrays = [np.array(array, order="C") for array in np.broadcast_arrays(*arrays)]
        run = runner_on(gpu, plan, {n: arrays[0].size}, True, ())
        outputs = [output.reshape(arrays[0].shape) for output in run(*map(np.ravel, arrays))]
        return outputs[0] if len(outputs) == 1 else outputs

    return call


def compile_elementwise(build, *dtypes, lanes=None, target=None):
    """A function from arrays, which it broadcasts, to `build` of their elements: an array or several."""
    if COMPILED != "cpu" and target is None:
        return _on_a_gpu(elementwise_kernel(build, dtypes, 2), 2)
    target = target or host_target()
    lanes = lanes or target.vector_bytes // max(np.dtype(dtype).itemsize for dtype in dtypes)
    compiled = CompiledKernel(elementwise_kernel(build, dtypes, lanes), target)

    def call(*arrays):
        arrays = [np.array(array, order="C") for array in np.broadcast_arrays(*arrays)]
        outputs = [
            np.empty(arrays[0].shape, buffer.dtype) for buffer in compiled.kernel.buffers[len(arrays) :]
        ]
        compiled(*arrays, *outputs, sizes=[arrays[0].size])
        return outputs[0] if len(outputs) == 1 else outputs

    return call


def run_elementwise(build, *arrays, lanes=None, target=None):
    """`build` applied to every element. By default with as many lanes as fill one register."""
    arrays = [np.asarray(array) for array in arrays]
    return compile_elementwise(build, *[array.dtype for array in arrays], lanes=lanes, target=target)(*arrays)
