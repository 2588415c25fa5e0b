"""Turns the runtime's own LLVM files into machine code, through the disk cache."""

from __future__ import annotations

import ctypes
import os
import pkgutil
import re
import string
import threading
from collections.abc import Mapping
from typing import Any, TypeVar

from plait.base import disk
from plait.cpu import jit
from plait.cpu.target import host_target

T = TypeVar("T")

lock = threading.RLock()
"""Held while a part of the runtime starts, so that it starts once and no child inherits half of it."""
os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)


def source(files: tuple[str, ...], constants: Mapping[str, int]) -> str:
    """One LLVM module made of `files`, with each `$NAME` replaced by its constant."""
    texts = [(pkgutil.get_data("plait.runtime", name) or b"").decode() for name in files]
    return string.Template("\n".join(texts)).substitute(constants)


def load(text: str, exports: tuple[str, ...], imports: Mapping[str, int]) -> jit.Loaded:
    """Functions that `text` declares and `imports` lacks are those of CPython and the C library."""
    target = host_target()
    key = disk.key("runtime", text, repr(target))
    code = disk.read(key)
    if code is None:
        # This is glue between calls: optimising it would cost a first call far more than it saves later.
        code = jit.compile_object(text, target, optimise=False)
        disk.write(key, code)
    declared = re.findall(r"\ndeclare \w+ @(\w+)\(", text)
    found = {name: address(ctypes.pythonapi[name]) for name in declared if name not in imports}
    return immortal(jit.load(code, exports, {**found, **imports}))


def address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def c_function(where: str | int, result: Any, *parameters: Any) -> Any:
    """The function with this name or address. It is called with the GIL held."""
    prototype = ctypes.PYFUNCTYPE(result, *parameters)
    return prototype((where, ctypes.pythonapi)) if isinstance(where, str) else prototype(where)


def immortal(thing: T) -> T:
    """Arrays and workers outlive the modules when the interpreter exits, and so must what they use."""
    c_function("Py_IncRef", None, ctypes.py_object)(thing)
    return thing
