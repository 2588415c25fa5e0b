// What generated code needs beyond the hardware's primitives. The emulator uses this very file.
#pragma once
#include <hardware.cuh>

#ifndef PLAIT_UNMET
#define PLAIT_UNMET 0
#endif
#define PLAIT_FACT(bit) ((u64(PLAIT_UNMET) >> (bit) & 1) == 0)

template <bool First, class A, class B> struct Either { typedef A type; };
template <class A, class B> struct Either<false, A, B> { typedef B type; };
template <class A, class B> constexpr bool is_same = false;
template <class A> constexpr bool is_same<A, A> = true;
template <class T> constexpr bool is_float = is_same<T, f32> || is_same<T, f64>;
template <class T> constexpr bool is_half = is_same<T, f16> || is_same<T, bf16>;
template <class T> using Unsigned = typename Either<sizeof(T) == 8, u64, u32>::type;

// Indices. Division floors, and a divisor of 0 counts as 1.

template <class A, class B> PLAIT_FUNCTION auto least(A a, B b) { return a < b ? a : b; }
template <class A, class B> PLAIT_FUNCTION auto greatest(A a, B b) { return a > b ? a : b; }

template <class A, class B> PLAIT_FUNCTION auto floor_div(A a, B divisor) {
    const auto b = greatest(divisor, 1);
    return (a < 0 ? a - b + 1 : a) / b;
}

template <class A, class B> PLAIT_FUNCTION auto floor_mod(A a, B divisor) {
    return a - floor_div(a, divisor) * greatest(divisor, 1);
}

// Moves the 16-byte chunks of a row, so that the same chunk of eight rows lies in eight groups of banks.
template <int Shift, int Mask, int Chunk, class I> PLAIT_FUNCTION I swizzle(I i) {
    return i ^ (i >> Shift & Mask) * Chunk;
}

// Integers wrap, which C++ leaves undefined for signed ones.

template <class T> PLAIT_FUNCTION T wrapping_add(T a, T b) { return T(Unsigned<T>(a) + Unsigned<T>(b)); }
template <class T> PLAIT_FUNCTION T wrapping_sub(T a, T b) { return T(Unsigned<T>(a) - Unsigned<T>(b)); }
template <class T> PLAIT_FUNCTION T wrapping_mul(T a, T b) { return T(Unsigned<T>(a) * Unsigned<T>(b)); }
template <class T> PLAIT_FUNCTION T wrapping_shl(T a, T b) { return T(Unsigned<T>(a) << b); }
template <class T> PLAIT_FUNCTION T wrapping_neg(T a) { return T(0 - Unsigned<T>(a)); }
template <class T> PLAIT_FUNCTION T wrapping_abs(T a) { return a < 0 ? wrapping_neg(a) : a; }

// Floats. PTX leaves the sign of a NaN open, so what only touches the sign goes through the bits.

template <class T> constexpr Unsigned<T> sign_bit = Unsigned<T>(1) << (8 * sizeof(T) - 1);
template <class T> PLAIT_FUNCTION T negated(T x) { return bit_cast<T>(bit_cast<Unsigned<T>>(x) ^ sign_bit<T>); }
template <class T> PLAIT_FUNCTION T magnitude(T x) { return bit_cast<T>(bit_cast<Unsigned<T>>(x) & ~sign_bit<T>); }

// x * 2^n in two steps, of which the first is exact.
template <class T> PLAIT_FUNCTION T scale(T x, T n) {
    constexpr int bias = sizeof(T) == 4 ? 127 : 1023, fraction = sizeof(T) == 4 ? 23 : 52;
    const int whole = int(least(greatest(n, T(2 - 2 * bias)), T(2 * bias))), half = whole >> 1;
    return x * bit_cast<T>(Unsigned<T>(half + bias) << fraction)
             * bit_cast<T>(Unsigned<T>(whole - half + bias) << fraction);
}

// Casts give the results of NumPy's astype on x86.

template <class To, class From> PLAIT_FUNCTION To truncated(From x) {
    if constexpr (is_same<To, u64>) {
        return x >= From(0x1p63) ? u64(truncated<i64>(x - From(0x1p63))) ^ sign_bit<u64> : u64(truncated<i64>(x));
    } else if constexpr (is_same<To, i64> || is_same<To, u32>) {
        return To(magnitude(x) < From(0x1p63) ? i64(x) : i64(sign_bit<u64>));
    } else {
        return To(magnitude(x) < From(0x1p31) ? i32(x) : i32(sign_bit<u32>));
    }
}

// Clears the low bits, and sets the next one if any of them was set: rounding that again does no harm.
template <int Count, class T> PLAIT_FUNCTION T round_to_odd(T bits) {
    constexpr T low = (T(1) << Count) - 1;
    return (bits | ((bits & low) + low)) & ~low;
}

