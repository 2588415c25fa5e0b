"""The driver's C interface, after cuda.h. A method's annotations are its parameters' C types."""

import ctypes
import itertools
import re
import subprocess
import tempfile
import threading
import time
import traceback
import zlib
from ctypes import POINTER, c_char_p, c_float, c_int, c_size_t, c_ubyte, c_uint
from dataclasses import replace
from pathlib import Path

import numpy as np
from cuda.bindings.driver import CUdevice_attribute, CUfunction_attribute, CUmemPoolProps, CUresult

from fake_cuda.machine import Machine, join
from plait import emulator
from plait.base.errors import PlaitError
from plait.cuda.target import SM80, SM90
from plait.driver import nvrtc

Word, Out, OutInt = c_size_t, POINTER(c_size_t), POINTER(c_int)
GPUS = [("Fake H100", SM90), ("Fake A100", SM80), ("Fake T4", replace(SM80, arch=75))]
TOTAL_BYTES = 16 << 30
_CONTEXT, _POOL = 0x100, 0x200  # plus the device's number
_PARAMETERS = re.compile(r'extern "C" __global__.*?\bkernel\((.*?)\)\s*\{', re.DOTALL)
_WITHOUT_CONTEXT = re.compile(r"cu(Init|Driver|Device|GetError|Ctx(Push|Pop|Get)Current)")
_SPOILS_A_CAPTURE = ("cuCtxRecordEvent", "cuCtxSynchronize", "cuMemFreeAsync")


class StatusError(Exception):
    """A status that the driver returns."""


class Function:
    def __init__(self, device, source, unmet, binary):
        self.device, self.source, self.unmet, self.registers = device, source, unmet, binary.registers
        self.is_pointer = ["*" in each for each in _PARAMETERS.search(source)[1].split(",")]
        self.most_shared = 48 << 10


