"""The primitives together, in a pipelined product written by hand, which each small edit must break."""

import numpy as np
import pytest
from emulating import aligned, emulate, zeros

from plait import RaceError
from plait.emulator import counting

# y = x @ w.T in tiles of 64 x 64 x 64, with three stages. Each of four warps has 16 rows.
GEMM = """
    f16* const tiles = (f16*)s;
    const int lane = t % 32, steps = n / 64, row0 = b / steps * 64, column0 = b % steps * 64;
    auto at = [&](int step, int side, int row, int chunk) {
        return tiles + ((step % 3 * 2 + side) * 64 + row) * 64 + (chunk ^ row % 8) * 8;
    };
    auto fetch = [&](int step) {
        for (int i = t; step < steps && i < 512; i += 128) {
            copy_async<16>(at(step, 0, i / 8, i % 8), x + (row0 + i / 8) * n + step * 64 + i % 8 * 8, 16);
            copy_async<16>(at(step, 1, i / 8, i % 8), w + (column0 + i / 8) * n + step * 64 + i % 8 * 8, 16);
        }
        commit_group();
    };
    Local<Pack<f32, 4>, 8> sums = {};
    fetch(0);
    fetch(1);
    for (int step = 0; step < steps; ++step) {
        wait_group<1>(); barrier();
        fetch(step + 2);
        for (int k = 0; k < 8; k += 2) {
            const auto a = load_matrices(at(step, 0, t / 32 * 16 + lane % 16, k + lane / 16));
            for (int j = 0; j < 8; j += 2) {
                const auto c = load_matrices(at(step, 1, (j + lane / 16) * 8 + lane % 8, k + lane / 8 % 2));
                sums[j] = mma_f16(a, {c.lane[0], c.lane[1]}, sums[j]);
                sums[j + 1] = mma_f16(a, {c.lane[2], c.lane[3]}, sums[j + 1]);
            }
        }
    }
    for (int i = 0; i < 32; ++i) {
        const int row = t / 32 * 16 + lane / 4 + i % 4 / 2 * 8, column = i / 4 * 8 + lane % 4 * 2 + i % 2;
        store(y + (row0 + row) * n + column0 + column, sums[i / 4].lane[i % 4]);
    }
"""


def multiply(body, n=256):
    x, w = aligned(np.random.default_rng(0).integers(-9, 9, (2, n, n)), np.float16)
    y = zeros((n, n), np.float32)
    emulate(body, blocks=(n // 64) ** 2, threads=128, shared=3 * 2 * 64 * 64 * 2, x=x, w=w, y=y, n=n)
    np.testing.assert_array_equal(y, np.float32(x) @ np.float32(w).T)


def test_the_product_is_right_and_only_its_swizzle_avoids_bank_conflicts():
    with counting() as swizzled:
        multiply(GEMM)
    with counting() as plain:
        multiply(GEMM.replace("(chunk ^ row % 8)", "chunk"))
    assert swizzled.instructions("mma") == 256**3 // (16 * 8 * 16)
    assert swizzled.bank_conflicts() == 0
    assert plain.bank_conflicts() == 28 * plain.instructions("ldmatrix") > 0


@pytest.mark.parametrize(
    "edited",
    [
        "wait_group<1>();",
        "barrier();",
        "wait_group<2>(); barrier();",
        "barrier(); wait_group<1>();",
        "wait_group<1>(); shuffle_xor(0, 1);",
    ],
)
def test_weaker_synchronisation_is_a_race(edited):
    with pytest.raises(RaceError, match="shared memory"):
        multiply(GEMM.replace("wait_group<1>(); barrier();", edited))


def test_too_few_stages_are_a_race():
    with pytest.raises(RaceError, match="shared memory"):
        multiply(GEMM.replace("step % 3", "step % 2"))
