"""Every form of load and store, between guard pages."""

import itertools

import numpy as np
import pytest
from guard_pages import guarded
from loop_runner import CompiledKernel, run_elementwise, run_kernel

from plait.base.dtypes import BF16, BOOL, F32, F64, I8, I16, I32, I64, U8
from plait.base.sizes import Symbol
from plait.loops.expr import Buffer, const, holds, index, load, lookup, shuffle
from plait.loops.ir import Allocate, Kernel, Store

COUNT, STRIDE = Symbol("count", None), Symbol("stride", None)
STRIDES = (1, -1, 2, 3, -2, 4, 7, -9, "symbol", "vector", 0)
MASKS = ("none", "prefix", "three", "suffix", "data", "one lane", "three if")


@pytest.fixture(params=[16, 32, 64], autouse=True)
def width(request, monkeypatch):
    monkeypatch.setenv("PLAIT_VECTOR_BYTES", str(request.param))
    return request.param


def access_kernel(dtype, lanes, stride, mask_kind):
    """Loads from `source` into `loaded`, and stores `values` to `target`, with one index and one mask."""
    source, values = Buffer("source", dtype, "input"), Buffer("values", dtype, "input")
    places, flags = Buffer("places", I64, "input"), Buffer("flags", BOOL, "input")
    loaded, target = Buffer("loaded", dtype, "output"), Buffer("target", dtype, "output")
    dense, start = index(0, 1, lanes), Symbol("start", None)
    at = (
        load(places, dense)
        if stride == "vector"
        else index(start.size, STRIDE.size if stride == "symbol" else stride, lanes)
    )
    mask = {
        "none": None,
        "prefix": holds(COUNT.size - 1, -1, lanes),
        "three": holds(2, -1, lanes),
        "suffix": holds(COUNT.size - lanes, 1, lanes),
        "data": load(flags, dense),
        "one lane": holds(COUNT.size - 1),
        "three if": holds(COUNT.size - 1) & holds(2, -1, lanes),  # whole registers are known to be off
    }[mask_kind]
    body = [Store(loaded, dense, load(source, at, mask))]
    if stride != 0:
        body.append(Store(target, at, load(values, dense), mask))
    return Kernel((source, values, places, flags, loaded, target), (start, COUNT, STRIDE), tuple(body))


def check_access(run, dtype, lanes, stride, mask_kind):
    rng, lane = np.random.default_rng(0), np.arange(lanes)
    step = {"symbol": -5, "vector": 1}.get(stride, stride)
    for count, at_end in itertools.product((-(2**40), 0, 1, lanes - 1, lanes, 2**32), (True, False)):
        active = {
            "none": lane >= 0,
            "prefix": lane < count,
            "three": lane < 3,
            "suffix": lane >= lanes - count,
            "data": rng.random(lanes) < count / lanes,
            "one lane": np.full(lanes, count > 0),
            "three if": (lane < 3) & (count > 0),
        }[mask_kind]
        places = rng.permutation(3 * lanes)[:lanes] if stride == "vector" else lane * step
        start = -min(places[active], default=0)
        places += start
        source = rng.integers(1, 100, max(places[active], default=-1) + 1).astype(dtype)
        values, loaded = rng.integers(1, 100, lanes).astype(dtype), np.ones(lanes, dtype)
        target = guarded(np.zeros_like(source), at_end)
        run(guarded(source, at_end), values, places, active, loaded, target, sizes=(start, count, step))

        expected_load, expected_store = np.zeros(lanes, dtype), np.zeros_like(source)
        expected_load[active] = source[places[active]]
        expected_store[places[active]] = values[active] if stride != 0 else 0
        case = (stride, mask_kind, count)
        assert loaded.tolist() == expected_load.tolist(), case
        assert target.tolist() == expected_store.tolist(), case


@pytest.mark.parametrize(("dtype", "lanes"), [(BOOL, 32), (BF16, 1), (F32, 32), (F64, 5), (I64, 8)], ids=str)
def test_accesses_touch_only_their_active_lanes(dtype, lanes):
    for stride, mask_kind in itertools.product(STRIDES, MASKS):
        check_access(
            CompiledKernel(access_kernel(dtype, lanes, stride, mask_kind)), dtype, lanes, stride, mask_kind
        )


def test_any_byte_but_zero_is_true():
    flags = np.arange(256, dtype=U8).view(BOOL)
    assert run_elementwise(lambda a: ~~a, flags).view(U8).tolist() == [0] + [1] * 255


def test_offsets_pass_32_bits():
    big = np.zeros(2**32 + 1, I8)  # only the pages that are touched are ever mapped
    big[:: 2**30] = range(1, 6)
    source, out = Buffer("source", I8, "input"), Buffer("out", I8, "output")
    result = np.empty(5, I8)
    body = (Store(out, index(0, 1, 5), load(source, index(0, 2**30, 5))),)
    run_kernel(Kernel((source, out), (), body), big, result)
    assert result.tolist() == [1, 2, 3, 4, 5]


def test_masked_store_to_an_accumulator_keeps_the_other_lanes():
    total, out = Buffer("total", F32, "local", 16), Buffer("out", F32, "output")
    at, mask = index(0, 1, 16), holds(COUNT.size - 1, -1, 16)
    body = (
        Store(total, at, const(1, F32)),
        Store(total, at, load(total, at, mask) + 2, mask),
        Store(out, at, load(total, at) + load(total, at, ~mask)),
    )
    result = np.empty(16, F32)
    run_kernel(Kernel((out,), (COUNT,), (Allocate((total,), body),)), result, sizes=[5])
    assert result.tolist() == [3] * 5 + [2] * 11


@pytest.mark.parametrize("dtype", [F32, F64, I32, I64, I16, BOOL], ids=str)
@pytest.mark.parametrize("lanes", [1, 3, 32])
def test_lookups(dtype, lanes):
    rng = np.random.default_rng(0)
    tables = [rng.integers(-2, 99, size).astype(dtype) for size in (1, 3, 8, 16, 20, 32, 64, 200)]
    for index_dtype in (U8, I32, I64):
        places = [(np.arange(201) % len(table)).astype(index_dtype) for table in tables]
        results = run_elementwise(
            lambda *ats: [lookup(table.tolist(), dtype, at) for table, at in zip(tables, ats, strict=True)],
            *places,
            lanes=lanes,
        )
        for table, at, result in zip(tables, places, results, strict=True):
            np.testing.assert_array_equal(result, table[at])


@pytest.mark.parametrize(
    ("lanes", "picks"), [(1, [1, 0, 1]), (4, [6]), (4, [0, 1, 2, 3]), (8, range(15, -1, -2))]
)
def test_shuffles(lanes, picks):
    source, out = Buffer("source", F32, "input"), Buffer("out", F32, "output")
    halves = [load(source, index(first, 1, lanes)) for first in (0, lanes)]
    result = np.empty(len(picks), F32)
    body = (Store(out, index(0, 1, len(picks)), shuffle(picks, *halves)),)
    run_kernel(Kernel((source, out), (), body), np.arange(16, dtype=F32), result)
    assert result.tolist() == list(picks)
