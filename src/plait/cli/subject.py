"""Finds the function that `file.py:name` or `package.module:name` stands for."""

from __future__ import annotations

import contextlib
import difflib
import importlib
import importlib.util
import inspect
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import plait
from plait.cli.status import UsageError, in_one_line
from plait.fuse import Fused, Method
from plait.kernels.kernel import Kernel
from plait.program import Program
from plait.streams.op import Op


@dataclass(frozen=True)
class Subject:
    """`compiled` never falls back, and `plain` is what defines its results."""

    name: str
    compiled: Any
    plain: Callable[..., Any]

    @property
    def is_kernel(self) -> bool:
        return isinstance(self.compiled, Kernel)

    def check_call(self, args: list[Any], kwargs: dict[str, Any]) -> None:
        if self.is_kernel:
            try:
                self.compiled._definition.arrange(args, kwargs)
            except plait.PlaitError as error:
                raise UsageError(in_one_line(error)) from error
            return
        try:
            signature = inspect.signature(self.plain, follow_wrapped=False)
        except ValueError:  # a builtin without one
            return
        try:
            signature.bind(*args, **kwargs)
        except TypeError as error:
            raise UsageError(f"{self.name}({', '.join(signature.parameters)}): {error}") from error


def load(place: str, target: str) -> Subject:
    where, _, name = place.rpartition(":")
    if not where or not name:
        raise UsageError(f"name a function as file.py:function or package.module:function, not {place!r}")
    with _as_a_script(where):
        found: Any = _from_file(Path(where)) if _is_path(where) else _imported(where)
    for part in name.split("."):
        if not hasattr(found, part):
            names = [each for each, value in getattr(found, "__dict__", {}).items() if callable(value)]
            hint = "".join(f". Did you mean {near!r}?" for near in difflib.get_close_matches(part, names, 1))
            raise UsageError(f"{where} has no {name!r}{hint}")
        found = getattr(found, part)
    if isinstance(found, Kernel):
        return Subject(name, found.on(target), found.on("eager"))
    if isinstance(found, Op | Program | type) or not callable(found):
        kind = "plait.op function" if isinstance(found, Op) else type(found).__name__
        raise UsageError(f"{place} is of the kind `{kind}`, and not a NumPy function or a kernel")
    plain = found.__wrapped__ if isinstance(found, Fused | Method) else found
    return Subject(name, plait.fuse(plain, strict=True).on(target), plain)


def _is_path(where: str) -> bool:
    return where.endswith(".py") or not all(part.isidentifier() for part in where.split("."))


@contextlib.contextmanager
def _as_a_script(where: str) -> Iterator[None]:
    """Its neighbours can be imported, also later by the function, and it sees none of our arguments."""
    sys.path.insert(0, os.path.dirname(os.path.abspath(where)) if _is_path(where) else os.getcwd())
    ours, sys.argv = sys.argv, [where]
    try:
        yield
    finally:
        sys.argv = ours


def _from_file(path: Path) -> ModuleType:
    try:
        with open(path, "rb"):
            pass
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error
    name = path.stem.replace(".", "_")
    while name in sys.modules or name in sys.stdlib_module_names:
        name += "_"
    spec = importlib.util.spec_from_file_location(name, path.absolute())
    if path.suffix != ".py" or spec is None or spec.loader is None:
        raise UsageError(f"{path} is not a .py file")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


def _imported(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # one that the user's module imports
        raise UsageError(f"there is no module {name!r}. The name of a file ends in .py") from error
