// Which lane holds which element, after "Matrix Fragments for mma.m16n8k16 with floating point type" and
// "ldmatrix" in the PTX manual. Of the two elements in a register, the first has the low bits.
#pragma once

#include "numbers.h"

namespace emulator {

constexpr u32 WARP = 32;

// What a lane brings to a warp-wide instruction.
struct Operands {
    const void *a, *b;
    void* result;
};

inline void shuffle(const Operands* lanes) {
    for (u32 lane = 0; lane < WARP; ++lane) {
        const u32 partner = lane ^ (*(const u32*)lanes[lane].b % WARP);  // shfl reads five bits of the mask
        *(u32*)lanes[lane].result = *(const u32*)lanes[partner].a;
    }
}

// Each group of four lanes receives one row of each matrix, or one column.
inline void load_matrices(const Operands* lanes, bool transposed) {
    for (u32 lane = 0; lane < WARP; ++lane) {
        for (u32 i = 0; i < 8; ++i) {
            const u32 matrix = i / 2, group = lane / 4, along = lane % 4 * 2 + i % 2;
            const u32 row = transposed ? along : group, column = transposed ? group : along;
            ((u16*)lanes[lane].result)[i] = ((const u16*)lanes[8 * matrix + row].a)[column];
        }
    }
}

template <class Format> void multiply_and_add(const Operands* lanes, u64 arch) {
    Operand rows_of_a[16][16], columns_of_b[8][16];
    auto element = [](const void* fragment, u32 i) {
        return Operand::of(Format::widen(((const u16*)fragment)[i]), Format::LEAST);
    };
    for (u32 lane = 0; lane < WARP; ++lane) {
        const u32 group = lane >> 2, in_group = lane % 4;
        for (u32 i = 0; i < 8; ++i) {
            const u32 row = i < 2 || (4 <= i && i < 6) ? group : group + 8;
            rows_of_a[row][in_group * 2 + (i & 1) + (i < 4 ? 0 : 8)] = element(lanes[lane].a, i);
        }
        for (u32 i = 0; i < 4; ++i) {
            columns_of_b[group][in_group * 2 + (i & 1) + (i < 2 ? 0 : 8)] = element(lanes[lane].b, i);
        }
    }
    for (u32 lane = 0; lane < WARP; ++lane) {
        f32* c = (f32*)lanes[lane].result;
        for (u32 i = 0; i < 4; ++i) {
            const u32 row = (lane >> 2) + (i < 2 ? 0 : 8), column = lane % 4 * 2 + (i & 1);
            c[i] = dot16(c[i], rows_of_a[row], columns_of_b[column], arch);
        }
    }
}

}  // namespace emulator
