"""The pipelining transform: its waits, groups and versions, what it refuses, and the code for a CPU."""

import re
from contextlib import nullcontext

import numpy as np
import pytest
from every_statement import simulate_in_detail
from guard_pages import guarded
from kernel_helpers import assert_same, gemm, randoms, target  # noqa: F401 (a fixture)

import plait
import plait.lang as pl

TRIPS, TILE = 16, 16


def tile(array, i):
    return pl.load(array, (i * TILE,), (TILE,))


def put(array, i, value):
    pl.store(array, (i * TILE,), value)


def tiles(array):
    return pl.cdiv(array.shape[0], TILE)


def whole(trips):
    return guarded(np.arange(trips * TILE, dtype="float32") % 13)


def waits(timeline, queue=0):
    return [event.in_flight for event in timeline.events if event.kind == "wait" and event.queue == queue]


def group_sizes(timeline):
    sizes, issued = [], 0
    for event in timeline.events:
        issued += event.kind == "issue"
        if event.kind == "commit":
            sizes.append(issued)
            issued = 0
    return sizes


def versions(kernel, *arguments, size=TILE, **constants):
    """Those of each ring, which is what the simulated loops allocate before their first tick."""
    text = kernel.on("sim").compile(*arguments, **constants).source("loops")
    outside = text[: text.index("async_scope")]
    return [int(n) // size for n in re.findall(r"allocate .*\[(\d+)\]", outside) if int(n) >= size]


def loop_around(text, word):
    """The innermost loop of the printed IR that holds the first line with `word`."""
    lines = text.splitlines()
    depths = [len(line) - len(line.lstrip()) for line in lines]
    first = found = next(k for k, line in enumerate(lines) if word in line)
    while not (
        lines[first].lstrip().startswith("for ")
        and depths[first] < min(depths[first + 1 : found + 1], default=0)
    ):
        first -= 1
    end = next((k for k in range(found, len(lines)) if depths[k] <= depths[first]), len(lines))
    return "\n".join(lines[first:end])


# Waits, groups and versions


@plait.kernel("(n),(n)->(n)")
def one_copy(a, b, c, *, lag=1):
    @pl.for_loop(tiles(a), async_stages=[0])
    def loop(i):
        with pl.stage(0):
            x = tile(a, i)
        with pl.stage(lag):
            put(c, i, x + 1)


@plait.kernel("(n),(n)->(n)")
def two_copies(a, b, c, *, orders=(0, 1, 2)):
    @pl.for_loop(tiles(a), async_stages=[0])
    def loop(i):
        with pl.stage(0, order=orders[0]):
            x = tile(a, i)
        with pl.stage(0, order=orders[1]):
            y = tile(b, i)
        with pl.stage(3, order=orders[2]):
            put(c, i, x + y)


@plait.kernel("(4,k),(k,4)->(4,4)")
def products(a, b, c):
    @pl.for_loop(0, a.shape[1], 4, init_args=[pl.constant((4, 4), "float32", 0)], async_stages=[0])
    def loop(k, acc):
        with pl.stage(0):
            x = pl.load(a, (0, k), (4, 4))
        with pl.stage(0):
            y = pl.load(b, (k, 0), (4, 4))
        with pl.stage(3):
            return pl.dot(x, y, acc)

    pl.store(c, (0, 0), loop[0])


@plait.kernel("(n),(n)->(n)")
def two_queues(a, b, c):
    @pl.for_loop(tiles(a), async_stages=[0, 1])
    def loop(i):
        with pl.stage(0):
            x = tile(a, i) + 1
        with pl.stage(1):
            y = x * 2
        with pl.stage(2):
            put(c, i, y - 3)


@pytest.mark.parametrize("lag", [1, 3])
def test_a_copy_waits_with_its_lead_in_flight_and_then_counts_down(lag):
    a = whole(TRIPS)
    timeline = plait.simulate(one_copy, a, a, lag=lag)
    assert_same(timeline.result, a + 1)
    assert waits(timeline) == [lag] * (TRIPS - lag) + list(reversed(range(lag)))
    assert versions(one_copy, a, a, lag=lag) == [lag + 1]


def test_adjacent_copies_share_a_group():
    a = whole(TRIPS).reshape(4, -1)
    timeline = plait.simulate(products, a, a.T)
    assert_same(timeline.result, a @ a.T)
    assert group_sizes(timeline) == [2] * TRIPS
    assert waits(timeline) == [3] * 13 + [2, 1, 0]
    assert versions(products, a, a.T)[-2:] == [4, 4]


def test_copies_that_are_apart_have_a_group_each_in_the_prologue_too():
    a = whole(TRIPS)
    timeline = plait.simulate(two_copies, a, a * 2, orders=(0, 2, 1))
    assert_same(timeline.result, a * 3)
    assert group_sizes(timeline) == [1] * 2 * TRIPS
    assert waits(timeline) == [5] * 13 + [4, 2, 0]
    assert versions(two_copies, a, a, orders=(0, 2, 1)) == [4, 3]


def test_a_second_queue_takes_one_more_version_instead_of_a_stall():
    a = whole(TRIPS)
    timeline = plait.simulate(two_queues, a, a)
    assert_same(timeline.result, (a + 1) * 2 - 3)
    assert waits(timeline, 0) == waits(timeline, 1) == [1] * 15 + [0]
    assert {(e.queue, e.engine) for e in timeline.events if e.kind == "wait"} == {(0, 1), (1, None)}
    assert versions(two_queues, a, a)[:2] == [3, 2]


@pytest.mark.parametrize("trips", range(5))
def test_a_short_loop_counts_the_groups_that_it_really_committed(trips):
    a = whole(trips)
    assert waits(plait.simulate(two_copies, a, a, orders=(0, 2, 1))) == [5, 4, 2, 0][4 - trips :]


def test_an_operation_that_needs_its_neighbour_starts_a_new_group():
    @plait.kernel("(n)->(n)")
    def kernel(a, c):
        @pl.for_loop(tiles(a), async_stages=[0])
        def loop(i):
            with pl.stage(0):
                x = tile(a, i)
            with pl.stage(0):
                y = x * 2
            with pl.stage(1):
                put(c, i, y)

    timeline = plait.simulate(kernel, whole(4))
    assert group_sizes(timeline) == [1] * 8
    assert [e.in_flight for e in timeline.events if e.kind == "wait" and e.engine is None] == [2, 2, 2, 0]
    assert [e.in_flight for e in timeline.events if e.engine == 0] == [0] * 4


def test_asynchronous_stores_are_awaited_for_their_tiles_and_at_the_end():
    @plait.kernel("(n)->(n)")
    def kernel(a, c):
        @pl.for_loop(tiles(a), async_stages=[1])
        def loop(i):
            with pl.stage(0):
                x = tile(a, i) * 2
            with pl.stage(1):
                put(c, i, x)

    timeline = plait.simulate(kernel, a := whole(8))
    assert_same(timeline.result, a * 2)
    assert set(waits(timeline, 1)[:-1]) == {1} and timeline.events[-1].in_flight == 0


def test_a_dependence_through_memory_waits_only_for_its_own_iteration():
    @plait.kernel("(n)->(n)")
    def kernel(a, c):
        @pl.for_loop(tiles(a), async_stages=[1])
        def loop(i):
            with pl.stage(0):
                put(c, i, tile(c, i - 6) + 1)
            with pl.stage(1):
                put(c, i, tile(c, i) + tile(a, i))

    timeline = plait.simulate(kernel, a := whole(TRIPS))
    assert_same(timeline.result, kernel.on("eager")(a))
    assert waits(timeline, 1) == [4] * (TRIPS - 1) + [0]


@pytest.mark.parametrize("stages", [2, 4, 12])
def test_stages_moves_all_loads_into_one_group_a_tick(stages):
    @plait.kernel("(n),(n)->(n)")
    def kernel(a, b, c):
        @pl.for_loop(tiles(a), stages=stages)
        def loop(i):
            x = tile(a, i) * 2
            y = pl.load(b, (i * TILE,), (TILE,), mask=pl.arange(TILE) < i)
            put(c, i, x + y)

    a = whole(TRIPS)
    timeline = plait.simulate(kernel, a, a)
    assert_same(timeline.result, kernel.on("eager")(a, a))
    assert_same(kernel(a, a), timeline.result)
    assert group_sizes(timeline) == [2] * TRIPS + [0] * (stages - 1)
    assert waits(timeline) == [stages - 1] * TRIPS
    assert versions(kernel, a, a).count(stages) >= 2


# Loops that other pipeliners got wrong


@pytest.mark.parametrize("stages", range(1, 6))
def test_every_trip_count_under_every_number_of_stages(stages, target):  # noqa: F811
    @plait.kernel("(t,16)->(16)")
    def total(a, out, *, trips=None):
        zero = pl.constant((TILE,), "float32", 0)

        @pl.for_loop(a.shape[0] if trips is None else trips, init_args=[zero], stages=stages)
        def loop(i, acc):
            return acc + pl.load(a, (i, 0), (TILE,))

        pl.store(out, (0,), loop[0])

    rows = np.repeat(np.arange(1, 9, dtype="float32")[:, None], TILE, 1)
    for n in range(7):
        expected = np.full(TILE, n * (n + 1) / 2, "float32")
        assert_same(total(guarded(rows[:n])), expected)
        assert_same(total(rows, trips=n), expected)


@pytest.mark.parametrize("staged", [False, True])
def test_carried_values_that_depend_on_each_other_and_swap_places(staged, target):  # noqa: F811
    @plait.kernel("(n),()->(3,16)")
    def kernel(data, trips, out):
        ones = pl.constant((TILE,), "float32", 1)
        options = {"async_stages": [0]} if staged else {"stages": 3}

        @pl.for_loop(trips, init_args=[ones, ones * 2, ones * 3], **options)
        def loop(i, a, b, c):
            if not staged:
                return b + tile(data, i), a, a / b + c
            with pl.stage(0):
                x = tile(data, i)
            with pl.stage(1):
                moved = b + x
            with pl.stage(2):
                quotient = a / b + c
            return moved, a, quotient

        for k in range(3):
            pl.store(out, (k, 0), loop[k])

    data = whole(6)
    a, b, c = (np.full(TILE, k, "float32") for k in (1, 2, 3))
    assert_same(kernel(data, -2), np.stack([a, b, c]))
    for trips, x in enumerate(data.reshape(-1, TILE)):
        assert_same(kernel(data, trips), np.stack([a, b, c]))
        a, b, c = b + x, a, a / b + c


@pytest.mark.parametrize("back", [0, 1, 2, 3])
def test_a_loop_loads_what_it_stored(back, target):  # noqa: F811
    @plait.kernel("(n)->(n),(n)")
    def kernel(a, c, d):
        @pl.for_loop(tiles(a), stages=3)
        def loop(i):
            put(c, i, tile(a, i) + 1)
            put(d, i, tile(c, i - back))

    _, d = kernel(a := whole(7))
    assert_same(d, np.concatenate([np.zeros(back * TILE, "float32"), a + 1])[: a.size])
    issued = [event for event in plait.simulate(kernel, a).events if event.kind == "issue"]
    assert len(issued) == (14 if back == 3 else 7), "a load moves only if it stays behind the store"


def test_a_reduction_in_a_loop_reuses_shared_scratch(target):  # noqa: F811
    @plait.kernel("(n)->(n)")
    def kernel(a, c):
        scratch = pl.alloc((TILE,), "float32")

        @pl.for_loop(tiles(a), stages=4)
        def loop(i):
            pl.store(scratch, (0,), x := tile(a, i))
            for half in (8, 4, 2, 1):
                pl.store(scratch, (0,), pl.load(scratch, (0,), (half,)) + pl.load(scratch, (half,), (half,)))
            put(c, i, x - pl.load(scratch, (0,), ()))

    rows = whole(9).reshape(-1, TILE)
    assert_same(kernel(rows.ravel()), (rows - rows.sum(1, keepdims=True)).ravel())


def test_loads_at_carried_and_loaded_offsets(target):  # noqa: F811
    @plait.kernel("(n),(t)->(n)")
    def kernel(a, places, c):
        @pl.for_loop(places.shape[0], init_args=[0], stages=3)
        def loop(i, offset):
            chosen = pl.load(a, (pl.load(places, (i,), ()),), (TILE,))
            pl.store(c, (offset,), pl.load(a, (offset,), (TILE,)) + chosen)
            return offset + TILE

    a, places = whole(6), np.array([5, 0, 80, 33, 2, 7])
    assert_same(kernel(a, places), a + np.concatenate([a[p : p + TILE] for p in places]))
    assert group_sizes(plait.simulate(kernel, a, places))[0] == 2, "the places and the carried offset's tile"


def test_a_predicated_load_keeps_the_counts(target):  # noqa: F811
    @plait.kernel("(n)->(n)")
    def kernel(a, c):
        @pl.for_loop(tiles(a), stages=3)
        def loop(i):
            put(c, i, pl.cond(i % 3 == 0, lambda: tile(a, i), lambda: pl.constant((TILE,), "float32", -1)))

    rows = whole(8).reshape(-1, TILE)
    assert_same(kernel(rows.ravel()), np.where(np.arange(8)[:, None] % 3 == 0, rows, -1).ravel())
    assert waits(plait.simulate(kernel, rows.ravel())) == [2] * 8


def test_statements_outside_any_stage_run_just_in_time(target):  # noqa: F811
    @plait.kernel("(n)->(n)")
    def kernel(a, c):
        @pl.for_loop(tiles(a), async_stages=[0])
        def loop(i):
            start = (i * i * 7) % 5 + i * TILE
            with pl.stage(0):
                x = pl.load(a, (start,), (TILE,))
            y = x * 2 + start
            with pl.stage(2):
                put(c, i, y)

    a = whole(6)
    starts = [(i * i * 7) % 5 + i * TILE for i in range(6)]
    assert_same(kernel(a), np.concatenate([np.pad(a, (0, TILE))[s : s + TILE] * 2 + s for s in starts]))
    assert waits(plait.simulate(kernel, a)) == [2] * 4 + [1, 0]


def test_primitives_by_hand_inside_a_loop_with_stages(target):  # noqa: F811
    @plait.kernel("(n),(n)->(n)")
    def kernel(a, b, c):
        scratch = pl.alloc((TILE,), "float32")

        @pl.for_loop(tiles(a), stages=3)
        def loop(i):
            with pl.async_scope(0):
                pl.store(scratch, (0,), tile(a, i))
            pl.async_commit(0)
            y = tile(b, i)
            pl.async_wait(0)
            put(c, i, pl.load(scratch, (0,), (TILE,)) + y)

    a = whole(5)
    assert_same(kernel(a, a * 2), a * 3)
    timeline = plait.simulate(kernel, a, a)
    assert (waits(timeline, 0), waits(timeline, 1)) == ([0] * 5, [2] * 5)


@pytest.mark.parametrize("staged", [False, True])
def test_an_operation_by_hand_may_outlive_the_version_of_a_value_that_it_uses(staged, target):  # noqa: F811
    @plait.kernel("(n)->(n)")
    def kernel(a, c):
        @pl.for_loop(tiles(a), **({"async_stages": [0]} if staged else {"stages": 2}))
        def loop(i):
            with pl.stage(0) if staged else nullcontext():
                x = tile(a, i)
            with pl.stage(1) if staged else nullcontext():
                with pl.async_scope(3):
                    put(c, i, x)
                pl.async_commit(3)

        pl.async_wait(3)

    assert_same(kernel(a := whole(7)), a)
    assert waits(plait.simulate(kernel, a))[:6] == [1] * 6


# Nested pipelines


def nested_gemm(a, b, c, *, inner_queue=None, stages=(2, 3, 3), orders=(3, 2, 4)):
    """Global to shared memory three steps ahead, and from there to registers one step ahead."""
    zero = pl.constant((8, 8), "float32", 0)
    first, queues = inner_queue or 0, [] if inner_queue is None else [inner_queue]

    @pl.for_loop(0, a.shape[1], 8, init_args=[zero], async_stages=[0])
    def outer(k, acc):
        shared_a, shared_b = pl.alloc((8, 8), "float32"), pl.alloc((8, 8), "float32")
        with pl.stage(0, order=0):
            pl.store(shared_a, (0, 0), pl.load(a, (0, k), (8, 8)))
        with pl.stage(0, order=1):
            pl.store(shared_b, (0, 0), pl.load(b, (k, 0), (8, 8)))
        with pl.stage(stages, order=orders):

            @pl.for_loop(0, 8, 2, init_args=[acc], async_stages=queues)
            def inner(j, acc):
                with pl.stage(first):
                    x, y = pl.load(shared_a, (0, j), (8, 2)), pl.load(shared_b, (j, 0), (2, 8))
                with pl.stage(first + 1):
                    return pl.dot(x, y, acc)

        return inner[0]

    pl.store(c, (0, 0), outer[0])


@pytest.mark.parametrize("inner_queue", [None, 0, 1])
@pytest.mark.parametrize("places", [((2, 3, 3), (3, 2, 4)), ((1, 2, 3), (4, 3, 2)), (3, 2)])
def test_a_nested_gemm(places, inner_queue, target):  # noqa: F811
    kernel = plait.kernel("(8,k),(k,8)->(8,8)")(nested_gemm)
    for depth in (0, 5, 16, 24, 32, 61):
        a, b = np.rint(randoms((8, depth)) * 3), np.rint(randoms((depth, 8), seed=1) * 3)
        assert_same(kernel(a, b, inner_queue=inner_queue, stages=places[0], orders=places[1]), a @ b)


def test_the_next_inner_prologue_runs_before_this_inner_epilogue():
    kernel = plait.kernel("(8,k),(k,8)->(8,8)")(nested_gemm)
    a = randoms((8, 8 * 6))
    timeline = simulate_in_detail(kernel, a, a.T)
    assert group_sizes(timeline) == [2] * 6
    assert waits(timeline) == [2] * 4 + [1, 0], "the inner prologue's wait covers the other two parts"
    texts = [event.line.quote() for event in timeline.events if event.kind == "run" and event.line]
    steps = "".join("L" if "x, y =" in t else "D" if "pl.dot" in t else "" for t in texts)
    # Runs of one line are one event. Without the overlap, each inner loop would end in two products.
    assert steps.lstrip("L") == "D" + "LD" * 22


def test_loops_with_stages_nest(target):  # noqa: F811
    @plait.kernel("(m,n),(m)->(m,n)")
    def kernel(a, scale, c):
        @pl.for_loop(a.shape[0], stages=2)
        def rows(i):
            factor = pl.load(scale, (i,), ())

            @pl.for_loop(0, a.shape[1], TILE, stages=3)
            def columns(j):
                pl.store(c, (i, j), pl.load(a, (i, j), (TILE,)) * factor)

    a, scale = randoms((5, 70)), randoms(5)
    assert_same(kernel(a, scale), a * scale[:, None])
    timeline = plait.simulate(kernel, a, scale)
    assert (waits(timeline, 0), waits(timeline, 1)) == ([2] * 25, [1] * 5)


@pytest.mark.parametrize("by_hand", [False, True])
def test_a_loop_with_stages_leaves_the_queue_of_the_work_around_it_alone(by_hand, target):  # noqa: F811
    @plait.kernel("(n)->(n)")
    def kernel(a, c):
        ring = pl.alloc((2, TILE), "float32")

        def fetch(i):
            with pl.async_scope(0):
                pl.store(ring, (i % 2, 0), tile(a, i))
            pl.async_commit(0)

        def finish(i, x):
            @pl.for_loop(3, init_args=[x], stages=3)
            def inner(j, total):
                return total + tile(a, j)

            put(c, i, inner[0])

        if by_hand:
            fetch(0)

        @pl.for_loop(tiles(a), async_stages=[] if by_hand else [0])
        def outer(i):
            if by_hand:
                fetch(i + 1)
                pl.async_wait(0, 1)
                return finish(i, pl.load(ring, (i % 2, 0), (TILE,)))
            with pl.stage(0):
                x = tile(a, i)
            with pl.stage(1):
                finish(i, x)

        if by_hand:
            pl.async_wait(0)

    a = whole(4)
    assert_same(kernel(a), a + np.tile(a.reshape(4, TILE)[:3].sum(0), 4))
    timeline = plait.simulate(kernel, a)
    assert (waits(timeline, 0), waits(timeline, 1)) == ([1] * (3 + by_hand) + [0], [2] * 12)


# Refusals


def read_after_write(i, a, c, carried):
    with pl.stage(1):  # first
        x = tile(a, i)
    with pl.stage(0):  # second
        put(c, i, x)
    return carried


def write_after_read(i, a, c, carried):
    with pl.stage(2):  # first
        carried = carried + tile(c, i + 1)
    with pl.stage(0):  # second
        put(c, i, tile(a, i))
    return carried


def write_after_write(i, a, c, carried):
    with pl.stage(0, order=1):  # first
        put(c, i, tile(a, i))
    with pl.stage(0, order=0):  # second
        put(c, i, carried)
    return carried


def through_a_carried_value(i, a, c, carried):
    with pl.stage(0):  # second
        x = carried * 2
    with pl.stage(2):  # first
        return x + tile(a, i)


def through_memory(i, a, c, carried):
    with pl.stage(0):  # second
        x = tile(c, i - 2)
    with pl.stage(2):  # first
        put(c, i, x + 1)
    return carried


def refusal(body, **options):
    @plait.kernel("(n)->(n)")
    def kernel(a, c):
        @pl.for_loop(tiles(a), init_args=[tile(a, 0)], **options)
        def loop(i, carried):
            return body(i, a, c, carried)

        put(c, 0, loop[0])

    with pytest.raises(plait.ScheduleError) as caught:
        kernel(whole(4))
    assert caught.value.line.file == __file__
    return str(caught.value)


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (read_after_write, r"\(read after write\).*in the same iteration.*to stage 2 or above"),
        (write_after_read, r"write after read, carried by the loop.*reads c.*in the next iteration"),
        (write_after_write, r"\(write after write\).*writes c.*stage 0 with a higher order"),
        (through_a_carried_value, r"read after write, carried by the loop.*writes a value"),
        (through_memory, r"read after write, carried by the loop.*2 iterations on.*to stage 1 or above"),
    ],
)
def test_a_broken_dependence_names_both_statements(body, words, target):  # noqa: F811
    message = refusal(body)
    assert re.search(words, message, re.DOTALL), message
    assert re.search("# first.*# second", message, re.DOTALL), message


