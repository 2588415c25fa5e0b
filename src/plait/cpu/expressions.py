"""Evaluates the expressions of one LLVM function, and keeps what its names are bound to."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple, TypeAlias

from plait.base.dag import postorder
from plait.base.dtypes import BOOL, I64, U8
from plait.base.sizes import Size, Symbol, terms
from plait.cpu.arithmetic import primitive
from plait.cpu.builder import ELEMENTS, Builder, Value, constant, integer, zeros
from plait.cpu.casts import cast
from plait.cpu.indices import Indices
from plait.cpu.memory import Access, Memory, Prefix
from plait.cpu.tables import lookup
from plait.loops.expr import (
    Buffer,
    Call,
    Const,
    Expr,
    Function,
    Holds,
    Index,
    Load,
    Lookup,
    Prim,
    Shuffle,
    Var,
    displacements,
)

Name: TypeAlias = Symbol | Var | Buffer
Side: TypeAlias = tuple[tuple[Expr, int], ...]
"""Where a node is needed: the `choose` nodes around it, outermost first, each with the operand's position."""

_CHEAP_SIDE = 3  # a side with no more primitives than this costs less than a branch


class _Known(NamedTuple):
    value: Value
    reads: frozenset[Buffer]  # a store to any of these makes the value stale


class Evaluator:
    """`outer` supplies the names that are bound outside this function.

    A value may have one lane where its expression has more: it is repeated only when it must be.
    In an inlined formula it is the other way round, and `lanes` are those of the call.
    """

    def __init__(self, b: Builder, outer: Callable[[Name], Value], lanes: int = 1) -> None:
        self.b, self._outer, self._lanes = b, outer, lanes
        self.indices = Indices(b, self.find)
        self._memory = Memory(b, self.indices)
        self._bound: dict[Name, Value] = {}
        self._captured: dict[Name, Value] = {}
        self._known: dict[Expr, _Known] = {}
        self._recent: list[Expr] = []
        self._readers: defaultdict[Buffer, list[Expr]] = defaultdict(list)
        self._versions: Counter[Buffer] = Counter()
        self._redirected: set[Buffer] = set()
        self._overlaps: defaultdict[Buffer, set[Buffer]] = defaultdict(set)
        self._used_lanes: dict[Expr, Value] = {}  # of the cold calls in a side that is being written

    def find(self, name: Name) -> Value:
        if name not in self._bound and name not in self._captured:
            self._captured[name] = self._outer(name)
        return self._bound.get(name) or self._captured[name]

    def bind(self, name: Name, value: Value) -> None:
        """Until the end of the scope."""
        if name in self._bound or name in self._captured:
            self._known.clear()
        self._bound[name] = value

    @contextmanager
    def scope(self) -> Iterator[None]:
        bound, mark = self._bound, len(self._recent)
        self._bound = dict(bound)
        yield
        self._bound = bound
        for expr in self._recent[mark:]:
            self._known.pop(expr, None)
        del self._recent[mark:]

    def overwrite(self, buffer: Buffer) -> None:
        """Forgets all that was read from `buffer`."""
        for each in (buffer, *self._overlaps.get(buffer, ())):
            self._versions[each] += 1
            for expr in self._readers.pop(each, ()):
                self._known.pop(expr, None)

    def redirect(self, buffer: Buffer, condition: Expr, source: Buffer, offset: Size, other: Buffer) -> None:
        self._redirected.add(buffer)
        for under in (source, other):
            if under.memory != "input":
                for each in (under, *self._overlaps[under]):
                    self._overlaps[each].add(buffer)
                    self._overlaps[buffer].add(each)
        self.overwrite(buffer)
        there = self.address(source, Index(I64, 1, (), offset))
        self.bind(buffer, self.b.select(self.value(condition), there, self.find(other)))

    def address(self, buffer: Buffer, at: Expr) -> Value:
        """The place of one element."""
        return self._access(buffer, at, None, 1).pointer

    def value(self, root: Expr) -> Value:
        if root not in self._known:
            order = postorder([root], lambda expr: [x for x in _operands(expr) if x not in self._known])
            self._evaluate(_sides(order), ())
        return self._known[root].value

    def _evaluate(self, sides: dict[Side, list[Expr]], side: Side) -> None:
        for expr in sides.get(side, ()):
            if _is_choice(expr):
                self._known[expr] = self._choose(expr, sides, side)
            else:
                reads = [self._known[x].reads for x in _operands(expr)]
                if isinstance(expr, Load) and expr.buffer.memory != "input":
                    reads.append(frozenset([expr.buffer]))
                self._known[expr] = _Known(self._node(expr), frozenset().union(*reads))
            self._recent.append(expr)
            for buffer in self._known[expr].reads:
                self._readers[buffer].append(expr)

    def _node(self, expr: Expr) -> Value:
        b = self.b
        if isinstance(expr, Load):
            return self._load(expr)
        args = [self._known[arg].value for arg in expr.args]
        match expr:
            case Prim(name="select"):
                return b.select(*args)
            case Prim(name="cast"):
                return cast(b, args[0], expr.args[0].dtype, expr.dtype)
            case Prim(name="bitcast"):
                if BOOL in (expr.dtype, expr.args[0].dtype):
                    return cast(b, args[0], expr.args[0].dtype, expr.dtype)
                return b.convert("bitcast", args[0], ELEMENTS[expr.dtype])
            case Prim(name=name):
                return primitive(b, name, expr.args[0].dtype, args)
            case Const(value=value):
                return constant(value, expr.dtype)
            case Var():
                return self.find(expr)
            case Index(base=base, stride=stride):
                return self.indices.ramp(base, stride, expr.lanes)
            case Holds(base=base, stride=stride):
                return self.indices.holds(base, stride, expr.lanes)
            case Shuffle(picks=picks):
                return b.shuffle(picks, *[b.splat(arg, expr.args[0].lanes) for arg in args])
            case Lookup():
                return lookup(b, self._memory, expr, args[0])
            case Call(function=function) if function.cold:
                return _call_cold(b, function, args, self._used_lanes.pop(expr, integer(1, "i1")))
            case Call(function=function):
                return _inline(b, function, args)
        raise TypeError(f"no code for {type(expr).__name__}")

    def _choose(self, expr: Expr, sides: dict[Side, list[Expr]], outer: Side) -> _Known:
        b = self.b
        condition, reads = self._known[expr.args[0]].value, [self._known[expr.args[0]].reads]
        nodes = {position: sides.get((*outer, (expr, position)), []) for position in (1, 2)}
        cold = [position for position in (1, 2) if any(map(_is_cold, nodes[position]))]
        lanes = max(expr.lanes, self._lanes)

        def take(position: int) -> Value:
            with self.scope():
                self._evaluate(sides, (*outer, (expr, position)))
                reads.append(self._known[expr.args[position]].reads)
                return b.splat(self._known[expr.args[position]].value, lanes)

        def takers(position: int) -> Value:
            return condition if position == 1 else b.invert(condition)

        def wanted(position: int) -> Value:
            return b.any(takers(position))

        def take_if_wanted(position: int) -> Value:
            if _is_cheap(nodes[position]):
                return take(position)
            return b.branch(
                wanted(position), lambda: take(position), lambda: zeros(ELEMENTS[expr.dtype], lanes)
            )

        if len(cold) == 1:
            rare, usual = cold[0], take(3 - cold[0])

            def mixed() -> Value:
                if not any(isinstance(node, Shuffle) or _is_choice(node) for node in nodes[rare]):
                    self._used_lanes.update(dict.fromkeys(filter(_is_cold, nodes[rare]), takers(rare)))
                return b.select(condition, *((take(1), usual) if rare == 1 else (usual, take(2))))

            result = b.branch(wanted(rare), mixed, lambda: usual, rare=True)
        elif condition.lanes == 1 and not all(map(_is_cheap, nodes.values())):
            result = b.branch(condition, lambda: take(1), lambda: take(2))
        else:
            result = b.select(condition, take_if_wanted(1), take_if_wanted(2))
        return _Known(result, frozenset().union(*reads))

    def _access(self, buffer: Buffer, index: Expr, mask: Expr | None, lanes: int) -> Access:
        b, element = self.b, ELEMENTS[U8 if buffer.dtype == BOOL else buffer.dtype]
        step: Size | Value
        pointer, (index, added) = self.find(buffer), displacements(index)
        for term in added:
            pointer = b.offset(pointer, element, self.value(term))
        if isinstance(index, Index):
            shift = terms(index.base).get((), 0)
            pointer = b.offset(pointer, element, self.indices.size(index.base - shift))
            pointer, step = b.offset(pointer, element, shift), index.stride if index.lanes > 1 else 0
        elif (at := self.value(index)).lanes == 1:
            pointer, step = b.offset(pointer, element, at), 0
        else:
            step = at
        active: Prefix | Value | None = None
        if isinstance(mask, Const):
            active = None if mask.value else Prefix(0)
        elif isinstance(mask, Holds) and _is_prefix(mask):
            active = Prefix(mask.base + 1)
        elif mask is not None:
            active = self.value(mask)
        version = None if buffer.memory == "input" else (buffer, self._versions[buffer])
        alias = "" if buffer in self._redirected else b.module.alias_class(buffer)
        return Access(pointer, element, lanes, step, active, alias, version, buffer.streamed)

    def _load(self, expr: Load) -> Value:
        index, mask = (*expr.args, None)[:2]
        assert index is not None
        a = self._access(expr.buffer, index, mask, expr.lanes)
        if a.mask and _is_inside(expr.buffer, index):
            whole = self._memory.load(replace(a, mask=None))
            loaded = self.b.select(self._memory.mask(a), whole, zeros(a.element))
        else:
            loaded = self._memory.load(a)
        return cast(self.b, loaded, U8, BOOL) if expr.dtype == BOOL else loaded

    def store(self, buffer: Buffer, index: Expr, value: Expr, mask: Expr | None) -> None:
        x = self.value(value)
        x = self.b.splat(cast(self.b, x, BOOL, U8) if buffer.dtype == BOOL else x, index.lanes)
        a = self._access(buffer, index, mask, index.lanes)
        if a.mask and _is_inside(buffer, index) and self.b.is_slot(self.find(buffer)):
            x = self.b.select(self._memory.mask(a), x, self._memory.load(replace(a, mask=None)))
            a = replace(a, mask=None)
        self._memory.store(a, x)
        self.overwrite(buffer)


