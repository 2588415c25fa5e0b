"""Loads and stores. No form touches memory outside the span of the active lanes, and no store a gap."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import NamedTuple

from plait.base.sizes import Size
from plait.cpu.builder import BYTES, Builder, Value, integer, integers, type_name, zeros
from plait.cpu.indices import Indices

_SHUFFLED_STRIDE = 4  # up to here, whole vectors and shuffles beat single elements
_UNROLLED_LANES = 16  # up to here, single elements are moved without a loop


class Prefix(NamedTuple):
    """The mask of the lanes below `active`, which may be any integer."""

    active: Size


@dataclass(frozen=True)
class Access:
    """Lane `i` is at `pointer + i * step`, or at `pointer + step[i]` if `step` is a vector.

    `version` is None for memory that never changes, and otherwise differs after every store to it.
    """

    pointer: Value
    element: str
    lanes: int
    step: Size | Value
    mask: Prefix | Value | None
    metadata: str
    version: Hashable
    streamed: bool = False


class Memory:
    def __init__(self, b: Builder, indices: Indices) -> None:
        self.b, self.indices = b, indices

    def load(self, a: Access) -> Value:
        """Lanes that are masked off are zero."""
        b, nothing = self.b, zeros(a.element, a.lanes)
        match a.mask:
            case Prefix(int(count)) if count <= 0:
                return nothing
            case Prefix(int(count)) if count >= a.lanes:
                return self.load(replace(a, mask=None))
            case Prefix(int(count)) if self._narrows(a, count):
                part = b.splat(self.load(replace(a, lanes=count, mask=None)), count)
                return b.shuffle([min(lane, count) for lane in range(a.lanes)], part, zeros(a.element, count))
            case Value(lanes=1):
                return b.branch(a.mask, lambda: self.load(replace(a, mask=None)), lambda: nothing)
        if a.lanes == 1 or a.step == 0:
            one = replace(a, lanes=1, step=1, mask=a.mask and b.any(self.mask(a)))
            value = b.splat(self.load(one) if one.mask else self._read(one), a.lanes)
            return b.select(self.mask(a), value, nothing) if a.mask else value
        if isinstance(a.step, int) and abs(a.step) <= _SHUFFLED_STRIDE:
            if a.mask and not self._masks(a):
                return self._whole_or_else(a, self.load, self._load_in_loop)
            if a.step < 0:
                return self._reverse(self.load(self._reversed(a, a.step)))
            return self._read(a) if a.step == 1 else self._load_spaced(a, a.step)
        if isinstance(a.step, Value) and not a.mask:
            # Sorted data often picks one element for all lanes, and the test is cheap beside a gather.
            differ = b.any(b.binary("icmp ne", a.step, b.shuffle([0], a.step)))
            first = replace(a, pointer=self._pointer(a, 0), step=0)
            return b.branch(differ, lambda: self._gather(a), lambda: self.load(first))
        return self._gather(a)

    def store(self, a: Access, x: Value) -> None:
        b = self.b
        match a.mask:
            case Prefix(int(count)) if count <= 0:
                return None
            case Prefix(int(count)) if count >= a.lanes:
                return self.store(replace(a, mask=None), x)
            case Prefix(int(count)) if self._narrows(a, count):
                return self.store(replace(a, lanes=count, mask=None), b.shuffle(range(count), x))
        if a.mask and self.mask(a).lanes == 1:
            b.branch(self.mask(a), lambda: self.store(replace(a, mask=None), x))
        elif a.lanes == 1 or (a.step == 1 and (not a.mask or self._masks(a))):
            self._write(a, x)
        elif a.step in (1, -1) and a.mask and not self._masks(a):
            self._whole_or_else(a, lambda whole: self.store(whole, x), lambda part: self._scatter(part, x))
        elif a.step == -1:
            self.store(self._reversed(a, -1), self._reverse(x))
        elif isinstance(a.step, int) and 0 < abs(a.step) <= _SHUFFLED_STRIDE and b.target.has("avx512bw"):
            if a.step < 0:
                return self.store(self._reversed(a, a.step), self._reverse(x))
            self._store_spaced(a, a.step, x)
        else:
            self._scatter(a, x)
        return None

    def mask(self, a: Access) -> Value:
        if isinstance(a.mask, Prefix):
            return self.indices.holds(a.mask.active - 1, -1, a.lanes)
        return a.mask or self.b.splat(integer(1, "i1"), a.lanes)

    def _masks(self, a: Access) -> bool:
        """Whether the target has masked loads and stores for this element."""
        return self.b.target.has("avx512bw") or (self.b.target.has("avx2") and BYTES[a.element] >= 4)

    def _narrows(self, a: Access, count: int) -> bool:
        """Whether an access of only `count` lanes beats a mask. Only AVX-512's masks are nearly free."""
        even = count * BYTES[a.element] % 16 == 0
        return not isinstance(a.step, Value) and (even or not self.b.target.has("avx512bw"))

    def _whole_or_else(
        self, a: Access, whole: Callable[[Access], Value | None], part: Callable[[Access], Value | None]
    ) -> Value:
        if isinstance(a.mask, Prefix):
            partial = self.indices.holds(a.lanes - 1 - a.mask.active, 0, 1)
        else:
            partial = self.b.any(self.b.invert(self.mask(a)))
        return self.b.branch(partial, lambda: part(a), lambda: whole(replace(a, mask=None)))

    # Consecutive elements

    def _read(self, a: Access) -> Value:
        result = zeros(a.element, a.lanes)
        if a.mask is None:
            invariant = f", !invariant.load {self.b.module.metadata('')}" * (a.version is None)
            text = f"load {result.type}, {a.pointer}, align {BYTES[a.element]}{invariant}"
            return self._reading(a, text, a.pointer)
        if not self.b.target.has("avx512bw"):
            return self._read_on_avx2(a)
        args = (a.pointer, integer(BYTES[a.element], "i32"), self.mask(a), result)
        return self._reading(a, self.b.declared(result.type, f"masked.load.{result.suffix}.p0", *args), *args)

    def _read_on_avx2(self, a: Access) -> Value:
        """Not by `masked.load`: if LLVM finds late that a register's mask is all off, it loads it whole."""
        b, size, parts = self.b, BYTES[a.element], []
        real, whole, kind = ("float", "i32", "ps") if size == 4 else ("double", "i64", "pd")
        width = (16 if a.lanes * size <= 16 else 32) // size
        mask = b.convert("sext", b.splat(self.mask(a), a.lanes), whole)
        for first in range(0, a.lanes, width):
            picks = [min(lane, a.lanes) for lane in range(first, first + width)]
            args = b.offset(a.pointer, a.element, first), b.shuffle(picks, mask, zeros(whole, a.lanes))
            name = f"x86.avx.maskload.{kind}{'.256' * (width * size == 32)}"
            text = b.declared(type_name(real, width), name, *args)
            parts.append(self._reading(replace(a, element=real, lanes=width), text, *args))
        return b.convert("bitcast", b.shuffle(range(a.lanes), b.concatenate(parts)), a.element)

    def _reading(self, a: Access, text: str, *operands: Value) -> Value:
        if a.version is None:
            return self.b.pure(a.element, a.lanes, text + a.metadata, *operands, traps=True)
        return self.b.pinned(a.element, a.lanes, text + a.metadata, a.version)

    def _write(self, a: Access, x: Value) -> None:
        if a.mask is None:
            whole = a.streamed and (a.lanes * BYTES[a.element]) % 16 == 0
            return self._stream(a, x) if whole else self.b.store(x, a.pointer, a.metadata)
        args = (x, a.pointer, integer(BYTES[a.element], "i32"), self.mask(a))
        return self.b.effect(self.b.declared("void", f"masked.store.{x.suffix}.p0", *args) + a.metadata)

    def _stream(self, a: Access, x: Value) -> None:
        """Only aligned vectors can bypass the caches."""
        b, size = self.b, a.lanes * BYTES[a.element]
        alignment = min(size & -size, b.target.vector_bytes)
        offset = b.binary("and", b.convert("ptrtoint", a.pointer, "i64"), alignment - 1)
        hint = f", !nontemporal {b.module.metadata('i32 1')}"

        def stream() -> None:
            # Without a barrier that it cannot see through, LLVM merges both stores into a plain one.
            b.effect(f"store {x}, {a.pointer}, align {alignment}{hint}{a.metadata}")
            b.effect('call void asm sideeffect "", ""()')

        b.branch(b.binary("icmp eq", offset, 0), stream, lambda: b.store(x, a.pointer, a.metadata))

    def _reverse(self, x: Value) -> Value:
        return self.b.shuffle(reversed(range(x.lanes)), x)

    def _reversed(self, a: Access, step: int) -> Access:
        """The same elements, last lane first."""
        if isinstance(a.mask, Prefix):
            mask: Value | None = self.indices.holds(a.mask.active - a.lanes, 1, a.lanes)
        else:
            mask = a.mask and self._reverse(a.mask)
        return replace(
            a, pointer=self.b.offset(a.pointer, a.element, (a.lanes - 1) * step), step=-step, mask=mask
        )

    # Small strides: consecutive elements and shuffles, a register at a time

    def _registers(self, a: Access) -> list[range]:
        width = self.b.target.vector_bytes // BYTES[a.element]
        return [range(first, min(first + width, a.lanes)) for first in range(0, a.lanes, width)]

    def _windows(self, a: Access, step: int, lanes: range) -> list[tuple[Access, list[int | None]]]:
        """Runs of elements that cover `lanes`, and for each element the lane that it is, if any."""
        b, windows = self.b, []
        for start in range(lanes[0] * step, lanes[-1] * step + 1, len(lanes)):
            # The last run overlaps the one before, rather than reach past the last lane.
            first = min(start, lanes[-1] * step + 1 - len(lanes))
            places = range(first, first + len(lanes))
            owners = [None if place % step or place < start else place // step for place in places]
            mask: Value | None = None
            if isinstance(a.mask, Prefix):
                mask = self.indices.holds((a.mask.active - 1) * step - first, -1, len(lanes))
            elif a.mask:
                picks = [a.lanes if owner is None else owner for owner in owners]
                mask = b.shuffle(picks, a.mask, zeros("i1", a.lanes))
            pointer = b.offset(a.pointer, a.element, first)
            if any(owner is not None for owner in owners):
                windows.append((replace(a, pointer=pointer, lanes=len(lanes), step=1, mask=mask), owners))
        return windows

    def _load_spaced(self, a: Access, step: int) -> Value:
        parts = []
        for lanes in self._registers(a):
            part = zeros(a.element, len(lanes))
            for window, owners in self._windows(a, step, lanes):
                picks = [
                    len(lanes) + owners.index(lane) if lane in owners else lane - lanes[0] for lane in lanes
                ]
                part = self.b.shuffle(picks, part, self.load(window))
            parts.append(part)
        return self.b.concatenate(parts)

    def _store_spaced(self, a: Access, step: int, x: Value) -> None:
        for lanes in self._registers(a):
            part = self.b.shuffle(lanes, x)
            for window, owners in self._windows(a, step, lanes):
                mask = integers([owner is not None for owner in owners], "i1")
                if window.mask:
                    mask = self.b.binary("and", mask, self.mask(window))
                picks = [None if owner is None else owner - lanes[0] for owner in owners]
                self.store(replace(window, mask=mask), self.b.shuffle(picks, part))

    # Any addresses

    def _gather(self, a: Access) -> Value:
        b = self.b
        if b.target.has("avx2") and BYTES[a.element] >= 4:
            result, pointers = zeros(a.element, a.lanes), self._pointers(a)
            args = (pointers, integer(BYTES[a.element], "i32"), self.mask(a), result)
            b.work += a.lanes
            name = f"masked.gather.{result.suffix}.{pointers.suffix}"
            return self._reading(a, b.declared(result.type, name, *args), *args)
        if a.mask or a.lanes > _UNROLLED_LANES:
            return self._load_in_loop(a)
        result = Value(a.element, a.lanes, "poison")
        for lane in range(a.lanes):
            x = self._read(replace(a, pointer=self._pointer(a, lane), lanes=1))
            result = b.pure(a.element, a.lanes, f"insertelement {result}, {x}, i32 {lane}", result, x)
        return result

    def _scatter(self, a: Access, x: Value) -> None:
        b = self.b
        if a.mask or a.lanes > _UNROLLED_LANES:
            count, pointer = self._lane_pointers(a, b.slot(8, "discarded"))
            read, work = b.spill(x, "stored"), b.work
            with b.loop(integer(0), count or integer(a.lanes)) as lane:
                b.store(read(lane), pointer(lane))
            b.work += (b.work - work) * a.lanes
        else:
            for each in range(a.lanes):
                b.store(b.shuffle([each], x), self._pointer(a, each), a.metadata)

    def _load_in_loop(self, a: Access) -> Value:
        self.b.module.add("@zero = private constant i64 0")
        count, pointer = self._lane_pointers(a, Value("ptr", 1, "@zero"))
        return self.b.collect(
            a.element, a.lanes, lambda lane: self.b.load(a.element, 1, pointer(lane)), count
        )

    def _pointer(self, a: Access, lane: int) -> Value:
        at = self.b.shuffle([lane], a.step) if isinstance(a.step, Value) else self.indices.size(a.step * lane)
        return self.b.offset(a.pointer, a.element, at)

    def _pointers(self, a: Access) -> Value:
        if isinstance(a.step, int) and abs(a.step) * a.lanes < 1 << 31:
            steps = integers([lane * a.step for lane in range(a.lanes)], "i32")
        else:
            steps = a.step if isinstance(a.step, Value) else self.indices.ramp(0, a.step, a.lanes)
        return self.b.offset(a.pointer, a.element, steps)

    def _lane_pointers(self, a: Access, elsewhere: Value) -> tuple[Value | None, Callable[[Value], Value]]:
        """How many lanes to visit, if not all, and the address of each: `elsewhere` if it is masked off."""
        b = self.b
        step = b.spill(a.step, "indices") if isinstance(a.step, Value) else self.indices.size(a.step)
        active = b.spill(a.mask, "mask") if isinstance(a.mask, Value) else None

        def pointer(lane: Value) -> Value:
            address = b.offset(
                a.pointer, a.element, step(lane) if callable(step) else b.binary("mul", lane, step)
            )
            return b.select(active(lane), address, elsewhere) if active else address

        return self.indices.clamp(a.mask.active, 0, a.lanes) if isinstance(a.mask, Prefix) else None, pointer