def annotated(first, second):
    def body(i, a, c, carried):
        with pl.stage(*first):
            x = tile(a, i)
        with pl.stage(*second):
            return carried + x

    return body


def by_hand_in_an_asynchronous_stage(i, a, c, carried):
    with pl.stage(0):
        pl.async_commit(0)
    return carried


@pytest.mark.parametrize(
    ("body", "options", "words"),
    [
        (annotated((0, 1), (1, 1)), {}, "order 1 is repeated"),
        (annotated((0, 1), (1,)), {}, "order 1 is repeated"),
        (annotated((0,), (1,)), {"async_stages": [2]}, "queue 2"),
        (annotated((0,), (64,)), {}, "at most 64 stages"),
        (annotated((0,), ((1, 2, 2),)), {}, "three numbers are for a stage that holds one pipelined loop"),
        (by_hand_in_an_asynchronous_stage, {"async_stages": [0]}, "cannot issue, commit or wait by hand"),
    ],
)
def test_annotations_that_cannot_work(body, options, words):
    assert words in refusal(body, **options)


def test_the_parts_of_an_inner_pipeline_keep_their_order():
    kernel = plait.kernel("(8,k),(k,8)->(8,8)")(nested_gemm)
    with pytest.raises(plait.ScheduleError, match="must run in that order"):
        kernel(randoms((8, 8)), randoms((8, 8)), stages=(3, 2, 3))


