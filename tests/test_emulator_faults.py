"""Each mistake that a GPU might forgive, or punish at random, is an error on the emulator."""

import itertools
import re
import shutil

import numpy as np
import pytest
from emulating import COOPERATIVE, aligned, emulate, zeros

from plait import DeviceError, RaceError

WAIT = "commit_group(); wait_group<0>();"
MMA = "mma_f16(Pack<u32, 4>{}, Pack<u32, 2>{}, Pack<f32, 4>{});"


def attempt(body, seed=0, blocks=2, threads=64, cooperative=True, **more):
    x, constant = zeros(256, np.uint32), zeros(256, np.uint32)
    constant.flags.writeable = False
    options = {"seed": seed, "cooperative": cooperative}
    values = {"x": x, "constant": constant, "w": zeros(8, np.uint8), "zero": 0}
    body = f"u32* const u = (u32*)s;\n{body}"
    emulate(body, blocks=blocks, threads=threads, shared=1024, options=options, **values, **more)


FAULTS = {
    "load(x + 256);": "out of range: thread .* reads 4 bytes at offset 1024 of x, which has 1024 bytes",
    "store(x - 1, 0u);": "out of range: .* writes 4 bytes at offset -4 of x",
    "load((Pack<u32, 4>*)(x + 254));": "out of range: .* 16 bytes at offset 1016 of x",
    "load((u8*)0);": "out of range: .* reads 1 byte at",
    "load((u64*)-8);": "out of range",
    "store(u + 256, 0u);": "offset 1024 of shared memory, which has 1024 bytes",
    "atomic_add(x + 256, 1u);": "out of range: .* atomically updates",
    "load((u64*)(x + 1));": "misaligned: .* offset 4 of x, where the address is no multiple of 8",
    "store((Pack<u32, 4>*)(u + 2), {});": "misaligned: .* offset 8 of shared memory",
    "compare_and_swap((u16*)(w + 1), u16(0), u16(1));": "misaligned",
    "store(constant, 1u);": "writes 4 bytes at offset 0 of constant, which is read-only",
    "atomic_add(constant, 1u);": "read-only",
    "copy_async<16>(u + 4 * t, x + 1, 4);": "misaligned: .* offset 4 of x, .* multiple of 16",
    "copy_async<16>(u + 4 * t, x + 1, 0);": "misaligned: .* multiple of 16",
    "copy_async<8>(u + 1, x, 8);": "misaligned: .* offset 4 of shared memory",
    "copy_async<16>(u + 4 * t, w, 9);": "out of range: .* reads 9 bytes at offset 0 of w",
    "copy_async<4>(u + t, x, 5);": "read 5 bytes for a copy of 4",
    "copy_async<4>(u + t, x, -4);": "for a copy of 4",
    "copy_async<4>(x + t, constant, 4);": "cp.async needs shared memory",
    "copy_async<4>(u + t, u + 100, 4);": "cp.async needs global memory",
    "copy_async<4>(u + t, x, 4); commit_group();": "exits while a copy is in flight",
    "copy_async<4>(u + t, x, 4); wait_group<0>();": "exits while a copy is in flight",
    "load_matrices(x);": "ldmatrix needs shared memory",
    "load_matrices(u + 2);": "misaligned",
    "load_matrices_transposed(u + 256);": "out of range",
    "if (t != 40) barrier();": r"waits at a barrier, but thread 40 of block \d has exited",
    "if (t) barrier();": r"waits at a barrier, but thread 0 of block \d has exited",
    "if (t < 32) barrier(); else barrier();": "waits at a barrier, but thread 32 .* elsewhere, at a barrier",
    "auto f = [] { barrier(); }; if (t < 32) f(); else f();": "elsewhere, at a barrier",
    "for (int k = 0; k <= t / 32; ++k) barrier();": "waits at a barrier, but .* has exited",
    "if (t != 35) shuffle_xor(0, 1);": r"waits at a shuffle, but thread 35 of block \d has exited",
    "if (t != 32) shuffle_xor(0, 1); barrier();": "a shuffle, but thread 32 .* elsewhere, at a barrier",
    "if (t % 2) exchange(0, 1); else exchange(0, 1);": "at a shuffle, but .* elsewhere, at a shuffle",
    f"if (t % 2) load_matrices(u); else {MMA}": "waits at mma, but .* elsewhere, at ldmatrix",
    "if (b) grid_barrier(w);": "block 1 waits at a grid barrier, but thread 0 of block 0 has exited",
    "if (b) grid_barrier(w); else grid_barrier(w);": "elsewhere, at a grid barrier",
    "if (t) grid_barrier(w); else barrier();": "at a barrier, but .* elsewhere, at a grid barrier",
    "grid_barrier(w + 4 * b);": "bad counter",
    "atomic_add((u32*)w, 1u); grid_barrier(w);": "bad counter",
    "grid_barrier(nullptr);": "out of range",
    "Local<f32, 4> r = {}; r[t] = 1;": r"out of range: .* takes element \d+ of its own array of 4",
    "Local<f32, 4> r = {}; r[zero - 1] = 1;": "element -1 of",
    "Pack<f32, 4> p = {}; p.lane[zero + 4] = 1;": "past the end of a pack or a table",
    "static const u32 table[] = {1, 2}; store(x, table[zero + 2]);": "past the end of a pack or a table",
    "store(x, u32(5 / zero));": "divides an integer by zero",
    "store(x, 5u % u32(zero));": "divides an integer by zero",
    "int least = -2147483647 - 1; store(x, u32(least / int(zero - 1)));": "the least one by -1",
    "int large = 1 << 30, sum = large + large;": "overflows a signed integer",
    "int large = 1 << 16, product = large * large;": "overflows a signed integer",
    "store(x, 1u << (zero + 32));": "shifts an integer by its width",
    "store(x, u32(i32(3e9f + zero)));": "converts a float to an integer that cannot hold it",
}


