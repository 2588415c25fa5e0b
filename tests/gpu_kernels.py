"""What the tests of CUDA code generation share."""

import re
from dataclasses import replace

import numpy as np

from plait import emulator
from plait.cuda.target import EMULATED


def module_of(program, number=0):
    return program.kernels[number]._code.loaded.module


def run_edited(program, edit, *arrays):
    """Runs the one kernel of a fused program on its inputs and outputs, with its source changed."""
    module = module_of(program)
    source = edit(module.source)
    emulator.run(replace(module, source=source), EMULATED, arrays, (), ())


def without(pattern, number):
    """An edit that removes one match."""

    def edit(source):
        found = list(re.finditer(pattern, source))[number]
        return source[: found.start()] + source[found.end() :]

    return edit


def shared_buffers(program):
    """The dtype and the number of elements of each."""
    found = re.findall(r"allocate \w+: shared (\w+)\[(\d+)\]", program.source("loops"))
    return sorted({(dtype, int(size)) for dtype, size in found})


def whole_numbers(shape, dtype, seed=0):
    """Their products and sums are exact in every order, so that a result can be compared bit for bit."""
    values = np.random.default_rng(seed).integers(-3, 4, shape).astype(dtype)
    memory = np.empty(
        values.nbytes + 256, np.uint8
    )  # aligned as on a GPU, so that counts are the same each time
    aligned = memory[-memory.ctypes.data % 256 :][: values.nbytes].view(dtype).reshape(shape)
    aligned[...] = values
    return aligned
