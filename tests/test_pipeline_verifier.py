"""The checks can fail, and the waits are tight. The verifier and the simulator must always agree."""

import itertools
import os
import random
from dataclasses import replace
from unittest import mock

import numpy as np
import pipelined
import pytest
from pipelined import TILE, data, fresh, unverified
from test_random_pipelines import ROWS, WIDTH, kernel_of, random_loop

import plait
import plait.lang as pl
from plait.loops.ir import Commit, Wait, map_blocks, walk
from plait.pipeline import rings, verifier
from plait.pipeline.verifier import verify_pipelines
from plait.sim.interpreter import interpret

EXAMPLES = int(os.environ.get("PLAIT_TEST_EXAMPLES", "120"))
TRANSFORMED = [
    pipelined.staged_copy,
    pipelined.interleaved,
    pipelined.chained,
    pipelined.automatic,
    pipelined.nested,
    pipelined.predicated,
]


def loops_of(kernel, *args, **constants):
    """What the verifier is given."""
    with mock.patch("plait.pipeline.verify_pipelines") as check:
        kernel.on("sim").compile(*args, **constants)
    return check.call_args.args[0]


def objects(check, *args):
    try:
        check(*args)
    except plait.RaceError:
        return True
    return False


def simulate_all_lengths(kernel, most=9):
    for trips in reversed(range(most)):
        interpret(kernel, [data(trips), np.zeros(trips * TILE, "float32")], [trips * TILE])


def verdicts(kernel):
    return objects(verify_pipelines, kernel, False), objects(simulate_all_lengths, kernel)


def changed(kernel, change):
    """`change` gives the statements that take a statement's place."""

    def visit(block):
        return tuple(new for old in block for new in change(map_blocks(old, visit)))

    return replace(kernel, body=visit(kernel.body))


def mutants(kernel, kind, change):
    """The kernel with one statement of a kind changed, for each of them."""

    def mutant(chosen):
        numbers = itertools.count()
        return changed(
            kernel, lambda s: change(s) if isinstance(s, kind) and next(numbers) == chosen else (s,)
        )

    return map(mutant, range(sum(isinstance(statement, kind) for statement in walk(kernel.body))))


def loosened(kernel):
    return mutants(kernel, Wait, lambda wait: (replace(wait, in_flight=wait.in_flight + 1),))


@pytest.mark.parametrize("function", [*TRANSFORMED, pipelined.ring_by_hand, pipelined.by_tokens])
class TestFaults:
    def test_the_original_passes(self, function):
        assert verdicts(loops_of(fresh(function), data(1))) == (False, False)

    def test_every_wait_is_tight(self, function):
        kernel = loops_of(fresh(function), data(1))
        found = [verdicts(mutant) for mutant in loosened(kernel)]
        assert found and set(found) == {(True, True)}

    def test_every_commit_is_needed(self, function):
        found = [verdicts(k) for k in mutants(loops_of(fresh(function), data(1)), Commit, lambda _: ())]
        # Without the very first, two groups that one wait covers anyway may be merged.
        assert found[0] in ((True, True), (False, False)) and set(found[1:]) == {(True, True)}


@pytest.mark.parametrize("function", TRANSFORMED)
def test_every_version_of_a_ring_is_needed(function):
    kernel = loops_of(fresh(function), data(1))
    count = len(
        {b for s in walk(kernel.body) for b in getattr(s, "buffers", ()) if isinstance(b, rings.Ring)}
    )
    found = []
    for chosen in range(count):
        numbers, make = iter(range(count)), rings.Ring.of

        def smaller(tile, versions, *rest):
            return make(tile, versions - (next(numbers) == chosen), *rest)  # noqa: B023

        with mock.patch.object(rings.Ring, "of", smaller):
            found.append(verdicts(loops_of(fresh(function), data(1))))
    assert (True, True) in found and all(static == dynamic for static, dynamic in found), found


