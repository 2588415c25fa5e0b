// Stacks, and switching between them.
#pragma once

#include <sys/mman.h>

#include <atomic>
#include <new>
#include <vector>

#include "../include/interface.h"

// Saves the registers that a callee must keep, leaves the stack pointer in `from`, and returns on `to`.
// swapcontext would do, but for a system call each time.
extern "C" void plait_switch(void** from, void* to) asm("plait_switch");

#if defined(__x86_64__)
asm(R"(
    .text
    .p2align 4
plait_switch:
    pushq %rbp; pushq %rbx; pushq %r12; pushq %r13; pushq %r14; pushq %r15
    movq %rsp, (%rdi)
    movq %rsi, %rsp
    popq %r15; popq %r14; popq %r13; popq %r12; popq %rbx; popq %rbp
    ret
)");
// Above the return address is room for another, as if the first function had been called.
constexpr int SAVED_WORDS = 8, RETURN_WORD = 6;
#elif defined(__aarch64__)
asm(R"(
    .text
    .p2align 4
plait_switch:
    stp x29, x30, [sp, #-160]!
    stp x19, x20, [sp, #16]
    stp x21, x22, [sp, #32]
    stp x23, x24, [sp, #48]
    stp x25, x26, [sp, #64]
    stp x27, x28, [sp, #80]
    stp d8, d9, [sp, #96]
    stp d10, d11, [sp, #112]
    stp d12, d13, [sp, #128]
    stp d14, d15, [sp, #144]
    mov x2, sp
    str x2, [x0]
    mov sp, x1
    ldp x19, x20, [sp, #16]
    ldp x21, x22, [sp, #32]
    ldp x23, x24, [sp, #48]
    ldp x25, x26, [sp, #64]
    ldp x27, x28, [sp, #80]
    ldp d8, d9, [sp, #96]
    ldp d10, d11, [sp, #112]
    ldp d12, d13, [sp, #128]
    ldp d14, d15, [sp, #144]
    ldp x29, x30, [sp], #160
    ret
)");
constexpr int SAVED_WORDS = 20, RETURN_WORD = 1;
#else
#error "the emulator runs on x86-64 and AArch64"
#endif

namespace emulator {

// Enough for one block. The blocks of a launch take turns on them.
class Stacks {
  public:
    ~Stacks() {
        for (u8* base : bases) munmap(base, STACK_BYTES);
    }

    Anchor* anchor(u32 index) {
        while (index >= bases.size()) grow();
        return PLAIT_ANCHOR(bases[index]);
    }

    // Where frames begin. It is staggered, or the same few sets of the cache would serve every thread.
    u8* top(u32 index) { return (u8*)anchor(index) - index % 32 * 64; }

    // A stack pointer for `plait_switch` that enters `start`, which must not return.
    void* prepare(u32 index, void (*start)()) {
        void** saved = (void**)top(index) - SAVED_WORDS;
        for (int k = 0; k < SAVED_WORDS; ++k) saved[k] = k == RETURN_WORD ? (void*)start : nullptr;
        return saved;
    }

    // Mapping stacks costs more than a small launch, so one set is kept. No lock, which a fork could inherit.
    static Stacks* take() {
        Stacks* kept = spare.exchange(nullptr);
        return kept ? kept : new Stacks;
    }
    static void keep(Stacks* stacks) { delete spare.exchange(stacks); }

  private:
    static_assert(sizeof(Anchor) % 16 == 0, "stacks must be aligned");
    static constexpr u64 GUARD_BYTES = 1 << 16;
    static inline std::atomic<Stacks*> spare;
    std::vector<u8*> bases;

    void grow() {
        bases.reserve(1024);
        const int flags = MAP_PRIVATE | MAP_ANON | MAP_NORESERVE;
        void* mapped = mmap(nullptr, 2 * STACK_BYTES, PROT_NONE, flags, -1, 0);
        if (mapped == MAP_FAILED) throw std::bad_alloc();
        const u64 before = -u64(mapped) % STACK_BYTES;
        u8* base = (u8*)mapped + before;
        if (before) munmap(mapped, before);
        munmap(base + STACK_BYTES, STACK_BYTES - before);
        if (mprotect(base + GUARD_BYTES, STACK_BYTES - GUARD_BYTES, PROT_READ | PROT_WRITE)) {
            munmap(base, STACK_BYTES);
            throw std::bad_alloc();
        }
        bases.push_back(base);
    }
};

// Visits the return addresses above `frame`, innermost first. Kernels keep frame pointers, and are not
// optimised, so these tell one path of calls in the source from another.
template <class Visit> void each_caller(void* frame, Visit visit) {
    const void* end = PLAIT_ANCHOR(frame);
    for (void** at = (void**)frame; at[0] > at && at[0] < end; at = (void**)at[0]) visit(u64(at[1]));
}

inline u64 path_of_calls(void* frame) {
    u64 hash = 0;
    each_caller(frame, [&](u64 address) { hash = (hash ^ address) * 0x9E3779B97F4A7C15ull; });
    return hash;
}

}  // namespace emulator
