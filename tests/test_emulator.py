"""The emulator's primitives give what the manual says, in an order that no kernel can rely on."""

import numpy as np
import pytest
from emulating import COOPERATIVE, aligned, emulate, zeros
from primitives import CASES, CUTE_A, CUTE_B, CUTE_C, places, product_case

from plait.cuda.target import SM80, SM90


@pytest.mark.parametrize("name", CASES)
def test_primitive(name):
    case = CASES[name]()
    for gpu, seed in ((SM80, 0), (SM90, 1)):
        case.assert_same(case.emulated(gpu, seed), case.expected)


@pytest.mark.parametrize(("layout", "size"), [(CUTE_A, 256), (CUTE_B, 128), (CUTE_C, 128)])
def test_cutes_layouts_hold_each_element_once(layout, size):
    assert sorted(places(layout).flat) == list(range(size))


@pytest.mark.parametrize(
    ("c", "products", "on_sm80", "on_sm90"),
    [
        (1, [3 * 2**-25], 1, 1),  # To the nearest it would be more.
        (-1, [-3 * 2**-25], -1, -1),
        (1, [2**-24] * 2, 1 + 2**-23, 1 + 2**-23),  # Both keep an extra bit while they add,
        (1, [2**-25] * 4, 1, 1 + 2**-23),  # Hopper keeps two,
        (1, [2**-26] * 16, 1, 1),  # and neither three.
        (1, [2**-24, *[0] * 7, 2**-24], 1, 1 + 2**-23),  # Ampere rounds after eight products.
        (2**-30, [1, -1], 0, 0),  # What is small is lost before what is large cancels.
        (0, [1, -1, *[0] * 6, 2**-28], 2**-28, 0),
    ],
)
def test_mma_is_no_more_accurate_than_the_hardware(c, products, on_sm80, on_sm90):
    a = np.zeros((1, 16, 16))
    a[:, :, : len(products)] = np.array(products) * 2**14
    a, b = a.astype(np.float16), np.full((1, 8, 16), 2**-14, np.float16)
    for gpu, expected in ((SM80, on_sm80), (SM90, on_sm90)):
        case = product_case(a, b, np.full((1, 16, 8), c), np.full((1, 16, 8), expected))
        case.assert_same(case.emulated(gpu), case.expected)


def order_of_arrival(seed):
    """Tickets are taken in the order in which threads run: once before a barrier, and once after."""
    body = """
        for (int round = 0; round < 2; ++round) {
            u32 ticket = 0;
            for (u32 found; (found = compare_and_swap(next, ticket, ticket + 1)) != ticket;) ticket = found;
            store(y + (b * 2 + round) * 16 + t, ticket);
            barrier();
        }
    """
    y = zeros((12, 2, 16), np.uint32)
    emulate(body, blocks=12, threads=16, options={"seed": seed}, y=y, next=zeros(1, np.uint32))
    return y


def test_threads_and_blocks_run_in_a_shuffled_order_that_the_seed_repeats():
    tickets = order_of_arrival(0)
    assert sorted(tickets.flat) == list(range(tickets.size))
    assert len({tuple(order) for order in tickets.argsort().reshape(24, 16)}) == 24
    assert list(tickets[:, 0, 0].argsort()) != list(range(12))
    assert (order_of_arrival(0) == tickets).all()
    assert (order_of_arrival(1) != tickets).any()


def test_a_swap_can_fail_after_the_value_was_seen():
    body = """
        int tries = 0;
        for (u32 old = 0, found; ++tries, (found = compare_and_swap(x, old, old + 1)) != old;) old = found;
        store(y + t, tries);
    """
    emulate(body, x=zeros(1, np.uint32), y=(y := zeros(32)))
    assert y.max() > 2


def test_a_thread_may_spin_until_another_of_its_block_gets_there():
    body = "while (compare_and_swap(x, u32(t), u32(t + 1)) != t) {}"
    emulate(body, x=(x := zeros(1, np.uint32)))
    assert x[0] == 32


def test_fresh_shared_memory_and_the_target_of_a_copy_are_poison():
    # Only a plain dereference, which generated code never makes, gets past the checks to see it.
    body = """
        store(y + b * 3, *s);
        store(s, 5);
        copy_async<4>(s, x, 4);
        commit_group();
        barrier();
        store(y + b * 3 + 1, *s);
        wait_group<0>();
        store(y + b * 3 + 2, *s);
    """
    emulate(body, blocks=2, threads=1, shared=4, x=aligned([7], np.int32), y=(y := zeros((2, 3))))
    assert y.tolist() == [[-1, -1, 7]] * 2


def test_a_copy_of_no_bytes_reads_nothing():
    body = "copy_async<4>(s, (void*)16, 0); commit_group(); wait_group<0>(); store(y, load(s) + 2);"
    emulate(body, threads=1, shared=4, y=(y := zeros(1)))
    assert y[0] == 2


@pytest.mark.parametrize("wait", ["barrier()", "grid_barrier(w)"])
def test_threads_keep_the_largest_local_arrays_while_they_wait(wait):
    body = f"""
        Local<i32, 128 << 10> r = {{}};
        for (int k = 0; k < 128 << 10; k += 1000) r[k] = k + t + b;
        {wait};
        int total = 0;
        for (int k = 0; k < 128 << 10; k += 500) total += r[k];
        store(y + b * 4 + t, total);
    """
    emulate(body, blocks=2, threads=4, options=COOPERATIVE, y=(y := zeros((2, 4))), w=zeros(4, np.uint8))
    assert (y == sum(k + np.arange(4) + np.arange(2)[:, None] for k in range(0, 128 << 10, 1000))).all()


def test_as_many_threads_as_can_be_resident_pass_a_grid_barrier():
    body = "if (t == b) atomic_add(x, 1u); grid_barrier(w); store(y + b * 1024 + t, load(x));"
    x, y = zeros(1, np.uint32), zeros(216 * 1024, np.uint32)
    emulate(body, blocks=216, threads=1024, options=COOPERATIVE, x=x, y=y, w=zeros(4, np.uint8))
    assert (y == 216).all()


def test_hundreds_of_arguments_arrive_in_order():
    numbers = {f"n{k}": (k - 200) << 40 | k for k in range(400)}
    body = "\n".join(f"store(y + {k}, {name});" for k, name in enumerate(numbers))
    emulate(body, threads=1, y=(y := zeros(400, np.int64)), **numbers)
    assert y.tolist() == list(numbers.values())


def test_tables_and_cold_functions():
    before = "PLAIT_TABLE f32 table[] = {1.5f, 2.5f};\nPLAIT_COLD f32 look(int k) { return table[k]; }"
    emulate("store(y + t, look(t));", threads=2, before=before, y=(y := zeros(2, np.float32)))
    assert y.tolist() == [1.5, 2.5]