# On a CPU


@pytest.mark.host
def test_prefetches_lie_inside_the_loop_that_computes_and_the_ring_is_gone():
    @plait.kernel("(m,n)->(m,n)")
    def kernel(a, c):
        @pl.for_loop(a.shape[0], stages=4)
        def loop(i):
            pl.store(c, (i, 0), np.exp(pl.load(a, (i, 0), (1024,))))

    a = guarded(randoms((7, 1000)))
    program = kernel.compile(a)
    np.testing.assert_allclose(program(a), np.exp(a), rtol=3e-7)
    text = program.source("loops")
    computing = loop_around(text, "exp_f32")
    assert computing.count("for ") == 1 and "prefetch a[" in computing
    assert re.search(r"prefetch a\[[^\]]*stride\w+\*3\b", computing), "three rows ahead"
    assert max(map(int, re.findall(r"allocate .*\[(\d+)\]", text))) == 1024
    assert re.search("prefetch|prfm", program.source("asm"))


@pytest.mark.host
def test_a_product_reads_its_pipelined_tiles_in_place():
    a = randoms((40, 40))
    text = gemm.compile(a, a).source("loops")
    simulated = gemm.on("sim").compile(a, a).source("loops")
    rings = re.findall(r"copy (\w+)\{[^}]*% 3", simulated)
    assert len(set(rings)) == 2 and not any(re.search(rf"\b{ring}\[", text) for ring in rings)
    assert "prefetch b[" in text


@pytest.mark.host
def test_primitives_by_hand_prefetch_the_next_iteration():
    @plait.kernel("(n)->(n)")
    def kernel(a, c):
        ring = pl.alloc((2, TILE), "float32")

        @pl.for_loop(tiles(a) + 1)
        def loop(i):
            with pl.async_scope(0):
                pl.store(ring, (i % 2, 0), tile(a, i))
            pl.async_commit(0)
            pl.async_wait(0, in_flight=1)
            pl.cond(i > 0, lambda: put(c, i - 1, pl.load(ring, ((i - 1) % 2, 0), (TILE,))))

        pl.async_wait(0)

    a = whole(5)
    assert_same(kernel(a), a)
    assert re.search(r"prefetch a\[trip0\*16 \+ 16\]", kernel.compile(a).source("loops"))
