// A launch as the engine holds it. `calls.py` mirrors the structures that cross to Python.
#pragma once

#include <stdarg.h>
#include <stdio.h>

#include <memory>

#include "counts.h"
#include "fibres.h"
#include "shadow.h"

namespace emulator {

constexpr u8 POISON = 0xFF;  // a NaN in every floating-point format

struct Region {
    u64 start, stop, writable;
    const char* name;
};

struct Request {
    void (*entry)(const u64*);
    const u64* arguments;
    const Region* regions;
    u64 region_count, blocks, threads, shared_bytes, cooperative, arch, seed, counting, frame_bytes;
};

// A place in the source. One inside a header has the calls that led there, to find the kernel's own line by.
struct Site {
    const char* file;
    u64 line, callers[8];
};

struct Fault {
    u64 race, sites[2];
    const char* remedy;
    char problem[1024];
};

struct Text {
    char chars[320];
};

__attribute__((format(printf, 1, 2), noinline)) inline Text text(const char* format, ...) {
    Text result;
    va_list rest;
    va_start(rest, format);
    vsnprintf(result.chars, sizeof result.chars, format, rest);
    va_end(rest);
    return result;
}

constexpr u32 NOWHERE = 0;

[[noreturn]] __attribute__((format(printf, 5, 6), noinline, cold)) inline void
fail(bool race, u32 site, u32 other_site, const char* remedy, const char* format, ...) {
    Fault fault = {race, {site, other_site}, remedy};
    va_list rest;
    va_start(rest, format);
    vsnprintf(fault.problem, sizeof fault.problem, format, rest);
    va_end(rest);
    throw fault;
}

// Sites are numbered, to fit in a stamp. A line of the kernel's own file is its own number.
class Sites {
  public:
    u32 number(PLAIT_CALLER) {
        if (file != own_file && strcmp(file, "kernel.cu") == 0) own_file = file;
        return file == own_file && u32(line) < LISTED ? line : list(frame, file, line);
    }

    Site operator[](u32 number) const {
        return number < LISTED ? Site{"kernel.cu", number} : listed[number - LISTED];
    }

  private:
    static constexpr u32 LISTED = 1 << (SITE_BITS - 1);
    const char* own_file = nullptr;
    std::vector<Site> listed;
    std::unordered_map<u64, size_t> numbers;

    u32 list(PLAIT_CALLER) {
        if (listed.size() == LISTED) return NOWHERE;
        const auto [found, fresh] = numbers.try_emplace(path_of_calls(frame), listed.size());
        if (fresh) {
            Site site = {file, u64(line)};
            u32 depth = 0;
            each_caller(frame, [&](u64 address) {
                if (depth < 8) site.callers[depth++] = address;
            });
            listed.push_back(site);
        }
        return LISTED + found->second;
    }
};

// SplitMix64.
struct Random {
    u64 state;

    u32 below(u32 bound) {
        u64 z = state += 0x9E3779B97F4A7C15ull;
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9ull;
        z = (z ^ z >> 27) * 0x94D049BB133111EBull;
        return (z >> 32) * bound >> 32;
    }
};

struct Copy {
    u8* to;
    const u8* from;
    u32 bytes, given, site, group;
    u8 seen[16];  // the source when the copy began
};

enum State : u8 { UNSTARTED, RUNNABLE, AT_COLLECTIVE, AT_BARRIER, AT_GRID_BARRIER, EXITED };

struct Launch;

struct Thread {
    Launch* launch;
    void* pointer;  // into its stack, while it does not run
    u32 index, stack;
    State state;
    Collective collective;
    u32 site;  // where it waits,
    u64 path;  // and through which calls
    u32 groups;  // committed so far
    std::vector<Copy> copies;  // in flight, oldest first
};

struct Block {
    u32 index;
    std::vector<Thread> threads;
    Shadow shadow;
    std::vector<u8> parked;  // its shared memory and the live parts of its stacks, during a grid barrier
};

struct Turn {
    u32 first_epoch, block;
};

struct Launch : Request {
    const Engine* engine;
    Random random;
    Clock clock;
    Sites sites;
    std::unique_ptr<Counts> counts;
    Fault fault;
    bool failed = false;

    std::vector<u8> shared_storage;
    Region shared;
    std::vector<bool> watched;  // for each region, whether anything can write to it
    Shadow global_shadow;
    std::vector<Turn> turns;
    u8* counter = nullptr;  // of the grid barrier

    // One for each block if they are cooperative. Otherwise all use the same.
    std::vector<std::unique_ptr<Block>> residents;
    Block* block = nullptr;
    u64 blocks_begun = 0, first_block, block_step;  // the order of blocks since the last grid barrier
    const Thread* first_to_stop = nullptr;          // of the first of those, to compare the others with
    u32 first_to_stop_in;
    bool resuming = false;

    Stacks* stacks = nullptr;
    std::vector<u32> free_stacks, ready;
    u32 stacks_used;
    void* scheduler;  // the host's stack pointer
    i64 slice;        // the work left before Python may look for signals
    Operands operands[1024];
    u32 arrived[1024 / WARP] = {};

    ~Launch() {
        // Deep stacks would pin their pages.
        if (frame_bytes > 1 << 15) delete stacks;
        else if (stacks) Stacks::keep(stacks);
    }
};

inline Text name_of(const Thread& thread) {
    return text("thread %u of block %u", thread.index, thread.launch->block->index);
}

}  // namespace emulator
