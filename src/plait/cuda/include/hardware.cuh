// All that generated code does to the hardware. The emulator has a header of this name with the same
// functions, written from the PTX manual. Beyond these, code uses threadIdx.x, blockIdx.x, and CUDA's fma,
// sqrt, floor, ceil, trunc, rint and fmod, with their float forms.
#pragma once

#define PLAIT_FUNCTION __device__ __forceinline__
#define PLAIT_COLD __device__ __noinline__
#define PLAIT_TABLE __device__ const

typedef signed char i8;
typedef short i16;
typedef int i32;
typedef long long i64;
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef float f32;
typedef double f64;
struct f16 { u16 bits; };
struct bf16 { u16 bits; };

// What one instruction moves: 1, 2, 4, 8 or 16 bytes, at an address that is a multiple of that.
template <class T, int N> struct alignas(sizeof(T) * N) Pack { T lane[N]; };

// A thread's own array.
template <class T, int N> struct Local {
    T element[N];
    PLAIT_FUNCTION T& operator[](i64 i) { return element[i]; }
};

template <class To, class From> PLAIT_FUNCTION To bit_cast(From x) {
    static_assert(sizeof(To) == sizeof(From), "the widths differ");
    To y;
    memcpy(&y, &x, sizeof(To));
    return y;
}

// Memory. Every access to shared or global memory is one of these.

PLAIT_FUNCTION u8* shared_memory() {
    extern __shared__ __align__(128) u8 dynamic_shared[];
    return dynamic_shared;
}

template <int Bytes> struct Word;
template <> struct Word<1> { typedef u8 type; };
template <> struct Word<2> { typedef u16 type; };
template <> struct Word<4> { typedef u32 type; };
template <> struct Word<8> { typedef uint2 type; };
template <> struct Word<16> { typedef uint4 type; };

// Always as words, so that the compiler cannot split a pack, or take two types to be different memory.
template <class T> PLAIT_FUNCTION T load(const T* at) {
    return bit_cast<T>(*reinterpret_cast<const typename Word<sizeof(T)>::type*>(at));
}

template <class T> PLAIT_FUNCTION void store(T* at, T value) {
    *reinterpret_cast<typename Word<sizeof(T)>::type*>(at) = bit_cast<typename Word<sizeof(T)>::type>(value);
}

// On global memory the float32 form flushes subnormal operands and results to zero.
PLAIT_FUNCTION void atomic_add(u32* at, u32 value) { atomicAdd(at, value); }
PLAIT_FUNCTION void atomic_add(u64* at, u64 value) { atomicAdd(at, value); }
PLAIT_FUNCTION void atomic_add(f32* at, f32 value) { atomicAdd(at, value); }
PLAIT_FUNCTION void atomic_add(f64* at, f64 value) { atomicAdd(at, value); }

// Each gives the old value, and stores `value` if that was `expected`.
PLAIT_FUNCTION u32 compare_and_swap(u32* at, u32 expected, u32 value) {
    return atomicCAS(at, expected, value);
}

PLAIT_FUNCTION u16 compare_and_swap(u16* at, u16 expected, u16 value) {
    return atomicCAS(at, expected, value);
}

// There is no instruction for a byte. This swaps its word, and leaves the other three as it finds them.
PLAIT_FUNCTION u8 compare_and_swap(u8* at, u8 expected, u8 value) {
    u32* word = reinterpret_cast<u32*>(at - (reinterpret_cast<u64>(at) & 3));
    const u32 shift = (reinterpret_cast<u64>(at) & 3) * 8, mask = 0xFFu << shift;
    for (u32 others = 0;;) {
        const u32 wanted = others | u32(expected) << shift;
        const u32 old = atomicCAS(word, wanted, others | u32(value) << shift);
        if (old == wanted || u8(old >> shift) != expected) return u8(old >> shift);
        others = old & ~mask;
    }
}

// Synchronisation

PLAIT_FUNCTION void barrier() { __syncthreads(); }

