"""Schedules by hand, on the emulated GPU. It refuses any race, so a right result also proves the barriers."""

import random
import re

import numpy as np
import pytest
import test_random_schedules as fuzzing
from numpy.testing import assert_allclose, assert_array_equal
from random_graphs import assert_same_bits
from scheduling import normal

import plait
from plait import DeviceError, ScheduleError
from plait.emulator import counting

EMU = "cuda-emu"


def fusion_of(function, *shapes, dtype="float32"):
    """A schedule, and the stages of the inputs and of what `function` returns. The last is the output."""
    with plait.Fusion() as f:
        inputs = [f.input(shape, dtype) for shape in shapes]
        values = function(*inputs)
        f.output(values[-1])
    s = plait.Schedule(f)
    return s, [s[value] for value in (*inputs, *values)]


def spread(stage, *kinds):
    for axis, kind in enumerate(kinds):
        stage.parallelize(axis, kind)
    return stage


def run(s, *arguments):
    """The result, and what the launch did."""
    with counting() as counts:
        return s.compile(EMU)(*arguments), counts


def centred(x):
    total = x.sum(1, keepdims=True)
    return total, x - total


def whole_numbers(*shape):
    """Their sums are exact in any order."""
    return np.random.default_rng(0).integers(-99, 100, shape).astype(np.float32)


