// The order in which blocks and threads run, and what happens when they wait for each other.
//
// One block runs at a time, until it exits or reaches a grid barrier. Its threads run one at a time, each
// until it must wait, so a thread gets as far ahead of the others as the kernel allows.
#pragma once

#include "memory.h"

namespace emulator {

constexpr const char* COLLECTIVES[] = {"a shuffle", "ldmatrix", "ldmatrix", "mma", "mma"};

inline Thread& thread_of(void* frame) { return *(Thread*)PLAIT_ANCHOR(frame)->thread; }

inline void suspend(Thread& thread) { plait_switch(&thread.pointer, thread.launch->scheduler); }

// Runs `work`, and records a fault. On a fibre, no exception may pass into the kernel's frames.
template <class Work> bool attempt(Launch& launch, Work work) {
    try {
        work();
        return true;
    } catch (const Fault& fault) {
        launch.fault = fault;
    } catch (const std::bad_alloc&) {
        launch.fault = {false, {}, "Emulate smaller arrays.", "the emulator ran out of memory"};
    }
    launch.failed = true;
    return false;
}

// Puts a thread among the next `among` to run.
inline void make_ready(Launch& launch, u32 thread, u32 among) {
    launch.ready.push_back(thread);
    std::swap(launch.ready.back(), launch.ready[launch.ready.size() - 1 - launch.random.below(among)]);
}

inline void give_way(Thread& thread) {
    make_ready(*thread.launch, thread.index, thread.launch->ready.size() + 1);
    suspend(thread);
}

inline void run_thread() {
    Thread& thread = thread_of(__builtin_frame_address(0));
    thread.launch->entry(thread.launch->arguments);
    thread.state = EXITED;
    suspend(thread);
}

inline void anchor(Launch& launch, Thread& thread) {
    *launch.stacks->anchor(thread.stack) = {
        launch.engine, &thread, (u8*)launch.shared.start, {thread.index}, {launch.block->index}};
}

inline void step(Launch& launch, Thread& thread) {
    if (thread.state == UNSTARTED) {
        if (launch.free_stacks.empty()) launch.free_stacks.push_back(launch.stacks_used++);
        thread.stack = launch.free_stacks.back();
        launch.free_stacks.pop_back();
        anchor(launch, thread);
        thread.pointer = launch.stacks->prepare(thread.stack, run_thread);
    }
    thread.state = RUNNABLE;
    plait_switch(&launch.scheduler, thread.pointer);
    if (thread.state != EXITED) return;
    launch.free_stacks.push_back(thread.stack);
    if (!thread.copies.empty()) {
        fail(false, thread.copies[0].site, NOWHERE, "Commit its group, and wait for it.",
             "%s exits while a copy is in flight", name_of(thread).chars);
    }
}

// Waiting

inline bool wait_together(const Thread& a, const Thread& b) {
    return a.state == b.state && (a.state == EXITED || a.path == b.path);
}

[[noreturn]] inline void report_divergence(const Thread& a, u32 a_block, const Thread& b, u32 b_block) {
    if (a.state == EXITED) report_divergence(b, b_block, a, a_block);
    auto what = [](const Thread& thread) {
        if (thread.state == AT_COLLECTIVE) return COLLECTIVES[thread.collective];
        return thread.state == AT_BARRIER ? "a barrier" : "a grid barrier";
    };
    const char* all = a.state == AT_COLLECTIVE ? "All 32 lanes of a warp must reach the same one."
                      : a.state == AT_BARRIER  ? "All threads of a block must reach the same one."
                                               : "All threads of the grid must reach the same one.";
    const Text other = b.state == EXITED ? text("has exited") : text("waits elsewhere, at %s", what(b));
    fail(false, a.site, b.state == EXITED ? NOWHERE : b.site, all,
         "divergence: thread %u of block %u waits at %s, but thread %u of block %u %s", a.index, a_block,
         what(a), b.index, b_block, other.chars);
}

inline void count_collective(Launch& launch, const Thread* lanes, const Operands* operands) {
    launch.counts->replay(lanes->index / WARP);
    if (lanes->collective != LOAD_MATRICES && lanes->collective != LOAD_MATRICES_TRANSPOSED) {
        launch.counts->row(lanes->collective == SHUFFLE ? SHFL : MMA, 0, lanes->site).instructions += 1;
        return;
    }
    Event rows[WARP];
    const Event* each[WARP];
    for (u32 lane = 0; lane < WARP; ++lane) {
        rows[lane] = {0, 0, u32(u64(operands[lane].a) - launch.shared.start), lanes->site, LDMATRIX, 16, 16};
        each[lane] = &rows[lane];
    }
    launch.counts->instruction(each, rows[0]);
}

// A row that ldmatrix reads goes to other lanes than the one that names it. So the read is ordered after no
// lane's write without a barrier, and is recorded under two of them.
inline void read_rows(Thread* lanes, const Operands* operands) {
    for (u32 lane = 0; lane < WARP; ++lane) {
        check_shared({lanes[lane], lanes->site, READ, u64(operands[lane].a), 16}, "ldmatrix");
        watch({lanes[lane ^ 1], lanes->site, READ, u64(operands[lane].a), 16}, lanes->launch->shared);
    }
}

// The last lane to arrive does the work of all.
inline void arrive(Thread& thread) {
    Launch& launch = *thread.launch;
    const u32 first = thread.index / WARP * WARP, block = launch.block->index;
    if (first + WARP > launch.threads) {
        fail(false, thread.site, NOWHERE, "Give the block a multiple of 32 threads.",
             "%s reaches %s in a warp of only %llu lanes", name_of(thread).chars,
             COLLECTIVES[thread.collective], launch.threads - first);
    }
    if (++launch.arrived[first / WARP] < WARP) return;
    launch.arrived[first / WARP] = 0;
    Thread* lanes = &launch.block->threads[first];
    const Operands* operands = &launch.operands[first];
    for (u32 lane = 0; lane < WARP; ++lane) {
        if (!wait_together(lanes[0], lanes[lane])) report_divergence(lanes[0], block, lanes[lane], block);
        make_ready(launch, first + lane, lane + 1);
    }
    switch (thread.collective) {
    case SHUFFLE: shuffle(operands); break;
    case MMA_F16: multiply_and_add<F16>(operands, launch.arch); break;
    case MMA_BF16: multiply_and_add<BF16>(operands, launch.arch); break;
    default:
        read_rows(lanes, operands);
        load_matrices(operands, thread.collective == LOAD_MATRICES_TRANSPOSED);
    }
    if (launch.counts) count_collective(launch, lanes, operands);
}

// When no thread can run, all must have stopped at the same place.
inline void check_convergence(const Block& block) {
    const Thread *threads = block.threads.data(), *end = threads + block.threads.size();
    const Thread* stuck = threads;
    while (stuck < end && stuck->state != AT_COLLECTIVE) ++stuck;
    // The search for a stuck lane's missing partner begins in its own warp.
    const Thread& model = stuck < end ? *stuck : *threads;
    for (const Thread* other = threads + model.index / WARP * WARP; other < end; ++other) {
        if (!wait_together(model, *other)) report_divergence(model, block.index, *other, block.index);
    }
}

inline void begin_epoch(Launch& launch) {
    if (++launch.clock.now == 0) fail(false, NOWHERE, NOWHERE, nullptr, "a launch passed 2^32 barriers");
    for (u32 k = 0; k < launch.threads; ++k) make_ready(launch, k, k + 1);
}

// Blocks

// Frames point into their own stacks, so they go back to the addresses they came from.
template <class Move> void each_parked_range(Launch& launch, Move move) {
    move((u8*)launch.shared.start, launch.shared_bytes);
    for (Thread& thread : launch.block->threads) {
        move((u8*)thread.pointer, launch.stacks->top(thread.stack) - (u8*)thread.pointer);
    }
}

inline void park(Launch& launch) {
    std::vector<u8>& parked = launch.block->parked;
    size_t total = 0;
    each_parked_range(launch, [&](u8*, size_t bytes) { total += bytes; });
    parked.resize(total);
    u8* next = parked.data();
    each_parked_range(launch, [&](u8* at, size_t bytes) { memcpy(next, at, bytes), next += bytes; });
}

inline void unpark(Launch& launch) {
    const u8* next = launch.block->parked.data();
    each_parked_range(launch, [&](u8* at, size_t bytes) { memcpy(at, next, bytes), next += bytes; });
    for (Thread& thread : launch.block->threads) anchor(launch, thread);
}

// A step that is coprime to the number of blocks visits each once, and needs no list of them.
inline void shuffle_blocks(Launch& launch) {
    auto coprime = [](u64 a, u64 b) {
        while (b) std::swap(a %= b, b);
        return a == 1;
    };
    launch.blocks_begun = 0;
    launch.first_block = launch.random.below(launch.blocks);
    do launch.block_step = 1 + launch.random.below(launch.blocks);
    while (!coprime(launch.block_step, launch.blocks));
}

inline void begin_block(Launch& launch) {
    const u32 index = (launch.first_block + launch.blocks_begun++ * launch.block_step) % launch.blocks;
    std::unique_ptr<Block>& block = launch.residents[launch.cooperative ? index : 0];
    if (!block) block.reset(new Block{index, std::vector<Thread>(launch.threads)});
    launch.block = block.get();
    launch.free_stacks.clear();
    launch.stacks_used = 0;
    if (launch.resuming) {
        unpark(launch);
    } else {
        block->index = index;
        block->shadow.forget();
        memset((u8*)launch.shared.start, POISON, launch.shared_bytes);
        for (u32 k = 0; k < launch.threads; ++k) {
            Thread& thread = block->threads[k];
            thread.launch = &launch, thread.index = k, thread.state = UNSTARTED, thread.groups = 0;
        }
    }
    begin_epoch(launch);
    launch.clock.block_start = launch.clock.now;
    launch.turns.push_back({launch.clock.now, index});
}

// Gives false at the end of the launch.
inline bool next_block(Launch& launch) {
    const Thread& stopped = launch.block->threads[0];
    if (launch.blocks_begun == 1) {
        launch.first_to_stop = &stopped;
        launch.first_to_stop_in = launch.block->index;
    }
    if (!wait_together(*launch.first_to_stop, stopped)) {
        report_divergence(*launch.first_to_stop, launch.first_to_stop_in, stopped, launch.block->index);
    }
    if (stopped.state == AT_GRID_BARRIER) park(launch);
    if (launch.blocks_begun == launch.blocks) {
        if (stopped.state == EXITED) return false;
        if (launch.counts) launch.counts->row(GRID_BARRIER, 0, stopped.site).instructions += 1;
        launch.clock.grid_start = launch.clock.now + 1;
        launch.resuming = true;
        shuffle_blocks(launch);
    }
    begin_block(launch);
    return true;
}

// Works for a short while. Gives false once the launch is over.
inline bool advance(Launch& launch) {
    if (!launch.block) shuffle_blocks(launch), begin_block(launch);
    for (launch.slice = 1 << 18; !launch.failed; --launch.slice) {
        if (launch.slice <= 0) return true;
        if (!launch.ready.empty()) {
            Thread& thread = launch.block->threads[launch.ready.back()];
            launch.ready.pop_back();
            step(launch, thread);
            continue;
        }
        check_convergence(*launch.block);
        if (launch.counts) launch.counts->replay_all();
        const Thread& any = launch.block->threads[0];
        if (any.state == AT_BARRIER) {
            if (launch.counts) launch.counts->row(BARRIER, 0, any.site).instructions += 1;
            begin_epoch(launch);
        } else if (!next_block(launch)) {
            break;
        }
    }
    return false;
}

}  // namespace emulator
