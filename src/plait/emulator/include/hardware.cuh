// The hardware's primitives for the host's compiler: each hands its operands to the engine.
// Every kernel compiles this, so it includes no standard header and does no work of its own.
#pragma once

#include "interface.h"

#define PLAIT_FUNCTION static inline
#define PLAIT_COLD static inline
#define PLAIT_TABLE static const
#define __global__
#define __launch_bounds__(...)

#define PLAIT_HERE PLAIT_ANCHOR(__builtin_frame_address(0))
#define PLAIT_SITE const char* file = __builtin_FILE(), int line = __builtin_LINE()
#define PLAIT_CALL(name, ...) PLAIT_HERE->engine->name(__builtin_frame_address(0), file, line, ##__VA_ARGS__)

// Counting follows the branches of a kernel, and those in here would only slow it.
#if defined(__clang__)
#define PLAIT_UNTRACED __attribute__((no_sanitize("coverage")))
#else
#define PLAIT_UNTRACED __attribute__((no_sanitize_coverage))
#endif
#define PLAIT_PRIMITIVE PLAIT_UNTRACED static inline

#define threadIdx (emulator::Coordinate(PLAIT_HERE->thread_index))
#define blockIdx (emulator::Coordinate(PLAIT_HERE->block_index))

struct f16 { u16 bits; };
struct bf16 { u16 bits; };

template <class T, int N> struct alignas(sizeof(T) * N) Pack { T lane[N]; };

namespace emulator {
// A subscript cannot have default arguments, but the conversion to this can.
struct Index {
    i64 value;
    const char* file;
    int line;
    PLAIT_UNTRACED Index(i64 value, PLAIT_SITE) : value(value), file(file), line(line) {}
};
}  // namespace emulator

template <class T, int N> struct Local {
    T element[N];
    PLAIT_UNTRACED T& operator[](const emulator::Index& i) {
        if (u64(i.value) >= N) {
            PLAIT_HERE->engine->bad_index(__builtin_frame_address(0), i.file, i.line, i.value, N);
        }
        return *(element + i.value);
    }
};

template <class To, class From> PLAIT_PRIMITIVE To bit_cast(From x) {
    static_assert(sizeof(To) == sizeof(From), "the widths differ");
    To y;
    __builtin_memcpy(&y, &x, sizeof(To));
    return y;
}

// Mathematics. IEEE 754 fixes each of these results, so the host's library gives the GPU's.

