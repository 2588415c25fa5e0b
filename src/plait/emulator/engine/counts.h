// Statistics of warp-wide instructions.
//
// Lanes run one after another, so each keeps a trace of the basic blocks it enters and the accesses it makes.
// When the warp meets, the traces are replayed in step: the lanes in the deepest call go first, and of those
// the ones at the lowest address. Unoptimised code is laid out in the order of its source, so lanes that skip
// a branch or leave a loop wait where the hardware's would.
#pragma once

#include <unordered_map>
#include <vector>

#include "fragments.h"

namespace emulator {

// `counts.py` has these in the same order.
enum Operation {
    GLOBAL_LOAD, GLOBAL_STORE, GLOBAL_ATOMIC, SHARED_LOAD, SHARED_STORE, SHARED_ATOMIC,
    CP_ASYNC, LDMATRIX, MMA, SHFL, BARRIER, GRID_BARRIER,
    BASIC_BLOCK  // only in traces
};

struct Event {
    u64 place;           // the room left on the stack, above the low bits of the code's address
    u64 global;          // an address
    u32 shared, site;    // an offset; a place in the source
    u8 operation, width, moved;
};

// One load may reach shared memory in some lanes and global memory in others.
inline bool in_step(const Event& a, const Event& b) {
    return a.place == b.place && a.operation == b.operation;
}

struct Row {
    u64 operation, width, site, instructions, bytes, sectors, bank_conflicts;
};

// The passes that an instruction takes beyond the least for its width. Each pass serves one 32-bit word from
// each of 32 banks, to any number of lanes. Wide accesses are served a half or a quarter of a warp at a time.
inline u32 bank_conflicts(const Event* const* lanes, u32 width) {
    const u32 together = width <= 4 ? WARP : WARP * 4 / width;
    u32 conflicts = 0;
    for (u32 first = 0; first < WARP; first += together) {
        // Aligned accesses of one width share all their banks or none, so the first word of each decides.
        u32 words[WARP], distinct = 0, in_bank[32] = {}, passes = 1;
        for (u32 lane = first; lane < first + together; ++lane) {
            if (!lanes[lane]) continue;
            const u32 word = lanes[lane]->shared / 4;
            bool seen = false;
            for (u32 k = 0; k < distinct; ++k) seen |= words[k] == word;
            if (seen) continue;
            words[distinct++] = word;
            passes = larger(passes, ++in_bank[word % 32]);
        }
        conflicts += passes - 1;
    }
    return conflicts;
}

inline u32 sectors(const Event* const* lanes) {
    u64 found[WARP];
    u32 distinct = 0;
    for (u32 lane = 0; lane < WARP; ++lane) {
        if (!lanes[lane] || !lanes[lane]->moved) continue;
        const u64 sector = lanes[lane]->global / 32;
        bool seen = false;
        for (u32 k = 0; k < distinct; ++k) seen |= found[k] == sector;
        if (!seen) found[distinct++] = sector;
    }
    return distinct;
}

class Counts {
  public:
    std::vector<Row> rows;

    explicit Counts(u32 threads) : traces((threads + WARP - 1) / WARP * WARP) {}

    void trace(u32 thread, const Event& event) { traces[thread].push_back(event); }

    Row& row(u32 operation, u32 width, u32 site) {
        const u64 key = u64(site) << 16 | operation << 8 | width;
        const auto [found, fresh] = numbers.try_emplace(key, rows.size());
        if (fresh) rows.push_back({operation, width, site});
        return rows[found->second];
    }

    // Absent lanes are null.
    void instruction(const Event* const* lanes, const Event& any) {
        Row& total = row(any.operation, any.width, any.site);
        total.instructions += 1;
        for (u32 lane = 0; lane < WARP; ++lane) total.bytes += lanes[lane] ? lanes[lane]->moved : 0;
        if (any.operation <= GLOBAL_ATOMIC || any.operation == CP_ASYNC) total.sectors += sectors(lanes);
        if (any.operation > GLOBAL_ATOMIC) total.bank_conflicts += bank_conflicts(lanes, any.width);
    }

    void replay(u32 warp) {
        std::vector<Event>* own = &traces[warp * WARP];
        for (size_t next[WARP] = {};;) {
            const Event *lanes[WARP], *first = nullptr;
            for (u32 lane = 0; lane < WARP; ++lane) {
                lanes[lane] = next[lane] < own[lane].size() ? &own[lane][next[lane]] : nullptr;
                if (lanes[lane] && (!first || lanes[lane]->place < first->place)) first = lanes[lane];
            }
            if (!first) break;
            for (u32 lane = 0; lane < WARP; ++lane) {
                if (lanes[lane] && in_step(*lanes[lane], *first)) {
                    ++next[lane];
                } else {
                    lanes[lane] = nullptr;
                }
            }
            if (first->operation != BASIC_BLOCK) instruction(lanes, *first);
        }
        for (u32 lane = 0; lane < WARP; ++lane) own[lane].clear();
    }

    void replay_all() {
        for (u32 warp = 0; warp < traces.size() / WARP; ++warp) replay(warp);
    }

  private:
    std::vector<std::vector<Event>> traces;
    std::unordered_map<u64, size_t> numbers;
};

}  // namespace emulator
