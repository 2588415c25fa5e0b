"""The primitives of the loop IR as LLVM instructions. None carries a fast-math flag."""

from __future__ import annotations

import numpy as np

from plait.base.dtypes import BOOL, F32, F64, DType
from plait.cpu.builder import BYTES, Builder, Value, constant, integer, zeros

_FLOAT_INSTRUCTIONS = {
    **{"add": "fadd", "sub": "fsub", "mul": "fmul"},
    **{"eq": "fcmp oeq", "ne": "fcmp une", "lt": "fcmp olt", "le": "fcmp ole"},
}
_INTEGER_INSTRUCTIONS = {
    **{name: name for name in ("add", "sub", "mul", "and", "or", "xor", "shl")},
    **{"eq": "icmp eq", "ne": "icmp ne"},
}
_DIVISION_WORK = 4  # a division or square root takes the time of about this many other instructions


def primitive(b: Builder, name: str, dtype: DType, args: list[Value]) -> Value:
    """`dtype` is that of the operands."""
    return _on_floats(b, name, args) if dtype.kind == "f" else _on_integers(b, name, dtype, args)


def _on_floats(b: Builder, name: str, args: list[Value]) -> Value:
    x = args[0]
    match name:
        case "neg":
            return b.pure(x.element, x.lanes, f"fneg {x}", x)
        case "abs":
            return b.intrinsic("fabs", x)
        case "min" | "max":
            return b.select(b.binary("fcmp olt" if name == "min" else "fcmp ogt", *args), *args)
        case "div" | "sqrt":
            before = b.work
            result = b.binary("fdiv", *args) if name == "div" else b.intrinsic(name, x)
            b.work += (b.work - before) * _DIVISION_WORK
            return result
        case "scale":
            return _scale(b, *b.alike(*args))
        case "rem":
            return b.lane_by_lane(x.element, lambda p, q: b.binary("frem", p, q), *args)
        case "fma" if b.target.is_x86 and not b.target.has("fma"):
            return _fma_in_software(b, b.alike(*args))
        case "fma" | "floor" | "ceil" | "trunc" | "rint":
            return b.intrinsic(name, *args)
    return b.binary(_FLOAT_INSTRUCTIONS[name], *args)


def _scale(b: Builder, x: Value, n: Value) -> Value:
    size = BYTES[x.element]
    if b.target.has("avx512f") and x.lanes > 1:
        width = min(64, max(16, 1 << (x.lanes * size - 1).bit_length())) // size
        name = f"x86.avx512.mask.scalef.{'ps' if size == 4 else 'pd'}.{width * size * 8}"
        every_lane, current_rounding = (
            integer(-1, f"i{max(width, 8)}"),
            [integer(4, "i32")] * (width * size == 64),
        )
        return b.by_register(
            width, lambda p, q: b.call(p, name, p, q, p, every_lane, *current_rounding), x, n
        )
    # Adding 1.5 * 2**fraction leaves n in the low bits. Each half of n is then a normal exponent.
    dtype, whole = (F32, "i32") if size == 4 else (F64, "i64")
    fraction, bias = np.finfo(dtype).nmant, np.finfo(dtype).maxexp - 1
    both = b.convert("bitcast", b.binary("fadd", n, constant(1.5 * 2**fraction + 2 * bias, dtype)), whole)
    half = b.binary("lshr", both, 1)
    for exponent in (half, b.binary("sub", both, half)):
        x = b.binary("fmul", x, b.convert("bitcast", b.binary("shl", exponent, fraction), x.element))
    return x


def _fma_in_software(b: Builder, args: list[Value]) -> Value:
    """LLVM calls the C library once for each lane; a polynomial's worth of those is kept out of line."""
    x = args[0]

    def define(name: str) -> None:
        inner = Builder(b.module)
        params = [Value(x.element, x.lanes, f"%p{i}") for i in range(3)]
        result = inner.lane_by_lane(x.element, lambda *lane: inner.intrinsic("fma", *lane), *params)
        inner.finish(f"internal {x.type} {name}({', '.join(map(str, params))})", result)

    name = b.module.once(("fma", x.type), "fma", define)
    b.work += 10 * x.lanes
    return b.pure(x.element, x.lanes, f"call {x.type} {name}({', '.join(map(str, args))})", *args)


def _on_integers(b: Builder, name: str, dtype: DType, args: list[Value]) -> Value:
    x, sign = args[0], "s" if dtype.kind == "i" else "u"
    match name:
        case "neg":
            return b.binary("sub", zeros(x.element), x)
        case "abs":
            return b.intrinsic("smax", x, b.binary("sub", zeros(x.element), x)) if sign == "s" else x
        case "not":
            return b.invert(x)
        case "min" | "max" if dtype == BOOL:
            return b.binary("and" if name == "min" else "or", *args)
        case "min" | "max":
            return b.intrinsic(sign + name, *args)
        case "shr":
            return b.binary("ashr" if sign == "s" else "lshr", *args)
        case "lt" | "le":
            return b.binary(f"icmp {sign}{name}", *args)
        case "div":
            return _quotient(b, sign, *args)
        case "rem":
            return b.binary("sub", x, b.binary("mul", _quotient(b, sign, *args), args[1]))
    return b.binary(_INTEGER_INSTRUCTIONS[name], *args)


def _quotient(b: Builder, sign: str, x: Value, y: Value) -> Value:
    """No target divides vectors of integers."""

    def divide(p: Value, q: Value) -> Value:
        b.work += _DIVISION_WORK
        return b.binary(f"{sign}div", p, q, traps=True)

    if y.is_constant or x.lanes == y.lanes == 1:
        return divide(x, y)
    if x.element == "i64":
        return b.lane_by_lane("i64", divide, x, y)
    # With more bits in the significand than in the dividend, no quotient rounds up to a whole number.
    real = "float" if BYTES[x.element] <= 2 else "double"
    ratio = _on_floats(b, "div", [b.convert(f"{sign}itofp", operand, real) for operand in (x, y)])
    whole = b.convert(f"fpto{sign}i" if x.element == "i32" else "fptosi", ratio, "i32")
    return b.convert("trunc", whole, x.element)
