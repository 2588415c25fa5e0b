"""The asynchronous primitives of the language: their meaning, their races and their mistakes."""

import inspect

import numpy as np
import pipelined
import pytest
from pipelined import TILE, data, fresh, unverified
from targets import TARGETS

import plait
import plait.lang as pl

CHECKS = ["verifier", "sim", "eager"]
X = data(4)


def place(function, mark):
    """How an error quotes the line of `function` that holds `mark`."""
    lines, first = inspect.getsourcelines(function)
    (k,) = [k for k, text in enumerate(lines) if mark in text]
    return f".py:{first + k}    {lines[k].strip()}"


def race(check, function, x=X, **constants):
    """The message with which one of the three checks, alone, objects."""
    kernel = fresh(function)
    with pytest.raises(plait.RaceError) as caught:
        if check == "verifier":
            kernel.compile(x, **constants)
        else:
            with unverified():
                kernel.on(check)(x, **constants)
    return str(caught.value)


def waits(function, x=X):
    return [event.in_flight for event in plait.simulate(fresh(function), x).events if event.kind == "wait"]


def tile(buffer, k=0):
    return pl.load(buffer, (k * TILE,), (TILE,))


def issue(target, source, queue=0):
    with pl.async_scope(queue):
        pl.store(target, (0,), tile(source))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("function", [pipelined.ring_by_hand, pipelined.three_engines, pipelined.by_tokens])
def test_pipelines_by_hand(function, target):
    kernel = fresh(function).on(target)
    for length in (0, 1, 4, 8, 9, 12, 41):
        x = data(11)[:length]
        np.testing.assert_array_equal(kernel(x), x * 2)


@pytest.mark.parametrize("check", CHECKS)
class TestRaces:
    def test_a_loose_wait(self, check):
        message = race(check, pipelined.ring_by_hand, in_flight=3)
        assert message.startswith("ring[0, 0] is read while an operation on queue 0 may still be writing it")
        assert place(pipelined.ring_by_hand, "# use") in message
        assert place(pipelined.ring_by_hand, "# fetch") in message
        assert "`async_wait(0, in_flight=2)` before" in message

    def test_a_missing_commit(self, check):
        assert "ring[0, 0] is read" in race(check, pipelined.ring_by_hand, commits=False)

    def test_a_ring_that_is_too_small(self, check):
        assert "ring[0, 0] is written while" in race(check, pipelined.ring_by_hand, slots=2)

    def test_work_left_at_the_end(self, check):
        message = race(check, pipelined.ring_by_hand, drains=False)
        assert "is unfinished at the end" in message and "`async_wait(0, in_flight=0)` at the end" in message
        assert place(pipelined.ring_by_hand, "# fetch") in message

    def test_a_wait_never_covers_what_is_uncommitted(self, check):
        def kernel(a, c):
            issue(c, a)
            pl.async_wait(0, in_flight=0)

        message = race(check, kernel)
        assert "is uncommitted at the end" in message and "c[0]" in message and "async_commit(0)" in message

    def test_a_write_of_what_an_operation_reads(self, check):
        def kernel(a, c):
            held = pl.alloc((TILE,), "float32")
            pl.store(held, (0,), tile(a))
            issue(c, held)
            pl.async_commit(0)
            pl.store(held, (2,), 0.0)
            pl.async_wait(0)

        assert "held[2] is written while an operation on queue 0 may still be reading" in race(check, kernel)

    @pytest.mark.parametrize("commits", [False, True])
    def test_one_queue_does_not_order_its_operations(self, check, commits):
        def kernel(a, c):
            held = pl.alloc((TILE,), "float32")
            issue(held, a)
            if commits:
                pl.async_commit(0)
            issue(c, held)
            pl.async_commit(0)
            pl.async_wait(0)

        assert "held[0] is read" in race(check, kernel)

    def test_an_engines_wait_does_not_hold_the_main_thread(self, check):
        def kernel(a, c):
            issue(c, a)
            pl.async_commit(0)
            with pl.async_scope(1):
                pl.async_wait(0)
            pl.store(c, (TILE,), tile(c))
            pl.async_wait(0)

        assert "c[0] is read" in race(check, kernel)

    @pytest.mark.parametrize(
        ("fault", "words"),
        [
            ({"slots": 2}, "first[0, 0] is written while an operation on queue 1 may still be reading"),
            ({"engine_waits": 2}, "first[0, 0] is read while an operation on queue 0"),
            ({"main_waits": 2}, "second[0, 0] is read while an operation on queue 1"),
        ],
    )
    def test_between_engines(self, check, fault, words):
        assert words in race(check, pipelined.three_engines, **fault)

    def test_a_race_of_short_loops_alone(self, check):
        def kernel(a, c):
            held = pl.alloc((TILE,), "float32")
            issue(held, a)
            pl.async_commit(0)

            @pl.for_loop(0, a.shape[0], TILE)
            def loop(i):
                pl.async_commit(0)

            pl.async_wait(0, in_flight=2)
            pl.store(c, (0,), tile(held))

        fresh(kernel).on("eager")(data(2))
        assert "held[0] is read" in race(check, kernel, data(1))

    def test_a_wait_that_depends_on_data(self, check):
        def kernel(a, c):
            issue(c, a)
            pl.async_commit(0)
            pl.cond(tile(a).sum() < 0, lambda: pl.async_wait(0))

        assert "unfinished at the end" in race(check, kernel)

    def test_a_slot_that_is_carried(self, check):
        def kernel(a, c, *, slots):
            ring = pl.alloc((slots, TILE), "float32")

            @pl.for_loop(8, init_args=[0])
            def loop(i, slot):
                with pl.async_scope(0):
                    pl.store(ring, (slot, 0), tile(a, i))
                pl.async_commit(0)
                pl.async_wait(0, in_flight=2)
                return (slot + 1) % slots

            pl.async_wait(0)

        fresh(kernel).on("sim")(X, slots=3)
        assert "ring[0, 0] is written" in race(check, kernel, slots=2)


