"""Kernels with asynchronous work, for the tests of the checks. Their constants plant faults."""

from contextlib import contextmanager
from unittest import mock

import numpy as np

import plait
import plait.lang as pl

TILE = 4


def data(trips):
    return np.arange(trips * TILE, dtype="float32") + 1


def fresh(kernel):
    """The kernel without what it has compiled before."""
    return plait.kernel("(n)->(n)")(kernel)


@contextmanager
def unverified():
    """Lets a faulty kernel through to the simulator."""
    with mock.patch("plait.pipeline.verify_pipelines"):
        yield


def ring_by_hand(a, c, *, ahead=2, slots=3, in_flight=2, commits=True, drains=True):
    ring = pl.alloc((slots, TILE), "float32")

    def fetch(i):
        with pl.async_scope(0):
            pl.store(ring, (i % slots, 0), pl.load(a, (i * TILE,), (TILE,)))  # fetch

    for i in range(ahead):
        fetch(i)
        pl.async_commit(0)

    @pl.for_loop(pl.cdiv(a.shape[0], TILE))
    def loop(i):
        fetch(i + ahead)
        if commits:
            pl.async_commit(0)
        pl.async_wait(0, in_flight=in_flight)
        tile = pl.load(ring, (i % slots, 0), (TILE,))  # use
        pl.store(c, (i * TILE,), tile * 2)

    if drains:
        pl.async_wait(0, in_flight=0)


def three_engines(a, c, *, slots=3, engine_waits=1, main_waits=1):
    """Queue 0 fills `first`, queue 1 makes `second` of that, and the main thread stores it."""
    first = pl.alloc((slots, TILE), "float32")
    second = pl.alloc((2, TILE), "float32")
    trips = pl.cdiv(a.shape[0], TILE)

    def relay(i):
        pl.store(second, (i % 2, 0), pl.load(first, (i % slots, 0), (TILE,)) + 1)

    def finish(i):
        pl.store(c, (i * TILE,), pl.load(second, (i % 2, 0), (TILE,)) - 2)

    @pl.for_loop(trips + 2)
    def loop(t):
        with pl.async_scope(0):
            pl.cond(
                t < trips, lambda: pl.store(first, (t % slots, 0), pl.load(a, (t * TILE,), (TILE,)) * 2 + 1)
            )
        pl.async_commit(0)
        with pl.async_scope(1):
            pl.async_wait(0, in_flight=engine_waits)
            pl.cond((t >= 1) & (t <= trips), lambda: relay(t - 1))
        pl.async_commit(1)
        pl.async_wait(1, in_flight=main_waits)
        pl.cond(t >= 2, lambda: finish(t - 2))


def by_tokens(a, c):
    ring = pl.alloc((3, TILE), "float32")

    def fetch(i):
        with pl.async_scope(0):
            pl.store(ring, (i % 3, 0), pl.load(a, (i * TILE,), (TILE,)))
        return pl.async_commit(0)

    @pl.for_loop(pl.cdiv(a.shape[0], TILE), init_args=[fetch(0), fetch(1)])
    def loop(i, oldest, middle):
        newest = fetch(i + 2)
        pl.async_wait(oldest)
        pl.store(c, (i * TILE,), pl.load(ring, (i % 3, 0), (TILE,)) * 2)
        return middle, newest

    pl.async_wait(loop[1])


def staged_copy(a, c, *, lag=3):
    @pl.for_loop(pl.cdiv(a.shape[0], TILE), async_stages=[0])
    def loop(i):
        with pl.stage(0):
            x = pl.load(a, (i * TILE,), (TILE,))
        with pl.stage(lag):
            pl.store(c, (i * TILE,), x * 2)


def interleaved(a, c):
    @pl.for_loop(pl.cdiv(a.shape[0], TILE), async_stages=[0])
    def loop(i):
        with pl.stage(0, order=0):
            x = pl.load(a, (i * TILE,), (TILE,))
        with pl.stage(0, order=2):
            y = pl.load(a, (i * TILE,), (TILE,), fill=1)
        with pl.stage(3, order=1):
            pl.store(c, (i * TILE,), x + y)


def chained(a, c):
    @pl.for_loop(pl.cdiv(a.shape[0], TILE), async_stages=[0, 1])
    def loop(i):
        with pl.stage(0):
            x = pl.load(a, (i * TILE,), (TILE,)) + 1
        with pl.stage(1):
            y = x * 2
        with pl.stage(2):
            pl.store(c, (i * TILE,), y - 2)


def automatic(a, c):
    @pl.for_loop(0, a.shape[0], TILE, stages=3)
    def loop(i):
        pl.store(c, (i,), pl.load(a, (i,), (TILE,)) * 2)


def nested(a, c):
    @pl.for_loop(pl.cdiv(a.shape[0], TILE), async_stages=[0])
    def loop(i):
        held = pl.alloc((TILE,), "float32")
        with pl.stage(0):
            pl.store(held, (0,), pl.load(a, (i * TILE,), (TILE,)))
        with pl.stage(2):

            @pl.for_loop(TILE, async_stages=[1])
            def inner(j):
                with pl.stage(1):
                    x = pl.load(held, (j,), (1,))
                with pl.stage(2):
                    pl.store(c, (i * TILE + j,), x * 2)


def predicated(a, c):
    @pl.for_loop(pl.cdiv(a.shape[0], TILE), async_stages=[0])
    def loop(i):
        held = pl.alloc((TILE,), "float32")
        with pl.stage(0):
            pl.cond(
                pl.load(a, (i * TILE,), ()) > 0,
                lambda: pl.store(held, (0,), pl.load(a, (i * TILE,), (TILE,))),
            )
        with pl.stage(2):
            pl.cond(
                pl.load(a, (i * TILE,), ()) > 0,
                lambda: pl.store(c, (i * TILE,), pl.load(held, (0,), (TILE,)) * 2),
            )
