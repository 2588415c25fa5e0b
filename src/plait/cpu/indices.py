"""Sizes, and the vectors of indices and masks that are affine in the lane."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce

from plait.base.sizes import Apply, Size, Symbol, at_most
from plait.cpu.builder import Builder, Value, integer, integers


class Indices:
    """Computes sizes in one function. `lookup` gives the value of a symbol."""

    def __init__(self, b: Builder, lookup: Callable[[Symbol], Value]) -> None:
        self.b, self.lookup = b, lookup

    def size(self, size: Size) -> Value:
        if isinstance(size, int):
            return integer(size)
        products = []
        for monomial, c in size.terms.items():
            if monomial:
                factors = [self.lookup(a) if isinstance(a, Symbol) else self._apply(a) for a in monomial]
                products.append(self._combine("mul nsw", factors + [integer(c)] * (c != 1)))
        total = self._combine("add nsw", products)
        # The constant comes last, so that neighbouring accesses share the rest.
        return self.b.binary("add nsw", total, size.terms[()]) if () in size.terms else total

    def _combine(self, op: str, values: list[Value]) -> Value:
        """Outer values first, so that their part leaves the inner loops."""
        return reduce(lambda x, y: self.b.binary(op, x, y), sorted(values, key=lambda value: value.depth))

    def _apply(self, atom: Apply) -> Value:
        b, left, right = self.b, self.size(atom.left), self.size(atom.right)
        if atom.op in ("min", "max"):
            return b.intrinsic(f"s{atom.op}", left, right)
        if isinstance(atom.right, int) and atom.right > 0 and atom.right.bit_count() == 1:
            if atom.op == "//":
                return b.binary("ashr", left, atom.right.bit_length() - 1)
            return b.binary("and", left, atom.right - 1)
        if not isinstance(atom.right, int) or atom.right < 1:
            right = b.intrinsic("smax", right, integer(1))
        if at_most(0, atom.left):
            quotient = b.binary("udiv", left, right)
        else:  # for negative x, x // d == ~(~x // d)
            sign = b.binary("ashr", left, 63)
            quotient = b.binary("xor", b.binary("udiv", b.binary("xor", left, sign), right), sign)
        return quotient if atom.op == "//" else b.binary("sub", left, b.binary("mul", quotient, right))

    def clamp(self, size: Size, low: int, high: int) -> Value:
        if isinstance(size, int):
            return integer(min(max(size, low), high))
        value = self.size(size)
        if not at_most(low, size):
            value = self.b.intrinsic("smax", value, integer(low))
        return value if at_most(size, high) else self.b.intrinsic("smin", value, integer(high))

    def ramp(self, base: Size, stride: Size, lanes: int) -> Value:
        """`base + lane * stride`."""
        if stride == 0 or lanes == 1:
            return self.size(base)
        if isinstance(stride, int):
            steps = integers([lane * stride for lane in range(lanes)], "i64")
        else:
            steps = self.b.binary("mul", integers(range(lanes), "i64"), self.size(stride))
        return steps if base == 0 else self.b.binary("add", steps, self.size(base))

    def holds(self, base: Size, stride: Size, lanes: int) -> Value:
        """`base + lane * stride >= 0`, without 64-bit vectors where the stride allows."""
        b = self.b
        if isinstance(base, int) and isinstance(stride, int):
            return integers([base + lane * stride >= 0 for lane in range(lanes)], "i1")
        if stride == 0 or lanes == 1 or not isinstance(stride, int) or abs(stride) * lanes >= 1 << 31:
            return b.binary("icmp sge", self.ramp(base, stride, lanes), 0)
        if stride == -1 and b.target.has("avx512bw") and lanes in (8, 16, 32, 64):
            count = self.clamp(base + 1, 0, lanes)
            bits = b.invert(b.binary("shl", integer(-1), count))
            if lanes == 64:
                bits = b.select(b.binary("icmp eq", count, 64), integer(-1), bits)
            return b.convert("bitcast", b.convert("trunc", bits, f"i{lanes}"), "i1", lanes)
        reach = abs(stride) * lanes
        narrow = b.convert("trunc", self.clamp(base, -reach, reach), "i32")
        return b.binary("icmp sge", narrow, integers([-lane * stride for lane in range(lanes)], "i32"))
