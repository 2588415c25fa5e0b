"""Sizes as C++, and the facts that make them fast: how far indices reach, and what divides them."""

from __future__ import annotations

from collections import defaultdict

from plait.base import sizes
from plait.base.sizes import Atom, Monomial, Poly, Size, Symbol, at_most, product, symbols, terms
from plait.cuda.text import Names, bare


def _place(term: tuple[Monomial, int]) -> tuple[bool, int]:
    """What is added comes first, and of that the longest steps."""
    monomial, c = term
    return c < 0, -abs(c) if monomial else 0


class Indices:
    """Symbols have the type `index_t`, which is 32 bits wide if `reach` allows it, or come from data and
    are `i64`. C++ then widens the terms that hold one of those, and no other.
    """

    def __init__(self, parameters: tuple[Symbol, ...], names: Names) -> None:
        self.parameters, self.names = frozenset(parameters), names
        self.magnitudes: dict[Symbol, Size | None] = {symbol: symbol.size for symbol in parameters}
        self.definitions: dict[Symbol, Size] = {}
        self.reach: dict[Size, None] = {}
        self.used: set[Symbol] = set()

    def name(self, symbol: Symbol) -> str:
        return self.names.of(symbol, symbol.name)

    def declare(self, symbol: Symbol, largest: Size | None, value: Size | None = None) -> str:
        """Its type and name. Its magnitude is no more than that of `largest`, if there is such a size."""
        magnitude = None if largest is None or self.is_wide(largest) else self.magnitude(largest)
        self.magnitudes[symbol] = magnitude
        self.definitions.pop(symbol, None)
        if value is not None:
            self.definitions[symbol] = sizes.substitute(value, self.definitions)
        return f"{'i64' if magnitude is None else 'index_t'} {self.name(symbol)}"

    def is_wide(self, size: Size) -> bool:
        return any(self.magnitudes[symbol] is None for symbol in symbols(size))

    def magnitude(self, size: Size) -> Size:
        """A bound on the terms that are not wide, and on every sum of them. It joins `reach`."""
        total: Size = 0
        for monomial, c in terms(size).items():
            factors = [self._atom_magnitude(atom) for atom in monomial]
            if not self.is_wide(Poly({monomial: 1})):
                total += abs(c) * product(factors)
        self.reach[total] = None
        return total

    def _atom_magnitude(self, atom: Atom) -> Size:
        if isinstance(atom, Symbol):
            return self.magnitudes[atom] or 0
        left, right = self.magnitude(atom.left), self.magnitude(atom.right)
        if atom.op == "%":
            return right
        if atom.op == "//":
            self.reach[left + right] = None
            known = symbols(atom.right) <= self.parameters and len(terms(atom.right)) == 1
            return left // right + 1 if known and at_most(0, atom.right) else left
        if atom.op == "min" and all(at_most(0, side) for side in (atom.left, atom.right)):
            return sizes.minimum(left, right)
        return left + right

    def text(self, size: Size) -> str:
        """In parentheses, unless it is a single name or number."""
        self.magnitude(size)
        self.used |= symbols(size)
        return self._text(size)

    def _text(self, size: Size) -> str:
        wide = {m: c for m, c in terms(size).items() if m and self.is_wide(Poly({m: 1}))}
        # An offset from data may be far outside. Its address is then never used, but must not overflow.
        wraps = len(wide) > 1 or any(m[1:] or abs(c) != 1 for m, c in wide.items())
        parts = []
        for monomial, c in sorted(terms(size).items(), key=_place):
            atoms = sorted(monomial, key=lambda atom: not self.is_wide(Poly({(atom,): 1})))
            factors = [*map(self._atom, atoms), *[str(abs(c))] * (abs(c) != 1 or not monomial)]
            if wraps and monomial in wide:
                factors[0] = f"u64({bare(factors[0])})"
            parts.append(("- " if c < 0 else "+ ") + " * ".join(factors))
        text = " ".join(parts) or "+ 0"
        text = text[2:] if text[0] == "+" else "-" + text[2:]
        return f"i64({text})" if wraps else text if sizes.as_atom(size) or text.isdigit() else f"({text})"

    def _atom(self, atom: Atom) -> str:
        if isinstance(atom, Symbol):
            return self.name(atom)
        left, right, divisor = self._text(atom.left), self._text(atom.right), atom.right
        if atom.op in ("min", "max"):
            return f"{'least' if atom.op == 'min' else 'greatest'}({bare(left)}, {bare(right)})"
        if isinstance(divisor, int) and divisor > 0 and divisor & divisor - 1 == 0:
            return (
                f"({left} >> {divisor.bit_length() - 1})" if atom.op == "//" else f"({left} & {divisor - 1})"
            )
        if not at_most(0, atom.left):
            return f"floor_{'div' if atom.op == '//' else 'mod'}({bare(left)}, {bare(right)})"
        right = right if isinstance(divisor, int) else f"greatest({bare(right)}, 1)"
        return f"({left} {atom.op[0]} {right})"

    def multiples(self, size: Size, number: int) -> list[Size] | None:
        """Sizes that a launch knows. If `number` divides them all, it divides `size` at every iteration."""
        factors: defaultdict[Monomial, Size] = defaultdict(int)
        for monomial, c in terms(sizes.substitute(size, self.definitions)).items():
            known = [
                Poly({(atom,): 1}) for atom in monomial if symbols(Poly({(atom,): 1})) <= self.parameters
            ]
            varying = tuple(atom for atom in monomial if Poly({(atom,): 1}) not in known)
            factors[varying] += c % number * product(known)
        needed = [factor for factor in factors.values() if factor != 0]
        return None if any(isinstance(factor, int) for factor in needed) else needed
