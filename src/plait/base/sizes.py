"""Integer expressions: the extents, strides and indices of both IRs.

A `Size` is an `int` or a `Poly`, a polynomial over atoms in one normal form, so `==` compares
structure and a constant is always a plain `int`. Division floors, as in Python. Divisors are
positive: one that is zero at run time is the extent of an empty loop, and back ends divide by 1
instead.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import islice
from typing import Literal, TypeAlias

MOST_AXES = 64  # NumPy's limit
_PROOF_STEPS = 64
_remember = lru_cache(maxsize=1 << 14)


@dataclass(frozen=True, slots=True)
class Symbol:
    """A run-time integer and its facts: `low <= value < limit`, where `None` is no bound."""

    name: str
    low: int | None = 0
    limit: Size | None = None
    key: str = field(init=False, repr=False)

    def __post_init__(self) -> None:
        limit = self.limit.key if isinstance(self.limit, Poly) else self.limit
        object.__setattr__(self, "key", f"{self.name}[{self.low}:{limit}]")

    def __hash__(self) -> int:
        return hash(self.key)

    def __str__(self) -> str:
        return self.name

    @property
    def size(self) -> Poly:
        return Poly({(self,): 1})


@dataclass(frozen=True, slots=True)
class Apply:
    """An operation that polynomials cannot express. Made only by the functions that simplify it."""

    op: Literal["//", "%", "min", "max"]
    left: Size
    right: Size
    key: str = field(init=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "key", f"~{self.op}({_key(self.left)},{_key(self.right)})")

    def __hash__(self) -> int:
        return hash(self.key)

    def __str__(self) -> str:
        if self.op in ("min", "max"):
            return f"{self.op}({self.left}, {self.right})"
        left, right = (f"({s})" if " " in str(s) or "*" in str(s) else s for s in (self.left, self.right))
        return f"({left} {self.op} {right})"


Atom: TypeAlias = Symbol | Apply
Monomial: TypeAlias = tuple[Atom, ...]


class Poly:
    """A sum of monomials with integer coefficients, at least one of which is not constant."""

    __slots__ = ("key", "symbols", "terms")

    def __init__(self, terms: Mapping[Monomial, int]) -> None:
        named = sorted(("*".join([a.key for a in m]) or "~~", m, c) for m, c in terms.items())
        self.terms: dict[Monomial, int] = {m: c for _, m, c in named}
        self.key: str = "+".join([f"{c}{name}" for name, _, c in named])
        found: set[Symbol] = set()
        for monomial in terms:
            for atom in monomial:
                found |= {atom} if isinstance(atom, Symbol) else symbols(atom.left, atom.right)
        self.symbols: frozenset[Symbol] = frozenset(found)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Poly) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __repr__(self) -> str:
        parts = []
        for monomial, c in sorted(self.terms.items(), key=lambda term: (term[1] < 0, not term[0])):
            factors = [str(atom) for atom in monomial] + (
                [str(abs(c))] if abs(c) != 1 or not monomial else []
            )
            parts.append(("- " if c < 0 else "+ ") + "*".join(factors))
        text = " ".join(parts)
        return text[2:] if text[0] == "+" else "-" + text[2:]

    def __add__(self, other: Size) -> Size:
        return _add(self, other) if other != 0 else self

    def __mul__(self, other: Size) -> Size:
        return _multiply(self, other) if other != 1 else self

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        return divide(self, other)

    def __rfloordiv__(self, other: Size) -> Size:
        return divide(other, self)

    def __mod__(self, other: Size) -> Size:
        return modulo(self, other)

    def __rmod__(self, other: Size) -> Size:
        return modulo(other, self)


Size: TypeAlias = int | Poly
Shape: TypeAlias = tuple[Size, ...]


def _key(size: Size) -> str:
    return size.key if isinstance(size, Poly) else str(size)


def terms(size: Size) -> Mapping[Monomial, int]:
    return size.terms if isinstance(size, Poly) else {(): size} if size else {}


def _from_terms(found: Mapping[Monomial, int]) -> Size:
    found = {monomial: c for monomial, c in found.items() if c}
    return Poly(found) if any(found) else found.get((), 0)


def _atom(op: Literal["//", "%", "min", "max"], left: Size, right: Size) -> Poly:
    return Poly({(Apply(op, left, right),): 1})


@_remember
def _add(a: Poly, b: Size) -> Size:
    total = dict(a.terms)
    for monomial, c in terms(b).items():
        total[monomial] = total.get(monomial, 0) + c
    return _from_terms(total)


@_remember
def _multiply(a: Poly, b: Size) -> Size:
    total: dict[Monomial, int] = {}
    for left, c in a.terms.items():
        for right, d in terms(b).items():
            monomial = tuple(sorted(left + right, key=lambda atom: atom.key))
            total[monomial] = total.get(monomial, 0) + c * d
    return _from_terms(total)


def _without(monomial: Monomial, factors: Monomial) -> Monomial | None:
    rest = list(monomial)
    for atom in factors:
        if atom not in rest:
            return None
        rest.remove(atom)
    return tuple(rest)


def _take_multiples(a: Size, divisor: Size) -> tuple[Size, Size]:
    """`(q, r)` with `a == q * divisor + r`, and as many of `a`'s terms in `q` as divide exactly."""
    if divisor == 0:
        return 0, a
    lead, lead_c = max(terms(divisor).items(), key=lambda term: len(term[0]))
    quotient: Size = 0
    for monomial in sorted(terms(a), key=len, reverse=True):
        c, rest = terms(a).get(monomial, 0), _without(monomial, lead)
        if c and rest is not None and c % lead_c == 0:
            step = _from_terms({rest: c // lead_c})
            if len(terms(left := a - step * divisor)) < len(terms(a)):
                quotient, a = quotient + step, left
    return quotient, a


def exact_quotient(a: Size, divisor: Size) -> Size | None:
    """`a / divisor`, if the division is known to leave nothing."""
    quotient, rest = _take_multiples(a, divisor)
    return quotient if rest == 0 else None


def _common_factor(a: Size, divisor: Size) -> tuple[Size, Size, Size] | None:
    """`(f, q, r)` with `a == q * f + r` and `0 <= r < f`, for some `f` that divides `divisor`."""
    if len(terms(divisor)) == 1:
        ((atoms, c),) = terms(divisor).items()
        for monomial, d in terms(a).items():
            shared = tuple(atom for atom in dict.fromkeys(atoms) if atom in monomial)
            if (factor := _from_terms({shared: math.gcd(c, d)})) != 1:
                quotient, rest = _take_multiples(a, factor)
                if _within(rest, factor):
                    return factor, quotient, rest
    return None


def _within(a: Size, limit: Size) -> bool:
    return at_most(0, a) and at_most(a + 1, limit)


@_remember
def divide(a: Size, divisor: Size) -> Size:
    """`a // divisor`, also for two ints and an empty extent."""
    quotient, rest = _take_multiples(a, divisor)
    if divisor == 0 or rest == 0 or _within(rest, divisor):
        return quotient
    if isinstance(divisor, int):
        low, high = bounds(rest)
        if math.isfinite(high - low) and low // divisor == high // divisor:
            return quotient + int(low) // divisor
    if common := _common_factor(rest, divisor):
        return quotient + common[1] // (divisor // common[0])
    match as_atom(rest):
        case Apply("//", inner, first):
            return quotient + inner // (first * divisor)
        case Apply("%", inner, first) if (ratio := exact_quotient(first, divisor)) is not None:
            return quotient + inner // divisor % ratio
    return quotient + _atom("//", rest, divisor)


@_remember
def modulo(a: Size, divisor: Size) -> Size:
    rest = _take_multiples(a, divisor)[1]
    if divisor == 0 or rest == 0:
        return 0
    if isinstance(quotient := rest // divisor, int):
        return rest - quotient * divisor
    if common := _common_factor(rest, divisor):
        factor, high, low = common
        return high % (divisor // factor) * factor + low
    match as_atom(rest):
        case Apply("%", inner, first) if exact_quotient(first, divisor) is not None:
            return inner % divisor
    return _atom("%", rest, divisor)


def cdiv(a: Size, divisor: Size) -> Size:
    exact = exact_quotient(a, divisor)
    return (a + divisor - 1) // divisor if exact is None else exact


def minimum(a: Size, b: Size) -> Size:
    return a if at_most(a, b) else b if at_most(b, a) else _atom("min", *sorted((a, b), key=_key))


def maximum(a: Size, b: Size) -> Size:
    return b if at_most(a, b) else a if at_most(b, a) else _atom("max", *sorted((a, b), key=_key))


def product(sizes: Iterable[Size]) -> Size:
    total: Size = 1
    for size in sizes:
        total *= size
    return total


def dot(indices: Iterable[Size], strides: Iterable[Size]) -> Size:
    """The sum of products, with every `x // d * d + x % d` put back together."""
    total: Size = 0
    for index, stride in zip(indices, strides, strict=True):
        total += index * stride
    return _recombine(total)


@_remember
def _recombine(size: Size) -> Size:
    def divisions(of: Size) -> int:
        return sum(isinstance(atom, Apply) for monomial in terms(of) for atom in monomial)

    for monomial, c in terms(size).items():
        for atom in monomial:
            if isinstance(atom, Apply) and atom.op == "%":
                scale = _from_terms({_without(monomial, (atom,)) or (): c})
                expanded = atom.left - atom.left // atom.right * atom.right
                other = size + scale * (expanded - Poly({(atom,): 1}))
                if divisions(other) < divisions(size):
                    return _recombine(other)
    return size


def dense_strides(shape: Shape, order: Iterable[int] | None = None) -> Shape:
    """The element strides of a packed array whose axes lie in `order`, outermost first."""
    strides: list[Size] = [0] * len(shape)
    step: Size = 1
    for axis in reversed(range(len(shape)) if order is None else tuple(order)):
        strides[axis] = step
        step *= shape[axis]
    return tuple(strides)


def as_atom(size: Size) -> Atom | None:
    """The atom that `size` is, if it is no more than one."""
    if isinstance(size, Poly) and len(size.terms) == 1:
        ((monomial, c),) = size.terms.items()
        if c == 1 and len(monomial) == 1:
            return monomial[0]
    return None


def applications(size: Size) -> Iterator[Apply]:
    """Every division, remainder, minimum and maximum in `size`, inner ones first."""
    for monomial in terms(size):
        for atom in monomial:
            if isinstance(atom, Apply):
                yield from applications(atom.left)
                yield from applications(atom.right)
                yield atom


def symbols(*sizes: Size) -> frozenset[Symbol]:
    return frozenset().union(*[size.symbols for size in sizes if isinstance(size, Poly)])


@lru_cache(maxsize=4096)
def linear(size: Size, symbol: Symbol) -> tuple[Size, Size] | None:
    """`(slope, rest)` with `size == slope * symbol + rest`, if neither need mention `symbol`."""
    if isinstance(size, int) or symbol not in size.symbols:
        return 0, size
    slope, rest = _take_multiples(size, symbol.size)
    return None if symbol in symbols(slope, rest) else (slope, rest)


_OPERATIONS: dict[str, Callable[[Size, Size], Size]] = {
    "//": lambda a, b: a // (b or 1),
    "%": lambda a, b: a % (b or 1),
    "min": minimum,
    "max": maximum,
}


def substitute(size: Size, values: Mapping[Symbol, Size]) -> Size:
    if isinstance(size, int) or size.symbols.isdisjoint(values):
        return size

    def replace(atom: Atom) -> Size:
        if isinstance(atom, Symbol):
            return values.get(atom, atom.size)
        return _OPERATIONS[atom.op](substitute(atom.left, values), substitute(atom.right, values))

    return dot([product(map(replace, monomial)) for monomial in size.terms], size.terms.values())


def evaluate(size: Size, values: Mapping[Symbol, int]) -> int:
    value = substitute(size, values)
    if isinstance(value, Poly):
        raise KeyError(f"no value for the symbols in {value}")
    return value


@_remember
def bounds(size: Size) -> tuple[float, float]:
    """The least and the greatest value, by interval arithmetic; either may be infinite."""
    low: float = 0
    high: float = 0
    for monomial, c in terms(size).items():
        span: tuple[float, float] = (c, c)
        for atom in monomial:
            corners = [a * b if a and b else 0 for a in span for b in _atom_bounds(atom)]
            span = (min(corners), max(corners))
        low, high = low + span[0], high + span[1]
    return low, high


def _atom_bounds(atom: Atom) -> tuple[float, float]:
    if isinstance(atom, Symbol):
        low = -math.inf if atom.low is None else atom.low
        return low, math.inf if atom.limit is None else max(low, bounds(atom.limit)[1] - 1)
    (a, b), (c, d) = bounds(atom.left), bounds(atom.right)
    match atom.op:
        case "min":
            return min(a, c), min(b, d)
        case "max":
            return max(a, c), max(b, d)
        case "%":
            return 0, max(d - 1, 0)
    corners = [x if math.isinf(x) else x // max(y, 1) for x in (a, b) for y in (c, d)]
    return min(corners), max(corners)


@_remember
def at_most(a: Size, b: Size) -> bool:
    """Whether `a <= b` can be proved from the facts of their symbols, with a bounded effort."""
    slacks = [b - a]
    for slack in islice(slacks, _PROOF_STEPS):
        if bounds(slack)[0] >= 0:
            return True
        # Intervals forget that an index is below a symbolic extent: try with the index at its greatest.
        for monomial, c in terms(slack).items():
            for atom in monomial:
                if ceilings := _ceilings(atom):
                    others = _from_terms({_without(monomial, (atom,)) or (): -c})
                    if bounds(others)[0] >= 0 and len(slacks) < _PROOF_STEPS:
                        lowered = [slack + others * (Poly({(atom,): 1}) - ceiling) for ceiling in ceilings]
                        slacks += [new for new in lowered if new not in slacks]
    return False


def _ceilings(atom: Atom) -> tuple[Size, ...]:
    """Symbolic upper bounds."""
    match atom:
        case Symbol(limit=Poly() as limit) | Apply("%", _, Poly() as limit):
            return (limit - 1,)
        case Apply("min", left, right):
            return left, right
    return ()
