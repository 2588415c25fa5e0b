// What a kernel's library and the engine's know of each other.
#pragma once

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

namespace emulator {

enum Atomic { ADD_INTEGER, ADD_FLOAT, COMPARE_AND_SWAP };
enum Collective { SHUFFLE, LOAD_MATRICES, LOAD_MATRICES_TRANSPOSED, MMA_F16, MMA_BF16 };

// The caller's frame, which tells the thread and the chain of calls, and its place in the source.
#define PLAIT_CALLER void* frame, const char* file, int line

struct Engine {
    void (*load)(PLAIT_CALLER, const void* at, void* value, u32 bytes);
    void (*store)(PLAIT_CALLER, void* at, const void* value, u32 bytes);
    // `value` becomes the old one.
    void (*atomic)(PLAIT_CALLER, Atomic kind, void* at, void* value, const void* expected, u32 bytes);
    void (*barrier)(PLAIT_CALLER);
    void (*grid_barrier)(PLAIT_CALLER, u8* counter);
    void (*copy_async)(PLAIT_CALLER, void* to, const void* from, u32 bytes, u32 given);
    void (*commit_group)(PLAIT_CALLER);
    void (*wait_group)(PLAIT_CALLER, u32 in_flight);
    void (*collective)(PLAIT_CALLER, Collective kind, const void* a, const void* b, void* result);
    void (*bad_index)(PLAIT_CALLER, i64 index, i64 length);
    void (*undefined)(PLAIT_CALLER, const char* what);
    void (*basic_block)(void* frame);
    f32 (*widen)(u16 half);
    u16 (*round_to_f16)(f64 x);
    u16 (*round_to_bf16)(f64 x);
};

struct Coordinate { u32 x; };

// It lies at the top of each thread's stack. Stacks are aligned to their size, so any frame leads to it, and
// launches on several of the host's threads need no thread-local storage.
struct Anchor {
    const Engine* engine;
    void* thread;
    u8* shared;
    Coordinate thread_index, block_index;
};

constexpr u64 STACK_BYTES = 1 << 20;

#define PLAIT_ANCHOR(frame) ((emulator::Anchor*)(((u64)(frame) | (emulator::STACK_BYTES - 1)) + 1) - 1)

}  // namespace emulator
