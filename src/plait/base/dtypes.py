"""The element types that kernels compute with. They are NumPy's own dtype objects."""

from __future__ import annotations

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

DType: TypeAlias = np.dtype[Any]

BOOL: DType = np.dtype("bool")
I8: DType = np.dtype("int8")
I16: DType = np.dtype("int16")
I32: DType = np.dtype("int32")
I64: DType = np.dtype("int64")
U8: DType = np.dtype("uint8")
U16: DType = np.dtype("uint16")
U32: DType = np.dtype("uint32")
U64: DType = np.dtype("uint64")
F16: DType = np.dtype("float16")
BF16: DType = np.dtype(ml_dtypes.bfloat16)
F32: DType = np.dtype("float32")
F64: DType = np.dtype("float64")

SHORT_NAMES: dict[DType, str] = {
    BOOL: "bool",
    **{dtype: f"i{dtype.itemsize * 8}" for dtype in (I8, I16, I32, I64)},
    **{dtype: f"u{dtype.itemsize * 8}" for dtype in (U8, U16, U32, U64)},
    **{dtype: f"f{dtype.itemsize * 8}" for dtype in (F16, F32, F64)},
    BF16: "bf16",
}
"""Every supported dtype, and how it is printed."""

HALVES = frozenset({F16, BF16})
FLOATS = frozenset({F16, BF16, F32, F64})  # NumPy does not count bfloat16 as kind "f"

SUPPORTED = "Fused code computes with bool, integers, float16, bfloat16, float32 and float64."


def wide(dtype: DType) -> DType:
    """What elements of this dtype are computed in: half precision in float32."""
    return F32 if dtype in HALVES else dtype