def _is_inside(buffer: Buffer, index: Expr) -> bool:
    """Whether all lanes are at fixed places in a scratch buffer. A mask would keep it out of registers."""
    match index, buffer.size:
        case Index(base=int(base), stride=int(stride)), int(size):
            return 0 <= base < size and 0 <= base + stride * (index.lanes - 1) < size
    return False


def _is_prefix(mask: Expr) -> bool:
    return isinstance(mask, Holds) and mask.stride == -1 and mask.lanes > 1


def _operands(expr: Expr) -> tuple[Expr, ...]:
    """What must be in registers first. An access takes affine indices and prefix masks as they are."""
    if isinstance(expr, Load):
        return tuple([arg for arg in expr.args if not isinstance(arg, Index) and not _is_prefix(arg)])
    return expr.args


def _is_choice(expr: Expr) -> bool:
    return isinstance(expr, Prim) and expr.name == "choose"


def _is_cold(expr: Expr) -> bool:
    return isinstance(expr, Call) and expr.function.cold


def _is_cheap(nodes: list[Expr]) -> bool:
    work = [node for node in nodes if not isinstance(node, Const | Var)]
    return len(work) <= _CHEAP_SIDE and not any(
        isinstance(node, Load | Call) or _is_choice(node) for node in work
    )