@pytest.mark.parametrize(
    ("threads", "shuffles", "barriers"),
    [(32, True, False), (8, True, False), (128, True, True), (24, False, True)],
)
def test_a_reduction_across_threads_reaches_all_of_them(threads, shuffles, barriers):
    s, (_, total, out) = fusion_of(centred, (10, 300))
    s.transform_like(out.split(1, threads).split(0, 32 // threads if threads == 8 else 1))
    s.parallelize_like(spread(out, "block.x", "thread.y", "serial", "thread.x"))
    s.inline_most()
    data = whole_numbers(10, 300)
    result, counts = run(s, data)
    assert_array_equal(result, centred(data)[1], strict=True)
    assert (counts.instructions("shuffle") > 0, counts.instructions("barrier") > 0) == (shuffles, barriers)
    assert counts.bytes_by_width("global_store") == {4: data.nbytes}
    assert total.axes[-1].kind == "thread.x"


def test_thread_extents_may_be_known_only_at_run_time():
    s, (_, total, out) = fusion_of(centred, (None, None))
    s.parallelize_like(spread(out, "block.x", "thread.x"))
    total.inline_at(1)
    program = s.compile(EMU)
    for shape in [(3, 1), (2, 37), (1, 1024), (0, 5), (4, 0)]:
        data = whole_numbers(*shape)
        assert_array_equal(program(data), centred(data)[1], strict=True)
    with pytest.raises(DeviceError, match="1,025 threads"):
        program(whole_numbers(2, 1025))


def test_a_sum_of_nothing_is_stored_though_its_loops_are_empty():
    s, (_, total) = fusion_of(lambda x: (x.sum(),), (None,))
    spread(total.split(0, 64), "block.x", "thread.x")
    program = s.compile(EMU)
    for size in (0, 1, 1000):
        assert program(np.ones(size, np.float32)) == size


def test_loops_of_one_kind_may_differ_in_length():
    def function(x):
        doubled = x * 2
        return doubled, doubled[::-3] + doubled[0]

    s, (_, doubled, out) = fusion_of(function, (50,))
    spread(doubled, "thread.x")
    spread(out, "thread.x")
    data = whole_numbers(50)
    assert_array_equal(s.compile(EMU)(data), function(data)[1], strict=True)


@pytest.mark.parametrize("kinds", [("serial", "thread.x"), ("block.x", "thread.x"), ("block.x", "serial")])
def test_argmax_takes_the_first_nan_or_the_first_of_equals(kinds):
    s, (_, position) = fusion_of(lambda x: (x.argmax(),), (700,))
    spread(position.split(0, 96), *kinds)
    program, data = s.compile(EMU), whole_numbers(700)
    data[[650, 333, 334]] = 100
    assert program(data) == 333
    data[[699, 420]] = np.nan
    assert program(data) == 420


def test_the_parts_of_a_state_leave_a_threads_stack_together():
    """The greatest values would fit in the frame, and their positions would not."""
    s, (_, position, out) = fusion_of(lambda x: (first := x.argmax(0), first + 1), (3, 2, 600))
    position.reorder([1, 0, 2])
    for stage in (position, out):
        spread(stage, "thread.x")
    position.inline_at(1)
    data = whole_numbers(3, 2, 600)
    assert_array_equal(s.compile(EMU)(data), data.argmax(0) + 1)


@pytest.mark.parametrize("length", [None, 300, 2000])
@pytest.mark.parametrize("first", [lambda x: x.sum(1), lambda x: x[:, 1] * 2], ids=["sum", "product"])
def test_each_lane_has_its_own_row_when_that_leaves_a_threads_stack(first, length):
    def mirrored(x):
        row = first(x)
        return row, row[:, ::-1] + 1

    s, (_, row, out) = fusion_of(mirrored, (4, 3, length))
    out.parallelize(0, "vector")
    s.parallelize_like(out)
    row.compute_at(out, 1)
    x = np.arange(12 * (length or 9), dtype="f4").reshape(4, 3, -1)
    program = s.compile(EMU)
    assert_array_equal(program(x), mirrored(x)[-1])
    assert_array_equal(s.compile("cpu")(x), mirrored(x)[-1])
    assert not re.search(r"Local<f32, \d{4,}>", program.source("cuda"))


@pytest.mark.parametrize("blocks", [1, 7])
def test_welford_across_lanes_threads_and_blocks_stays_in_float32_and_is_accurate(blocks):
    def variance(x):
        mean, m2, count = plait.welford(x, 0)
        return mean, m2 / count

    s, (_, mean, _) = fusion_of(variance, (blocks * 4000,))
    mean.split(0, 4).split(0, 128).split(0, 8).pad(0, blocks)
    spread(mean, "block.x", "serial", "thread.x", "vector").rfactor([1]).inline_at(1)
    program, data = s.compile(EMU), normal(blocks * 4000) + np.float32(1e5)
    assert re.findall(r"Local<(\w+), \d+> \w+_acc\b", program.source("cuda")) == ["f32", "f32"]
    assert_allclose(program(data), data.var(dtype=np.float64), rtol=1e-6)
    data[0] = 1e8
    assert_allclose(program(data), data.var(dtype=np.float64), rtol=2e-6)


def test_softmax_across_a_grid_keeps_its_input_in_registers():
    def softmax(x):
        total = np.sum(np.exp(x), axis=-1, keepdims=True)
        return total, np.exp(x) / total

    s, (x, total, _) = fusion_of(softmax, (None,))
    cache = x.cache_after()
    s.transform_like(x.split(-1, 4).split(-2, 128))
    total.rfactor([-1])
    s.inline_most()
    s.parallelize_like(spread(cache.compute_with(-1), "block.x", "thread.x"))
    data = normal(1000)
    result, counts = run(s, data)
    assert_allclose(result, softmax(data.astype(np.float64))[1], rtol=1e-6)
    assert counts.instructions("grid_barrier") == 1
    assert counts.bytes_by_width("global_load")[4] == data.nbytes  # the partial sums are float64
    with pytest.raises(DeviceError, match=r"2,000 blocks .* wait for each other"):
        s.compile(EMU)(np.zeros(512 * 2000, np.float32))


def test_an_outer_normalisation_is_persistent_across_the_grid():
    def normalise(x):
        late, early = x.astype(np.float32), x.astype(np.float32)
        mean, _, _ = plait.welford(early, (0, 1, 2), keepdims=True)
        return early, mean, (late - mean).astype(np.float16)

    shape = (6, 7, 7, 64)
    s, (x, early, mean, out) = fusion_of(normalise, shape, dtype="float16")
    cache = x.cache_after()
    out.merge(0).merge(0).split(1, 8).split(0, 8).split(0, 5, inner=False).reorder([0, 2, 3, 1, 4])
    s.transform_like(out)
    mean.rfactor([3])
    s.parallelize_like(spread(out, "block.x", "thread.y", "thread.x", "serial", "vector"))
    s.inline_most()
    cache.compute_with(-1, best_effort=True)
    assert s.compile(EMU).computed_with(cache) == (early,)
    data = normal(*shape, dtype="float16") + np.arange(64, dtype=np.float16)
    result, counts = run(s, data)
    assert_allclose(result, data - data.mean((0, 1, 2), dtype=np.float64), rtol=2**-11, atol=1e-5)
    assert counts.bytes_by_width("global_load")[16] == data.nbytes
    assert counts.instructions("grid_barrier") == 1


@pytest.mark.parametrize(("kind", "grid_barriers"), [("serial", 0), ("block.x", 5)])
def test_a_reduction_inside_a_loop_reuses_its_scratch(kind, grid_barriers):
    s, (_, total, out) = fusion_of(centred, (5, 500))
    s.transform_like(out.split(1, 96))
    s.parallelize_like(spread(out, "serial", kind, "thread.x"))
    total.inline_at(1)
    data = whole_numbers(5, 500)
    result, counts = run(s, data)
    assert_array_equal(result, centred(data)[1], strict=True)
    assert counts.instructions("grid_barrier") == grid_barriers


def reversed_rows(x):
    squares = x * x
    return squares, squares[:, ::-1] + 1


@pytest.mark.parametrize(("memory", "shared"), [(None, True), ("shared", True), ("global", False)])
def test_what_threads_pass_on_lies_in_a_memory_of_their_block(memory, shared):
    s, (_, squares, out) = fusion_of(reversed_rows, (9, 40))
    for stage in (squares, out):
        spread(stage, "block.x", "thread.x")
    squares.inline_at(1)
    if memory:
        squares.set_memory(memory)
    data = whole_numbers(9, 40)
    result, counts = run(s, data)
    assert_array_equal(result, reversed_rows(data)[1], strict=True)
    assert (counts.instructions("shared_store") > 0, counts.instructions("grid_barrier") > 0) == (
        shared,
        False,
    )
    assert counts.instructions("barrier") == 9


def test_what_blocks_pass_on_takes_a_grid_barrier():
    s, (_, squares, out) = fusion_of(reversed_rows, (40, 9))
    for stage in (squares, out):
        spread(stage, "thread.x", "block.x")
    data = whole_numbers(40, 9)
    result, counts = run(s, data)
    assert_array_equal(result, reversed_rows(data)[1], strict=True)
    assert counts.instructions("grid_barrier") == 1
    squares.set_memory("shared")
    with pytest.raises(ScheduleError, match=r"reads it across block\.x, so it cannot be shared"):
        s.compile(EMU)


def test_too_much_for_shared_memory_goes_to_global_unless_it_was_asked_for():
    s, (_, squares, out) = fusion_of(reversed_rows, (2, 50_000))
    for stage in (squares, out):
        spread(stage.split(1, 64), "block.x", "serial", "thread.x")
    squares.inline_at(1)
    data = whole_numbers(2, 50_000)
    assert_array_equal(s.compile(EMU)(data), reversed_rows(data)[1], strict=True)
    squares.set_memory("shared")
    with pytest.raises(ScheduleError, match="bytes of shared memory, but sm_80 allows"):
        s.compile(EMU)


@pytest.mark.parametrize(
    ("kinds", "message"),
    [
        (("thread.y", "thread.x"), "a block would have 200,000 threads"),
        (("serial", "block.x"), "5,000 blocks"),
    ],
)
def test_a_launch_that_no_gpu_can_make_is_refused(kinds, message):
    s, (_, _, out) = fusion_of(centred, (40, 5000))
    s.parallelize_like(spread(out, *kinds))
    with pytest.raises(ScheduleError, match=message):
        s.compile(EMU)


@pytest.mark.parametrize("versions", [2, 3])
def test_a_circular_buffer_of_an_input_becomes_asynchronous_copies(versions):
    s, (x, _, out) = fusion_of(centred, (None, 512))
    cache = x.cache_after()
    s.transform_like(out.split(1, 4).split(1, 64).split(0, 4))
    s.parallelize_like(spread(out, "block.x", "serial", "unroll", "thread.x", "vector"))
    s.inline_most()
    cache.circular_buffer(versions)
    for rows in (1, 7, 8):
        data = whole_numbers(rows, 512)
        result, counts = run(s, data)
        assert_array_equal(result, centred(data)[1], strict=True)
        assert counts.bytes_by_width("cp.async") == {16: data.nbytes}
        assert counts.instructions("global_load") == 0
    assert f"cp.async.wait_group {versions - 1}" in s.compile("cuda-sm80").source("ptx")


def test_a_circular_reduction_runs_at_its_issue():
    s, (_, total, out) = fusion_of(centred, (5, 100))
    s.parallelize_like(spread(out, "serial", "thread.x"))
    total.inline_at(1).circular_buffer(3)
    data = whole_numbers(5, 100)
    result, counts = run(s, data)
    assert_array_equal(result, centred(data)[1], strict=True)
    assert counts.instructions("cp.async") == 0


@pytest.mark.parametrize("target", ["cpu", EMU])
def test_a_padded_axis_has_idle_iterations(target):
    s, (x, total, out) = fusion_of(centred, (3, 100))
    cache = x.cache_after()
    s.transform_like(out.pad(1, 128).split(1, 32))
    s.parallelize_like(spread(out, "block.x", "unroll", "thread.x"))
    s.inline_most()
    assert [[axis.extent for axis in stage.axes] for stage in (cache, total, out)] == [[3, 4, 32]] * 3
    data = whole_numbers(3, 100)
    assert_array_equal(s.compile(target)(data), centred(data)[1], strict=True)


@pytest.mark.parametrize("length", [129, None])
def test_an_axis_that_may_be_longer_cannot_be_padded(length):
    _, (_, _, out) = fusion_of(centred, (3, length))
    with pytest.raises(ScheduleError, match=r"axis 1 of extent \w+ cannot be padded to 128"):
        out.pad(1, 128)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_random_schedules_with_many_threads_and_blocks_are_right(monkeypatch):
    kinds = ["block.x", "block.y", "thread.x", "thread.x", "thread.y", "thread.z", "vector", "unroll"]
    monkeypatch.setattr(fuzzing, "KINDS", kinds)
    ran = 0
    for seed in range(fuzzing.EXAMPLES // 6):
        rng = random.Random(seed)
        f, values, arguments, expected = fuzzing.random_fusion(rng)
        s = plait.Schedule(f)
        stages, names = fuzzing.stages_of(s, values), fuzzing.random_names(rng)
        at = names.index("parallelize") if "parallelize" in names else 0
        for name in [*names[:at], *["parallelize"] * 3, "parallelize_like", *names[at:]]:
            try:
                fuzzing.call(rng, s, stages, name)
            except ScheduleError:
                continue
        if not str(s).startswith("cannot be lowered"):
            try:
                results = s.compile(EMU)(*arguments)
            except (ScheduleError, DeviceError) as error:
                if fuzzing.exceeds_a_gpu(error):
                    continue
                raise
            assert_same_bits(results if isinstance(results, tuple) else [results], expected)
            ran += 1
    assert ran > fuzzing.EXAMPLES // 12
