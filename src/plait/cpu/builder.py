"""Writes LLVM text.

Equal instructions are written once, and each in the outermost loop that it depends on. That is most
of what LLVM's optimiser would do to this code, at a fraction of its time.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from plait.base.dtypes import BOOL, F32, F64, HALVES, SHORT_NAMES, DType
from plait.cpu.target import Target
from plait.loops.expr import Number

ELEMENTS: dict[DType, str] = {
    **{dtype: f"i{dtype.itemsize * 8}" for dtype in SHORT_NAMES},
    **{BOOL: "i1", F32: "float", F64: "double"},
}
"""LLVM's type for each dtype in a register. Half precision travels as its bits."""

BYTES = {"i1": 1, "i8": 1, "i16": 2, "half": 2, "i32": 4, "float": 4, "i64": 8, "double": 8, "ptr": 8}
_SUFFIXES = {"half": "f16", "float": "f32", "double": "f64", "ptr": "p0"}


def type_name(element: str, lanes: int) -> str:
    return element if lanes == 1 else f"<{lanes} x {element}>"


class Value(NamedTuple):
    """An operand: a scalar if it has one lane. `depth` is that of the scope that defines it."""

    element: str
    lanes: int
    name: str
    depth: int = 0

    def __str__(self) -> str:
        return f"{type_name(self.element, self.lanes)} {self.name}"

    @property
    def type(self) -> str:
        return type_name(self.element, self.lanes)

    @property
    def suffix(self) -> str:
        """The type as the names of intrinsics spell it."""
        return (f"v{self.lanes}" if self.lanes > 1 else "") + _SUFFIXES.get(self.element, self.element)

    @property
    def is_constant(self) -> bool:
        return self.name[0] != "%"


def integer(value: int, element: str = "i64") -> Value:
    return Value(element, 1, str(value))


def zeros(element: str, lanes: int = 1) -> Value:
    return Value(element, lanes, "zeroinitializer")


def constant(value: Number, dtype: DType) -> Value:
    if dtype in HALVES:
        return integer(int(np.array(value, dtype).view(np.int16)), "i16")
    if dtype.kind == "f":
        return Value(ELEMENTS[dtype], 1, "0x" + struct.pack(">d", value).hex())
    return integer(int(value), ELEMENTS[dtype])


def vector(values: Sequence[Value]) -> Value:
    """Constants, one to a lane."""
    return (
        Value(values[0].element, len(values), f"<{', '.join(map(str, values))}>") if values[1:] else values[0]
    )


def integers(values: Iterable[int], element: str) -> Value:
    return vector([integer(int(value), element) for value in values])


class Module:
    """The functions, constants and metadata of one object file."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.lines: dict[str, None] = {}
        self._names: dict[Hashable, str] = {}

    def add(self, text: str) -> None:
        self.lines[text] = None

    def once(self, key: Hashable, label: str, define: Callable[[str], None]) -> str:
        """The name of the global for `key`. The first time, `define` is given it and adds the global."""
        if key not in self._names:
            self._names[key] = f"@{label}.{len(self._names)}"
            define(self._names[key])
        return self._names[key]

    def metadata(self, content: str) -> str:
        if content not in self._names:
            self._names[content] = f"!{len(self._names)}"
            self.add(f"{self._names[content]} = !{{{content}}}")
        return self._names[content]

    def alias_class(self, owner: Hashable) -> str:
        """Metadata for an access. LLVM takes accesses of different "types" not to overlap."""
        if owner not in self._names:
            root = self.metadata('!"buffers"')
            kind = self.metadata(f'!"buffer {len(self._names)}", {root}, i64 0')
            self._names[owner] = ", !tbaa " + self.metadata(f"{kind}, {kind}, i64 0")
        return self._names[owner]

    def share_memory(self, guest: Hashable, host: Hashable) -> None:
        self._names[guest] = self.alias_class(host)

    def text(self) -> str:
        # Without these LLVM splits 512-bit vectors in two on the CPUs that it tunes for 256.
        wide = ' "min-legal-vector-width"="512" "prefer-vector-width"="512"' * self.target.has("avx512f")
        return "\n".join([*self.lines, f"attributes #0 = {{ nounwind{wide} }}", ""])


@dataclass
class _Scope:
    """A region that is entered at its top. "entry" is a loop's own code before its first iteration."""

    kind: Literal["function", "entry", "loop", "branch", "rare"]
    lines: list[str] = field(default_factory=list)
    keys: list[Hashable] = field(default_factory=list)


