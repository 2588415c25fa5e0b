"""The products that NumPy's BLAS computes faster than Plait's own kernel."""

from __future__ import annotations

from typing import Any

import numpy as np


def gram(x: np.ndarray[Any, Any]) -> Any:
    return x @ x.T
