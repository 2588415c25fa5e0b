"""The emulator's statistics, on patterns whose cost the CUDA programming guide gives."""

import shutil
import threading

import numpy as np
import pytest
from emulating import COOPERATIVE, aligned, emulate, zeros

from plait.emulator import counting

FILL = "for (int k = t; k < 4096; k += 32) store(s + k, 0);\nbarrier();\n"
LANES = np.arange(32)


def count(body, **more):
    with counting() as counts:
        emulate(body, shared=16384, x=zeros(4096), **more)
    return counts


@pytest.mark.parametrize(
    ("width", "elements", "conflicts"),
    [
        (4, LANES, 0),
        (4, LANES * 2, 1),
        (4, LANES * 3, 0),
        (4, LANES * 8, 7),
        (4, LANES * 32, 31),
        (4, LANES * 33, 0),
        (4, LANES * 0, 0),  # a broadcast
        (4, LANES // 16 * 32, 1),  # two, from one bank
        (1, LANES, 0),
        (2, LANES, 0),
        (2, LANES * 64, 31),
        (8, LANES, 0),
        (8, LANES * 2, 2),
        (8, LANES % 16 * 16, 30),
        (8, LANES % 2 * 16 + LANES // 2, 2),  # The warp covers all banks evenly, but its halves do not.
        (16, LANES, 0),
        (16, LANES * 2, 4),
        (16, LANES * 8, 28),
        (16, LANES * 9, 0),
        (16, LANES // 8 * 8, 0),
    ],
)
def test_bank_conflicts(width, elements, conflicts):
    counts = count(f"{FILL}load((Pack<u8, {width}>*)s + load(at + t));", at=aligned(elements, np.int32))
    assert (counts.instructions("shared_load"), counts.bank_conflicts()) == (1, conflicts)


@pytest.mark.parametrize(
    ("chunks", "conflicts"), [(LANES * 8, 28), (LANES * 4, 12), (LANES * 8 + LANES % 8, 0), (LANES, 0)]
)
def test_bank_conflicts_of_matrices_and_copies(chunks, conflicts):
    body = """
        i32* const row = s + 4 * load(at + t);
        copy_async<16>(row, x + 4 * t, t < 31 ? 16 : 0);
        commit_group();
        wait_group<0>();
        barrier();
        load_matrices(row);
        load_matrices_transposed(row);
    """
    counts = count(body, at=aligned(chunks, np.int32))
    assert (counts.instructions("cp.async"), counts.bank_conflicts("cp.async")) == (1, conflicts)
    assert (counts.instructions("ldmatrix"), counts.bank_conflicts("ldmatrix")) == (2, 2 * conflicts)
    assert (counts.bytes_by_width("cp.async"), counts.sectors("cp.async")) == ({16: 31 * 16}, 16)


@pytest.mark.parametrize(
    ("body", "instructions", "conflicts"),
    [
        ("if (t % 8 == 0) load(s + 32 * t);", 1, 3),
        ("for (int k = 0; k < 32; ++k) if (t == k) load(s + 32 * t);", 32, 0),
        ("for (int k = 0; k < 4; ++k) if (t % 4 == k) load(s + 32 * t);", 4, 4 * 7),
        ("for (int k = 0; k < 4; ++k) { if (t % 4 < k) continue; load(s + 32 * k + t); }", 4, 0),
        ("for (int k = 0; k < 4; ++k) { if (t < 8 * k) break; load(s + 32 * t); }", 4, 31 + 23 + 15 + 7),
        ("for (int k = 0; k < t; ++k) load(s); load(s + 32 * t);", 32, 31),
        ("for (int k = 0; k < 2; ++k) for (int j = 0; j <= t % 2; ++j) load(s + 32 * k + t);", 4, 0),
        ("if (t % 2) load(s + 32 * t); else load(s + 32 * t); load(s + 2 * t);", 3, 15 + 15 + 1),
        ("if (t % 2) at(s, t); else at(s, t); at(s, t);", 3, 15 + 15 + 31),
        ("for (int k = 0; k < 2; ++k) { if (t % 2 == k) at(s, t); shuffle_xor(0, 1); }", 2, 30),
        ("load_vector<4, true>(s + 4 * t, t < 31 ? 4 : 2); load(s + t);", 4, 0),
        ("if (t < 16) return; load(s + 32 * t);", 1, 15),
    ],
)
def test_lanes_share_an_instruction_only_if_they_are_in_step(body, instructions, conflicts):
    counts = count(FILL + body, before="PLAIT_FUNCTION void at(i32* s, int t) { load(s + 32 * t); }")
    assert (counts.instructions("shared_load"), counts.bank_conflicts()) == (instructions, conflicts)


def test_global_traffic_by_width():
    body = """
        load(x + t);
        load(x + t + 1);
        load(x + 64 * t);
        load((Pack<i32, 4>*)x + t);
        barrier();
        store((u16*)x + t, u16(0));
        atomic_add((u32*)x + 100, 1u);
    """
    counts = count(body)
    assert counts.bytes_by_width("global_load") == {4: 3 * 128, 16: 512}
    assert [row.sectors for row in counts.rows if row.operation == "global_load"] == [4, 5, 32, 16]
    assert (counts.bytes_by_width("global_store"), counts.sectors("global_store")) == ({2: 64}, 2)
    assert (counts.instructions("global_atomic"), counts.sectors("global_atomic")) == (1, 1)


def test_instructions_count_by_warp_and_barriers_by_block():
    body = """
        store(s + t, 0);
        atomic_add((u32*)s + t, 1u);
        barrier();
        grid_barrier((u8*)x);
        if (t < 64) mma_bf16(Pack<u32, 4>{}, Pack<u32, 2>{}, Pack<f32, 4>{});
        if (t < 32) shuffle_xor(0, 1);
    """
    counts = count(body, blocks=5, threads=70, options=COOPERATIVE)
    expected = {
        "shared_store": 15,
        "shared_atomic": 15,
        "barrier": 5,
        "grid_barrier": 1,
        "mma": 10,
        "shuffle": 5,
    }
    assert {row.operation: row.instructions for row in counts.rows} == expected
    with pytest.raises(ValueError, match="barriers"):
        counts.instructions("barriers")


@pytest.mark.skipif(not shutil.which("addr2line"), reason="needs binutils")
def test_rows_have_the_kernels_own_lines():
    counts = count("load(x);\nload_vector<4, true>(x);\nload_vector<4, true>(x + 4 * t);")
    assert [(row.line, row.sectors) for row in counts.rows] == [(6, 1), (7, 1), (8, 16)]


def test_counting_nests_and_keeps_to_its_thread():
    def launch():
        emulate("barrier();")

    with counting() as outer:
        launch()
        with counting() as inner:
            launch()
        other = threading.Thread(target=launch)
        other.start()
        other.join()
    launch()
    assert [(each.launches, each.instructions()) for each in (outer, inner)] == [(2, 2), (1, 1)]
