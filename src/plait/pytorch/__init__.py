"""`torch.compile(model, backend="plait")`. Importing this package imports PyTorch."""

from plait.pytorch.compiler import backend
from plait.pytorch.report import Report, reports

__all__ = ["Report", "backend", "reports"]
