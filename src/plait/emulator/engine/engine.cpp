// The engine's two faces: the primitives that kernels call, and the functions that Python calls.
#include <fenv.h>

#include "scheduler.h"

namespace emulator {
namespace {

// Does a primitive's work. After a fault the thread never runs again.
template <class Work> void primitive(PLAIT_CALLER, Work work) {
    Thread& thread = thread_of(frame);
    Launch& launch = *thread.launch;
    if (!attempt(launch, [&] { work(thread, launch.sites.number(frame, file, line)); })) suspend(thread);
    if (thread.state != RUNNABLE) {
        suspend(thread);
    } else if (--launch.slice <= 0) {
        give_way(thread);
    }
}

void trace(Thread& thread, void* frame, Event event) {
    const u64 *saved = (u64*)frame, callers_frame = saved[0], return_address = saved[1];
    // Each stack starts at its own offset, so depth is taken from there.
    const u64 depth = u64(thread.launch->stacks->top(thread.stack)) - callers_frame;
    event.place = (STACK_BYTES - depth) << 40 | return_address % (1ull << 40);
    thread.launch->counts->trace(thread.index, event);
}

// Gives whether the access is to shared memory. `global` is how it counts otherwise.
bool access(Thread& thread, void* frame, u32 site, Touch touch, Operation global, const void* at, u8 bytes) {
    const bool shared = check({thread, site, touch, u64(at), bytes});
    if (thread.launch->counts) {
        const u8 operation = global + (shared ? SHARED_LOAD - GLOBAL_LOAD : 0);
        const u32 offset = u64(at) - thread.launch->shared.start;
        trace(thread, frame, {0, u64(at), offset, site, operation, bytes, bytes});
    }
    return shared;
}

void wait_at(Thread& thread, State state, void* frame, u32 site) {
    thread.state = state, thread.site = site, thread.path = path_of_calls(frame);
}

void load(PLAIT_CALLER, const void* at, void* value, u32 bytes) {
    primitive(frame, file, line, [&](Thread& thread, u32 site) {
        access(thread, frame, site, READ, GLOBAL_LOAD, at, bytes);
        memcpy(value, at, bytes);
    });
}

void store(PLAIT_CALLER, void* at, const void* value, u32 bytes) {
    primitive(frame, file, line, [&](Thread& thread, u32 site) {
        access(thread, frame, site, WRITE, GLOBAL_STORE, at, bytes);
        memcpy(at, value, bytes);
    });
}

void atomic(PLAIT_CALLER, Atomic kind, void* at, void* value, const void* expected, u32 bytes) {
    // Otherwise nothing could come between two tries, and a loop of them would never have to go round.
    if (kind == COMPARE_AND_SWAP) give_way(thread_of(frame));
    primitive(frame, file, line, [&](Thread& thread, u32 site) {
        const bool shared = access(thread, frame, site, UPDATE, GLOBAL_ATOMIC, at, bytes);
        update(kind, shared, at, value, expected, bytes);
    });
}

void barrier(PLAIT_CALLER) {
    primitive(frame, file, line, [&](Thread& thread, u32 site) { wait_at(thread, AT_BARRIER, frame, site); });
}

void grid_barrier(PLAIT_CALLER, u8* counter) {
    primitive(frame, file, line, [&](Thread& thread, u32 site) {
        Launch& launch = *thread.launch;
        if (!launch.cooperative) {
            fail(false, site, NOWHERE, "Only a cooperative launch keeps all its blocks resident.",
                 "%s reaches a grid barrier, but the launch is not cooperative", name_of(thread).chars);
        }
        // The hardware's barrier counts arrivals there, and would hang or pass early if anything else did.
        if (thread.index == 0) {
            const bool shared = check({thread, site, UPDATE, u64(counter), 4});
            if (!launch.counter) launch.counter = counter;
            if (shared || counter != launch.counter || *(u32*)counter % (1u << 31)) {
                fail(false, site, NOWHERE, "All blocks must share one zeroed word of global memory.",
                     "%s brings a grid barrier a bad counter", name_of(thread).chars);
            }
        }
        wait_at(thread, AT_GRID_BARRIER, frame, site);
    });
}

void copy_async(PLAIT_CALLER, void* to, const void* from, u32 bytes, u32 given) {
    primitive(frame, file, line, [&](Thread& thread, u32 site) {
        start_copy(thread, site, to, from, bytes, given);
        if (!thread.launch->counts) return;
        const u32 offset = u64(to) - thread.launch->shared.start;
        trace(thread, frame, {0, u64(from), offset, site, CP_ASYNC, u8(bytes), u8(given)});
    });
}

void commit_group(PLAIT_CALLER) {
    primitive(frame, file, line, [&](Thread& thread, u32) { ++thread.groups; });
}

void wait_group(PLAIT_CALLER, u32 in_flight) {
    primitive(frame, file, line, [&](Thread& thread, u32) { land_copies(thread, in_flight); });
}

void collective(PLAIT_CALLER, Collective kind, const void* a, const void* b, void* result) {
    primitive(frame, file, line, [&](Thread& thread, u32 site) {
        thread.collective = kind;
        thread.launch->operands[thread.index] = {a, b, result};
        wait_at(thread, AT_COLLECTIVE, frame, site);
        arrive(thread);
    });
}

void bad_index(PLAIT_CALLER, i64 index, i64 length) {
    primitive(frame, file, line, [&](Thread& thread, u32 site) {
        fail(false, site, NOWHERE, nullptr, "out of range: %s takes element %lld of its own array of %lld",
             name_of(thread).chars, index, length);
    });
}

void undefined(PLAIT_CALLER, const char* what) {
    primitive(frame, file, line, [&](Thread& thread, u32 site) {
        fail(false, site, NOWHERE, nullptr, "%s %s, which C++ leaves undefined", name_of(thread).chars, what);
    });
}

void basic_block(void* frame) {
    Thread& thread = thread_of(frame);
    const Event entered = {0, 0, 0, NOWHERE, BASIC_BLOCK};
    if (!attempt(*thread.launch, [&] { trace(thread, frame, entered); })) suspend(thread);
}

constexpr Engine ENGINE = {
    load,       store,     atomic,    barrier,     grid_barrier, copy_async, commit_group, wait_group,
    collective, bad_index, undefined, basic_block, F16::widen,   F16::round, BF16::round,
};

void prepare(Launch& launch) {
    launch.engine = &ENGINE;
    launch.random = {launch.seed};
    launch.stacks = Stacks::take();
    launch.residents.resize(launch.cooperative ? launch.blocks : 1);
    launch.ready.reserve(launch.threads);  // so that giving way cannot fail
    if (launch.counting) launch.counts.reset(new Counts(launch.threads));
    // Aligned to the 128 bytes that are promised, and to no more.
    launch.shared_storage.resize(launch.shared_bytes + 384);
    const u64 start = (u64(launch.shared_storage.data()) + 255) / 256 * 256 + 128;
    launch.shared = {start, start + launch.shared_bytes, true, "shared memory"};
    launch.watched.resize(launch.region_count);
    for (u64 k = 0; k < launch.region_count; ++k) {
        for (u64 j = 0; j < launch.region_count; ++j) {
            const Region &one = launch.regions[k], &other = launch.regions[j];
            if (other.writable && one.start < other.stop && other.start < one.stop) launch.watched[k] = true;
        }
    }
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

// Null if there is no memory for it. What the request points to must outlive the launch.
Launch* plait_begin(const Request* request) {
    Launch* launch = new (std::nothrow) Launch{*request};
    if (launch) attempt(*launch, [&] { prepare(*launch); });
    return launch;
}

// Whether there is more to do.
int plait_advance(Launch* launch) {
    // Another library may have told this thread to flush subnormals.
    fenv_t callers;
    fegetenv(&callers);
    fesetenv(FE_DFL_ENV);
    bool more = false;
    if (!launch->failed) attempt(*launch, [&] { more = advance(*launch); });
    fesetenv(&callers);
    return more;
}

const Fault* plait_fault(const Launch* launch) { return launch->failed ? &launch->fault : nullptr; }

void plait_site(const Launch* launch, u64 number, Site* site) { *site = launch->sites[number]; }

// Null past the last.
const Row* plait_row(const Launch* launch, u64 index) {
    return launch->counts && index < launch->counts->rows.size() ? &launch->counts->rows[index] : nullptr;
}

void plait_end(Launch* launch) { delete launch; }
}
#pragma GCC visibility pop

}  // namespace emulator