@pytest.mark.parametrize("target", ["sim", "eager"])
class TestTracking:
    def test_scratch_that_is_read_before_it_is_written(self, target):
        def kernel(a, c):
            held = pl.alloc((2, TILE), "float32")
            pl.store(held, (1, 0), tile(a), mask=pl.arange(TILE) != 2)
            pl.store(c, (0,), pl.load(held, (1, 0), (TILE,)))

        message = race(target, kernel)
        assert message.startswith("held[1, 2] is read before it is written")
        assert place(kernel, "pl.alloc") in message and place(kernel, "pl.load") in message

    def test_scratch_is_new_in_each_trip(self, target):
        def kernel(a, c):
            @pl.for_loop(2)
            def loop(i):
                held = pl.alloc((TILE,), "float32")
                pl.cond(i == 0, lambda: pl.store(held, (0,), tile(a)))
                pl.store(c, (0,), tile(held))

        assert "held[0] is read before" in race(target, kernel)

    @pytest.mark.parametrize("first", ["read", "written", "added to"])
    @pytest.mark.parametrize("second", ["read", "written", "added to"])
    def test_two_programs(self, target, first, second):
        @plait.kernel("(m,n)->(m,n),(m,n)", grid=(2, 2))
        def kernel(a, c, seen):
            i, j = pl.program_id(0), pl.program_id(1)
            touches = {
                "read": lambda: pl.store(seen, (i, j), pl.load(c, (1, 2), ())),
                "written": lambda: pl.store(c, (1, 2), 1.0),
                "added to": lambda: pl.atomic_add(c, (1, 2), 1.0),
            }
            pl.cond((i == 0) & (j == 1), touches[first])
            pl.cond((i == 1) & (j == 0), touches[second])

        x = np.zeros((2, 3), "float32")
        outputs = np.zeros((3, 2), "float32").T[::-1], x.copy()
        if first == second != "written":
            assert kernel.on(target)(x, *outputs)[0].sum() == 2 * (first == "added to")
            return
        with pytest.raises(plait.RaceError) as caught:
            kernel.on(target)(x, *outputs)
        assert f"c[1, 2] is {second} by program (1, 0) and {first} by program (0, 1)" in str(caught.value)
        assert all(place(kernel.__wrapped__, f'"{verb}":') in str(caught.value) for verb in (first, second))

    def test_a_program_that_reads_does_not_hide_an_earlier_one(self, target):
        @plait.kernel("(n)->(n)", grid=(2,))
        def kernel(a, c):
            x = pl.load(c, (0,), ())
            pl.cond(pl.program_id(0) == 1, lambda: pl.store(c, (0,), x + 1))

        with pytest.raises(plait.RaceError, match="written by program 1 and read by program 0"):
            kernel.on(target)(X)

    def test_a_later_program_cannot_wait_for_an_earlier_one(self, target):
        @plait.kernel("(n)->(n)", grid=(2,))
        def kernel(a, c):
            pl.cond(pl.program_id(0) == 0, lambda: issue(c, a))
            pl.async_commit(0)
            pl.cond(pl.program_id(0) == 1, lambda: pl.async_wait(0))

        with unverified(), pytest.raises(plait.RaceError, match="unfinished at the end"):
            kernel.on(target)(X)

    def test_slots_from_memory_are_checked_as_they_come(self, target):
        @plait.kernel("(n),(k)->(n)")
        def kernel(a, slots, c):
            @pl.for_loop(4)
            def loop(i):
                with pl.async_scope(0):
                    pl.store(c, (pl.load(slots, (i,), ()) * TILE,), tile(a, i))

            pl.async_wait(pl.async_commit(0))

        moved = kernel.on(target)(X, np.array([3, 2, 1, 0]))
        np.testing.assert_array_equal(moved, X.reshape(4, TILE)[::-1].ravel())
        with pytest.raises(plait.RaceError, match=r"c\[8\] is written while"):
            kernel.on(target)(X, np.array([3, 2, 2, 0]))