class Driver:
    """`calls` has each call's name and arguments. `failing(name)` may give a status for a call to return."""

    def __init__(self):
        self.machine, self.lock = Machine(len(GPUS)), threading.RLock()
        self.version, self.capacity = 13000, TOTAL_BYTES
        self.calls, self.failing = [], lambda name: None
        self.running = threading.Event()  # while it is clear, no event completes
        self.running.set()
        self.registers = None  # to stand for every kernel's
        self.capturing = set()  # streams whose work would go into a CUDA graph
        self.events, self._functions, self._binaries, self._callbacks = {}, {}, {}, {}
        self._handles, self._thread = itertools.count(1 << 20, 8), threading.local()

    def install(self):
        with tempfile.TemporaryDirectory() as folder:
            path, source = f"{folder}/libcuda.so.1", Path(__file__).with_name("libcuda.c")
            command = ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", path, source]
            subprocess.run(command, check=True)
            library = ctypes.CDLL(path)
        self._resolver = ctypes.CFUNCTYPE(ctypes.c_void_p, c_char_p, c_int)(self._resolve)
        library.set_resolver(self._resolver)
        build = nvrtc.build

        def noting_build(source, arch, unmet=0):
            binary = build(source, arch, unmet)
            self._binaries[binary.cubin] = arch, source, unmet, binary
            return binary

        nvrtc.build = noting_build

    def _resolve(self, name, version):
        name = name.decode()
        has_other_parameters = name in ("cuCtxGetDevice", "cuCtxSynchronize") and version >= 13000
        if has_other_parameters or (method := getattr(self, name, None)) is None:
            return None
        if name not in self._callbacks:
            kind = ctypes.CFUNCTYPE(c_int, *method.__annotations__.values())
            self._callbacks[name] = kind(lambda *args: self._call(name, method, args))
        return ctypes.cast(self._callbacks[name], ctypes.c_void_p).value

    def _call(self, name, method, args):
        if name == "cuEventSynchronize":
            self.running.wait(60)
        with self.lock:
            self.calls.append((name, *args))
            try:
                if status := self.failing(name):
                    raise StatusError(status)
                if not self.contexts and not _WITHOUT_CONTEXT.match(name):
                    raise StatusError("INVALID_CONTEXT")
                if self.capturing and name in _SPOILS_A_CAPTURE:
                    raise StatusError("STREAM_CAPTURE_UNSUPPORTED")
                method(*args)
            except StatusError as error:
                return int(getattr(CUresult, f"CUDA_ERROR_{error}"))
            except Exception:  # such as a handle that was destroyed, on which the real one might crash
                self.machine.violations.append(f"{name}: {traceback.format_exc()}")
                return int(CUresult.CUDA_ERROR_UNKNOWN)
        return 0

    @property
    def contexts(self):
        return vars(self._thread).setdefault("contexts", [])

    @property
    def device(self):
        return self.contexts[-1] - _CONTEXT

    def _stream(self, handle):
        if (stream := self.machine.stream(handle, self.device)).device != self.device:
            raise StatusError("INVALID_HANDLE")
        return stream

    def _memory(self, address, size):
        if (found := self.machine.find(address, size)) is None:
            raise StatusError("INVALID_VALUE")
        return found

    def cuInit(self, flags: c_uint):
        assert flags == 0

    def cuDriverGetVersion(self, out: OutInt):
        out[0] = self.version

    def cuGetErrorName(self, status: c_int, out: POINTER(c_char_p)):
        out[0] = b"an error"

    cuGetErrorString = cuGetErrorName

    def cuDeviceGetCount(self, out: OutInt):
        out[0] = len(GPUS)

    def cuDeviceGet(self, out: OutInt, ordinal: c_int):
        if not 0 <= ordinal < len(GPUS):
            raise StatusError("INVALID_DEVICE")
        out[0] = ordinal

    def cuDeviceGetName(self, out: Word, length: c_int, device: c_int):
        name = GPUS[device][0].encode() + b"\0"
        ctypes.memmove(out, name, len(name))

    def cuDeviceTotalMem(self, out: Out, device: c_int):
        out[0] = TOTAL_BYTES

    def cuDeviceGetAttribute(self, out: OutInt, attribute: c_int, device: c_int):
        gpu = GPUS[device][1]
        out[0] = {
            "COMPUTE_CAPABILITY_MAJOR": gpu.arch // 10,
            "COMPUTE_CAPABILITY_MINOR": gpu.arch % 10,
            "MULTIPROCESSOR_COUNT": gpu.processors,
            "MAX_THREADS_PER_MULTIPROCESSOR": gpu.threads_per_processor,
            "MAX_BLOCKS_PER_MULTIPROCESSOR": gpu.blocks_per_processor,
            "MAX_REGISTERS_PER_MULTIPROCESSOR": gpu.registers_per_processor,
            "MAX_SHARED_MEMORY_PER_MULTIPROCESSOR": gpu.shared_per_processor,
            "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": gpu.shared_per_block,
            "L2_CACHE_SIZE": gpu.l2_bytes >> 6,  # which tuning overwrites at each trial
            "MEMORY_POOLS_SUPPORTED": 1,
        }[CUdevice_attribute(attribute).name.removeprefix("CU_DEVICE_ATTRIBUTE_")]

    def cuDevicePrimaryCtxRetain(self, out: Out, device: c_int):
        out[0] = _CONTEXT + device

    def cuCtxPushCurrent(self, context: Word):
        assert 0 <= context - _CONTEXT < len(GPUS)
        self.contexts.append(context)

    def cuCtxPopCurrent(self, out: Out):
        out[0] = self.contexts.pop()

    def cuCtxGetCurrent(self, out: Out):
        out[0] = self.contexts[-1] if self.contexts else 0

    def cuCtxGetDevice(self, out: OutInt):
        out[0] = self.device

    def cuCtxSynchronize(self):
        self.machine.wait_on_host(self.machine.everything(self.device))

    def cuCtxRecordEvent(self, context: Word, event: Word):
        assert self.events[event]["device"] == context - _CONTEXT
        self.events[event]["clock"] = self.machine.everything(context - _CONTEXT)

    def cuStreamCreate(self, out: Out, flags: c_uint):
        assert flags == 1, "only streams that are not ordered with the legacy one are modelled"
        out[0] = self.machine.new_stream(self.device).handle

    def cuStreamDestroy(self, stream: Word):
        self.machine.destroy(self._stream(stream))

    def cuStreamSynchronize(self, stream: Word):
        self.machine.wait_on_host(self._stream(stream).clock)

    def cuStreamIsCapturing(self, stream: Word, out: OutInt):
        out[0] = self._stream(stream).handle in self.capturing

    def cuStreamWaitEvent(self, stream: Word, event: Word, flags: c_uint):
        join(self._stream(stream).clock, self.events[event]["clock"])

    def cuEventCreate(self, out: Out, flags: c_uint):
        out[0] = handle = next(self._handles)
        self.events[handle] = {"device": self.device, "is_timed": not flags & 2}

    def cuEventDestroy(self, event: Word):
        del self.events[event]

    def cuEventRecord(self, event: Word, stream: Word):
        if self.events[event]["device"] != self._stream(stream).device:
            raise StatusError("INVALID_HANDLE")
        self.events[event] |= {"clock": self.machine.record(self._stream(stream)), "time": time.monotonic()}

    def cuEventSynchronize(self, event: Word):
        self.machine.wait_on_host(self.events[event]["clock"])

    def cuEventElapsedTime(self, out: POINTER(c_float), start: Word, end: Word):
        both = self.events[start], self.events[end]
        if not all(event["is_timed"] for event in both):
            raise StatusError("INVALID_HANDLE")
        if any(self.machine.host.get(s, 0) < tick for event in both for s, tick in event["clock"].items()):
            raise StatusError("NOT_READY")
        out[0] = (both[1]["time"] - both[0]["time"]) * 1e3

    def cuMemPoolCreate(self, out: Out, address: Word):
        properties = CUmemPoolProps(_ptr=address)
        assert (int(properties.allocType), int(properties.location.type)) == (1, 1)
        out[0] = _POOL + properties.location.id

    def cuMemPoolSetAttribute(self, pool: Word, attribute: c_int, value: Out):
        assert attribute == 4 and 0 < value[0] < TOTAL_BYTES, "the release threshold"

    def cuMemPoolTrimTo(self, pool: Word, size: Word):
        assert pool - _POOL == self.device

    def cuMemAllocFromPoolAsync(self, out: Out, size: Word, pool: Word, stream: Word):
        assert size and pool - _POOL == self.device
        if size + self.machine.pooled_bytes() > self.capacity:
            raise StatusError("OUT_OF_MEMORY")
        out[0] = self.machine.allocate(size, self._stream(stream), is_pooled=True).start

    def cuMemFreeAsync(self, address: Word, stream: Word):
        allocation = self._memory(address, 0)
        assert allocation.start == address and allocation.is_pooled
        self.machine.free(allocation, self._stream(stream))

    def cuMemcpyHtoDAsync(self, to: Word, source: Word, size: Word, stream: Word):
        assert self.machine.find(source) is None
        self.machine.run("an upload", self._stream(stream), writes=[self._memory(to, size)])
        ctypes.memmove(to, source, size)

    def cuMemcpyDtoHAsync(self, to: Word, source: Word, size: Word, stream: Word):
        self.machine.run("a download", queue := self._stream(stream), reads=[self._memory(source, size)])
        queue.deliveries.append((queue.clock[queue.handle], to, ctypes.string_at(source, size)))

    def cuMemcpyDtoDAsync(self, to: Word, source: Word, size: Word, stream: Word):
        assert abs(to - source) >= size
        self.machine.run(
            "a copy", self._stream(stream), [self._memory(source, size)], [self._memory(to, size)]
        )
        ctypes.memmove(to, source, size)

    def cuMemsetD8Async(self, to: Word, value: c_ubyte, count: Word, stream: Word):
        self.machine.run("a memset", self._stream(stream), writes=[self._memory(to, count)])
        ctypes.memset(to, value, count)

    def cuMemsetD32Async(self, to: Word, value: c_uint, count: Word, stream: Word):
        assert to % 4 == 0
        self.machine.run("a memset", self._stream(stream), writes=[self._memory(to, 4 * count)])
        ctypes.memmove(to, np.full(count, value, np.uint32).tobytes(), 4 * count)

    def cuModuleLoadData(self, out: Out, image: Word):
        # Equal ELF headers mean equal lengths.
        alike = [cubin for cubin in self._binaries if cubin[:64] == ctypes.string_at(image, 64)]
        arch, *built = self._binaries[next(c for c in alike if c == ctypes.string_at(image, len(c)))]
        if arch != GPUS[self.device][1].arch:
            raise StatusError("NO_BINARY_FOR_GPU")
        out[0] = handle = next(self._handles)
        self._functions[handle + 1] = Function(self.device, *built)

    def cuModuleGetFunction(self, out: Out, module: Word, name: c_char_p):
        if name != b"kernel":
            raise StatusError("NOT_FOUND")
        out[0] = module + 1

    def _registers(self, function):
        return -(-(self.registers or self._functions[function].registers) // 8) * 8

    def cuFuncGetAttribute(self, out: OutInt, attribute: c_int, function: Word):
        registers = self._registers(function)
        out[0] = {"NUM_REGS": registers, "MAX_THREADS_PER_BLOCK": min(1024, 65536 // registers // 32 * 32)}[
            CUfunction_attribute(attribute).name.removeprefix("CU_FUNC_ATTRIBUTE_")
        ]

    def cuFuncSetAttribute(self, function: Word, attribute: c_int, value: c_int):
        assert attribute == 8, "the most dynamic shared memory"
        if value > GPUS[self.device][1].shared_per_block:
            raise StatusError("INVALID_VALUE")
        self._functions[function].most_shared = value

    def _resident(self, function, threads, shared):
        gpu = GPUS[self.device][1]
        by_registers = gpu.registers_per_processor // (self._registers(function) * -(-threads // 32) * 32)
        fits = shared <= self._functions[function].most_shared
        return fits * min(gpu.resident_blocks(threads, shared) // gpu.processors, by_registers)

    def cuOccupancyMaxActiveBlocksPerMultiprocessor(
        self, out: OutInt, function: Word, threads: c_int, shared: Word
    ):
        out[0] = self._resident(function, threads, shared)

    def cuLaunchKernel(
        self, f: Word, x: c_uint, y: c_uint, z: c_uint, tx: c_uint, ty: c_uint, tz: c_uint,
        shared: c_uint, stream: Word, parameters: Out, extra: Word,
    ):  # fmt: skip
        assert (y, z, ty, tz, extra) == (1, 1, 1, 1, 0)
        self._launch(f, x, tx, shared, stream, parameters, cooperative=False)

    def cuLaunchCooperativeKernel(
        self, f: Word, x: c_uint, y: c_uint, z: c_uint, tx: c_uint, ty: c_uint, tz: c_uint,
        shared: c_uint, stream: Word, parameters: Out,
    ):  # fmt: skip
        assert (y, z, ty, tz) == (1, 1, 1, 1)
        if x > self._resident(f, tx, shared) * GPUS[self.device][1].processors:
            raise StatusError("COOPERATIVE_LAUNCH_TOO_LARGE")
        self._launch(f, x, tx, shared, stream, parameters, cooperative=True)

    def _launch(self, handle, blocks, threads, shared, stream, parameters, cooperative):
        function, stream = self._functions[handle], self._stream(stream)
        if function.device != self.device:
            raise StatusError("INVALID_HANDLE")
        if not blocks or not threads or shared > function.most_shared:
            raise StatusError("INVALID_VALUE")
        if not self._resident(handle, threads, shared):
            raise StatusError("LAUNCH_OUT_OF_RESOURCES")
        values = [ctypes.c_int64.from_address(parameters[k]).value for k in range(len(function.is_pointer))]
        found = map(self.machine.find, itertools.compress(values, function.is_pointer))
        used = {allocation: zlib.crc32(allocation.bytes) for allocation in found if allocation is not None}
        regions = [emulator.Region(a.start, a.start + a.size, True, f"memory at {a.start:#x}") for a in used]
        options = {"shared_bytes": shared, "cooperative": cooperative, "gpu": GPUS[self.device][1]}
        try:
            emulator.launch_source(
                function.source, blocks, threads, values, regions, unmet=function.unmet, **options
            )
        except PlaitError as error:
            self.machine.violations.append(f"a kernel failed: {error}")
        changed = [
            allocation for allocation, before in used.items() if zlib.crc32(allocation.bytes) != before
        ]
        self.machine.run("a kernel", stream, list(used), changed)
