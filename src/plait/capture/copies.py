"""Tells when two copies of a kernel, which have each come by value with a task, can share one trace."""

from __future__ import annotations

import hashlib
import marshal
import pickle
import types
from collections.abc import Hashable
from typing import Any

from plait.capture.functions import cell_contents, is_copied, nested_code


def likeness(value: object) -> Hashable:
    """Equal for two copies that hold equal values, and the very same modules, classes and other functions."""
    pickler = _Digester(digest := hashlib.sha256())
    try:
        pickler.dump(value)
    except Exception:  # It has since been given something that cannot be pickled.
        return object()
    return digest.digest(), *pickler.shared


class _Digester(pickle.Pickler):
    def __init__(self, digest: Any) -> None:
        super().__init__(types.SimpleNamespace(write=digest.update), pickle.HIGHEST_PROTOCOL)
        self.shared: list[object] = []

    def persistent_id(self, value: object) -> int | None:
        if isinstance(value, type | types.ModuleType | types.FunctionType) and not is_copied(value):
            self.shared.append(value)
            return len(self.shared)
        return None

    def reducer_override(self, value: Any) -> Any:
        if type(value) is not types.FunctionType:
            return NotImplemented
        code, scope = value.__code__, value.__globals__
        names = {name for part in nested_code(code) for name in part.co_names}
        read = {
            name: scope[name] for name in sorted(scope.keys() if "globals" in names else names & {*scope})
        }
        cells = [cell_contents(cell) for cell in value.__closure__ or ()]
        held = read, cells, value.__defaults__, value.__kwdefaults__, vars(value), scope.get("__package__")
        # Later versions of marshal depend on reference counts.
        return object, (marshal.dumps(code, 2),), held
