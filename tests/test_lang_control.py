"""Loops and branches, on every target; what tracing records; and what the eager target shows."""

import bdb
import io
import pdb
import sys

import numpy as np
import pytest
from kernel_helpers import assert_same, randoms, target  # noqa: F401
from targets import SOURCE

import plait
import plait.lang as pl
from plait.lang.arguments import Argument
from plait.lang.recording import trace_kernel
from plait.tiles import ir

everywhere = pytest.mark.usefixtures("target")
RANGES = [(0, 5, 1), (2, 11, 3), (5, 5, 1), (7, 2, 1), (9, -4, -4), (0, 3, -1), (-5, 1, 2), (3, 4, 100)]
EXTREMES = [(-(2**63), 2**63 - 1, 2**62), (2**63 - 1, -(2**63), -(2**63)), (2**63 - 1, -5, 1)]


def digest(indices):
    total = 0
    for i in indices:
        total = total * 31 + i % 1000 + 1
    return total


def digest_loop(y, *bounds):
    @pl.for_loop(*bounds, init_args=[0])
    def loop(i, total):
        return total * 31 + i % 1000 + 1

    pl.store(y, (), loop[0])


@everywhere
def test_constant_bounds():
    @plait.kernel("->()", out=plait.Spec((), "int64"))
    def run(y, *, bounds):
        digest_loop(y, *bounds)

    for bounds in (*RANGES, *EXTREMES, (4,), (2, 4)):
        assert run(bounds=bounds) == digest(range(*bounds))


@everywhere
@pytest.mark.parametrize("step", [None, 3, -2])
def test_run_time_bounds(step):
    @plait.kernel("(),(),()->()")
    def run(start, stop, given, y):
        digest_loop(y, start, stop, step or given)

    for start, stop, given in RANGES + EXTREMES * (step is None):
        assert run(start, stop, given) == digest(range(start, stop, step or given))
    assert run(np.int8(-3), np.uint8(9), np.int16(2), np.zeros((), int)) == digest(range(-3, 9, step or 2))


@everywhere
def test_bounds_from_sizes():
    @plait.kernel("(n)->(),(),()", grid=(1,))
    def run(x, down, strided, odd):
        digest_loop(down, x.shape[0] - 1, -1, -2)
        digest_loop(strided, pl.program_id(0), x.shape[0], pl.num_programs(0))
        digest_loop(odd, 3, x.shape[0], x.shape[0] - 4)

    for n in (0, 1, 2, 7):
        assert run(np.zeros(n, int)) == tuple(
            map(digest, (range(n - 1, -1, -2), range(n), range(3, n, n - 4)))
        )


@everywhere
def test_carried_values_swap_and_depend_on_each_other():
    def step(a, b, c):
        return b, a + c, a / b

    @plait.kernel("(3,5),()->(3,5)")
    def run(x, trips, y):
        @pl.for_loop(trips, init_args=list(pl.load(x, (0, 0), (3, 5))))
        def loop(i, a, b, c):
            return step(a, b, c)

        pl.store(y, (0, 0), np.stack(loop))

    expected = x = randoms((3, 5))
    for trips in range(4):
        assert_same(run(x, trips), expected)
        expected = np.stack(step(*expected))


@everywhere
def test_a_carried_value_that_moves_within_itself():
    @plait.kernel("(4,4)->(4,4)")
    def run(x, y):
        tile = pl.load(x, (0, 0), (4, 4))

        @pl.for_loop(3, init_args=[tile, tile])
        def loop(i, moved, product):
            return moved.T[::-1] + i, pl.dot(product, product, product) % 7

        pl.store(y, (0, 0), loop[0] + loop[1] + tile)

    moved = product = x = np.arange(16.0).reshape(4, 4)
    for i in range(3):
        moved, product = moved.T[::-1] + i, (product @ product + product) % 7
    assert_same(run(x), moved + product + x)


@everywhere
@pytest.mark.parametrize("stages", [1, 2, 5])
def test_adding_tiles(stages):
    @plait.kernel("(n,4)->(4)")
    def total(x, y):
        @pl.for_loop(x.shape[0], init_args=pl.constant(4, "float32", 0), stages=stages)
        def loop(i, acc):
            return acc + pl.load(x, (i, 0), (4,))

        pl.store(y, (0,), loop[0])

    for n in range(7):
        x = np.repeat(np.arange(1, n + 1, dtype="float32"), 4).reshape(n, 4)
        assert_same(total(x), np.full(4, n * (n + 1) / 2, "float32"))


