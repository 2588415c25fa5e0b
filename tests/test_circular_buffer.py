"""`Stage.circular_buffer`, and the heuristics that load rows ahead with it."""

import re

import numpy as np
import pytest
from fusing import strict
from guard_pages import guarded
from numpy.testing import assert_allclose, assert_array_equal
from scheduling import Case, chain, normal, softmax

import plait
from plait.compiler import clear_memory, counts


def rows_ahead(shape, versions=2, rows=4):
    """A softmax whose tasks take some rows each, and its cached input."""
    case = Case(softmax, shape)
    x, e, total, out = case.stages
    cache = x.cache_after()
    case.s.transform_like(out.split(1, 16).split(0, rows))
    case.s.parallelize_like(out.parallelize(0, "block.x").parallelize(3, "vector"))
    for stage in (cache, e, total):
        stage.inline_at(2)
    return case, cache.circular_buffer(versions)


def events(schedule, kind, *arguments):
    return [event for event in plait.simulate(schedule, *arguments).events if event.kind == kind]


@pytest.mark.parametrize("versions", [2, 3, 6])
def test_it_keeps_that_many_versions_and_waits_for_the_oldest(versions):
    case, _ = rows_ahead((8, 40), versions, rows=8)
    x = normal(8, 40)
    assert f"circular_buffer({versions})" in str(case.s)
    assert f"v0_cache: local f32[{versions * 48}]" in case.s.compile("sim").source("loops")
    assert len(events(case.s, "issue", x)) == 8
    assert [event.in_flight for event in events(case.s, "wait", x)] == [versions - 1] * 8
    assert_array_equal(plait.simulate(case.s, x).result, case.check(x)(x))


def test_any_extents_and_strides():
    case, _ = rows_ahead((None, None), 3)
    for shape in [(0, 5), (1, 1), (2, 16), (5, 33), (13, 100)]:
        x = guarded(normal(*shape))
        for view in (x, x[::-1, ::2], np.asfortranarray(x)):
            assert_array_equal(case.check(view)(view), plait.simulate(case.s, view).result)


@pytest.mark.parametrize("shape", [(64, 1000), (None, None)])
@pytest.mark.host
def test_a_cpu_reads_the_rows_in_place_and_prefetches_inside_the_exp_loop(shape):
    text = rows_ahead(shape)[0].s.compile().source("loops")
    assert "v0_cache" not in text
    loop = next(part for part in re.split(r"for i2 in", text) if "exp_f32" in part)
    assert "prefetch v0[" in loop and re.search(r"prefetch v3\[.* to write", loop)


