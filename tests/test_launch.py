import ctypes
import gc
import sys
import weakref
from dataclasses import replace

import numpy as np
import pytest
from handmade import HOLDS_GIL, INCREMENT, TALLY, calling, code, elementwise, vector

import plait
from plait.base.dtypes import SHORT_NAMES
from plait.base.sizes import Symbol
from plait.cpu import jit
from plait.cpu.target import TARGETS
from plait.runtime import launch, native, threads
from plait.runtime.launch import runner
from plait.runtime.plan import Allocation, Launch, Plan


def increment(source, result, count):
    return Launch(code(INCREMENT), (source, result), (count, 1, 0))


@pytest.mark.parametrize("dtype", SHORT_NAMES, ids=str)
@pytest.mark.parametrize(
    ("shape", "order"),
    [
        ((), ()),
        ((0,), (0,)),
        ((3, 0, 2), (2, 0, 1)),
        ((2, 3), (1, 0)),
        ((2, 3, 4), (0, 1, 2)),
        ((20, 30, 40), (1, 2, 0)),
        ((1,) * 64, tuple(range(64))),
    ],
)
def test_outputs_have_the_planned_layout(shape, order, dtype):
    (result,) = runner(Plan(0, (Allocation(shape, dtype, order),), (), (0,)))()
    assert type(result) is np.ndarray
    assert (result.shape, result.dtype) == (shape, dtype)
    assert result.transpose(order).flags.c_contiguous
    assert result.flags.owndata and result.flags.writeable and result.flags.aligned


def test_one_plan_runs_at_any_size():
    n = Symbol("n0")
    plan = Plan(1, (vector(2 * n.size),), (increment(0, 1, 2 * n.size),), (1,))
    for size in (0, 1, 5, 5000):
        x = np.arange(2 * size)
        np.testing.assert_array_equal(runner(plan, {n: size})(x)[0], x + 1, strict=True)


def test_outputs_may_repeat_be_inputs_and_be_read_again():
    launches = (increment(0, 1, 3), increment(1, 2, 3), increment(2, 3, 3))
    x = np.arange(3)
    last, first, given, again = runner(Plan(1, (vector(3),) * 3, launches, (3, 1, 0, 3)))(x)
    assert (last.tolist(), first.tolist()) == ([3, 4, 5], [1, 2, 3])
    assert given is x and again is last


def test_a_kernel_may_have_a_thousand_buffers():
    arrays = [np.full(1, i) for i in range(1000)]
    seen = []

    def look(context, i, worker):
        seen.extend(ctypes.c_int64.from_address(context[0][k]).value for k in range(1000))

    assert calling(look, 1, inputs=1000)(*arrays) == ()
    assert seen == list(range(1000))


def test_the_number_of_inputs_is_checked():
    run = elementwise(INCREMENT, 3)
    for arrays in ([], [np.arange(3)] * 2):
        with pytest.raises(TypeError, match="number of inputs"):
            run(*arrays)


@pytest.mark.parametrize("count", [0, -1, -(2**63)])
def test_a_loop_without_iterations_runs_none(count):
    visits = np.zeros(1, np.int64)
    elementwise(TALLY, count)(visits)
    assert visits[0] == 0


@pytest.mark.parametrize("size", [1, 100, 20_000, 5_000_000])
def test_workspace_is_aligned_and_usable(size):
    addresses = []

    def fill(context, i, worker):
        addresses.append(ctypes.addressof(context[2].contents))
        ctypes.memset(context[2], 0xFF, size)

    calling(fill, 1, workspace=size)()
    assert addresses[0] % 64 == 0


def test_a_runner_keeps_its_code_and_no_longer():
    loaded = code.__wrapped__(INCREMENT)
    alive = weakref.ref(loaded)
    run = runner(Plan(1, (vector(3),), (Launch(loaded, (0, 1), (3, 1, 0)),), (1,)))
    del loaded
    gc.collect()
    assert run(np.arange(3))[0].tolist() == [1, 2, 3]
    del run
    assert alive() is None


@pytest.mark.parametrize("count", [3, 100_000])
def test_calls_leave_reference_counts_as_they_were(count):
    dtype = np.dtype(np.int64, metadata={"of": "this test alone"})
    plan = Plan(
        1, (Allocation((count,), dtype, (0,)),) * 2, (increment(0, 1, count), increment(1, 2, count)), (2,)
    )
    run, x = runner(plan), np.arange(count)
    watched = (x, dtype, run)
    before = [sys.getrefcount(thing) for thing in watched]
    results = [weakref.ref(run(x)[0]) for _ in range(50)]
    assert [sys.getrefcount(thing) for thing in watched] == before
    assert not any(result() is not None for result in results)


@pytest.mark.parametrize(
    ("elements", "cost", "held"), [(8, 1, True), (100_000, 1, False), (8, 1_000_000, False)]
)
def test_only_tiny_launches_keep_the_gil(elements, cost, held):
    check = native.address(ctypes.pythonapi.PyGILState_Check)
    (holds,) = elementwise(HOLDS_GIL, 8, cost, extra=check)(np.zeros(elements, np.int64))
    assert holds.tolist() == [held] * 8


MACS = [
    replace(TARGETS["neon"], triple="arm64-apple-darwin"),
    replace(TARGETS["avx2"], triple="x86_64-apple-darwin"),
]


@pytest.mark.parametrize("target", [*TARGETS.values(), *MACS], ids=lambda t: f"{t.name}-{t.triple}")
def test_the_runtime_compiles_for_every_target(target):
    assert b"PyArray_NewFromDescr" in jit.compile_object(launch.source(), target, optimise=False)
    assert b"pthread_create" in jit.compile_object(threads.source(target), target, optimise=False)


def test_an_unexpected_array_layout_is_refused(monkeypatch):
    monkeypatch.setattr(launch, "_bind", None)
    monkeypatch.setitem(launch._CONSTANTS, "DATA_OFFSET", object.__basicsize__ + 8)
    with pytest.raises(plait.PlaitError, match="C interface"):
        elementwise(INCREMENT, 3)