def random_kernel(rng):
    """A loop of random primitives on two rings, most of which race somewhere."""
    sizes = rng.randint(1, 4), rng.randint(1, 3)

    def place():
        return rng.randrange(2), rng.randrange(3), rng.choice([(0, 4), (0, 2), (2, 2)])

    def step():
        guard = rng.choice([None] * 4 + [("from", rng.randrange(4)), ("to", rng.randrange(3)), ("odd", 1)])
        kind = rng.choice(["fill", "fill", "relay", "read", "read", "wait", "commit", "write"])
        queue, engine = rng.choice([0, 0, 1]), rng.choice([None, None, 0, 1])
        return kind, guard, queue, engine, place(), place(), rng.randrange(3), rng.random() < 0.8

    parts = [[step() for _ in range(rng.randint(*count))] for count in ((0, 2), (1, 4), (0, 1))]
    paced, drains = [rng.choice([None, 0, 1, 1, 2]) for _ in range(2)], rng.random() < 0.9

    def kernel(a, c):
        rings = [pl.alloc((size, TILE), "float32") for size in sizes]
        trips = pl.cdiv(a.shape[0], TILE)
        for queue, ring in enumerate(rings):
            pl.store(ring, (0, 0), pl.constant(ring.shape, "float32", 0))
            with pl.async_scope(queue):
                pass

        def run(i, kind, guard, queue, engine, here, there, count, commits):
            def at(ring, shift, columns):
                return rings[ring], ((i + shift) % sizes[ring], columns[0])

            def act():
                if kind in ("fill", "relay"):
                    with pl.async_scope(queue):
                        source = (a, (i * TILE,)) if kind == "fill" else at(*there)
                        pl.store(*at(*here), pl.load(*source, (here[2][1],)))
                if kind == "commit" or (kind in ("fill", "relay") and commits):
                    pl.async_commit(queue)
                elif kind == "read":
                    pl.store(c, (i * TILE,), pl.load(*at(*here), (here[2][1],)))
                elif kind == "write":
                    pl.store(*at(*here), pl.constant((here[2][1],), "float32", 1))
                elif kind == "wait" and engine is None:
                    pl.async_wait(queue, in_flight=count)
                elif kind == "wait":
                    with pl.async_scope(engine):
                        pl.async_wait(queue, in_flight=count)

            if guard is None:
                return act()
            how, n = guard
            pl.cond(i >= n if how == "from" else i + n < trips if how == "to" else i % 2 == n, act)

        for each in parts[0]:
            run(0, *each)

        @pl.for_loop(trips)
        def loop(i):
            for queue, count in enumerate(paced):
                if count is not None:
                    pl.async_wait(queue, in_flight=count)
            for each in parts[1]:
                run(i, *each)

        for each in parts[2]:
            run(trips, *each)
        for queue in range(2 * drains):
            pl.async_wait(pl.async_commit(queue))

    return fresh(kernel)