def _sides(order: list[Expr]) -> dict[Side, list[Expr]]:
    """Puts each node in the innermost side that holds all its uses, so that none is written twice."""
    if not any(map(_is_choice, order)):
        return {(): order}
    where: dict[Expr, Side] = {order[-1]: ()}
    for expr in reversed(order):
        for position, operand in enumerate(_operands(expr)):
            side = (*where[expr], (expr, position)) if position and _is_choice(expr) else where[expr]
            other = where.get(operand, side)
            side = side[: len(other)]
            while side != other[: len(side)]:
                side = side[:-1]
            where[operand] = side
    sides: dict[Side, list[Expr]] = {}
    for expr in order:
        sides.setdefault(where[expr], []).append(expr)
    return sides


def _unbound(name: Name) -> Value:
    raise KeyError(f"a function's formula uses {name.name}, which is not one of its parameters")


def _inline(b: Builder, function: Function, args: list[Value]) -> Value:
    params, result = function.definition
    inner = Evaluator(b, _unbound, max([arg.lanes for arg in args]))
    for param, arg in zip(params, args, strict=True):
        inner.bind(param, arg)
    return inner.value(result)


def _call_cold(b: Builder, function: Function, args: list[Value], used: Value) -> Value:
    """Calls the one-lane copy of `function` for each lane that is `used`."""
    element = ELEMENTS[function.definition[1].dtype]

    def define(name: str) -> None:
        inner = Builder(b.module)
        params = [Value(arg.element, 1, f"%p{i}") for i, arg in enumerate(args)]
        header = f"internal {element} {name}({', '.join(map(str, params))})"
        inner.finish(header, _inline(inner, function, params), "noinline ")

    name = b.module.once(function, "".join(c if c.isalnum() else "_" for c in function.name), define)

    def call(is_used: Value, *lane: Value) -> Value:
        text = f"call {element} {name}({', '.join(map(str, lane))})"
        return b.branch(is_used, lambda: b.pinned(element, 1, text), lambda: zeros(element))

    return b.lane_by_lane(element, call, used if any(arg.lanes > 1 for arg in args) else b.any(used), *args)
