"""`np.float32(x)`, `np.exp([x, y])` and `np.add.reduce([x, y])`, which NumPy's dispatch protocols do not see.

A scalar type is also a dtype and a class, and a ufunc is compared by identity, so neither can have a
substitute in general. One is given only to an expression that does nothing with it but call it.
"""

from __future__ import annotations

import dis
import functools
import types
from typing import Any

import numpy as np

from plait.base.dtypes import SHORT_NAMES
from plait.trace.namespace import scalar_type_call, ufunc_call

_SCALAR_TYPES = frozenset(id(dtype.type) for dtype in SHORT_NAMES)
_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_CALLS = ("CALL", "PRECALL", "KW_NAMES", "CALL_KW")


def as_used(value: Any, name: str, frame: types.FrameType) -> Any:
    """What to give `frame`, which is reading a module's attribute."""
    code, offset = frame.f_code, frame.f_lasti
    if id(value) in _SCALAR_TYPES and _called(code, offset) == (name,):
        return functools.partial(scalar_type_call, value)
    if type(value) is np.ufunc:
        match _called(code, offset):
            case (first,) if first == name:
                return functools.partial(ufunc_call, value)
            case (first, "reduce" | "accumulate" | "outer" as method) if first == name:
                call = functools.partial(ufunc_call, getattr(value, method))
                return types.SimpleNamespace(**{method: call})
    return value


@functools.lru_cache(maxsize=16)
def _instructions(code: types.CodeType) -> tuple[dis.Instruction, ...]:
    return tuple(each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG")


@functools.lru_cache(maxsize=1024)
def _called(code: types.CodeType, offset: int) -> tuple[str, ...]:
    """The attributes that are read in a row from the instruction at `offset` on, if the last is then called.

    The expression around a callee starts where the callee does, and ends later. That holds in every version
    of Python, unlike the layout of the stack.
    """
    names: list[str] = []
    start, end = None, (0, 0)
    for each in _instructions(code):
        if each.offset < offset:
            continue
        line, end_line, column, end_column = each.positions or (None,) * 4
        if end_line is None or end_column is None:
            return ()
        if names and ((line, column) != start or (end_line, end_column) <= end):
            continue
        if each.opname not in _LOADS:
            return tuple(names) if each.opname in _CALLS else ()
        names.append(each.argval)
        start, end = (line, column), (end_line, end_column)
    return ()