@pytest.mark.parametrize("body", FAULTS)
def test_fault(body):
    with pytest.raises(DeviceError, match=FAULTS[body]) as caught:
        attempt(body)
    assert body in str(caught.value) or "exchange" in body


@pytest.mark.parametrize(
    ("body", "launch", "message"),
    [
        ("shuffle_xor(0, 1);", {"threads": 48}, "a shuffle in a warp of only 16 lanes"),
        (MMA, {"threads": 8}, "mma in a warp of only 8 lanes"),
        ("grid_barrier(w);", {"cooperative": False}, "the launch is not cooperative"),
        ("grid_barrier(w);", {"blocks": 217, "threads": 1024}, "only 216 can run at once"),
        ("", {"threads": 1025}, "1,025 threads"),
        ("", {"blocks": -1}, "cannot have -1 blocks"),
        ("Local<f32, 1 << 20> r = {}; r[t] = 1;", {}, r"needs 4,19\d,\d+ bytes .* allows 524,288"),
        ("nonsense;", {}, r"(?s)could not compile.*kernel.cu:\d+.*nonsense"),
        ("load((Pack<u8, 32>*)x);", {}, "no instruction moves this many bytes"),
    ],
)
def test_impossible_launch(body, launch, message):
    with pytest.raises(DeviceError, match=message):
        attempt(body, **launch)