class Builder:
    """One function. A scope's text joins its parent's when it closes, so until then an instruction
    added to the parent comes before it. `work` estimates the machine instructions written so far.
    """

    def __init__(self, module: Module) -> None:
        self.module, self.target = module, module.target
        self.work = 0
        self._prologue: list[str] = []
        self._scopes = [_Scope("function")]
        self._known: dict[Hashable, Value] = {}
        self._slots: dict[Hashable, Value] = {}
        self._block = "start"
        self._count = 0

    def finish(self, header: str, result: Value | None = None, attributes: str = "") -> None:
        body = [*self._prologue, *self._scopes[0].lines, f"ret {result or 'void'}"]
        lines = [line if line[-1] == ":" else f"  {line}" for line in body]
        self.module.add("\n".join([f"define {header} {attributes}#0 {{", "start:", *lines, "}"]))

    def _fresh(self, prefix: str) -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    # Instructions

    def pure(self, element: str, lanes: int, text: str, *operands: Value, traps: bool = False) -> Value:
        """An instruction that depends only on `operands`. One that `traps` runs only if it would have."""
        if known := self._known.get(text):
            return known
        depth = len(self._scopes) - 1
        for level in range(depth, max([operand.depth for operand in operands], default=0), -1):
            kind = self._scopes[level].kind
            if kind == "loop":
                depth = level - 1
            elif traps or kind == "rare":
                break
        return self._define(element, lanes, text, depth, text)

    def pinned(self, element: str, lanes: int, text: str, version: Hashable = None) -> Value:
        """An instruction that stays where it is. Equal ones with the same `version`, if any, are shared."""
        key = None if version is None else (text, version)
        return self._known.get(key) or self._define(element, lanes, text, len(self._scopes) - 1, key)

    def _define(self, element: str, lanes: int, text: str, depth: int, key: Hashable) -> Value:
        value = Value(element, lanes, self._fresh("%v"), depth)
        self._scopes[depth].lines.append(f"{value.name} = {text}")
        self.work += -(-lanes * BYTES[element] // self.target.vector_bytes)
        if key is not None:
            self._known[key] = value
            self._scopes[depth].keys.append(key)
        return value

    def effect(self, text: str) -> None:
        self._scopes[-1].lines.append(text)
        self.work += 1

    def at_start(self, element: str, lanes: int, text: str) -> Value:
        value = Value(element, lanes, self._fresh("%v"))
        self._prologue.append(f"{value.name} = {text}")
        return value

    def slot(self, size: int, owner: Hashable) -> Value:
        """`size` bytes of stack, the same ones for the same owner."""
        if (size, owner) not in self._slots:
            self._slots[size, owner] = self.at_start("ptr", 1, f"alloca [{size} x i8], align 64")
        return self._slots[size, owner]

    def is_slot(self, pointer: Value) -> bool:
        return pointer in self._slots.values()

    def splat(self, x: Value, lanes: int) -> Value:
        if x.lanes == lanes:
            return x
        if x.is_constant:
            return Value(x.element, lanes, f"splat ({x})")
        wide = type_name(x.element, lanes)
        first = self.pure(x.element, lanes, f"insertelement {wide} poison, {x}, i32 0", x)
        text = f"shufflevector {first}, {wide} poison, {zeros('i32', lanes)}"
        return self.pure(x.element, lanes, text, first)

    def alike(self, *operands: Value) -> list[Value]:
        lanes = max([operand.lanes for operand in operands])
        return [self.splat(operand, lanes) for operand in operands]

    def binary(self, op: str, x: Value, y: Value | int, *, traps: bool = False) -> Value:
        x, y = self.alike(x, integer(y, x.element) if isinstance(y, int) else y)
        element = "i1" if op[1:4] == "cmp" else x.element
        return self.pure(element, x.lanes, f"{op} {x}, {y.name}", x, y, traps=traps)

    def select(self, condition: Value, x: Value, y: Value) -> Value:
        x, y = self.alike(x, y) if condition.lanes == 1 else self.alike(x, y, condition)[:2]
        return self.pure(x.element, x.lanes, f"select {condition}, {x}, {y}", condition, x, y)

    def convert(self, op: str, x: Value, element: str, lanes: int | None = None) -> Value:
        lanes = lanes or x.lanes
        if (element, lanes) == (x.element, x.lanes):
            return x
        return self.pure(element, lanes, f"{op} {x} to {type_name(element, lanes)}", x)

    def declared(self, result: str, name: str, *args: Value) -> str:
        """The text of a call to the intrinsic `name`."""
        self.module.add(f"declare {result} @llvm.{name}({', '.join([arg.type for arg in args])})")
        return f"call {result} @llvm.{name}({', '.join(map(str, args))})"

    def call(self, like: Value, name: str, *args: Value) -> Value:
        """An intrinsic without effects, whose result has the type of `like`."""
        return self.pure(like.element, like.lanes, self.declared(like.type, name, *args), *args)

    def intrinsic(self, name: str, *operands: Value) -> Value:
        """A lane-wise intrinsic whose operands and result have one type."""
        args = self.alike(*operands)
        return self.call(args[0], f"{name}.{args[0].suffix}", *args)

    def any(self, mask: Value) -> Value:
        if mask.lanes == 1:
            return mask
        return self.call(zeros("i1"), f"vector.reduce.or.{mask.suffix}", mask)

    def invert(self, x: Value) -> Value:
        return self.binary("xor", x, -1)

    def shuffle(self, picks: Iterable[int | None], x: Value, y: Value | None = None) -> Value:
        """Lanes of `x` and then `y`, which are equally wide. `None` picks a lane that nothing may use."""
        picks = list(picks)
        if picks == list(range(x.lanes)):
            return x
        if x.lanes == 1:
            picks = [pick and 2 * pick for pick in picks]
            x, y = self.splat(x, 2), y and self.splat(y, 2)
        y = y or Value(x.element, x.lanes, "poison")
        if len(picks) == 1:
            source, lane = divmod(picks[0] or 0, x.lanes)
            return self.pure(x.element, 1, f"extractelement {(x, y)[source]}, i32 {lane}", x, y)
        order = ", ".join(["i32 poison" if pick is None else f"i32 {pick}" for pick in picks])
        return self.pure(
            x.element, len(picks), f"shufflevector {x}, {y}, <{len(picks)} x i32> <{order}>", x, y
        )

    def pad(self, x: Value, lanes: int) -> Value:
        """`x`, followed by lanes that nothing may use."""
        return self.shuffle([lane if lane < x.lanes else None for lane in range(lanes)], x)

    def concatenate(self, parts: Sequence[Value]) -> Value:
        if len(parts) == 1:
            return parts[0]
        half = 1 << (len(parts) - 1).bit_length() - 1
        x, y = self.concatenate(parts[:half]), self.concatenate(parts[half:])
        lanes = max(x.lanes, y.lanes)
        picks = [*range(x.lanes), *range(lanes, lanes + y.lanes)]
        return self.shuffle(picks, self.pad(x, lanes), self.pad(y, lanes))

    def by_register(self, width: int, each: Callable[..., Value], *operands: Value) -> Value:
        """Applies `each`, which takes exactly `width` lanes, to operands of any one width."""
        lanes = operands[0].lanes
        pieces = [[min(lane, lanes - 1) for lane in range(at, at + width)] for at in range(0, lanes, width)]
        parts = [each(*[self.shuffle(picks, operand) for operand in operands]) for picks in pieces]
        return self.shuffle(range(lanes), self.concatenate(parts))

    def offset(self, pointer: Value, element: str, index: Value | int) -> Value:
        index = integer(index) if isinstance(index, int) else index
        if index.name == "0":
            return pointer
        return self.pure("ptr", index.lanes, f"getelementptr {element}, {pointer}, {index}", pointer, index)

    def load(self, element: str, lanes: int, pointer: Value) -> Value:
        return self.pinned(
            element, lanes, f"load {type_name(element, lanes)}, {pointer}, align {BYTES[element]}"
        )

    def store(self, x: Value, pointer: Value, metadata: str = "") -> None:
        self.effect(f"store {x}, {pointer}, align {BYTES[x.element]}{metadata}")

    # Control flow

    def _close(self) -> list[str]:
        scope = self._scopes.pop()
        for key in scope.keys:
            del self._known[key]
        return scope.lines

    def _label(self, name: str) -> str:
        self._block = name
        return f"{name}:"

    def branch(
        self,
        condition: Value,
        then: Callable[[], Value | None],
        otherwise: Callable[[], Value | None] = lambda: None,
        *,
        rare: bool = False,
    ) -> Value:
        """Runs one of two arms, and gives its result if they have one. `rare` says so of `then`."""
        name = self._fresh("if")
        weights = ", !prof " + self.module.metadata('!"branch_weights", i32 1, i32 2000') if rare else ""
        lines = [f"br {condition}, label %{name}.then, label %{name}.else{weights}"]
        incoming, result = [], None
        for label, arm in ((f"{name}.then", then), (f"{name}.else", otherwise)):
            work, is_rare = self.work, rare and arm is then
            self._scopes.append(_Scope("rare" if is_rare else "branch", [self._label(label)]))
            if result := arm():
                incoming.append(f"[{result.name}, %{self._block}]")
            lines += [*self._close(), f"br label %{name}.end"]
            self.work = work if is_rare else self.work
        self._scopes[-1].lines += [*lines, self._label(f"{name}.end")]
        if result is None:
            return condition
        return self.pinned(result.element, result.lanes, f"phi {result.type} {', '.join(incoming)}")

    @contextmanager
    def loop(self, start: Value, stop: Value) -> Iterator[Value]:
        """Yields the counter. The test before the first iteration lets invariant loads move out."""
        name = self._fresh("for")
        if start.is_constant and stop.is_constant:  # no pass that runs would fold the test
            enter = constant(int(start.name) < int(stop.name), BOOL)
        else:
            enter = self.binary("icmp slt", start, stop)
        self._scopes.append(_Scope("entry", [f"br {enter}, label %{name}.entry, label %{name}.end"]))
        self._scopes[-1].lines.append(f"{name}.entry:")
        self._scopes.append(_Scope("loop"))
        self._block = name
        counter = Value("i64", 1, f"%{name}.i", len(self._scopes) - 1)
        yield counter
        following = self.binary("add nsw", counter, 1)
        again = self.binary("icmp slt", following, stop)
        body = self._close()
        head = self._close()
        self._scopes[-1].lines += [
            *head,
            f"br label %{name}",
            f"{name}:",
            f"{counter.name} = phi i64 [{start.name}, %{name}.entry], [{following.name}, %{self._block}]",
            *body,
            f"br {again}, label %{name}, label %{name}.end",
            self._label(f"{name}.end"),
        ]

    @contextmanager
    def repeat(self) -> Iterator[Callable[[Value], None]]:
        """An endless loop. What it yields leaves the loop, at that point, unless a condition holds."""
        name = self._fresh("while")
        # As a branch, not a loop: what traps must stay behind the test.
        self._scopes.append(_Scope("branch", [f"br label %{name}", self._label(name)]))

        def go_on_if(condition: Value) -> None:
            test = f"br {condition}, label %{name}.body, label %{name}.end"
            self._scopes[-1].lines += [test, self._label(f"{name}.body")]

        yield go_on_if
        body = self._close()
        self._scopes[-1].lines += [*body, f"br label %{name}", self._label(f"{name}.end")]

    # Lane by lane, for what the target has no vector instruction. A loop compiles much faster than its
    # unrolled form.

    def spill(self, x: Value, role: Hashable) -> Callable[[Value], Value]:
        """Puts `x` on the stack, until the next use of `role`. The result reads one of its lanes."""
        if x.lanes == 1:
            return lambda lane: x
        stored = self.convert("zext", x, "i8") if x.element == "i1" else x
        slot = self.slot(x.lanes * BYTES[x.element], role)
        self.store(stored, slot)
        return lambda lane: self.convert(
            "trunc", self.load(stored.element, 1, self.offset(slot, stored.element, lane)), x.element
        )

    def collect(
        self, element: str, lanes: int, each: Callable[[Value], Value], count: Value | None = None
    ) -> Value:
        """The vector of `each(lane)`. Lanes from `count` on are zero."""
        stored = "i8" if element == "i1" else element
        slot, work = self.slot(lanes * BYTES[element], "collected"), self.work
        if count:
            self.store(zeros(stored, lanes), slot)
        with self.loop(integer(0), count or integer(lanes)) as lane:
            self.store(self.convert("zext", each(lane), stored), self.offset(slot, stored, lane))
        self.work += (self.work - work) * lanes
        return self.convert("trunc", self.load(stored, lanes, slot), element)

    def lane_by_lane(self, element: str, operation: Callable[..., Value], *operands: Value) -> Value:
        lanes = max([operand.lanes for operand in operands])
        if lanes == 1:
            return operation(*operands)
        readers = [self.spill(operand, position) for position, operand in enumerate(operands)]
        return self.collect(element, lanes, lambda lane: operation(*[read(lane) for read in readers]))
