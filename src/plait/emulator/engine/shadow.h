// The race detector: who last touched each byte, and whether that happens before the present access.
#pragma once

#include <unordered_map>
#include <vector>

#include "../include/interface.h"

namespace emulator {

enum Touch { NEVER, READ, WRITE, UPDATE, IN_FLIGHT, LANDED };

constexpr u32 SITE_BITS = 19;

struct Stamp {
    u64 epoch : 32, thread : 10, touch : 3, site : SITE_BITS;
};

// Only barriers order threads, and one block runs at a time, so three numbers do the work of vector clocks.
// An epoch is a block's run from one barrier to the next.
struct Clock {
    u32 now = 1;
    u32 block_start = 1;  // the running block's first epoch since the last grid barrier
    u32 grid_start = 1;   // the first epoch of any block since then

    bool settled(Stamp past) const { return past.epoch < grid_start; }

    bool before(Stamp past, u32 thread) const {
        return settled(past) || (past.epoch >= block_start && (past.epoch < now || past.thread == thread));
    }
};

// Reads do not conflict among themselves, nor do atomic updates. Two of them are enough to remember: one of
// another block conflicts with every later write, and of two threads in this epoch one is not the writer.
struct Cell {
    Stamp write, shared[2];

    // Gives an earlier access that `access` races with, or else records it.
    const Stamp* visit(Stamp access, const Clock& clock) {
        const u32 thread = access.thread;
        const bool shares = access.touch == READ || access.touch == UPDATE;
        const bool joins = shares && shared[0].touch == access.touch;
        if (!joins) {
            for (const Stamp& past : shared) {
                if (!clock.before(past, thread)) return &past;
            }
        }
        if (write.touch == IN_FLIGHT ? access.touch != LANDED : !clock.before(write, thread)) return &write;
        if (!shares) {
            *this = {access, {}};
        } else if (!joins) {
            // After both a read and an update, an unordered access of any kind races with one of them.
            *this = {clock.settled(shared[0]) ? write : shared[0], {access, {}}};
        } else if (clock.before(shared[0], thread)) {
            shared[0] = access;
        } else {
            shared[1] = access;
        }
        return nullptr;
    }
};

// Cells are made a page at a time, when first touched, and are as wide as the page's narrowest access.
class Shadow {
  public:
    struct Span {
        Cell *first, *last;
        Cell* begin() const { return first; }
        Cell* end() const { return last; }
    };

    // `bytes` is a power of two up to 16, and divides the address.
    Span cells(u64 address, u32 bytes) {
        const u64 number = address / PAGE_BYTES;
        Recent& slot = recent[number % RECENT];
        if (!slot.page || slot.number != number) slot = {number, &pages[number]};
        Page& page = *slot.page;
        if (bytes < 1u << page.shift) refine(page, __builtin_ctz(bytes));
        Cell* first = &page.cells[address % PAGE_BYTES >> page.shift];
        return {first, first + (bytes >> page.shift)};
    }

    void forget() {
        for (auto& entry : pages) entry.second.cells.assign(entry.second.cells.size(), Cell{});
    }

  private:
    static constexpr u32 PAGE_BYTES = 512, RECENT = 128;
    struct Page {
        u32 shift = 9;
        std::vector<Cell> cells{Cell{}};
    };
    struct Recent {
        u64 number;
        Page* page;
    };
    std::unordered_map<u64, Page> pages;
    Recent recent[RECENT] = {};

    static void refine(Page& page, u32 shift) {
        std::vector<Cell> finer(PAGE_BYTES >> shift);
        for (u32 k = 0; k < finer.size(); ++k) finer[k] = page.cells[k << shift >> page.shift];
        page.cells.swap(finer);
        page.shift = shift;
    }
};

}  // namespace emulator
