"""Loads and stores as C++: as wide as can be proved aligned, or be checked at the launch."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

from plait.base.dtypes import SHORT_NAMES
from plait.base.sizes import Poly, Size, Symbol, terms
from plait.cuda.expressions import Expressions, Library, Value
from plait.cuda.indices import Indices
from plait.cuda.ir import DeviceKernel
from plait.cuda.module import Fact
from plait.cuda.target import WIDEST_ACCESS
from plait.cuda.text import Names, Text, bare, literal
from plait.loops.expr import (
    Buffer,
    Expr,
    Holds,
    Index,
    Intrinsic,
    Load,
    Prim,
    displacements,
    index,
    subexpressions,
)
from plait.loops.ir import Store

_FACT_BITS = 63  # after that of the indices. More arrays than this share them
_LEAST_COPY = 4  # bytes that cp.async can move


@dataclass
class _Assumed:
    name: str
    alignment: int = 1
    multiples: dict[tuple[Size, int], None] = field(default_factory=dict)


def _factors(mask: Expr | None) -> Iterator[Expr]:
    if isinstance(mask, Prim) and mask.name == "and":
        for arg in mask.args:
            yield from _factors(arg)
    elif mask is not None:
        yield mask


def _is_prefix(mask: Expr | None) -> bool:
    """Whether the lanes that it leaves on are the first ones."""
    return all(f.lanes == 1 or (isinstance(f, Holds) and f.stride == -1) for f in _factors(mask))


def _as_ramp(at: Expr) -> Expr:
    """For judging alignment only: the index of a table's row, with a symbol for the number of the row."""
    ramp, added = displacements(at)
    if not added or not isinstance(ramp, Index):
        return at
    base = ramp.base
    for k, term in enumerate(added):
        step = term.args[1] if isinstance(term, Prim) and term.name == "mul" else None
        base += Symbol(f"@{k}").size * (step.base if isinstance(step, Index) else 1)
    return index(base, ramp.stride, ramp.lanes)


