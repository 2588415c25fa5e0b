"""Axes: how splits and merges derive a stage's loops from its dimensions, and the indices this implies."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import TypeAlias

from plait.base.sizes import Size, Symbol, cdiv, divide, dot, exact_quotient, modulo
from plait.loops.ir import Kind


@dataclass(frozen=True, slots=True)
class Dim:
    number: int
    extent: Size


@dataclass(frozen=True, slots=True)
class Split:
    """`whole` cut into `outer` runs of `inner`. The last runs may reach past its end."""

    whole: Origin
    outer: Size
    inner: Size
    by_inner: bool  # the factor is `inner`, and `outer` follows from it
    fixed: bool  # the factor is a constant of the schedule, whatever the shapes are
    pads: bool = False  # one run covers it, so there is no outer part

    @property
    def parts(self) -> tuple[Part, ...]:
        inner = Part(self, True, self.inner)
        return (inner,) if self.pads else (Part(self, False, self.outer), inner)


@dataclass(frozen=True, slots=True)
class Part:
    split: Split
    is_inner: bool
    extent: Size

    @property
    def is_fixed(self) -> bool:
        return self.split.fixed and self.is_inner == self.split.by_inner


@dataclass(frozen=True, slots=True)
class Merged:
    outer: Origin
    inner: Origin
    extent: Size


Origin: TypeAlias = Dim | Part | Merged
Indices: TypeAlias = dict[Origin, Size]


@dataclass(frozen=True, slots=True)
class Axis:
    """One loop of a stage."""

    origin: Origin
    reduced: bool = False
    kind: Kind = "serial"

    @property
    def extent(self) -> Size:
        return self.origin.extent

    def __repr__(self) -> str:
        notes = ["reduced"] * self.reduced + [self.kind] * (self.kind != "serial")
        return format_extent(self.origin) + (f" ({', '.join(notes)})" if notes else "")


def format_extent(origin: Origin) -> str:
    """A run-time extent is spelled as it was made."""
    match origin:
        case Part(cut) if not isinstance(origin.extent, int) and cut.fixed:
            return f"cdiv({format_extent(cut.whole)}, {cut.inner if cut.by_inner else cut.outer})"
        case Merged(outer, inner) if not isinstance(origin.extent, int):
            return "*".join(
                f"({text})" if " " in text and not text.startswith("cdiv") else text
                for text in map(format_extent, (outer, inner))
            )
    return str(origin.extent)


def least_extent(origin: Origin) -> int:
    """The extent if every dimension were 1: what the factors of the splits alone make of it."""
    match origin:
        case Part(cut) if cut.fixed:
            factor = cut.inner if cut.by_inner else cut.outer
            assert isinstance(factor, int)
            return factor if origin.is_fixed else -(-least_extent(cut.whole) // factor)
        case Part(cut, is_inner=False):
            return least_extent(cut.whole)
        case Merged(outer, inner):
            return least_extent(outer) * least_extent(inner)
    return 1


def is_fixed(origin: Origin) -> bool:
    """Whether the schedule alone gives its extent, whatever the shapes are."""
    match origin:
        case Part(cut):
            return origin.is_fixed or (cut.fixed and is_fixed(cut.whole))
        case Merged(outer, inner):
            return is_fixed(outer) and is_fixed(inner)
    return origin.extent == 1


def split(origin: Origin, factor: Size, *, inner: bool, fixed: bool) -> tuple[Part, ...]:
    other = cdiv(origin.extent, factor)
    return Split(origin, *((other, factor) if inner else (factor, other)), inner, fixed).parts


def pad(origin: Origin, extent: int) -> Part:
    return Split(origin, 1, extent, by_inner=True, fixed=True, pads=True).parts[0]


def merge(outer: Origin, inner: Origin) -> Merged:
    return Merged(outer, inner, outer.extent * inner.extent)


def sources(origin: Origin) -> tuple[Origin, ...]:
    match origin:
        case Part(cut):
            return (cut.whole,)
        case Merged(outer, inner):
            return outer, inner
    return ()


def derives_from(origin: Origin, dim: Dim) -> bool:
    return origin == dim or any(derives_from(source, dim) for source in sources(origin))


def translate(origin: Origin, dims: Mapping[Dim, Dim]) -> Origin | None:
    """The same splits and merges of the corresponding dimensions, if each has one."""
    match origin:
        case Part(cut):
            whole = translate(cut.whole, dims)
            return whole and replace(origin, split=replace(cut, whole=whole))
        case Merged(outer, inner, extent):
            first, second = translate(outer, dims), translate(inner, dims)
            return first and second and Merged(first, second, extent)
    return dims.get(origin)


def loop_variable(depth: int, extent: Size) -> Symbol:
    """Loops are named by depth, so two stages that may share a loop have the very same variable for it."""
    return Symbol(f"i{depth}", 0, extent)


def loop_index(depth: int, extent: Size) -> Size:
    return 0 if extent == 1 else loop_variable(depth, extent).size


@lru_cache(maxsize=1024)
def resolve(axes: tuple[Axis, ...], skip_reduced: bool = False) -> tuple[Indices, tuple[Size, ...]]:
    """The index of everything that the loops determine, and what is negative past the end of a split."""
    known: Indices = {}
    predicates: list[Size] = []

    def learn(origin: Origin, index: Size) -> None:
        known[origin] = index
        match origin:
            case Merged(outer, inner):
                learn(outer, divide(index, inner.extent))
                learn(inner, modulo(index, inner.extent))
            case Part(cut) if all(part in known for part in cut.parts):
                whole = index if cut.pads else dot([known[part] for part in cut.parts], (cut.inner, 1))
                if cut.inner == 0 or exact_quotient(cut.whole.extent, cut.inner) != cut.outer:
                    predicates.append(cut.whole.extent - 1 - whole)
                learn(cut.whole, whole)

    for depth, axis in enumerate(axes):
        if not (skip_reduced and axis.reduced):
            learn(axis.origin, loop_index(depth, axis.extent))
    return known, tuple(predicates)


@lru_cache(maxsize=1024)
def unflattened(axes: tuple[Axis, ...]) -> tuple[Indices, dict[Symbol, Size]]:
    """As `resolve`, with a symbol for each part of an unflattened dimension. Then the symbols' values.

    A symbol knows that it is below its extent. The index that it stands for may not, if the loops overrun.
    """
    known = resolve(axes)[0]
    cuts = {o.split.whole: o.split for o in known if isinstance(o, Part) and not o.split.fixed}
    values: dict[Symbol, Size] = {}

    def spelled(origin: Origin) -> Size:
        if origin in cuts:
            return dot([spelled(part) for part in cuts[origin].parts], (cuts[origin].inner, 1))
        if isinstance(origin, Dim):
            return known[origin]
        values[symbol := Symbol(f"part{len(values)}", 0, origin.extent)] = known[origin]
        return symbol.size

    return {dim: spelled(dim) for dim in known if isinstance(dim, Dim)}, values


def derive(origin: Origin, known: Indices) -> Size:
    """The index along `origin` of the point whose indices along its ancestors are `known`."""
    if origin.extent == 1:
        return 0
    if origin in known:
        return known[origin]
    if isinstance(origin, Merged):
        return dot((derive(origin.outer, known), derive(origin.inner, known)), (origin.inner.extent, 1))
    assert isinstance(origin, Part)
    whole = derive(origin.split.whole, known)
    if origin.split.pads:
        return whole
    return (modulo if origin.is_inner else divide)(whole, origin.split.inner)


def replay(reference: Iterable[Axis], dims: Mapping[Dim, Dim], base: tuple[Axis, ...]) -> tuple[Axis, ...]:
    """Axes derived from `base` that follow `reference` as far as they can, then what is left over."""
    given = {axis.origin: axis.reduced for axis in base}

    def reduced(origin: Origin) -> bool | None:
        """`None` if it does not derive from `base`, or merges a reduced axis with one that is not."""
        if origin in given:
            return given[origin]
        found = {reduced(source) for source in sources(origin)}
        return found.pop() if len(found) == 1 else None

    wanted = [translate(axis.origin, dims) for axis in reference]
    chosen = [origin for origin in wanted if origin is not None and reduced(origin) is not None]
    used: dict[Origin, None] = {}
    pending = list(chosen)
    while pending:
        used[origin := pending.pop()] = None
        if origin not in given:
            pending += sources(origin)
    halves = [part for o in used if isinstance(o, Part) and o not in given for part in o.split.parts]
    rest = [origin for origin in (*given, *halves) if origin not in used]
    return tuple(Axis(origin, bool(reduced(origin))) for origin in chosen + rest)
