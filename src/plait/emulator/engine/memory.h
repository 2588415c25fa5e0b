// Checked accesses to shared and global memory, and asynchronous copies.
#pragma once

#include "state.h"

namespace emulator {

constexpr const char* VERBS[] = {"", "reads", "writes", "atomically updates", "copies to", "copies to"};
constexpr const char* PAST_VERBS[] = {"", "read", "wrote", "atomically updated", "copied to", "copied to"};

struct Access {
    Thread& thread;
    u32 site;
    Touch touch;
    u64 address;
    u32 bytes;
};

inline bool holds(const Region& region, u64 address, u32 bytes) {
    return address >= region.start && address < region.stop && bytes <= region.stop - address;
}

inline const Region& nearest_region(const Launch& launch, u64 address) {
    auto distance = [&](const Region& to) {
        return address < to.start ? to.start - address : address < to.stop ? 0 : address - to.stop + 1;
    };
    const Region* best = &launch.shared;
    for (const Region* each = launch.regions; each < launch.regions + launch.region_count; ++each) {
        if (distance(*each) < distance(*best)) best = each;
    }
    return *best;
}

inline Text describe(const Access& access, const Region& region) {
    return text("%s %s %u byte%s at offset %lld of %.100s", name_of(access.thread).chars, VERBS[access.touch],
                access.bytes, access.bytes == 1 ? "" : "s", i64(access.address - region.start), region.name);
}

// The region that an access lies in. Regions may overlap, and then one that allows it is enough.
inline const Region& locate(const Access& access, u32 alignment) {
    const Launch& launch = *access.thread.launch;
    const Region* found = holds(launch.shared, access.address, access.bytes) ? &launch.shared : nullptr;
    auto allows = [&] { return found && (found->writable || access.touch == READ); };
    for (u64 k = 0; k < launch.region_count && !allows(); ++k) {
        if (holds(launch.regions[k], access.address, access.bytes)) found = &launch.regions[k];
    }
    if (!found) {
        const Region& near = nearest_region(launch, access.address);
        fail(false, access.site, NOWHERE, nullptr, "out of range: %s, which has %llu bytes",
             describe(access, near).chars, near.stop - near.start);
    }
    if (!allows()) {
        fail(false, access.site, NOWHERE, nullptr, "%s, which is read-only", describe(access, *found).chars);
    }
    if (access.address & (alignment - 1)) {
        fail(false, access.site, NOWHERE, nullptr, "misaligned: %s, where the address is no multiple of %u",
             describe(access, *found).chars, alignment);
    }
    return *found;
}

inline u32 block_of(const Launch& launch, Stamp stamp) {
    size_t k = launch.turns.size() - 1;
    while (launch.turns[k].first_epoch > stamp.epoch) --k;
    return launch.turns[k].block;
}

[[noreturn]] inline void report_race(const Access& access, const Region& region, Stamp past) {
    const Launch& launch = *access.thread.launch;
    const Text present = describe(access, region);
    if (past.touch == IN_FLIGHT) {
        fail(true, access.site, past.site, "The thread that starts a copy must wait for its group first.",
             "%s while a copy to there by thread %u is in flight", present.chars, u32(past.thread));
    }
    const u32 block = block_of(launch, past);
    const char* missing = block == launch.block->index ? "barrier" : "grid barrier";
    fail(true, access.site, past.site, nullptr, "%s, which thread %u of block %u %s with no %s between",
         present.chars, u32(past.thread), block, PAST_VERBS[past.touch], missing);
}

// Holds the access against those before it, and records it.
inline void watch(const Access& access, const Region& region) {
    Launch& launch = *access.thread.launch;
    const bool shared = &region == &launch.shared;
    if (!shared && !launch.watched[&region - launch.regions]) return;
    const Stamp stamp = {launch.clock.now, access.thread.index, u64(access.touch), access.site};
    const bool needs_value = shared && (access.touch == READ || access.touch == UPDATE);
    Shadow& shadow = shared ? launch.block->shadow : launch.global_shadow;
    for (Cell& cell : shadow.cells(access.address, access.bytes)) {
        if (needs_value && cell.write.touch == NEVER) {
            fail(true, access.site, NOWHERE, "If another thread is to write there, a barrier is missing.",
                 "%s, where nothing has been written", describe(access, region).chars);
        }
        if (const Stamp* past = cell.visit(stamp, launch.clock)) report_race(access, region, *past);
    }
}

// Gives whether the access is to shared memory.
inline bool check(const Access& access) {
    const Region& region = locate(access, access.bytes);
    watch(access, region);
    return &region == &access.thread.launch->shared;
}

inline void check_shared(const Access& access, const char* instruction) {
    const Region& region = locate(access, access.bytes);
    if (&region != &access.thread.launch->shared) {
        fail(false, access.site, NOWHERE, nullptr, "%s, but %s needs shared memory there",
             describe(access, region).chars, instruction);
    }
    watch(access, region);
}

template <class T> void add_in_place(void* at, const void* value) { *(T*)at += *(const T*)value; }

inline void update(Atomic kind, bool shared, void* at, void* value, const void* expected, u32 bytes) {
    u64 old;
    memcpy(&old, at, bytes);
    if (kind == COMPARE_AND_SWAP) {
        if (memcmp(at, expected, bytes) == 0) memcpy(at, value, bytes);
    } else if (kind == ADD_INTEGER) {
        (bytes == 4 ? add_in_place<u32> : add_in_place<u64>)(at, value);
    } else if (bytes == 8) {
        add_in_place<f64>(at, value);
    } else {
        const f32 x = *(f32*)at, y = *(f32*)value;
        *(f32*)at = canonical(shared ? x + y : flushed(flushed(x) + flushed(y)));
    }
    memcpy(value, &old, bytes);
}

// A copy may read its source at any time from its start to its landing, so both count as reads.
inline void read_source(Thread& thread, const Copy& copy, bool landing) {
    const Access whole = {thread, copy.site, READ, u64(copy.from), copy.given};
    const Region& region = locate(whole, copy.bytes);
    if (&region == &thread.launch->shared) {
        fail(false, copy.site, NOWHERE, nullptr, "%s, but cp.async needs global memory there",
             describe(whole, region).chars);
    }
    for (u32 k = 0; landing && k < copy.given; ++k) {
        if (copy.from[k] == copy.seen[k]) continue;
        const Cell& cell = *thread.launch->global_shadow.cells(whole.address + k, 1).first;
        const Stamp writer = cell.shared[0].touch == UPDATE ? cell.shared[0] : cell.write;
        fail(true, copy.site, writer.site, nullptr, "%s for a copy, and they changed while it was in flight",
             describe(whole, region).chars);
    }
    for (u32 piece = 16, done = 0; piece; piece /= 2) {
        if (!(copy.given & piece)) continue;
        watch({thread, copy.site, READ, whole.address + done, piece}, region);
        done += piece;
    }
}

inline void start_copy(Thread& thread, u32 site, void* to, const void* from, u32 bytes, u32 given) {
    Copy copy = {(u8*)to, (const u8*)from, bytes, given, site, thread.groups};
    if (given > bytes) {
        fail(false, site, NOWHERE, nullptr, "%s is to read %u bytes for a copy of %u", name_of(thread).chars,
             given, bytes);
    }
    if (given) {
        read_source(thread, copy, false);
        memcpy(copy.seen, from, given);
    } else if (u64(from) % bytes) {
        fail(false, site, NOWHERE, nullptr, "misaligned: %s copies from an address that is no multiple of %u",
             name_of(thread).chars, bytes);
    }
    check_shared({thread, site, IN_FLIGHT, u64(to), bytes}, "cp.async");
    memset(to, POISON, bytes);
    thread.copies.push_back(copy);
}

// Lands the copies of all but the latest `in_flight` committed groups, and no others.
inline void land_copies(Thread& thread, u32 in_flight) {
    auto copy = thread.copies.begin();
    for (; copy != thread.copies.end() && u64(copy->group) + in_flight < thread.groups; ++copy) {
        if (copy->given) read_source(thread, *copy, true);
        watch({thread, copy->site, LANDED, u64(copy->to), copy->bytes}, thread.launch->shared);
        memcpy(copy->to, copy->seen, copy->bytes);  // What was not given is zero.
    }
    thread.copies.erase(thread.copies.begin(), copy);
}

}  // namespace emulator