# With FIX in place each kernel is right. Without it, it fails in any order of threads.
RACES = [
    ("store(u + t, 1u); FIX load(u + (t ^ 1));", "barrier();", "nothing has been written|no barrier"),
    ("store(u + t, 1u); shuffle_xor(0, 1); FIX load(u + (t ^ 1));", "barrier();", "wrote with no barrier"),
    (f"store(u + t, 1u); {MMA} FIX load(u + (t ^ 1));", "barrier();", "wrote with no barrier"),
    ("store((Pack<u32, 4>*)u + t, {}); FIX load_matrices(u + 4 * t);", "barrier();", "wrote with no barrier"),
    (
        "store((Pack<u32, 4>*)u + t, {}); barrier(); load_matrices(u + 4 * t); FIX store(u + 4 * t, 0u);",
        "barrier();",
        "read with no barrier",
    ),
    ("store(u + t, 1u); barrier(); load(u + 63 - t); FIX store(u + t, 2u);", "barrier();", "no barrier"),
    ("store(u + t, 1u); FIX store(u + 63 - t, 1u);", "barrier();", "writes .* wrote with no barrier"),
    (
        "if (t == 5) store(u, 1u); barrier(); load(u); FIX if (t == 9) store(u, 2u);",
        "barrier();",
        "no barrier",
    ),
    (
        "if (t == 0) store((u64*)u, 1ull); FIX if (t == 1) store((u8*)u + 7, u8(1));",
        "barrier();",
        "no barrier",
    ),
    ("if (t == 0) store((u16*)u, u16(1)); FIX if (t == 0) load(u);", "if (!t) store(u, 0u);", "nothing has"),
    ("if (b == 0) store(u + t, 1u); FIX load(u + t);", "else store(u + t, 2u);", "nothing has been written"),
    ("FIX atomic_add(u + t, 1u);", "store(u + t, 0u);", "nothing has been written"),
    ("if (t == 0) store(u, 0u); barrier(); atomic_add(u, 1u); FIX load(u);", "barrier();", "no barrier"),
    (f"copy_async<4>(u + t, x, 4); FIX load(u + t); {WAIT}", WAIT, "reads .* in flight"),
    (f"copy_async<4>(u + t, x, 4); FIX store(u + t, 0u); {WAIT}", WAIT, "writes .* in flight"),
    (f"copy_async<4>(u + t, x, 4); FIX copy_async<4>(u + t, x, 4); {WAIT}", WAIT, "copies to .* in flight"),
    (f"copy_async<4>(u + t, x, 4); FIX barrier(); load(u + (t ^ 1)); barrier(); {WAIT}", WAIT, "in flight"),
    (f"copy_async<4>(u + t, x, 4); FIX wait_group<0>(); load(u + t); {WAIT}", "commit_group();", "in flight"),
    (
        f"copy_async<4>(u + t, x, 4); commit_group(); FIX wait_group<1>(); load(u + t); {WAIT}",
        "commit_group();",
        "in flight",
    ),
    (
        f"copy_async<4>(u + t, x, 4); barrier(); {WAIT} FIX load(u + (t ^ 1));",
        "barrier();",
        "in flight|copied to with no barrier",
    ),
    (
        f"store(u + t, 0u); barrier(); load(u + (t ^ 1)); FIX copy_async<4>(u + t, x, 4); {WAIT}",
        "barrier();",
        "no barrier",
    ),
    (
        f"copy_async<4>(u + t, x + b, 4); FIX barrier(); if (t == 0) store(x + b, 1u); barrier(); {WAIT}",
        WAIT,
        "changed while it was in flight",
    ),
    (
        f"copy_async<16>(u + 4 * t, x, 7); {WAIT} FIX if (t + b == 0) store(x + 1, 0u);",
        "grid_barrier(w);",
        "of x",
    ),
    ("store(x + b * 64 + t, 1u); FIX load(x + b * 64 + 63 - t);", "barrier();", "of x, .* no barrier"),
    (
        "store(x + b * 64 + t, 1u); barrier(); FIX load(x + 64 - b * 64);",
        "grid_barrier(w);",
        "no grid barrier",
    ),
    (
        "load(x); barrier(); load(x); barrier(); FIX if (t + b == 0) store(x, 1u);",
        "grid_barrier(w);",
        "no grid",
    ),
    ("if (b) store(x + t, 1u); FIX if (!b) store(x + t, 1u);", "grid_barrier(w);", "no grid barrier"),
    (
        "if (t + b == 0) store(x, 0u); barrier(); FIX atomic_add(x, 1u);",
        "grid_barrier(w);",
        "no grid barrier",
    ),
    ("if (!b) load(x); barrier(); FIX atomic_add(x, 1u);", "grid_barrier(w);", "no grid barrier"),
    ("if (!b) atomic_add(x, 1u); barrier(); FIX load(x);", "grid_barrier(w);", "no grid barrier"),
]


@pytest.mark.parametrize(("body", "fix", "message"), RACES, ids=[race[0] for race in RACES])
def test_race(body, fix, message):
    for seed in range(8):
        attempt(body.replace("FIX", fix), seed)
        with pytest.raises(RaceError, match=message):
            attempt(body.replace("FIX", ""), seed)