template <class To, class From> PLAIT_FUNCTION To cast(From x) {
    if constexpr (is_same<To, From>) {
        return x;
    } else if constexpr (is_same<From, bf16>) {
        const f32 wide = bit_cast<f32>(u32(x.bits) << 16);
        if constexpr (is_float<To> || is_half<To> || is_same<To, bool>) {
            return cast<To>(wide);
        } else {  // ml_dtypes gives 0 for whatever does not fit
            constexpr bool has_sign = To(-1) < To(0);
            constexpr f32 limit = f32(u64(1) << (8 * sizeof(To) - 1)) * (has_sign ? 1 : 2);
            return wide >= (has_sign ? -limit : 0) && wide < limit ? To(wide) : To(0);
        }
    } else if constexpr (is_same<From, f16>) {
        return cast<To>(widen(x));
    } else if constexpr (is_same<To, f16>) {
        return round_to_f16(typename Either<is_same<From, f64>, f64, f32>::type(x));
    } else if constexpr (is_same<To, bf16>) {
        if constexpr (is_same<From, f32> || sizeof(From) < 4) {
            return round_to_bf16(f32(x));
        } else if constexpr (sizeof(From) == 8 && !is_float<From>) {
            return cast<bf16>(f64(u64(wrapping_abs(x)) > u64(1) << 53 ? round_to_odd<11>(x) : x));
        } else {
            return round_to_bf16(f32(bit_cast<f64>(round_to_odd<40>(bit_cast<u64>(f64(x))))));
        }
    } else if constexpr (is_float<From> && !is_float<To> && !is_same<To, bool>) {
        return truncated<To>(x);
    } else {
        return To(x);
    }
}

// To NumPy every byte but 0 is true, while C++ knows only 1.
PLAIT_FUNCTION bool load(const bool* at) { return load(reinterpret_cast<const u8*>(at)) != 0; }

template <int N> PLAIT_FUNCTION Pack<bool, N> load(const Pack<bool, N>* at) {
    const auto bytes = load(reinterpret_cast<const Pack<u8, N>*>(at));
    Pack<bool, N> value;
#pragma unroll
    for (int k = 0; k < N; ++k) value.lane[k] = bytes.lane[k] != 0;
    return value;
}

// Vectors. Unless they are `Aligned`, they move element by element. Only the first `count` are touched.

template <int N, bool Aligned, class T> PLAIT_FUNCTION Pack<T, N> load_vector(const T* at, int count = N) {
    if (Aligned && count >= N) return load(reinterpret_cast<const Pack<T, N>*>(at));
    Pack<T, N> value = {};
#pragma unroll
    for (int k = 0; k < N - Aligned; ++k) {
        if (k < count) value.lane[k] = load(at + k);
    }
    return value;
}

template <int N, bool Aligned, class T> PLAIT_FUNCTION void store_vector(T* at, Pack<T, N> value, int count = N) {
    if (Aligned && count >= N) return store(reinterpret_cast<Pack<T, N>*>(at), value);
#pragma unroll
    for (int k = 0; k < N - Aligned; ++k) {
        if (k < count) store(at + k, value.lane[k]);
    }
}

// From global memory to an aligned place in shared memory. Elements from `count` on become zero.
template <int N, bool Aligned, class T> PLAIT_FUNCTION void copy_vector(T* to, const T* from, int count = N) {
    if constexpr (Aligned) {
        copy_async<N * sizeof(T)>(to, from, count * sizeof(T));
    } else if constexpr (sizeof(T) >= 4) {
#pragma unroll
        for (int k = 0; k < N; ++k) copy_async<sizeof(T)>(to + k, from + k, k < count ? sizeof(T) : 0);
    } else {
        store_vector<N, true>(to, load_vector<N, false>(from, count));
    }
}

// How many of a vector's N lanes there are if `left` elements remain.
template <int N, class I> PLAIT_FUNCTION int lanes_of(I left) { return int(least(greatest(left, 0), N)); }

// Warps

template <class T> PLAIT_FUNCTION u32 pair(T low, T high) { return u32(low.bits) | u32(high.bits) << 16; }

template <class T> PLAIT_FUNCTION T exchange(T value, int mask) {
    if constexpr (sizeof(T) == 8) {
        const u64 bits = bit_cast<u64>(value);
        const u32 low = shuffle_xor(u32(bits), mask), high = shuffle_xor(u32(bits >> 32), mask);
        return bit_cast<T>(u64(high) << 32 | low);
    } else if constexpr (sizeof(T) == 4) {
        return bit_cast<T>(shuffle_xor(bit_cast<u32>(value), mask));
    } else {
        return T(shuffle_xor(u32(value), mask));
    }
}

// Atomic additions, as NumPy adds in each dtype

template <class T> PLAIT_FUNCTION T sum_of(T a, T b) {
    if constexpr (is_half<T>) return cast<T>(cast<f32>(a) + cast<f32>(b));
    else return T(a + b);
}

template <class T> PLAIT_FUNCTION void add_atomically(T* at, T value) {
    if constexpr (sizeof(T) == 8) {
        typedef typename Either<is_float<T>, f64, u64>::type Added;
        atomic_add(reinterpret_cast<Added*>(at), Added(value));
    } else if constexpr (sizeof(T) == 4 && !is_float<T>) {
        atomic_add(reinterpret_cast<u32*>(at), u32(value));
    } else {
        // The hardware flushes subnormals, which beside a value this large changes no result.
        if constexpr (is_float<T>) {
            if (magnitude(value) >= 0x1p-100f) return atomic_add(at, value);
        }
        typedef typename Either<sizeof(T) == 4, u32, typename Either<sizeof(T) == 2, u16, u8>::type>::type Bits;
        for (Bits old = 0;;) {
            const Bits sum = bit_cast<Bits>(sum_of(bit_cast<T>(is_same<T, bool> ? Bits(old != 0) : old), value));
            const Bits found = compare_and_swap(reinterpret_cast<Bits*>(at), old, sum);
            if (found == old) return;
            old = found;
        }
    }
}
