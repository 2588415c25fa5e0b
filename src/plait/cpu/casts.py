"""Conversions between dtypes, with the results of NumPy's `astype` on the same architecture."""

from __future__ import annotations

from plait.base.dtypes import BF16, BOOL, F16, F32, F64, HALVES, I32, I64, U32, U64, DType
from plait.cpu.builder import ELEMENTS, Builder, Value, constant, integer, zeros


def cast(b: Builder, x: Value, source: DType, to: DType) -> Value:
    if source == to:
        return x
    if source == BF16 and to.kind in "iu":
        return _truncate_or_zero(b, _from_bfloat16(b, x), to)
    if source in HALVES:
        return cast(b, _from_bfloat16(b, x) if source == BF16 else _from_float16(b, x), F32, to)
    if to == F16:  # an integer that float32 would round is beyond float16's range anyway
        return _to_float16(b, _round_to_odd(b, x, F64) if source == F64 else cast(b, x, source, F32))
    if to == BF16:
        exact = source == F32 or source.itemsize < 4
        return _to_bfloat16(b, cast(b, x, source, F32) if exact else _round_to_odd(b, x, source))
    if to == BOOL:
        return b.binary("fcmp une" if source.kind == "f" else "icmp ne", x, zeros(x.element))
    element, signed = ELEMENTS[to], source.kind == "i"
    if source.kind == "f" and to.kind == "f":
        return b.convert("fpext" if to == F64 else "fptrunc", x, element)
    if source.kind == "f":
        return b.convert(
            "trunc", (_truncate_as_x86 if b.target.is_x86 else _saturate)(b, x, source, to), element
        )
    if source == BOOL and to.kind == "f":
        return b.select(x, constant(1.0, to), zeros(element))
    if source in (I64, U64) and to == F32 and not b.target.is_x86:  # LLVM 20 rounds twice on NEON
        return b.convert("fptrunc", _fit_float64(b, x, source), element)
    if to.kind == "f":
        return b.convert("sitofp" if signed else "uitofp", x, element)
    return b.convert("trunc" if to.itemsize < source.itemsize else "sext" if signed else "zext", x, element)


def _truncate_as_x86(b: Builder, x: Value, source: DType, to: DType) -> Value:
    """x86 converts to int32 or int64, and gives the least value for whatever does not fit."""
    through = I64 if to.itemsize == 8 or to == U32 else I32
    least = integer(-(1 << through.itemsize * 8 - 1), ELEMENTS[through])
    limit = constant(2.0 ** (through.itemsize * 8 - 1), source)

    def signed(x: Value) -> Value:
        fits = b.binary("fcmp olt", b.intrinsic("fabs", x), limit)
        return b.select(fits, b.convert("fptosi", x, least.element), least)

    if to != U64:
        return signed(x)
    high = b.binary("fcmp oge", x, limit)
    low = signed(b.select(high, b.binary("fsub", x, limit), x))
    return b.select(high, b.binary("xor", low, least), low)


def _saturate(b: Builder, x: Value, source: DType, to: DType) -> Value:
    """AArch64 converts to 32 or 64 bits, and gives the nearest value that fits, or 0 for NaN."""
    result = zeros("i64" if to.itemsize == 8 else "i32", x.lanes)
    name = f"fpto{'u' if to in (U32, U64) else 's'}i.sat.{result.suffix}.{x.suffix}"
    return b.call(result, name, x)


def _truncate_or_zero(b: Builder, x: Value, to: DType) -> Value:
    """ml_dtypes gives 0 for whatever does not fit."""
    signed = to.kind == "i"
    limit = 2.0 ** (to.itemsize * 8 - signed)
    above = b.binary("fcmp oge", x, constant(-limit * signed, F32))
    fitting = b.select(
        b.binary("and", above, b.binary("fcmp olt", x, constant(limit, F32))), x, zeros("float")
    )
    return b.convert("fptosi" if signed else "fptoui", fitting, ELEMENTS[to])


def _bits(b: Builder, x: Value) -> Value:
    return b.convert("bitcast", x, "i32")


def _float(b: Builder, bits: Value) -> Value:
    return b.convert("bitcast", bits, "float")