#define PLAIT_MATHEMATICS(name, single, twice, arguments)                                                    \
    extern "C" f64 name twice noexcept;                                                                      \
    extern "C" f32 name##f single noexcept;                                                                  \
    PLAIT_PRIMITIVE f32 name single { return name##f arguments; }
PLAIT_MATHEMATICS(sqrt, (f32 x), (f64), (x))
PLAIT_MATHEMATICS(floor, (f32 x), (f64), (x))
PLAIT_MATHEMATICS(ceil, (f32 x), (f64), (x))
PLAIT_MATHEMATICS(trunc, (f32 x), (f64), (x))
PLAIT_MATHEMATICS(rint, (f32 x), (f64), (x))
PLAIT_MATHEMATICS(fmod, (f32 x, f32 y), (f64, f64), (x, y))
PLAIT_MATHEMATICS(fma, (f32 x, f32 y, f32 z), (f64, f64, f64), (x, y, z))

// Memory

PLAIT_PRIMITIVE u8* shared_memory() { return PLAIT_HERE->shared; }

template <class T> PLAIT_PRIMITIVE T load(const T* at, PLAIT_SITE) {
    static_assert(16 % sizeof(T) == 0, "no instruction moves this many bytes");
    T value;
    PLAIT_CALL(load, at, &value, sizeof(T));
    return value;
}

template <class T> PLAIT_PRIMITIVE void store(T* at, T value, PLAIT_SITE) {
    static_assert(16 % sizeof(T) == 0, "no instruction moves this many bytes");
    PLAIT_CALL(store, at, &value, sizeof(T));
}

#define PLAIT_ATOMIC_ADD(T, kind)                                                                            \
    PLAIT_PRIMITIVE void atomic_add(T* at, T value, PLAIT_SITE) {                                            \
        PLAIT_CALL(atomic, emulator::kind, at, &value, nullptr, sizeof(T));                                  \
    }
PLAIT_ATOMIC_ADD(u32, ADD_INTEGER)
PLAIT_ATOMIC_ADD(u64, ADD_INTEGER)
PLAIT_ATOMIC_ADD(f32, ADD_FLOAT)
PLAIT_ATOMIC_ADD(f64, ADD_FLOAT)

#define PLAIT_COMPARE_AND_SWAP(T)                                                                            \
    PLAIT_PRIMITIVE T compare_and_swap(T* at, T expected, T value, PLAIT_SITE) {                             \
        PLAIT_CALL(atomic, emulator::COMPARE_AND_SWAP, at, &value, &expected, sizeof(T));                    \
        return value;                                                                                        \
    }
PLAIT_COMPARE_AND_SWAP(u8)
PLAIT_COMPARE_AND_SWAP(u16)
PLAIT_COMPARE_AND_SWAP(u32)

// Synchronisation

PLAIT_PRIMITIVE void barrier(PLAIT_SITE) { PLAIT_CALL(barrier); }

PLAIT_PRIMITIVE void grid_barrier(u8* workspace, PLAIT_SITE) { PLAIT_CALL(grid_barrier, workspace); }

PLAIT_PRIMITIVE u32 shuffle_xor(u32 value, int mask, PLAIT_SITE) {
    u32 result;
    PLAIT_CALL(collective, emulator::SHUFFLE, &value, &mask, &result);
    return result;
}

// Asynchronous copies

template <int Bytes> PLAIT_PRIMITIVE void copy_async(void* to, const void* from, u32 given, PLAIT_SITE) {
    static_assert(Bytes == 4 || Bytes == 8 || Bytes == 16, "cp.async cannot move this many bytes");
    PLAIT_CALL(copy_async, to, from, Bytes, given);
}

PLAIT_PRIMITIVE void commit_group(PLAIT_SITE) { PLAIT_CALL(commit_group); }

template <int InFlight> PLAIT_PRIMITIVE void wait_group(PLAIT_SITE) {
    static_assert(InFlight >= 0, "a number of groups cannot be negative");
    PLAIT_CALL(wait_group, InFlight);
}

// Tensor cores

#define PLAIT_LOAD_MATRICES(name, kind)                                                                      \
    PLAIT_PRIMITIVE Pack<u32, 4> name(const void* row, PLAIT_SITE) {                                         \
        Pack<u32, 4> result;                                                                                 \
        PLAIT_CALL(collective, emulator::kind, row, nullptr, &result);                                       \
        return result;                                                                                       \
    }
PLAIT_LOAD_MATRICES(load_matrices, LOAD_MATRICES)
PLAIT_LOAD_MATRICES(load_matrices_transposed, LOAD_MATRICES_TRANSPOSED)

#define PLAIT_MMA(name, kind)                                                                                \
    PLAIT_PRIMITIVE Pack<f32, 4> name(Pack<u32, 4> a, Pack<u32, 2> b, Pack<f32, 4> c, PLAIT_SITE) {          \
        PLAIT_CALL(collective, emulator::kind, &a, &b, &c);                                                  \
        return c;                                                                                            \
    }
PLAIT_MMA(mma_f16, MMA_F16)
PLAIT_MMA(mma_bf16, MMA_BF16)

// Half precision

PLAIT_PRIMITIVE f32 widen(f16 x) { return PLAIT_HERE->engine->widen(x.bits); }
PLAIT_PRIMITIVE f16 round_to_f16(f32 x) { return {PLAIT_HERE->engine->round_to_f16(x)}; }
PLAIT_PRIMITIVE f16 round_to_f16(f64 x) { return {PLAIT_HERE->engine->round_to_f16(x)}; }
PLAIT_PRIMITIVE bf16 round_to_bf16(f32 x) { return {PLAIT_HERE->engine->round_to_bf16(x)}; }