@pytest.mark.parametrize("target", TARGETS)
class TestCorrectPrograms:
    def test_an_operation_may_update_in_place(self, target):
        def kernel(a, c):
            pl.store(c, (0,), pl.load(a, (0,), (2 * TILE,)))
            with pl.async_scope(0):
                x, y = tile(c, 0), tile(c, 1)
                pl.store(c, (0,), x + 1)
                pl.store(c, (TILE,), y * y.sum())
            pl.async_wait(pl.async_commit(0))

        np.testing.assert_array_equal(fresh(kernel).on(target)(data(2)), [2, 3, 4, 5, 130, 156, 182, 208])

    def test_an_operation_sees_values_as_they_were_at_its_issue(self, target):
        def kernel(a, c):
            @pl.for_loop(4, init_args=[pl.constant((TILE,), "float32", 0)])
            def loop(i, total):
                with pl.async_scope(3):
                    pl.store(c, (i * TILE,), total)
                return total + tile(a, i)

            pl.async_wait(pl.async_commit(3))

        rows = X.reshape(4, TILE)
        np.testing.assert_array_equal(fresh(kernel).on(target)(X), (rows.cumsum(0) - rows).ravel())

    def test_what_a_scope_loads_from_an_input_may_be_used_anywhere(self, target):
        def kernel(a, c):
            with pl.async_scope():
                x = tile(a)
                pl.store(c, (0,), x)
            pl.store(c, (TILE,), x * 2)
            pl.async_wait(pl.async_commit())

        np.testing.assert_array_equal(fresh(kernel).on(target)(data(2)), [1, 2, 3, 4, 2, 4, 6, 8])

    def test_gathers_scatters_and_additions(self, target):
        def kernel(a, c):
            with pl.async_scope():
                pl.scatter(c, (pl.arange(TILE) // 2,), pl.gather(a, (pl.arange(TILE) * 2,)), add=True)
                pl.atomic_add(c, (0,), tile(a))
            pl.async_wait(pl.async_commit())

        np.testing.assert_array_equal(fresh(kernel).on(target)(data(2)), [5, 14, 3, 4, 0, 0, 0, 0])

    @pytest.mark.parametrize("sign", [1, -1])
    def test_branches_on_data_that_go_together(self, target, sign):
        def kernel(a, c):
            held, positive = pl.alloc((TILE,), "float32"), tile(a).sum() > 0
            pl.store(held, (0,), tile(a, 1))
            pl.cond(positive, lambda: issue(held, a))
            pl.async_commit(0)
            pl.cond(~positive, lambda: pl.store(c, (TILE,), tile(held)))
            pl.cond(tile(a).sum() > -1, lambda: pl.async_wait(0))
            pl.store(c, (0,), tile(held))

        expected = [1, 2, 3, 4, 0, 0, 0, 0] if sign > 0 else [-5, -6, -7, -8] * 2
        np.testing.assert_array_equal(fresh(kernel).on(target)(data(2) * sign), expected)

    def test_branches_that_look_like_data_but_are_not(self, target):
        def kernel(a, c):
            @pl.for_loop(4, init_args=[0])
            def loop(i, count):
                pl.cond((pl.arange(2) + i).max() == 1, lambda: issue(c, a))
                pl.async_commit(0)
                pl.cond((count >= 2) & (tile(a).sum() > 0), lambda: pl.store(c, (0,), tile(c) * 2))
                pl.async_wait(0, in_flight=1)
                return count + 1

        np.testing.assert_array_equal(fresh(kernel).on(target)(data(1)), data(1) * 4)

    def test_a_trip_count_from_memory(self, target):
        @plait.kernel("(n),(k)->(n)")
        def kernel(a, ends, c, *, in_flight):
            ring = pl.alloc((2, TILE), "float32")
            stop = pl.load(ends, (1,), ())

            def fetch(i):
                with pl.async_scope(0):
                    pl.cond(i < stop, lambda: pl.store(ring, (i % 2, 0), tile(a, i)))
                pl.async_commit(0)

            fetch(start := pl.load(ends, (0,), ()))

            @pl.for_loop(start, stop)
            def loop(i):
                fetch(i + 1)
                pl.async_wait(0, in_flight=in_flight)
                pl.store(c, (i * TILE,), pl.load(ring, (i % 2, 0), (TILE,)))

        result = kernel.on(target)(X, np.array([1, 3]), in_flight=1)
        np.testing.assert_array_equal(result, np.where((X > 4) & (X <= 12), X, 0))
        with pytest.raises(plait.RaceError, match=r"ring\[., 0\] is read"):
            kernel.on(target)(X, np.array([1, 3]), in_flight=2)

    def test_a_trip_count_that_a_tile_bounds(self, target):
        def kernel(a, c):
            @pl.for_loop((tile(a) > 1).sum())
            def loop(i):
                with pl.async_scope(0):
                    pl.store(c, (i % TILE,), pl.load(a, (i,), ()))

            pl.async_wait(pl.async_commit(0))

        np.testing.assert_array_equal(fresh(kernel).on(target)(data(1)), [1, 2, 3, 0])

    def test_lengths_that_the_grid_rules_out(self, target):
        @plait.kernel("(n)->(n)", grid=lambda n: (pl.cdiv(n, TILE),))
        def kernel(a, c):
            start = pl.program_id(0) * TILE
            with pl.async_scope(0):
                pl.store(c, (start,), pl.load(a, (start,), (TILE,)))
            pl.async_commit(0)

            @pl.for_loop(start, a.shape[0], TILE)  # every program makes a trip
            def loop(i):
                pl.async_wait(0)

        np.testing.assert_array_equal(kernel.on(target)(X[:9]), X[:9])


class TestTokens:
    def test_through_carries(self):
        assert waits(pipelined.by_tokens) == [2, 2, 2, 2, 0]

    def test_other_queues_do_not_count(self):
        def kernel(a, c):
            issue(c, a)
            token = pl.async_commit(0)
            with pl.async_scope(1):
                pl.store(c, (TILE,), tile(a))
            pl.async_commit(0)
            other = pl.async_commit(1)
            pl.async_wait(token)
            pl.async_wait(other)

        assert waits(kernel) == [1, 0]

    @pytest.mark.parametrize("sign", [1, -1])
    def test_branches_take_the_smaller_count(self, sign):
        def kernel(a, c):
            def commits(count):
                return [pl.async_commit(0) for _ in range(count)][0]  # noqa: RUF015 (all must run)

            issue(c, a)
            first = pl.async_commit(0)
            second = pl.cond(tile(a).sum() > 0, lambda: commits(3), lambda: commits(2))
            pl.async_wait(first)
            pl.async_wait(second)

        assert waits(kernel, X * sign) == [2, 1]

    @pytest.mark.parametrize(("trips", "count"), [(0, 0), (3, 3), (50, 50), (None, 0)])
    def test_a_loop_counts_with_the_trips_that_it_is_sure_to_make(self, trips, count):
        def kernel(a, c):
            issue(c, a)
            token = pl.async_commit(0)

            @pl.for_loop(a.shape[0] if trips is None else trips)
            def loop(i):
                pl.async_commit(0)

            pl.async_wait(token)

        assert waits(kernel) == [count]

    @pytest.mark.parametrize("target", TARGETS)
    def test_a_constant_is_a_token_of_nothing(self, target):
        def kernel(a, c):
            @pl.for_loop(4, init_args=[0])
            def loop(i, previous):
                with pl.async_scope(0):
                    pl.store(c, (i * TILE,), tile(a, i))
                token = pl.async_commit(0)
                pl.async_wait(previous)
                pl.store(c, ((i - 1) * TILE,), tile(c, i - 1) * 2)
                return token

            pl.async_wait(loop[0])

        np.testing.assert_array_equal(fresh(kernel).on(target)(X), np.where(X > 12, X, X * 2))
        assert waits(kernel) == [1, 1, 1, 1, 0]

    def test_through_a_while_loop(self):
        def kernel(a, c):
            def body(i, token):
                with pl.async_scope(0):
                    pl.store(c, (i * TILE,), tile(a, i))
                following = pl.async_commit(0)
                pl.async_wait(token)
                return i + 1, following

            pl.async_wait(pl.while_loop(lambda i, _: i < 3, body, [0, pl.async_commit(0)])[1])

        assert waits(kernel) == [1, 1, 1, 0]


def negative_count(a, c):
    pl.async_commit(0)
    pl.async_wait(0, in_flight=-1)  # here


def negative_queue(a, c):
    with pl.async_scope(-1):  # here
        pass


def unknown_queue(a, c):
    issue(c, a)
    pl.async_wait(pl.async_commit(0))
    pl.cond(a.shape[0] < 0, lambda: pl.async_wait(7, in_flight=0))  # here


def count_at_run_time(a, c):
    pl.async_wait(0, in_flight=a.shape[0])  # here


def token_and_count(a, c):
    pl.async_wait(pl.async_commit(0), in_flight=1)  # here


def changed_token(a, c):
    pl.async_wait(pl.async_commit(0) + 1)  # here


def token_that_starts_as_a_number(a, c):
    @pl.for_loop(2, init_args=[a.shape[0]])
    def loop(i, token):
        pl.async_wait(token)  # here
        return pl.async_commit(0)


def token_of_two_queues(a, c):
    token = pl.cond(a.shape[0] > 1, lambda: pl.async_commit(0), lambda: pl.async_commit(1))
    pl.async_wait(token)  # here


def nested_scopes(a, c):
    with pl.async_scope(0):  # noqa: SIM117
        with pl.async_scope(1):  # here
            pass


def escaping_load(a, c):
    with pl.async_scope(0):
        x = tile(c)
    pl.store(c, (0,), x + 1)  # here


def wait_inside_an_operation(a, c):
    with pl.async_scope(0):
        x = tile(c)
        pl.async_wait(0)  # here
        pl.store(c, (0,), x)
    pl.async_wait(pl.async_commit(0))


def stage_outside_a_loop(a, c):
    with pl.stage(0):  # here
        pass


def negative_stage(a, c):
    @pl.for_loop(4)
    def loop(i):
        with pl.stage(-1):  # here
            pass


def repeated_order(a, c):
    @pl.for_loop(4)
    def loop(i):
        with pl.stage(0, order=1):
            x = tile(a, i)
        with pl.stage(1, order=1):  # here
            pl.store(c, (i * TILE,), x)


def unknown_async_stage(a, c):
    @pl.for_loop(4, async_stages=[2])  # here
    def loop(i):
        with pl.stage(0):
            x = tile(a, i)
        with pl.stage(1):
            pl.store(c, (i * TILE,), x)


def use_before_the_load(a, c):
    @pl.for_loop(4)
    def loop(i):
        with pl.stage(1):
            x = tile(a, i)
        with pl.stage(0):
            pl.store(c, (i * TILE,), x)  # here


@pytest.mark.parametrize(
    ("function", "error", "words"),
    [
        (negative_count, plait.ScheduleError, "cannot be negative"),
        (negative_queue, plait.ScheduleError, "no queue -1"),
        (unknown_queue, plait.ScheduleError, "queue 7 is unknown"),
        (count_at_run_time, plait.TraceError, "must be constant"),
        (token_and_count, TypeError, "parts of both"),
        (changed_token, plait.TraceError, "not always a token"),
        (token_that_starts_as_a_number, plait.TraceError, "not always a token"),
        (token_of_two_queues, plait.TraceError, "queue 0 or 1"),
        (nested_scopes, plait.ScheduleError, "inside the one at"),
        (escaping_load, plait.TraceError, "more than the scope's stores"),
        (wait_inside_an_operation, plait.ScheduleError, "Wait before the load"),
        (stage_outside_a_loop, plait.ScheduleError, "directly in the body of a for_loop"),
        (negative_stage, plait.ScheduleError, "cannot be negative"),
        (repeated_order, plait.ScheduleError, "order 1 is repeated"),
        (unknown_async_stage, plait.ScheduleError, "queue 2"),
        (use_before_the_load, plait.ScheduleError, "stage"),
    ],
)
def test_mistakes_are_the_same_on_every_target(function, error, words):
    messages = set()
    for target in TARGETS:
        with pytest.raises(error, match=words) as caught:
            fresh(function).on(target)(X)
        messages.add(str(caught.value))
    (message,) = messages
    assert place(function, "# here") in message


def test_a_promise_points_to_its_result_for_what_only_a_tensor_has():
    with plait.Stream() as stream, pytest.raises(AttributeError, match=r"use \.result\(\)\.numpy"):
        stream.put(np.ones(2)).numpy()