def test_random_programs_get_one_verdict_from_all_three_checks():
    outcomes = []
    for seed in range(EXAMPLES // 3):
        kernel = random_kernel(random.Random(seed))
        loops = loops_of(kernel, data(1))
        racy = objects(simulate_all_lengths, loops, 15)
        assert objects(verify_pipelines, loops) == racy, seed
        with unverified():
            assert objects(kernel.on("eager"), data(5)) == objects(kernel.on("sim"), data(5)), seed
        outcomes.append(racy)
    assert 0.1 < np.mean(outcomes) < 0.9


@pytest.mark.parametrize("in_flight", [1, 2])
def test_the_work_does_not_grow_with_the_trips_or_the_nesting(in_flight):
    def steps(trips, depth):
        def kernel(a, c):
            ring = pl.alloc((2, TILE), "float32")

            def nest(level):
                @pl.for_loop(trips)
                def loop(i):
                    if level < depth:
                        return nest(level + 1)
                    with pl.async_scope(0):
                        pl.store(ring, (i % 2, 0), pl.load(a, (i,), (TILE,)))
                    pl.async_commit(0)
                    pl.async_wait(0, in_flight=in_flight)

            nest(1)
            pl.async_wait(0)

        loops, follow = loops_of(fresh(kernel), data(1)), verifier.Run.statement
        with mock.patch.object(verifier.Run, "statement", autospec=True, side_effect=follow) as calls:
            assert objects(verify_pipelines, loops) == (in_flight == 2)
        return calls.call_count

    assert steps(100, 1) == steps(10**14, 1) < 100
    assert steps(10**14, 7) < 25_000


@pytest.mark.parametrize("slots", [40, 41])
def test_a_deep_pipeline(slots):
    kernel = loops_of(fresh(pipelined.ring_by_hand), data(1), ahead=40, in_flight=40, slots=slots)
    assert objects(verify_pipelines, kernel) == (slots == 40)


def test_a_race_in_the_last_trip_of_a_long_loop():
    def kernel(a, c):
        @pl.for_loop(10**9)
        def loop(i):
            with pl.async_scope(0):
                pl.store(c, (i,), pl.load(a, (i,), ()))
            pl.async_commit(0)
            pl.cond(i < 10**9 - 1, lambda: pl.async_wait(0))

    with pytest.raises(plait.RaceError, match="unfinished at the end"):
        fresh(kernel).compile(data(1))


FAR = 20
DISTANT_RACES = {  # the slots written and read in trip i, and whether a wait comes between
    "behind": lambda i, n: (i, i - FAR, False),
    "ahead": lambda i, n: (i + FAR, i, False),
    "catching up": lambda i, n: (2 * i + FAR, 3 * i, False),
    "head on": lambda i, n: (FAR - i, i - 1, False),
    "head on from afar": lambda i, n: (60 - i, i - 15, False),
    "in one trip": lambda i, n: (i % 2, i % 2, i != FAR),
    "from one trip on": lambda i, n: (i % 2, i % 2, i < FAR),
    "in long loops": lambda i, n: (i % 2, i % 2, n < FAR),
    "by a quotient": lambda i, n: (i + 1, i // FAR, False),
}


@pytest.mark.parametrize("trips", [None, 50])
@pytest.mark.parametrize("name", DISTANT_RACES)
def test_a_race_that_takes_many_trips_to_happen(name, trips):
    def kernel(a, c, *, mended=False):
        ring = pl.alloc((64 * TILE,), "float32")
        pl.store(ring, (0,), pl.constant(ring.shape, "float32", 0))
        n = trips or a.shape[0] // TILE

        @pl.for_loop(n)
        def loop(i):
            written, read, waits = DISTANT_RACES[name](i, n)
            with pl.async_scope(0):
                pl.store(ring, (written * TILE,), pl.load(a, (0,), (TILE,)))
            pl.async_commit(0)
            pl.cond(mended or waits, lambda: pl.async_wait(0))
            pl.store(c, (i * TILE,), pl.load(ring, (read * TILE,), (TILE,)))

        pl.async_wait(0)

    with pytest.raises(plait.RaceError, match="is read while"):
        fresh(kernel).on("eager")(data(50))
    with pytest.raises(plait.RaceError, match="is read while"):
        fresh(kernel).compile(data(50))
    fresh(kernel).on("sim").compile(data(50), mended=True)


def test_a_synchronous_loop_that_gets_to_a_far_slot():
    def kernel(a, c):
        ring = pl.alloc((64, TILE), "float32")
        with pl.async_scope(0):
            pl.store(ring, (40, 0), pl.load(a, (0,), (TILE,)))

        @pl.for_loop(a.shape[0] // TILE)
        def loop(i):
            pl.store(ring, (i, 0), pl.load(a, (i,), (TILE,)))

        pl.async_wait(pl.async_commit(0))

    with pytest.raises(plait.RaceError, match=r"ring\[40, 0\] is written"):
        fresh(kernel).compile(data(1))


def test_an_operation_stays_in_flight_through_a_long_loop_that_only_commits():
    def kernel(a, c, *, in_flight):
        @pl.for_loop(1000)
        def loop(i):
            with pl.async_scope(0):
                pl.store(c, (i,), pl.load(a, (i,), ()))
            pl.async_commit(0)

        pl.async_wait(0, in_flight)
        pl.store(c, (1,), 0.0)
        pl.async_wait(0)

    fresh(kernel).on("sim").compile(data(1), in_flight=998)
    with pytest.raises(plait.RaceError, match="in_flight=998"):
        fresh(kernel).compile(data(1), in_flight=999)


def test_a_message_names_the_length_that_races():
    def kernel(a, c):
        with pl.async_scope(0):
            pl.store(c, (0,), 1.0)
        pl.async_commit(0)

        @pl.for_loop(a.shape[0])
        def loop(i):
            pl.async_wait(0)

    with pytest.raises(plait.RaceError, match="when n = 0\n"):
        fresh(kernel)(data(1))


def test_tiles_of_an_output_with_any_strides():
    @plait.kernel("(m,n)->(m,n)")
    def kernel(a, c, *, step):
        @pl.for_loop(0, a.shape[0], step)
        def loop(i):
            with pl.async_scope(0):
                pl.store(c, (i, 0), pl.load(a, (i, 0), (4, 256)))

        pl.async_wait(pl.async_commit(0))

    x = np.arange(60.0).reshape(10, 6)
    np.testing.assert_array_equal(kernel(x, np.zeros((10, 12))[:, ::2], step=4), x)
    with pytest.raises(plait.RaceError, match=r"c\[3, 0\] is written"):
        kernel(x, step=3)


def test_a_schedules_pipeline_is_verified():
    with plait.Fusion() as f:
        x = f.input((None, None), "float32")
        f.output(np.exp(x))
    s = plait.Schedule(f)
    s[x].cache_after().inline_at(1).circular_buffer(3)
    with mock.patch("plait.pipeline.verify_pipelines") as check:
        s.compile(target="sim")
    kernel = check.call_args.args[0]
    verify_pipelines(kernel)
    looser = list(loosened(kernel))
    assert looser and all(objects(verify_pipelines, k) for k in looser)
    rows = np.ones((5, 7), "float32")
    assert all(objects(interpret, k, [rows, rows.copy()], rows.shape) for k in looser)


def test_the_verifier_finds_what_the_simulator_finds_in_spoilt_random_pipelines():
    races = 0
    for seed in range(EXAMPLES // 3):
        rng = random.Random(seed)
        if not ((loop := random_loop(rng)).queues and loop.is_legal()):
            continue
        a, c = np.random.default_rng(seed).integers(-99, 99, (2, ROWS, WIDTH), "int32")
        arrays = [a, np.array(8), c, np.zeros((52, WIDTH), "int32")]
        kernel = loops_of(kernel_of(loop.source("count"), f"<spoilt {seed}>"), *arrays)
        for mutant in rng.sample([*loosened(kernel), *mutants(kernel, Commit, lambda _: ())], 2):
            if objects(interpret, mutant, arrays, [WIDTH] * len(kernel.sizes)):
                assert objects(verify_pipelines, mutant, False), seed
                races += 1
    assert races > EXAMPLES // 12