// Needs a cooperative launch. The counter starts at 0, and each round adds exactly 2^31 to it.
PLAIT_FUNCTION void grid_barrier(u8* workspace) {
    __syncthreads();
    if (threadIdx.x == 0) {
        u32* counter = reinterpret_cast<u32*>(workspace);
        __threadfence();
        const u32 before = atomicAdd(counter, blockIdx.x == 0 ? 0x80000000u - (gridDim.x - 1) : 1u);
        while (((before ^ *static_cast<volatile u32*>(counter)) & 0x80000000u) == 0) {}
        __threadfence();
    }
    __syncthreads();
}

// The value of the lane whose number differs by the bits of `mask`. All 32 lanes call it.
PLAIT_FUNCTION u32 shuffle_xor(u32 value, int mask) { return __shfl_xor_sync(0xFFFFFFFFu, value, mask); }

// Asynchronous copies

PLAIT_FUNCTION u32 shared_address(const void* at) { return u32(__cvta_generic_to_shared(at)); }

// From global to shared memory, 4, 8 or 16 bytes. Only the first `given` are read; the rest become zero.
template <int Bytes> PLAIT_FUNCTION void copy_async(void* to, const void* from, u32 given) {
    if constexpr (Bytes == 16) {
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                     :: "r"(shared_address(to)), "l"(from), "r"(given) : "memory");
    } else {
        asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;"
                     :: "r"(shared_address(to)), "l"(from), "n"(Bytes), "r"(given) : "memory");
    }
}

PLAIT_FUNCTION void commit_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int InFlight> PLAIT_FUNCTION void wait_group() {
    asm volatile("cp.async.wait_group %0;" :: "n"(InFlight) : "memory");
}

// Tensor cores. All 32 lanes call these.

// Four 8x8 matrices of 16-bit elements from shared memory. Lane 8m + r points to row r of matrix m.
PLAIT_FUNCTION Pack<u32, 4> load_matrices(const void* row) {
    Pack<u32, 4> r;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(r.lane[0]), "=r"(r.lane[1]), "=r"(r.lane[2]), "=r"(r.lane[3])
                 : "r"(shared_address(row)) : "memory");
    return r;
}

PLAIT_FUNCTION Pack<u32, 4> load_matrices_transposed(const void* row) {
    Pack<u32, 4> r;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(r.lane[0]), "=r"(r.lane[1]), "=r"(r.lane[2]), "=r"(r.lane[3])
                 : "r"(shared_address(row)) : "memory");
    return r;
}

// c + a @ b, for a 16x16 `a` and a 16x8 `b`.
#define PLAIT_MMA(type)                                                                                      \
    PLAIT_FUNCTION Pack<f32, 4> mma_##type(Pack<u32, 4> a, Pack<u32, 2> b, Pack<f32, 4> c) {                 \
        asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." #type "." #type ".f32 "                        \
                     "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                       \
                     : "+f"(c.lane[0]), "+f"(c.lane[1]), "+f"(c.lane[2]), "+f"(c.lane[3])                    \
                     : "r"(a.lane[0]), "r"(a.lane[1]), "r"(a.lane[2]), "r"(a.lane[3]), "r"(b.lane[0]),       \
                       "r"(b.lane[1]));                                                                      \
        return c;                                                                                            \
    }
PLAIT_MMA(f16)
PLAIT_MMA(bf16)

// Half precision. Each rounds to the nearest, with ties to even.

PLAIT_FUNCTION f32 widen(f16 x) {
    f32 y;
    asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x.bits));
    return y;
}

PLAIT_FUNCTION f16 round_to_f16(f32 x) {
    f16 y;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y.bits) : "f"(x));
    return y;
}

PLAIT_FUNCTION f16 round_to_f16(f64 x) {
    f16 y;
    asm("cvt.rn.f16.f64 %0, %1;" : "=h"(y.bits) : "d"(x));
    return y;
}

PLAIT_FUNCTION bf16 round_to_bf16(f32 x) {
    bf16 y;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(y.bits) : "f"(x));
    return y;
}