@everywhere
def test_a_pipelined_loop_loads_what_it_stored():
    @plait.kernel("->(n)")
    def count(y):
        @pl.for_loop(1, y.shape[0], stages=3)
        def _(i):
            pl.store(y, (i,), pl.load(y, (i - 1,), ()) + 1)

    assert_same(count(np.ones(9)), np.arange(1.0, 10))


@everywhere
def test_nesting_captures_from_every_level():
    @plait.kernel("(n)->(2)")
    def run(x, y):
        base = pl.load(x, (0,), (2,))

        @pl.for_loop(x.shape[0], init_args=[base * 0, base])
        def outer(i, total, only_returned):
            weight = pl.load(x, (i,), ())

            @pl.for_loop(i, init_args=[total])
            def inner(j, total):
                def halve():
                    return pl.while_loop(lambda v: v.max() > 9, lambda v: v // 2 + base - base, [total])[0]

                return pl.cond((i + j) % 2 == 0, halve, lambda: total + weight * base + j)

            return inner[0], base

        pl.store(y, (0,), outer[0] + outer[1])

    x, total = np.array([3, 1, 4, 1, 5, 9]), np.zeros(2, int)
    for i in range(6):
        for j in range(i):
            while (i + j) % 2 == 0 and total.max() > 9:
                total = total // 2
            total = total + (x[i] * x[:2] + j) * ((i + j) % 2)
    assert_same(run(x), total + x[:2])


@everywhere
def test_while_loop():
    @plait.kernel("(n)->(n)", grid=lambda n: n)
    def collatz(x, steps):
        def step(value, count):
            return pl.cond(value % 2, lambda: 3 * value + 1, lambda: value // 2), count + 1

        i = pl.program_id(0)
        pl.store(steps, (i,), pl.while_loop(lambda value, _: value > 1, step, [pl.load(x, (i,), ()), 0])[1])

    assert_same(collatz(np.int32([1, 6, 27])), np.int32([0, 8, 111]))


@everywhere
def test_cond_returns_what_its_branches_do():
    @plait.kernel("()->(4)")
    def run(flag, y):
        assert pl.cond(flag, lambda: pl.store(y, (0,), 1)) is None
        a, b = pl.cond(flag, lambda: (2, pl.arange(2)), lambda: (3, -pl.arange(2)))
        pl.store(y, (1,), a)
        pl.store(y, (2,), b)

    assert run(True, np.zeros(4)).tolist() == [1, 2, 0, 1]
    assert run(False, np.zeros(4)).tolist() == [0, 3, 0, -1]


@everywhere
@pytest.mark.parametrize("flag", [True, False])
def test_a_result_of_cond_is_weak_only_if_both_are(flag):
    @plait.kernel("()->(2)")
    def run(flag, y):
        tile = pl.constant((), "float32", 1)
        for k, other in enumerate((4, np.int64(4))):
            pl.store(y, (k,), (tile * pl.cond(flag, lambda: 3, lambda other=other: other)).itemsize)

    assert run(flag, np.zeros(2)).tolist() == [4, 8]


@everywhere
def test_scratch_in_a_loop():
    @plait.kernel("(m,8)->(m)")
    def sums(x, y):
        @pl.for_loop(x.shape[0])
        def _(i):
            scratch = pl.alloc(8, x.dtype)
            pl.store(scratch, (0,), pl.load(x, (i, 0), (8,)))
            for half in (4, 2, 1):
                pl.store(scratch, (0,), pl.load(scratch, (0,), (half,)) + pl.load(scratch, (half,), (half,)))
            pl.store(y, (i,), pl.load(scratch, (0,), ()))

    x = randoms((5, 8), "int64")
    assert_same(sums(x), x.sum(1))


def test_a_body_is_traced_once_whatever_the_trips():
    bodies = []

    @plait.kernel("->()", out=plait.Spec((), "int64"))
    def run(y, *, trips):
        @pl.for_loop(trips, init_args=[0])
        def loop(i, total):
            bodies.append(trips)
            return total + i

        pl.store(y, (), loop[0])

    assert [run(trips=n) for n in (2, 10**6, 10**6)] == [1, *[sum(range(10**6))] * 2]
    assert bodies == [2, 10**6]
    few, many = (run.compile(trips=n).source(SOURCE).count("\n") for n in (200, 10**6))
    assert few == many


def test_captures_are_explicit_at_every_level():
    def body(x, y):
        tile = pl.load(x, (0,), (4,))

        @pl.for_loop(2, init_args=[tile * 0])
        def outer(i, _):
            return pl.cond(i > 0, lambda: tile, lambda: pl.constant(4, "float64", 0))

    arguments = [Argument("x", np.dtype("f8"), (4,)), Argument("y", np.dtype("f8"), (4,), writable=True)]
    steps = list(ir.walk(trace_kernel(body, arguments, (1,)).body.steps))
    load, loop, cond = (
        next(step for step in steps if type(step) is kind) for kind in (ir.Load, ir.Loop, ir.Cond)
    )
    assert loop.body.captures == cond.if_true.captures == (load.result,)
    assert cond.if_false.captures == ()


@plait.kernel("(n)->(n)", grid=(2,))
def talkative(x, y):
    @pl.for_loop(pl.program_id(0), x.shape[0], 2)
    def _(i):
        value = pl.load(x, (i,), (1,))
        pl.cond(i > 5, lambda: print("never"))
        print(i, value)
        pl.store(y, (i,), value)  # the debugger stops here


def test_eager_prints_each_value_once(capsys):
    talkative.on("eager")(np.array([5, 6, 7]))
    assert capsys.readouterr().out == "0 [5]\n2 [7]\n1 [6]\n"


def test_eager_values_can_be_inspected():
    seen = []

    @plait.kernel("(n)->(n)")
    def run(x, y):
        @pl.for_loop(x.shape[0])
        def _(i):
            tile = pl.load(x, (i,), (2,))
            seen.append((int(i), float(tile[0]), np.asarray(tile).tolist(), tile[1].item(), f"{tile[0]:.2f}"))

    run.on("eager")(np.array([1.5, 2.5]))
    assert seen == [(0, 1.5, [1.5, 2.5], 2.5, "1.50"), (1, 2.5, [2.5, 0], 0, "2.50")]


def test_a_debugger_stops_in_a_loop_body_and_computes_there():
    seen = []

    @plait.kernel("(n)->(n)")
    def run(x, y):
        @pl.for_loop(x.shape[0])
        def body(i):
            value = pl.load(x, (i,), ())
            breakpoint()
            pl.store(y, (i,), value)

    class Debugger(bdb.Bdb):
        def user_line(self, frame):
            if frame.f_code.co_name == "body":
                seen.append(repr(eval("value * 2 + i", frame.f_globals, frame.f_locals)))
                self.set_continue()

    before = sys.gettrace()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "breakpointhook", lambda: Debugger().set_trace(sys._getframe(1)))
        try:
            assert_same(run.on("eager")(np.array([5, 6])), [5, 6])
        finally:
            sys.settrace(before)
    assert seen == ["Vector(10, int64)", "Vector(13, int64)"]


@pytest.mark.parametrize("options", [{}] + [{"backend": "monitoring"}] * (sys.version_info >= (3, 14)))
def test_a_breakpoint_may_have_a_condition(options):
    def body(i, tile):
        tile = tile + i
        return tile

    @plait.kernel("->(2)")
    def run(y):
        pl.store(y, (0,), pl.for_loop(5, init_args=[pl.arange(2)])(body)[0])

    place = f"{__file__}:{body.__code__.co_firstlineno + 1}"
    commands = f"break {place}, i > 2 and i < 4\nc\np 'abcde'[i]\ndisplay tile\nn\nc\n"
    debugger = pdb.Pdb(
        stdin=io.StringIO(commands), stdout=(shown := io.StringIO()), nosigint=True, readrc=False, **options
    )
    before = sys.gettrace()
    try:
        assert debugger.runcall(run.on("eager")).tolist() == [10, 11]
    finally:
        debugger.clear_all_breaks()
        sys.settrace(before)
    assert "Error" not in shown.getvalue()
    assert "'d'" in shown.getvalue()
    assert "Vector([6 7], int64)  [old: Vector([3 4], int64)]" in shown.getvalue()
