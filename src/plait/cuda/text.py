"""The text of a C++ function as it grows: its lines, its names, and the values that it has computed."""

from __future__ import annotations

import math
import os
import re
from collections import ChainMap
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from itertools import count

import numpy as np

from plait.base.dtypes import BOOL, F32, FLOATS, HALVES, I32, SHORT_NAMES, DType
from plait.base.source import Line
from plait.cuda.module import INCLUDE
from plait.loops.expr import Number

_KEYWORDS = """alignas alignof and and_eq asm auto bitand bitor bool break case catch char char8_t char16_t
char32_t class compl concept const consteval constexpr constinit const_cast continue co_await co_return
co_yield decltype default delete do double dynamic_cast else enum explicit export extern false float for
friend goto if inline int long mutable namespace new noexcept not not_eq nullptr operator or or_eq private
protected public register reinterpret_cast requires return short signed sizeof static static_assert
static_cast struct switch template this thread_local throw true try typedef typeid typename typeof union
unsigned using virtual void volatile wchar_t while xor xor_eq
linux unix errno stdin stdout stderr assert offsetof
kernel workspace index_t fma sqrt floor ceil trunc rint fmod fmaf sqrtf floorf ceilf truncf rintf fmodf"""


def _reserved() -> frozenset[str]:
    headers = "".join(path.read_text() for path in INCLUDE.glob("*.cuh"))
    functions = re.findall(r"PLAIT_FUNCTION [^(]*?(\w+)\(", headers)
    return frozenset([*_KEYWORDS.split(), *functions, *SHORT_NAMES.values(), "mma_f16", "mma_bf16"])


class Names:
    """Users choose some names, so none reaches the source unless it is a harmless identifier."""

    def __init__(self) -> None:
        self.taken = set(_reserved())
        self.given: dict[Hashable, str] = {}
        self.numbers: dict[str, Iterator[int]] = {}

    def fresh(self, wish: str) -> str:
        stem = re.sub(r"[^a-z0-9]+", "_", wish.lower()).strip("_")[:40]
        name = stem = stem if stem[:1].isalpha() else f"v{stem}"
        while name in self.taken:
            name = f"{stem}{'_' * stem[-1].isdigit()}{next(self.numbers.setdefault(stem, count(1)))}"
        self.taken.add(name)
        return name

    def of(self, thing: Hashable, wish: str) -> str:
        if thing not in self.given:
            self.given[thing] = self.fresh(wish)
        return self.given[thing]


class Text:
    def __init__(self, names: Names) -> None:
        self.names = names
        self.lines: list[str] = []
        self.known: ChainMap[str, str] = ChainMap()  # the constants in scope, by what they were set to
        self.depth = 1
        self.line: Line | None = None

    def say(self, text: str) -> None:
        self.lines.append("    " * self.depth + text)

    def cite(self, line: Line | None) -> None:
        if line is not None and line != self.line:
            self.line = line
            self.say("// " + re.sub(r"[^\w.:<> -]", "_", os.path.basename(str(line)), flags=re.ASCII))

    @contextmanager
    def braces(self, head: str) -> Iterator[None]:
        if head == "else":
            self.lines[-1] += " else {"
        else:
            self.say(f"{head} {{")
        self.depth, self.known = self.depth + 1, self.known.new_child()
        yield
        self.depth, self.known = self.depth - 1, self.known.parents
        self.say("}")

    def constant(self, kind: str, text: str, *, pure: bool, wish: str = "t") -> str:
        """A name for a value. One that is `pure` is the same wherever that text stands."""
        if pure and text in self.known:
            return self.known[text]
        name = self.names.fresh(wish)
        self.say(f"const {kind} {name} = {bare(text)};")
        if pure:
            self.known[text] = name
        return name


def bare(text: str) -> str:
    """Without the parentheses around all of it."""
    depth = 0
    for k, char in enumerate(text if text.startswith("(") else ""):
        depth += (char == "(") - (char == ")")
        if not depth:
            return text[1:-1] if k == len(text) - 1 else text
    return text


def literal(value: Number, dtype: DType) -> str:
    kind = SHORT_NAMES[dtype]
    if dtype == BOOL:
        return "true" if value else "false"
    if dtype in FLOATS:
        number = np.asarray(value, dtype)
        if dtype in HALVES:
            return f"{kind}{{{int(number.view('u2')):#x}}}"
        if not math.isfinite(value):
            bits = int(number.view(f"u{dtype.itemsize}"))
            return f"bit_cast<{kind}>({bits:#x}{'u' if dtype == F32 else 'ull'})"
        text = str(number[()]) + "f" * (dtype == F32)
        return f"({text})" if text.startswith("-") else text
    if dtype == I32 and value >= 0:
        return str(value)
    return f"{kind}({value})" if -(2**63) < value < 2**63 else f"{kind}({int(value) % 2**64:#x}ull)"