class Memory(Expressions):
    def __init__(self, kernel: DeviceKernel) -> None:
        names = self.names = Names()
        super().__init__(Text(names), Indices(kernel.sizes, names), Library(names))
        self.kernel = kernel
        self.assumed: dict[Buffer, _Assumed] = {}

    def name(self, buffer: Buffer) -> str:
        return self.names.of(buffer, buffer.name)

    def facts(self) -> Iterator[tuple[str, Fact]]:
        buffers = self.kernel.buffers
        for k, (buffer, assumed) in enumerate(self.assumed.items()):
            pointer = buffers.index(buffer) if buffer in buffers else None
            yield (
                assumed.name,
                Fact(2 << k % _FACT_BITS, pointer, assumed.alignment, tuple(assumed.multiples)),
            )

    # Addresses

    def offset(self, buffer: Buffer, at: Expr, lane: int) -> str:
        swizzle = self.kernel.swizzles.get(buffer)
        chunk = WIDEST_ACCESS // buffer.dtype.itemsize
        moved = f"swizzle<{swizzle.shift}, {swizzle.mask}, {chunk}>" if swizzle else ""
        if not isinstance(at, Index):
            text = bare(self.value(at).lane(lane))
            return f"{moved}({text})" if swizzle else text
        size = at.base + at.stride * lane
        if swizzle is None:
            return bare(self.indices.text(size))
        # Whole periods are added afterwards, so that what is swizzled stays the same through a loop.
        period = swizzle.mask + 1 << swizzle.shift
        whole = sum((Poly({m: c}) if m else c for m, c in terms(size).items() if c % period == 0), 0)
        text = f"{moved}({bare(self.indices.text(size - whole))})"
        return text if whole == 0 else f"{bare(self.indices.text(whole))} + {text}"

    def pointer(self, buffer: Buffer, at: Expr, lane: int = 0) -> str:
        offset = self.offset(buffer, at, lane)
        return self.name(buffer) if offset == "0" else f"&{self.name(buffer)}[{offset}]"

    def width(self, buffer: Buffer, at: Expr, lanes: int, *, proved: bool = False) -> int:
        """How many neighbouring lanes can move together."""
        if not isinstance(at, Index) or at.stride != 1:
            return 1
        proved |= buffer in self.kernel.swizzles  # its neighbours are together only within a chunk
        width = math.gcd(lanes, WIDEST_ACCESS // buffer.dtype.itemsize)
        while width > 1 and (
            (needed := self.indices.multiples(at.base, width)) is None or (needed and proved)
        ):
            width //= 2
        return width

    def aligned(self, buffer: Buffer, at: Expr, width: int) -> str:
        """The constant that says whether a vector of this width is aligned."""
        assert isinstance(at, Index) or width == 1
        needed = self.indices.multiples(at.base, width) or [] if isinstance(at, Index) else []
        if width == 1 or (not needed and buffer not in self.kernel.buffers):
            return "true"
        if buffer not in self.assumed:
            self.assumed[buffer] = _Assumed(self.names.fresh(f"{self.name(buffer)}_aligned"))
        assumed = self.assumed[buffer]
        assumed.alignment = max(assumed.alignment, width * buffer.dtype.itemsize)
        assumed.multiples.update(dict.fromkeys((size, width) for size in needed))
        return assumed.name

    def count(self, mask: Expr | None, first: int, width: int) -> str:
        """The last argument of an access: how many lanes from `first` on a prefix mask leaves on."""
        tests = [self.value(factor).lane(0) for factor in _factors(mask) if factor.lanes == 1]
        left = [f.base + 1 - first for f in _factors(mask) if isinstance(f, Holds) and f.lanes > 1]
        counts = [f"lanes_of<{width}>({bare(self.indices.text(size))})" for size in left] or [str(width)]
        text = counts[0]
        for other in counts[1:]:
            text = f"least({text}, {other})"
        return "" if mask is None else f", {' && '.join(tests)} ? {text} : 0" if tests else f", {text}"

    # Loads

    def load(self, expr: Load | Intrinsic) -> Value:
        if isinstance(expr, Intrinsic):
            return self.intrinsic(expr)
        buffer, at, mask = expr.buffer, expr.args[0], expr.args[1] if expr.args[1:] else None
        kind, zero = SHORT_NAMES[buffer.dtype], literal(0, buffer.dtype)
        plain = all(not isinstance(node, Load) for node in subexpressions(*expr.args))
        pure = plain and buffer.memory == "input"
        ramp = _as_ramp(at)
        width = self.width(buffer, ramp, expr.lanes) if buffer.memory != "local" and _is_prefix(mask) else 1
        lanes: list[str] = []
        for first in range(0, expr.lanes, width):
            if buffer.memory == "local":
                text = f"{self.name(buffer)}[{self.offset(buffer, at, first)}]"
            elif width == 1:
                text = f"load({self.pointer(buffer, at, first)})"
            else:
                access = f"load_vector<{width}, {self.aligned(buffer, ramp, width)}>"
                text = f"{access}({self.pointer(buffer, at, first)}{self.count(mask, first, width)})"
                pack = self.text.constant("auto", text, pure=pure)
                lanes += [f"{pack}.lane[{k}]" for k in range(width)]
                continue
            text = text if mask is None else f"({self.value(mask).lane(first)} ? {text} : {zero})"
            lanes.append(text if buffer.memory == "local" else self.text.constant(kind, text, pure=pure))
        return Value(lanes, buffer.memory != "local")

    def intrinsic(self, expr: Intrinsic) -> Value:
        kind = SHORT_NAMES[expr.dtype]
        if expr.name == "exchange":
            value, mask = (bare(self.value(arg).lane(0)) for arg in expr.args)
            return Value([self.text.constant(kind, f"exchange<{kind}>({value}, {mask})", pure=False)])
        if expr.name == "pair":  # of halves, in one register
            return Value([f"pair({', '.join(bare(self.value(arg).lane(0)) for arg in expr.args)})"], False)
        if expr.name.startswith("load_matrices"):  # its operand only names the row
            (row,) = expr.args
            assert isinstance(row, Load)
            operands = self.pointer(row.buffer, row.args[0])
        else:
            operands = ", ".join(self.pack(self.value(arg), 0, arg.lanes) for arg in expr.args)
        pack = self.text.constant("auto", f"{expr.name}({operands})", pure=False)
        return Value([f"{pack}.lane[{k}]" for k in range(expr.lanes)])

    def pack(self, value: Value, first: int, width: int) -> str:
        texts = [bare(value.lane(first + k)) for k in range(width)]
        return "{{" + ", ".join(texts) + "}}"

    # Stores

    def store(self, store: Store) -> None:
        buffer, at, mask = store.buffer, store.index, store.mask
        value = self.value(store.value)
        local = buffer.memory == "local"
        if local and at.lanes > 1 and any(_reads_other_lanes(e, store) for e in subexpressions(store.value)):
            value = self.named(value, buffer.dtype)
        width = self.width(buffer, at, at.lanes) if not local and _is_prefix(mask) else 1
        for first in range(0, at.lanes, width):
            if width > 1:
                access = f"store_vector<{width}, {self.aligned(buffer, at, width)}>"
                operands = self.pointer(buffer, at, first), self.pack(value, first, width)
                self.text.say(f"{access}({', '.join(operands)}{self.count(mask, first, width)});")
                continue
            test = "" if mask is None else f"if ({bare(self.value(mask).lane(first))}) "
            if local:
                place = f"{self.name(buffer)}[{self.offset(buffer, at, first)}]"
                self.text.say(f"{test}{place} = {bare(value.lane(first))};")
            else:
                self.text.say(f"{test}store({self.pointer(buffer, at, first)}, {bare(value.lane(first))});")

    def copy(self, store: Store) -> bool:
        """Spells the store as asynchronous copies, if the hardware has those for it."""
        source, at = store.value, store.index
        if store.buffer.memory != "shared" or not isinstance(source, Load) or source.buffer.memory == "local":
            return False
        mask = source.args[1] if source.args[1:] else None
        if (store.mask is not None and store.mask.lanes > 1) or source.lanes != at.lanes:
            return False
        width = min(
            self.width(store.buffer, at, at.lanes, proved=True),
            self.width(source.buffer, source.args[0], at.lanes) if _is_prefix(mask) else 1,
        )
        if width * store.buffer.dtype.itemsize < _LEAST_COPY:
            return False
        test = "" if store.mask is None else f"if ({bare(self.value(store.mask).lane(0))}) "
        access = f"copy_vector<{width}, {self.aligned(source.buffer, source.args[0], width)}>"
        for first in range(0, at.lanes, width):
            places = self.pointer(store.buffer, at, first), self.pointer(source.buffer, source.args[0], first)
            if mask is not None and width == 1:
                count = f", {bare(self.value(mask).lane(first))}"
            else:
                count = self.count(mask, first, width)
            self.text.say(f"{test}{access}({', '.join(places)}{count});")
        return True


def _reads_other_lanes(expr: Expr, store: Store) -> bool:
    if not isinstance(expr, Load) or expr.buffer is not store.buffer:
        return False
    a, b = expr.args[0], store.index
    return not (isinstance(a, Index) and isinstance(b, Index) and (a.base, a.stride) == (b.base, b.stride))
