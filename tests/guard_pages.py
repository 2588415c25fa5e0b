"""Arrays next to memory that may not be touched, so that a stray access ends the process."""

import ctypes
import mmap

import numpy as np
from numpy.lib.array_utils import byte_bounds

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mprotect.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


def guarded(array, at_end=True):
    """A copy with the same strides, whose last byte (or else first) lies against an inaccessible page."""
    array = np.asarray(array)
    low, high = byte_bounds(array) if array.size else (array.ctypes.data,) * 2
    inner = -(-(high - low) // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, inner + 2 * mmap.PAGESIZE), np.uint8)
    for page in (0, mmap.PAGESIZE + inner):
        if _libc.mprotect(memory.ctypes.data + page, mmap.PAGESIZE, 0):
            raise OSError(ctypes.get_errno(), "mprotect failed")
    start = mmap.PAGESIZE + (inner - (high - low) if at_end else 0)
    copy = np.ndarray(array.shape, array.dtype, memory, start + array.ctypes.data - low, array.strides)
    copy[...] = array
    return copy
