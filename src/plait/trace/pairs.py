"""Kernels know no complex dtype. They see a complex array as a real one with a last axis of 2."""

from __future__ import annotations

from typing import Any

import numpy as np

from plait.base.dtypes import F32, F64, DType

PART_OF: dict[DType, DType] = {np.dtype("complex64"): F32, np.dtype("complex128"): F64}
WHOLE_OF = {part: whole for whole, part in PART_OF.items()}


def as_pairs(array: Any) -> Any:
    """A view, whatever the strides."""
    return array[..., None].view(PART_OF[array.dtype])


def as_complex(pairs: Any) -> Any:
    """A view, if the two parts lie side by side."""
    if pairs.strides[-1] != pairs.itemsize:
        pairs = pairs.copy()
    return pairs.view(WHOLE_OF[pairs.dtype])[..., 0]
