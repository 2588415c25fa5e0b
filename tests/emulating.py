"""Small CUDA kernels, written by hand, and how to run them on the emulator."""

import textwrap

import ml_dtypes
import numpy as np

from plait import emulator

BF16 = np.dtype(ml_dtypes.bfloat16)
_KINDS = {np.dtype(bool): "bool", BF16: "bf16"}


def aligned(values, dtype=None):
    """A copy at a multiple of 256 bytes, as a GPU's allocations are."""
    values = np.asarray(values, dtype)
    storage = np.empty(values.nbytes + 256, np.uint8)
    copy = storage[-storage.ctypes.data % 256 :][: values.nbytes].view(values.dtype).reshape(values.shape)
    copy[...] = values
    return copy


def zeros(shape, dtype=np.int32):
    return aligned(np.zeros(shape, dtype))


def source_of(body, values, before=""):
    """A kernel whose parameters are `values`, by name. It knows its thread `t`, block `b` and shared `s`."""

    def parameter(name, value):
        if not isinstance(value, np.ndarray):
            return f"i64 {name}"
        return f"{_KINDS.get(value.dtype, f'{value.dtype.kind}{8 * value.itemsize}')}* {name}"

    return "\n".join(
        [
            '#include "plait.cuh"',
            textwrap.dedent(before),
            f'extern "C" __global__ void kernel({", ".join(parameter(*item) for item in values.items())}) {{',
            "const int t = threadIdx.x, b = blockIdx.x;",
            "i32* const s = reinterpret_cast<i32*>(shared_memory());",
            textwrap.dedent(body),
            "}",
        ]
    )


def emulate(body, *, blocks=1, threads=32, shared=0, before="", options=(), **values):
    arguments = [v.ctypes.data if isinstance(v, np.ndarray) else v for v in values.values()]
    regions = [emulator.region_of(v, name) for name, v in values.items() if isinstance(v, np.ndarray)]
    source = source_of(body, values, before)
    emulator.launch_source(source, blocks, threads, arguments, regions, shared_bytes=shared, **dict(options))


COOPERATIVE = {"cooperative": True}