def test_neighbouring_bytes_and_atomics_do_not_race():
    attempt("load(x + b * 32 + t / 2); barrier(); store((u8*)x + b * 128 + t, u8(1));")
    attempt("atomic_add(x, 1u); compare_and_swap(x, 1u, 2u); compare_and_swap((u8*)x, u8(0), u8(1));")


def test_a_read_only_view_of_a_written_array_is_watched():
    x = zeros(64)
    view = x[32:]
    view.flags.writeable = False
    emulate("store(x + 32 + t, load(view + t) + 1);", view=view, x=x)
    with pytest.raises(RaceError, match="no barrier"):
        emulate("store(x + 32 + t, load(view + 31 - t));", view=view, x=x)


def test_the_detector_agrees_with_comparing_every_pair_of_accesses():
    body = """
        for (int step = 0; step < 6; ++step) {
            for (int k = 0; k < n; ++k) {
                auto field = [&](int i) { return load(program + 6 * k + i); };
                if (field(0) != b || field(1) != t || field(2) != step) continue;
                u8* at = (u8*)x + field(4);
                if (field(3) == 0) field(5) == 1 ? void(load(at)) : void(load((u32*)at));
                if (field(3) == 1) field(5) == 1 ? store(at, u8(0)) : store((u32*)at, 0u);
                if (field(3) == 2) field(5) == 1 ? void(compare_and_swap(at, 0, 0)) : atomic_add((u32*)at, 0);
            }
            if (step == 2) grid_barrier(w); else barrier();
        }
    """

    def race(one, other):
        (b1, t1, step1, kind1, at1, width1), (b2, t2, step2, kind2, at2, width2) = one, other
        ordered = step1 // 3 != step2 // 3 or (b1 == b2 and (t1 == t2 or step1 != step2))
        return not ordered and (kind1 != kind2 or kind1 == 1) and at1 < at2 + width2 and at2 < at1 + width1

    rng, racy = np.random.default_rng(0), 0
    for seed in range(3000):
        n = int(rng.integers(2, 7))
        widths = rng.choice([1, 4], n)
        kinds = rng.choice(3, n, p=[0.55, 0.15, 0.3])
        columns = rng.random(n) < 0.25, rng.integers(0, 3, n), rng.integers(0, 6, n), kinds
        program = aligned(np.stack([*columns, rng.integers(0, 5, n) // widths * widths, widths], 1), np.int32)
        expected = any(itertools.starmap(race, itertools.combinations(program.tolist(), 2)))
        try:
            values = {"program": program, "n": n, "x": zeros(2), "w": zeros(4, np.uint8)}
            emulate(body, blocks=2, threads=3, options=COOPERATIVE | {"seed": seed}, **values)
        except RaceError:
            racy += 1
            assert expected, program
        else:
            assert not expected, program
    assert 600 < racy < 2400


def test_a_race_quotes_both_lines_and_where_they_came_from():
    body = """
        // model.py:7
        if (t == 3) store(x + 2, 1);
        shuffle_xor(0, 1);
        // model.py:9
        int unrelated = 0;
        if (t == 8) load(x + 2);
    """
    with pytest.raises(RaceError) as caught:
        emulate(body, x=zeros(4))
    assert str(caught.value).splitlines() == [
        "thread 8 of block 0 reads 4 bytes at offset 8 of x, which thread 3 of block 0 wrote with no barrier "
        "between",
        "  kernel.cu:12    if (t == 8) load(x + 2);",
        "    from model.py:9",
        "  kernel.cu:8    if (t == 3) store(x + 2, 1);",
        "    from model.py:7",
    ]


@pytest.mark.skipif(not shutil.which("addr2line"), reason="needs binutils")
def test_a_fault_in_a_header_is_traced_to_the_kernels_line():
    body = "load_vector<4, true>(x);\n// model.py:4\nload_vector<4, true>(x + 4);"
    with pytest.raises(DeviceError) as caught:
        emulate(body, x=zeros(4))
    _, own, origin, inner = str(caught.value).splitlines()
    assert (own, origin) == ("  kernel.cu:8    load_vector<4, true>(x + 4);", "    from model.py:4")
    assert re.fullmatch(r"    in plait.cuh:\d+    .*load\(.*", inner)
