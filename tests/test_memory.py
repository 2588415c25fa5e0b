import sys
import tracemalloc

import numpy as np
import pytest
from handmade import INCREMENT, code, elementwise, python, vector
from hypothesis import given, settings
from hypothesis import strategies as st

import plait
from plait.runtime import memory
from plait.runtime.launch import runner
from plait.runtime.plan import Allocation, Launch, Plan

linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def allocate(count, dtype="uint8"):
    return runner(Plan(0, (vector(count, dtype),), (), (0,)))()[0]


def peak_of(call):
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("size", [10, 5000, 1_000_000])
def test_results_kept_at_once_do_not_change(size):
    double = plait.fuse(lambda x: x + x, strict=True)
    results = [double(np.full(size, float(i))) for i in range(5)]
    for i, result in enumerate(results):
        np.testing.assert_array_equal(result, np.full(size, 2.0 * i), strict=True)


@pytest.mark.parametrize("size", [16 << 10, 100_001, 200_001, 5_000_001])
def test_large_outputs_are_aligned(size):
    results = [allocate(size) for _ in range(5)]
    assert [result.ctypes.data % 64 for result in results] == [0] * 5


def test_a_block_is_reused_but_only_after_its_last_view_has_died():
    result = allocate(40_000_000)  # so large that the C library would give it back to the system
    result[-1] = 77
    view = memoryview(result[5:][::2])
    del result
    other = allocate(40_000_000)
    assert not np.shares_memory(other, view)
    del view
    assert allocate(40_000_000)[-1] == 77


def test_results_are_ordinary_arrays():
    result = allocate(10_000, "int64")
    result[:] = np.arange(10_000)[::-1]
    result.sort(kind="stable")
    result.resize(500_000, refcheck=False)
    np.testing.assert_array_equal(result, np.r_[np.arange(10_000), np.zeros(490_000)])
    result.resize(3, refcheck=False)
    assert result.tolist() == [0, 1, 2]
    assert result.base is None


def test_numpy_keeps_its_own_allocator_for_its_own_arrays():
    name = np._core.multiarray.get_handler_name
    assert name(allocate(100_000)) == "plait"
    with pytest.raises(MemoryError):
        allocate(1 << 59)
    assert name(np.empty(100_000)) == "default_allocator"


@pytest.mark.parametrize("shape", [(1 << 55,), (1 << 40, 1 << 40), (1 << 70,)])
@pytest.mark.parametrize("outputs", [(0,), (0, 1)], ids=["temporary", "output"])
def test_an_impossible_array_is_a_memory_error(shape, outputs):
    huge = Allocation(shape, np.dtype("float32"), tuple(range(len(shape))))
    launch = Launch(code(INCREMENT), (0, 1), (0, 1, 0))
    with pytest.raises(MemoryError):
        runner(Plan(0, (vector(100_000), huge), (launch,), outputs))()


@pytest.mark.parametrize("workspace", [1 << 58, (1 << 63) - 1, -64])
def test_an_impossible_workspace_is_a_memory_error(workspace):
    with pytest.raises(MemoryError):
        elementwise(INCREMENT, 3, workspace=workspace)(np.arange(3))


def test_tracemalloc_sees_outputs_and_workspace_even_when_they_are_reused():
    x = np.arange(100_000)
    run = elementwise(INCREMENT, x.size, workspace=500_000)
    run(x)
    assert 1_300_000 <= peak_of(lambda: run(x)) < 1_310_000


def test_a_chain_of_kernels_holds_two_temporaries():
    x = np.arange(100_000)
    launches = tuple(Launch(code(INCREMENT), (i, i + 1), (x.size, 1, 0)) for i in range(100))
    run = runner(Plan(1, (vector(x.size),) * 100, launches, (100,)))
    np.testing.assert_array_equal(run(x)[0], x + 100)
    assert 3 * x.nbytes <= peak_of(lambda: run(x)) < 3.1 * x.nbytes


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(0, 1000), min_size=12, max_size=12), st.lists(st.sets(st.integers(0, 14))))
def test_temporaries_that_live_together_never_overlap(sizes, steps):
    offsets, length = memory.pack(dict(enumerate(sizes)), steps)
    assert set(offsets) == {slot for step in steps for slot in step if slot < 12}
    assert all(offset % 64 == 0 and offset + sizes[slot] <= length for slot, offset in offsets.items())
    for now in range(len(steps)):
        live = set().union(*steps[: now + 1]) & set().union(*steps[now:]) & set(offsets)
        owned = [byte for slot in live for byte in range(offsets[slot], offsets[slot] + sizes[slot])]
        assert len(owned) == len(set(owned))


PRELUDE = """
    import resource
    from handmade import vector
    from plait.runtime.launch import runner
    from plait.runtime.plan import Plan

    def allocate(count):
        return runner(Plan(0, (vector(count, "uint8"),), (), (0,)))()[0]

    def mapped():
        return int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()

    allocate(1)
    before = mapped()
"""


@linux
@pytest.mark.parametrize(
    ("sizes", "limit"),
    [("range(33 << 20, 400 << 20, 9 << 20)", 280 << 20), ("[1 << 20] * 200", 80 << 20)],
    ids=["bytes", "blocks"],
)
def test_idle_memory_is_bounded(sizes, limit):
    script = f"""
    results = [allocate(size) for size in {sizes}]
    del results
    print(mapped() - before)
    """
    assert int(python(PRELUDE + script)) < limit


@linux
def test_idle_blocks_make_way_when_memory_runs_out():
    script = """
    resource.setrlimit(resource.RLIMIT_AS, (before + (400 << 20),) * 2)
    allocate(200 << 20)
    print(allocate(300 << 20).size >> 20)
    """
    assert python(PRELUDE + script) == "300\n"


@linux
def test_new_large_blocks_start_at_different_places_in_a_page():
    script = """
    results = [allocate(1 << 20) for _ in range(4)]
    print(*sorted(result.ctypes.data % 4096 for result in results))
    """
    assert python(PRELUDE + script) == "0 1024 2048 3072\n"
