// Half precision, and the arithmetic of tensor cores.
#pragma once

#include <math.h>
#include <string.h>

#include "../include/interface.h"

namespace emulator {

template <class To, class From> To as(From x) {
    To y;
    memcpy(&y, &x, sizeof y);
    return y;
}

inline f64 power_of_two(int n) { return as<f64>(u64(n + 1023) << 52); }
inline int exponent_of(f64 x) { return int(as<u64>(x) >> 52 & 0x7FF) - 1023; }
inline int larger(int a, int b) { return a > b ? a : b; }
inline f32 canonical(f32 x) { return x == x ? x : as<f32>(0x7FFFFFFFu); }
inline f32 flushed(f32 x) { return fabsf(x) < 0x1p-126f ? copysignf(0, x) : x; }

// A 16-bit format with so many bits of fraction.
template <int Fraction> struct Half {
    static constexpr int BIAS = (1 << (14 - Fraction)) - 1, LEAST = 1 - BIAS;
    static constexpr u32 INFINITE = 0x7FFF >> Fraction << Fraction;

    static f32 widen(u16 bits) {
        const u32 magnitude = bits & 0x7FFF, field = magnitude >> Fraction;
        if (magnitude > INFINITE) return canonical(NAN);
        const u32 significand = (magnitude & ((1 << Fraction) - 1)) | (field ? 1 << Fraction : 0);
        const f64 unit = power_of_two(larger(field, 1) - BIAS - Fraction);
        const f32 value = magnitude == INFINITE ? INFINITY : significand * unit;
        return as<f32>(as<u32>(value) | u32(bits >> 15) << 31);
    }

    static u16 round(f64 x) {
        if (x != x) return 0x7FFF;
        const u32 sign = as<u64>(x) >> 63 << 15;
        const int exponent = larger(exponent_of(x), LEAST);
        if (exponent > BIAS) return sign | INFINITE;
        // A significand that rounds up to the next power of two carries into the exponent.
        const u32 significand = u32(rint(fabs(x) * power_of_two(Fraction - exponent)));
        return sign | ((u32(exponent - LEAST) << Fraction) + significand);
    }
};
typedef Half<10> F16;
typedef Half<7> BF16;

// An operand of a tensor core. Subnormals have the least exponent, and zeros one that never counts.
struct Operand {
    static constexpr int NONE = -400;
    f64 value;
    int exponent;

    static Operand of(f32 x, int least) { return {x, x == 0 ? NONE : larger(exponent_of(x), least)}; }
};

// The manual leaves the order and rounding of mma's sums open. This follows the parameters that Khattak and
// Mikaitis found by experiment ("Accurate Models of NVIDIA Tensor Cores", arXiv:2512.07004): exact products,
// and the running sum, are aligned to the largest of their exponents and cut to `bits` bits after the point;
// their sum is exact, and is then rounded towards zero.
inline f32 add_products(f32 c, const Operand* a, const Operand* b, int terms, int bits) {
    int top = larger(Operand::of(c, -126).exponent, -133);
    for (int k = 0; k < terms; ++k) top = larger(top, a[k].exponent + b[k].exponent);
    if (top > 2 * 127) {  // An infinity or a NaN is among them, with the exponent 1024.
        f64 sum = c;
        for (int k = 0; k < terms; ++k) sum += a[k].value * b[k].value;
        return canonical(f32(sum));
    }
    const f64 scale = power_of_two(bits - top);
    i64 units = i64(c * scale);
    for (int k = 0; k < terms; ++k) units += i64(a[k].value * b[k].value * scale);
    const f64 sum = f64(units) * power_of_two(top - bits);
    if (fabs(sum) >= 0x1p128) return copysignf(INFINITY, sum);
    const f32 nearest = f32(sum);
    return fabs(f64(nearest)) > fabs(sum) ? as<f32>(as<u32>(nearest) - 1) : nearest;
}

// Ampere adds eight products at a time. Hopper adds all sixteen, and keeps one more bit.
inline f32 dot16(f32 c, const Operand* a, const Operand* b, u64 arch) {
    if (arch >= 90) return add_products(c, a, b, 16, 25);
    return add_products(add_products(c, a, b, 8, 24), a + 8, b + 8, 8, 24);
}

}  // namespace emulator