def _from_bfloat16(b: Builder, x: Value) -> Value:
    return _float(b, b.binary("shl", b.convert("zext", x, "i32"), 16))


def _shift_to_nearest(b: Builder, bits: Value, count: int) -> Value:
    """`bits >> count`, with ties to even."""
    odd = b.binary("and", b.binary("lshr", bits, count), 1)
    return b.binary("lshr", b.binary("add", b.binary("add", bits, (1 << count - 1) - 1), odd), count)


def _to_bfloat16(b: Builder, x: Value) -> Value:
    # In integers, because x86's own instruction flushes denormals to zero.
    bits = _bits(b, x)
    quiet = b.binary("or", b.binary("lshr", bits, 16), 0x40)
    return b.convert(
        "trunc", b.select(b.binary("fcmp uno", x, x), quiet, _shift_to_nearest(b, bits, 16)), "i16"
    )


def _converts_float16(b: Builder) -> bool:
    return not b.target.is_x86 or b.target.has("f16c")


def _from_float16(b: Builder, x: Value) -> Value:
    if _converts_float16(b):
        return b.convert("fpext", b.convert("bitcast", x, "half"), "float")
    wide = b.convert("zext", x, "i32")
    magnitude = b.binary("and", wide, 0x7FFF)
    bias = b.select(
        b.binary("icmp sge", magnitude, 0x7C00), integer(224 << 23, "i32"), integer(112 << 23, "i32")
    )
    normal = b.binary("add", b.binary("shl", magnitude, 13), bias)
    denormal = b.binary("fmul", b.convert("sitofp", magnitude, "float"), constant(2.0**-24, F32))
    unsigned = b.select(b.binary("icmp slt", magnitude, 0x400), _bits(b, denormal), normal)
    return _float(b, b.binary("or", unsigned, b.binary("shl", b.binary("and", wide, 0x8000), 16)))


def _to_float16(b: Builder, x: Value) -> Value:
    if _converts_float16(b):
        return b.convert("bitcast", b.convert("fptrunc", x, "half"), "i16")
    magnitude = b.intrinsic("fabs", x)
    normal = _shift_to_nearest(b, b.binary("sub", _bits(b, magnitude), 112 << 23), 13)
    # Beside 0.5 a float32 is spaced as float16's denormals are, so the addition does the rounding.
    denormal = b.binary("and", _bits(b, b.binary("fadd", magnitude, constant(0.5, F32))), 0x7FF)
    is_denormal = b.binary("fcmp olt", magnitude, constant(2.0**-14, F32))
    result = b.select(is_denormal, denormal, b.intrinsic("smin", normal, integer(0x7C00, "i32")))
    result = b.select(b.binary("fcmp uno", x, x), integer(0x7E00, "i32"), result)
    sign = b.binary("and", b.binary("lshr", _bits(b, x), 16), 0x8000)
    return b.convert("trunc", b.binary("or", result, sign), "i16")


def _cut(b: Builder, bits: Value, count: int) -> Value:
    """Clears the low `count` bits, and sets the next one if any of them was set."""
    low = (1 << count) - 1
    return b.binary("and", b.binary("or", bits, b.binary("add", b.binary("and", bits, low), low)), ~low)


def _fit_float64(b: Builder, x: Value, source: DType) -> Value:
    """A float64 that rounds to the same narrower float as the 64-bit integer `x`."""
    magnitude = b.intrinsic("smax", x, b.binary("sub", integer(0), x)) if source == I64 else x
    return cast(b, b.select(b.binary("icmp ugt", magnitude, 1 << 53), _cut(b, x, 11), x), source, F64)


def _round_to_odd(b: Builder, x: Value, source: DType) -> Value:
    """A float32 that rounds to the same half-precision number as `x`: 13 bits, the last odd if inexact."""
    wide = _fit_float64(b, x, source) if source in (I64, U64) else cast(b, x, source, F64)
    bits = _cut(b, b.convert("bitcast", wide, "i64"), 53 - 13)
    return b.convert("fptrunc", b.convert("bitcast", bits, "double"), "float")
