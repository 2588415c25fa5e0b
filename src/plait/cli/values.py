"""The arguments of the user's function, from their words on the command line. Nothing here is evaluated."""

from __future__ import annotations

import ast
import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from plait.base.dtypes import BOOL, FLOATS, SHORT_NAMES, DType
from plait.base.sizes import MOST_AXES
from plait.capture.spec import Spec
from plait.cli.status import UsageError

_DTYPES = {name: dtype for dtype, short in SHORT_NAMES.items() for name in (short, dtype.name)}
_NUMBER = r"[-+]?\d+(?:\.\d+)?(?:e[-+]?\d+)?"
_ARRAY = re.compile(rf"""'[^']*'|"[^"]*"|(\w+)\[([^][]*)\](?::({_NUMBER})\.\.({_NUMBER}))?""", re.ASCII)
_NAMED_NUMBERS = {"inf": math.inf, "nan": math.nan}
_INTEGERS = (0, 10)
_FORMS = "write a shape such as f32[4096,1024], a .npy file, a number, or a keyword such as axis=-1"


def parse(words: Sequence[str], *, with_data: bool) -> tuple[list[Any], dict[str, Any]]:
    """Without data, a shape becomes a Spec, and so may be larger than memory."""
    generator = np.random.default_rng(0) if with_data else None
    args, kwargs = [], {}
    for word in words:
        name, equals, text = word.partition("=")
        if not (equals and name.isidentifier()):
            args.append(_value(word, generator, is_keyword=False))
        elif name in kwargs:
            raise UsageError(f"the keyword {name!r} is given twice")
        else:
            kwargs[name] = _value(text, generator, is_keyword=True)
    return args, kwargs


def _value(text: str, generator: np.random.Generator | None, is_keyword: bool) -> Any:
    if text.endswith(".npy"):
        return _loaded(text)
    if text.endswith(".npz"):
        raise UsageError(f"{text} is an archive. Save each array as a .npy file")
    names: dict[str, Any] = {**_DTYPES, **_NAMED_NUMBERS}
    if is_keyword and text.isidentifier() and text not in (*names, "True", "False", "None"):
        return text

    def set_aside(found: re.Match[str]) -> str:
        if found[1] is None:  # in quotes
            return found[0]
        names[name := f"_array{len(names)}"] = _array(found, generator)
        return name

    try:
        return _evaluated(ast.parse(_ARRAY.sub(set_aside, text).strip(), mode="eval").body, names)
    except (SyntaxError, ValueError, TypeError, LookupError, OverflowError, RecursionError) as error:
        raise UsageError(f"cannot make an argument of {text!r}: {_FORMS}") from error


def _evaluated(node: ast.expr | None, names: dict[str, Any]) -> Any:
    match node:
        case ast.Constant(value):
            return value
        case ast.Name(name):
            return names[name]
        case ast.UnaryOp(ast.USub() | ast.UAdd() as sign, ast.Constant() | ast.Name("inf") as number):
            return -_evaluated(number, names) if isinstance(sign, ast.USub) else +_evaluated(number, names)
        case ast.Tuple(items):
            return tuple(_evaluated(item, names) for item in items)
        case ast.List(items):
            return [_evaluated(item, names) for item in items]
        case ast.Dict(keys, items):
            return {_evaluated(k, names): _evaluated(v, names) for k, v in zip(keys, items, strict=True)}
        case ast.Call(ast.Name(name), [number], []):
            return _DTYPES[name].type(_evaluated(number, _NAMED_NUMBERS))
    raise ValueError(node)


def _array(found: re.Match[str], generator: np.random.Generator | None) -> Any:
    text, name, inside, low, high = found[0], *found.groups()
    if (dtype := _DTYPES.get(name)) is None:
        raise UsageError(
            f"{text} has no such dtype as {name!r}: choose from {', '.join(SHORT_NAMES.values())}"
        )
    words = [word.strip() for word in inside.strip().removesuffix(",").split(",")] if inside.strip() else []
    if not all(re.fullmatch(r"[0-9]{1,18}|\?", word) for word in words):
        raise UsageError(f"{text} is not a shape: its extents are whole numbers, as in {name}[4096,1024]")
    shape = [None if word == "?" else int(word) for word in words]
    if math.prod(n or 1 for n in shape) * dtype.itemsize >= 1 << 60 or len(shape) > MOST_AXES:
        raise UsageError(f"{text} is larger than any array can be")
    bounds = None if low is None else _bounds(text, dtype, low, high)
    if generator is None:
        return Spec(shape, dtype)
    if None in shape:
        raise UsageError(f"{text} has an open extent, which only `plait explain` takes")
    try:
        return _random(generator, tuple(n or 0 for n in shape), dtype, bounds)
    except MemoryError as error:
        raise UsageError(f"there is not the memory for {text}") from error


def _bounds(text: str, dtype: DType, low: str, high: str) -> tuple[Any, Any]:
    if dtype in FLOATS:
        if 0 < float(high) - float(low) < math.inf:
            return float(low), float(high)
    elif dtype != BOOL and all(end.lstrip("+-").isdecimal() for end in (low, high)):
        limits = np.iinfo(dtype)
        if limits.min <= int(low) < int(high) <= limits.max + 1:
            return int(low), int(high)
    raise UsageError(f"{text} needs a range of {dtype} values from low to high, as in i32[100]:0..50")


def _random(generator: np.random.Generator, shape: tuple[int, ...], dtype: DType, bounds: Any) -> Any:
    if dtype not in FLOATS:
        low, high = (0, 2) if dtype == BOOL else bounds or _INTEGERS
        return np.asarray(generator.integers(low, high, shape, dtype))
    drawn = generator.uniform(bounds[0], bounds[1], shape) if bounds else generator.standard_normal(shape)
    return np.asarray(drawn).astype(dtype, copy=False)


def _loaded(path: str) -> Any:
    try:
        with open(path, "rb") as file:
            return np.lib.format.read_array(file, allow_pickle=False)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror or error}") from error
    except Exception as error:  # a damaged header gives any of several, such as tokenize's
        problem = (
            "it holds pickled objects, which are never loaded"
            if "allow_pickle=False" in str(error)
            else error
        )
        raise UsageError(f"{path} is not a .npy file of numbers: {problem}") from error