@pytest.mark.host
def test_the_prefetches_of_a_row_cover_all_of_the_next():
    text = rows_ahead((64, 1024))[0].s.compile().source("loops")
    lines = set()
    for address in re.findall(r"prefetch v0\[([^\]]*)\]", text):
        lines |= {eval(address, {"i0": 0, "i1t": 0, "i2": step}) // 16 for step in range(64)}
    assert set(range(64, 128)) <= lines <= set(range(63, 131))


def test_a_stage_that_computes_runs_ahead_with_what_it_needs():
    case = Case(chain, (10, 20))
    _, a, b, _ = case.stages
    case.s.transform_like(a)
    a.inline_at(1)
    b.inline_at(1).circular_buffer(3)
    x = normal(10, 20)
    assert_array_equal(plait.simulate(case.s, x).result, case.check(x)(x))
    assert [event.in_flight for event in events(case.s, "wait", x)] == [2] * 10
    a.circular_buffer(2)
    assert str(case.s).count("circular_buffer(3)") == 2, "a producer is at least as far ahead"
    case.check()


def test_a_circular_buffer_of_cheap_arithmetic_on_another():
    case = Case(lambda x: (y := x * x, -y), (10, 20))
    x, y, _ = case.stages
    for stage in (y, x.cache_after()):
        stage.inline_at(1).circular_buffer(2)
    case.check()


def test_buffers_of_different_depths_have_a_queue_each():
    case = Case(lambda x, y: (x + y,), (9, 8), (9, 8))
    for stage, versions in zip(case.stages, (4, 2), strict=False):
        stage.cache_after().inline_at(1).circular_buffer(versions)
    case.check()
    found = {(event.queue, event.in_flight) for event in events(case.s, "wait", normal(9, 8), normal(9, 8))}
    assert found == {(0, 3), (2, 1)}


def test_the_innermost_serial_loop_is_the_one_that_is_pipelined():
    case = Case(lambda x: (x * 2,), (6, 64))
    cache = case.stages[0].cache_after()
    case.s.transform_like(cache.split(1, 8))
    case.s.parallelize_like(cache.parallelize(0, "block.x").parallelize(2, "vector"))
    case.s.inline_most()
    cache.circular_buffer(2)
    case.check()
    assert len(events(case.s, "issue", normal(6, 64))) == 6 * 8


def test_one_version_is_no_pipeline():
    case, cache = rows_ahead((8, 40))
    cache.circular_buffer(1)
    assert "prefetch" not in case.check().source("loops")


def test_what_cannot_be_circular():
    case = Case(softmax, (8, 40))
    x, e, total, out = case.stages
    for stage, stages, words in [
        (e, 2, "stored whole"),
        (x, 2, "no buffer"),
        (out, 2, "an output"),
        (e, 0, "1 to 64 versions, not 0"),
        (e, 2.5, "must be an integer"),
    ]:
        with case.refuses(words):
            stage.circular_buffer(stages)
    case.s.inline_most()
    e.compute_with(-1)
    with case.refuses("both compute_with and circular_buffer"):
        e.circular_buffer(2)
    e.clear_compute_with().circular_buffer(2)
    with case.refuses("both compute_with and circular_buffer"):
        e.compute_with(-1)
    total.parallelize(0, "block.x")
    with pytest.raises(plait.ScheduleError, match="needs a serial axis left of its store position 1"):
        case.s.compile()
    assert "cannot be lowered" in str(case.s)


def test_a_cache_for_some_consumers():
    case = Case(softmax, (8, 40))
    x, e, total, out = case.stages
    with case.refuses("not an operand of"):
        x.cache_after([total])
    with case.refuses("no consumer"):
        e.cache_after([])
    cache = e.cache_after([total])
    assert (cache.consumers, e.consumers) == ((total,), (cache, out))
    case.check()


# Heuristics


def stable_softmax(x):
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def add_norm(x, residual):
    h = x + residual
    return (h - h.mean(-1, keepdims=True)) / h.std(-1, keepdims=True)


def batch_norm(x):
    wide = x.astype(np.float32) if x.dtype == np.float16 else x
    return ((wide - wide.mean((0, 1))) / wide.std((0, 1))).astype(x.dtype)


@pytest.mark.parametrize(
    ("function", "shapes", "dtype"),
    [
        (stable_softmax, [(1001, 777)], "float32"),
        (stable_softmax, [(7, 11, 9, 1000)], "float64"),
        (lambda x: stable_softmax(x.reshape(len(x), -1)), [(40, 6, 4099)], "float32"),
        (lambda x: x - x.max((1, 2), keepdims=True), [(40, 6, 4099)], "float32"),
        (add_norm, [(35, 21, 600)] * 2, "float32"),
        (batch_norm, [(70, 131, 200)], "float32"),
        (batch_norm, [(70, 131, 320)], "float16"),
    ],
)
@pytest.mark.host
def test_large_inputs_are_loaded_ahead_and_never_copied(function, shapes, dtype):
    arguments = [guarded(normal(*shape, dtype=dtype)) for shape in shapes]
    fused = strict(function)
    assert fused.explain(*arguments).count(".circular_buffer(2)") == len(shapes)
    program = fused.compile(*arguments)
    text = program.source("loops")
    assert "_cache" not in text and all(f"prefetch v{k}[" in text for k in range(len(shapes)))
    expected = function(*[x.astype(np.float64) for x in arguments])
    assert_allclose(program(*arguments), expected, atol=4e-3 if dtype == "float16" else 2e-6, rtol=1e-6)


@pytest.mark.parametrize(
    ("function", "shape"),
    [(stable_softmax, (100, 300)), (stable_softmax, (100_000, 20)), (lambda x: x.sum(1), (4096, 1024))],
)
def test_nothing_is_loaded_ahead_where_the_hardware_does_as_well(function, shape):
    assert ".circular_buffer(" not in strict(function).explain(plait.Spec(shape, "float32"))


@pytest.mark.host
def test_the_calls_that_explain_prints_give_the_same_pipeline():
    x = normal(70, 131, 200)
    for function in (stable_softmax, batch_norm):
        text = strict(function).explain(x)
        scope = {"np": np, "plait": plait}
        exec(re.sub(r"^  ", "", text[text.index("  with plait") :], flags=re.MULTILINE), scope)
        program = scope["s"].compile()
        assert "prefetch v0[" in program.source("loops")
        assert_array_equal(program(x), strict(function)(x))


@pytest.mark.host
def test_one_general_kernel_pipelines_rows_of_any_length():
    clear_memory()
    fused = strict(stable_softmax)
    for k in range(4):
        fused(normal(900 + 7 * k, 700 + 13 * k))
    before = counts["compiles"] + counts["disk_hits"]
    x = guarded(normal(1003, 911))
    result = fused(x)
    assert counts["compiles"] + counts["disk_hits"] == before
    assert_array_equal(result, fused.compile(x)(x))
    text = fused.compile(plait.Spec((None, None), "float32")).source("loops")
    assert "prefetch v0[" in text and "_cache" not in text


@pytest.mark.parametrize(
    "row", [[-np.inf, -np.inf], [0, -np.inf], [np.inf, 1], [np.nan, 1], [0, -100], [1e30, 0]]
)
def test_a_softmax_by_reciprocal_keeps_special_values(row):
    x = np.full((600, 100), row[1], np.float32)
    x[:, 37] = row[0]
    assert "reciprocal" in strict(stable_softmax).explain(x)
    with np.errstate(all="ignore"):
        assert_allclose(strict(stable_softmax)(x), stable_softmax(x), rtol=3e-7, atol=2e-45)


@pytest.mark.parametrize(
    "centre", [lambda x: x.max(1), lambda x: x.min(1, keepdims=True), lambda x: (x - 1).max(0)]
)
def test_only_a_value_less_its_own_maximum_is_taken_to_be_nonpositive(centre):
    def function(x):
        e = np.exp(x - centre(x))
        return e, e / e.sum(1, keepdims=True)

    x = normal(200, 200)
    x[0, 1:], x[1:, 0] = 70, -5
    assert "reciprocal" not in strict(function).explain(x)
    assert "nonpositive" not in strict(function).compile(x).source("loops")
