"""Introduces fused functions and kernels to `torch.compile`'s tracer, if and when that is imported.

Dynamo offers an object no say in how it is traced. Left alone, it would trace Plait's own Python.
"""

from __future__ import annotations

import importlib
import importlib.util
import sys
import warnings
from importlib.machinery import ModuleSpec
from typing import Any

_DYNAMO = "torch._dynamo"


def register() -> None:
    if _DYNAMO in sys.modules:
        _introduce()
    else:
        sys.meta_path.insert(0, _Watcher())


def _introduce() -> None:
    try:
        importlib.import_module("plait.dynamo.calls").install()
    except (ImportError, AttributeError) as error:  # importing PyTorch must not fail on our account
        warnings.warn(f"Plait's functions cannot be used under this torch.compile: {error}", stacklevel=2)


class _Watcher:
    """A finder that finds nothing of its own. It has Dynamo's loader call us when it is done."""

    def __init__(self) -> None:
        self._is_asking = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != _DYNAMO or self._is_asking:
            return None
        self._is_asking = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_asking = False
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, real: Any) -> None:
        self._real = real

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._real
        self._real.exec_module(module)
        _introduce()
