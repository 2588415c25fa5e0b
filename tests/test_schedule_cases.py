"""Schedules that must work, each with its structure and its numbers."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import plait
from plait import ScheduleError


def normal(*shape, dtype="float32"):
    return np.random.default_rng(0).standard_normal(shape).astype(dtype)


def test_a_persistent_row_is_loaded_within_its_sum():
    with plait.Fusion() as f:
        x = f.input((10, 11), "float32")
        total = x.sum(1, keepdims=True)
        f.output(out := x + total)
    s = plait.Schedule(f)
    t = s[x].cache_after().inline_at(1)
    s[total].inline_at(1)
    t.compute_with(-1)

    assert (t.store_position, t.compute_with_position, t.has_compute_with) == (1, 2, True)
    assert (t.compute_position(s[total]), t.compute_position(s[out])) == (2, 1)
    for consumer in (total, out):
        with pytest.raises(ScheduleError, match="axis 1 is left of the compute-with position 2 of v0_cache"):
            s[consumer].split(-1, 4)
    assert str(s).splitlines()[2:] == [
        "for i0 in range(10):",
        "  allocate v0_cache: local f32[11]",
        "  allocate v1: local f32[]",
        "  for i1 in range(11):",
        "    v0_cache = copy(v0)  # store position 1, compute_with v1 at 2",
        "    v1 = sum(v0_cache) over i1  # store position 1",
        "  for i1 in range(11):",
        "    v2 = add(v0_cache, v1)  # store position 0",
    ]
    program = s.compile()
    assert program.computed_with(t) == (s[total],)
    assert program.source("loops").count("for i1 in") == 2
    data = normal(10, 11)
    assert_allclose(program(data), data + data.sum(1, keepdims=True), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("size", [1000, 0, 1, 512, 100_001])
def test_softmax_across_a_grid(size):
    with plait.Fusion() as f:
        x = f.input((None,), "float32")
        first = np.exp(x)
        total = np.sum(first, axis=-1, keepdims=True)
        f.output(np.exp(x) / total)
    s = plait.Schedule(f)
    cache = s[x].cache_after()
    s[x].split(-1, 4).split(-2, 128)
    s.transform_like(s[x])
    s[total].rfactor([-1])
    s.inline_most()
    cache.compute_with(-1)
    cache.parallelize(0, "block.x").parallelize(1, "thread.x")
    s.parallelize_like(cache)

    assert (cache.store_position, cache.compute_with_position) == (0, 3)
    assert [axis.kind for axis in s[total].axes] == ["block.x", "thread.x"]
    program = s.compile()
    assert program.computed_with(cache) == (s[first],)
    assert len(program.kernels) == 1
    assert s.compile(target="cpu").source("loops").count("in block.x(") == 2
    assert "allocate v2: global" in str(s)
    data = normal(size)
    e = np.exp(data.astype(np.float64))
    assert_allclose(program(data), e / e.sum(), rtol=1e-6)


def test_welford_siblings_are_computed_with_their_consumer():
    with plait.Fusion() as f:
        x = f.input((345, 10), "float32")
        mean, m2, count = plait.welford(x, 1)
        f.output(out := mean + 1)
    s = plait.Schedule(f)
    s[out].split(0, 4).split(0, 32)
    s.transform_like(s[out])
    s[mean].inline_at(2).compute_with(3)

    assert s[m2].siblings == (s[mean], s[m2], s[count])
    program = s.compile()
    for sibling in s[mean].siblings:
        assert [axis.extent for axis in sibling.axes] == [3, 32, 4, 10]
        assert (sibling.store_position, sibling.compute_with_position) == (2, 3)
        assert program.computed_with(sibling) == (s[out],)
    data = normal(345, 10)
    assert_allclose(program(data), data.mean(1, dtype=np.float64) + 1, rtol=1e-6, atol=1e-7)


def test_the_target_is_all_results_of_a_welford():
    with plait.Fusion() as f:
        x = f.input((345, 10), "float32")
        t = x + 1
        results = plait.welford(t, 1)
        f.output(*results)
    s = plait.Schedule(f)
    s[t].split(1, 4)
    s.transform_like(s[t])
    s[t].compute_with(-1)

    assert (s[t].store_position, s[t].compute_with_position) == (0, 3)
    program = s.compile()
    assert program.computed_with(s[t]) == tuple(s[result] for result in results)
    assert [s[t].compute_position(s[result]) for result in results] == [3, 3, 3]
    data = normal(345, 10)
    mean, m2, count = program(data)
    assert_allclose(mean, (data + 1).mean(1, dtype=np.float64), rtol=1e-6)
    assert_allclose(m2, (data + 1).var(1, dtype=np.float64) * 10, rtol=1e-6)
    assert_array_equal(count, np.full(345, 10), strict=True)


@pytest.mark.parametrize("best_effort", [False, True])
def test_two_moves_that_close_a_cycle(best_effort):
    with plait.Fusion() as f:
        x = f.input((100,), "float32")
        t = np.exp(x)
        f.output(t / x.sum())
    s = plait.Schedule(f)
    p = s[x].cache_after().compute_with(-1)
    s[t].compute_with(-1, best_effort=best_effort)

    if not best_effort:
        with pytest.raises(ScheduleError, match=r"closes a cycle; the stages moved are v0_cache, v1 \(exp\)"):
            s.compile()
        assert str(s).startswith("cannot be lowered")
        s[t].clear_compute_with()
    assert (p.compute_position(s[t]), s[t].compute_position(s[t].consumers[0])) == (1, 0)
    data = normal(100)
    assert_allclose(s.compile()(data), np.exp(data) / data.sum(dtype=np.float64), rtol=1e-6)


@pytest.mark.large
def test_outer_normalisation_persistent_across_the_grid():
    shape = (256, 14, 14, 512)
    with plait.Fusion() as f:
        x = f.input(shape, "float16")
        late, early = x.astype(np.float32), x.astype(np.float32)
        mean, _, _ = plait.welford(early, (0, 1, 2), keepdims=True)
        f.output(out := (late - mean).astype(np.float16))
    s = plait.Schedule(f)
    cache = s[x].cache_after()
    s[out].merge(0).merge(0).split(1, 32).split(0, 8).split(0, 32, inner=False).reorder([0, 1, 3, 2, 4])
    s.transform_like(s[out])
    s[mean].rfactor([3])
    s[mean].rfactor([1])
    s[out].parallelize(0, "block.x").parallelize(4, "vector")
    s.parallelize_like(s[out])
    s.inline_most()
    cache.compute_with(-1, best_effort=True)

    assert (cache.store_position, cache.compute_with_position) == (0, 4)
    assert (s[mean].axes[0].reduced, s[mean].axes[0].kind) == (True, "block.x")
    program = s.compile()
    assert program.computed_with(cache) == (s[early],)
    assert len(program.kernels) == 1
    data = (
        np.random.default_rng(0).random(shape, np.float32) + np.arange(512, dtype=np.float32) / 64
    ).astype(np.float16)
    expected = data[::37].astype(np.float64) - data.mean((0, 1, 2), dtype=np.float64)
    assert_allclose(program(data)[::37], expected, rtol=2**-11, atol=2e-6)
