"""The rules of the primitives: what each call does, what it refuses, and what it then says."""

import numpy as np
import pytest
from scheduling import Case, chain, extents, kinds, normal, softmax

import plait
from plait import ScheduleError


@pytest.mark.parametrize("keepdims", [False, True])
def test_a_reduction_has_the_axes_of_its_operand(keepdims):
    _, total = Case(lambda x: (x.sum((0, 2), keepdims=keepdims),), (3, 4, 5)).stages
    assert [(axis.extent, axis.reduced) for axis in total.axes] == [(3, True), (4, False), (5, True)]
    assert repr(total) == "<Stage v1 (sum) [3 (reduced), 4, 5 (reduced)]>"


def test_splits_merges_and_orders():
    case = Case(softmax, (10, 11))
    _, e, _, _ = case.stages
    assert extents(e.split(-1, 4)) == [10, 3, 4]
    assert extents(e.split(0, 3, inner=False)) == [3, 4, 3, 4]
    assert extents(e.merge(-2)) == [3, 4, 12]
    assert extents(e.reorder([-1, 0, 1])) == [12, 3, 4]
    assert extents(e.unflatten(0, 6)) == [2, 6, 3, 4]
    case.check()


@pytest.mark.parametrize(
    ("method", "args", "message"),
    [
        ("split", (2, 4), "axis 2 is out of range for its 2 axes"),
        ("split", (-3, 4), "axis -3 is out of range"),
        ("split", (1, 0), "axis 1 cannot be split by 0"),
        ("split", (1, 2.0), "the factor must be an integer, not 2.0"),
        ("split", (1, 2**40), "with axis 1 split so, its factors make a tile of"),
        ("unflatten", (1, 4), "4 does not divide axis 1 of extent 11"),
        ("merge", (1,), "axis 1 is the last"),
        ("merge", (0,), "only one of axis 0 and axis 1 is reduced"),
        ("reorder", ([0, 0],), r"\[0, 0\] is not a permutation of its 2 axes"),
        ("reorder", (1,), "expected a list of axes"),
        ("parallelize", (0, "warp"), "axis 0 cannot be 'warp'"),
        ("set_memory", ("texture",), "there is no 'texture' memory"),
        ("inline_at", (3,), "position 3 is out of range"),
        ("inline_at", (2,), "position 2 is too high: axis 1 is reduced"),
        ("compute_with", (2,), "position 2 is too high: axis 1 is reduced"),
        ("rfactor", ([0],), "axis 0 is not reduced"),
        ("rfactor", ([1],), r"rfactor of axes \[1\] must take one reduced axis and leave one"),
        ("rfactor", ([],), r"rfactor of axes \[\] must take one"),
        ("recompute", (), "an input, an output or a reduction cannot be recomputed"),
        ("stream_stores", (), "only an output can be streamed"),
    ],
)
def test_an_illegal_call_names_the_stage_and_changes_nothing(method, args, message):
    case = Case(softmax, (10, 11))
    with case.refuses(rf"^stage v2 \(sum\): {message}"):
        getattr(case.stages[2], method)(*args)
    case.check()


def test_what_inputs_and_outputs_refuse():
    case = Case(softmax, (10, 11))
    x, e, total, out = case.stages
    for call, message in [
        (x.cache_before, "v0 .input.: it has no loops"),
        (out.cache_after, "v3 .divide.: it has no consumer to read a cache"),
        (lambda: out.set_memory("local"), "v3 .divide.: an input or output is in global memory"),
        (lambda: e.rfactor([1]), "v1 .exp.: rfactor needs a reduction"),
        (lambda: total.compute_at(e, 1), r"v2 \(sum\): v1 \(exp\) is not one of its consumers"),
        (lambda: total.compute_position(e), r"v2 \(sum\): v1 \(exp\) is not one of its consumers"),
        (lambda: e.compute_at(Case(softmax, (10, 11)).stages[3], 1), "one of another schedule"),
        (lambda: case.s.transform_like("v1"), "expected a stage of this schedule"),
    ]:
        with case.refuses(message):
            call()


def test_kinds_that_an_axis_cannot_have():
    case = Case(softmax, (None, 2000))
    _, e, _, _ = case.stages
    for axis, extent in enumerate(["n0", 2000]):
        with case.refuses(f"vector axis {axis} has extent {extent}, not a constant of at most 1024"):
            e.parallelize(axis, "vector")
    e.parallelize(0, "block.x")
    with case.refuses("axis 1 cannot be block.x: axis 0 already is"):
        e.parallelize(1, "block.x")
    with case.refuses("axis 0 is already block.x"):
        e.split(0, 2)


def test_splits_cannot_pile_up_until_an_index_overflows():
    case = Case(softmax, (None, None))
    case.stages[1].split(1, 2**16)
    with case.refuses("with axis 0 split so, its factors make a tile of 4,294,967,296 elements"):
        case.stages[1].split(0, 2**16)
    case.check(normal(3, 5))


def test_transform_like_reaches_inputs_and_skips_what_is_pinned():
    case = Case(chain, (10, 12))
    x, a, b, out = case.stages
    a.inline_at(1)
    case.s.transform_like(out.split(0, 4))
    assert [extents(stage) for stage in (x, a, b)] == [[3, 4, 12], [10, 12], [10, 12]]
    case.check()


def test_no_axis_left_of_a_position_is_transformed():
    case = Case(chain, (10, 12))
    _, a, b, out = case.stages
    a.inline_at(1)
    for stage in (a, b):
        for call in (lambda s: s.split(0, 2), lambda s: s.merge(0), lambda s: s.reorder([1, 0])):
            with case.refuses(rf"{stage.name} .*axis 0 is left of the store position 1 of v1 \(exp\)"):
                call(stage)
    a.split(1, 5), b.split(1, 3), out.split(0, 3)
    case.check()


def test_axes_match_if_they_were_made_alike():
    case = Case(chain, (12, 12))
    _, a, b, _ = case.stages
    a.split(1, 4), b.split(1, 3)
    with case.refuses(r"v1 \(exp\): position 3 is too high: axis 1 matches no axis of its consumer v2"):
        a.inline_at(-1)
    assert a.inline_at(-1, best_effort=True).store_position == 1
    assert a.inline_at(0).store_position == 1
    case.check()


def test_compute_at_replays_the_consumer_onto_the_stages_between():
    case = Case(chain, (10, 12))
    _, a, b, out = case.stages
    a.compute_at(out.merge(0).split(0, 7), 1)
    assert [(extents(stage), stage.store_position) for stage in (a, b)] == [([18, 7], 1)] * 2
    case.check()


def test_a_persistent_value_is_not_stored_inside_the_reduced_axes():
    case = Case(softmax, (10, 11))
    _, e, _, _ = case.stages
    with case.refuses(r"v1 \(exp\): position 2 is too high: axis 1 is persistent: v2 \(sum\) reduces it"):
        e.inline_at(2)
    case.s.inline_most()
    assert (e.store_position, e.compute_with_position, e.has_compute_with) == (1, 1, False)
    assert case.check().computed_with(e) == ()


def test_a_weight_is_inlined_only_along_its_own_axes():
    case = Case(lambda x, w: (e := np.exp(w), x * e), (6, 40), (40,))
    _, _, e, out = case.stages
    with case.refuses("axis 0 matches no axis of its consumer"):
        e.compute_at(out, 1)
    e.compute_at(out.split(1, 16).reorder([1, 0, 2]), 1)
    assert (extents(e), e.store_position) == ([3, 16], 1)
    case.check()


def test_a_merge_with_a_broadcast_dimension_matches_nothing():
    case = Case(lambda x, w: (e := np.exp(w), x * e), (6, 40), (6, 1))
    _, _, e, out = case.stages
    case.s.transform_like(out.merge(0).split(0, 7))
    case.s.inline_most()
    assert (extents(e), e.store_position) == ([6, 1], 0)
    case.check()
    assert e.recompute().consumers == (out,)
    assert "allocate" not in str(case.s)
    case.check()


def test_inlining_through_reshapes_slices_and_concatenations():
    def function(x):
        e = np.exp(x)
        rolled = np.concatenate([e[:, 3:], e[:, :3]], 1)
        return e, rolled, rolled.reshape(6, 5, 8) + 1

    case = Case(function, (6, 40))
    _, e, rolled, out = case.stages
    case.s.transform_like(out.split(0, 4))
    rolled.unflatten(2, 8)
    case.s.inline_most()
    assert (e.store_position, rolled.store_position) == (2, 4)
    case.check()


def test_rfactor_makes_a_producer():
    case = Case(softmax, (10, 50))
    _, e, total, _ = case.stages
    partial = total.split(1, 8).rfactor([1])
    assert [axis.reduced for axis in partial.axes] == [False, True, False]
    assert (extents(total), e.consumers[0], partial.consumers) == ([10, 8], partial, (total,))
    with case.refuses("it holds an unfinished reduction"):
        partial.cache_after()
    case.check()


@pytest.mark.parametrize(("kind", "needed"), [("thread.x", "shared"), ("block.x", "global")])
def test_lowering_chooses_memory_and_refuses_what_contradicts_the_kinds(kind, needed):
    case = Case(softmax, (10, 11))
    e = case.stages[1].parallelize(1, kind)
    assert f"allocate v1: {needed} f32[10,11]" in str(case.s)
    e.set_memory("local")
    with pytest.raises(ScheduleError, match=rf"v1 \(exp\): .* reads it across {kind}, so it cannot be local"):
        case.s.compile()
    e.set_memory("global")
    case.check()


def test_stages_that_share_a_loop_agree_on_its_kind():
    case = Case(chain, (10, 12))
    _, a, b, _ = case.stages
    a.parallelize(0, "block.x"), b.parallelize(0, "thread.x")
    with case.refuses("axis 0 is block.x, but thread.x in its consumer v2"):
        a.inline_at(1)
    b.parallelize(0, "serial")
    a.inline_at(1)
    b.parallelize(0, "thread.x")
    with pytest.raises(ScheduleError, match=r"axis 0 is block.x, but v2 \(negative\) shares that loop"):
        case.s.compile()
    case.s.parallelize_like(a)
    case.check()


def test_unrelated_results_share_a_loop_only_if_its_kinds_agree():
    case = Case(lambda x: (a := np.exp(x), b := -x, a + 1, b + 1), (10, 12), outputs=2)
    _, a, b, _, _ = case.stages
    case.s.inline_most()
    assert str(case.s).count("for i0") == 1
    a.parallelize(0, "block.x"), b.parallelize(0, "thread.x")
    assert str(case.s).count("for i0") == 2
    case.check()


def test_no_block_axis_lies_inside_a_vector():
    case = Case(chain, (8, 12))
    case.stages[1].parallelize(0, "vector").parallelize(1, "block.x")
    with pytest.raises(ScheduleError, match=r"v1 \(exp\): axis 1 is block.x, inside a vector axis"):
        case.s.compile()


@pytest.mark.host
def test_each_kind_has_its_effect():
    def source(stage, *chosen):
        case = Case(lambda x: (x * 2,), (None,))
        out = case.stages[1].split(0, 4).split(0, 3)
        for axis, kind in enumerate(chosen):
            out.parallelize(axis, kind)
        return case.check(normal(100)).source(stage)

    plain = source("loops")
    assert "block" not in plain
    assert "in block.y(" in source("loops", "block.y")
    assert source("loops", "thread.x", "thread.y") == plain
    assert "<4 x float>" not in source("llvm")
    assert "<4 x float>" in source("llvm", "serial", "serial", "vector")
    assert source("loops", "serial", "serial", "unroll").count("v2[") == 4 + 1  # and once for the tail
    assert "in range(3)" not in plain
    assert "in range(3)" in source("loops", "serial", "unswitch")


def test_nested_unrolling_stops_at_a_limit():
    case = Case(chain, (200, 100))
    a = case.stages[1].parallelize(0, "unroll").parallelize(1, "unroll")
    assert kinds(a) == ["unroll", "unroll"]
    assert "for i0 in range(200):\n  for i1 in unroll(100):" in str(case.s)
    case.check()


@pytest.mark.parametrize("inline_first", [False, True])
@pytest.mark.parametrize("reference", [0, 1, 2, 3])
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_any_stage_may_be_the_reference(reference, inline_first, dtype):
    case = Case(softmax, (None, None), dtype=dtype)
    s, stage, e = case.s, case.stages[reference], case.stages[1]
    s.transform_like(stage.split(1, 4).split(1, 8))
    partial = case.stages[2].rfactor([1])
    stage = partial if reference == 2 else stage
    if inline_first:
        s.inline_most()
    s.parallelize_like(stage.parallelize(0, "block.x").parallelize(2, "thread.x").parallelize(3, "vector"))
    s.inline_most()
    e.compute_with(-1, best_effort=True)
    assert (e.store_position, e.compute_with_position) == (1, 3)
    assert kinds(case.stages[2]) == ["block.x", "thread.x", "vector"]
    for shape in [(0, 5), (3, 0), (1, 1), (7, 100)]:
        assert case.check(normal(*shape, dtype=dtype)).computed_with(e) == (partial,)


def test_the_stage_of_a_mean_or_a_variance_is_its_last_sum():
    def function(x):
        mean, var = x.mean(1, keepdims=True), x.var(1, keepdims=True)
        return mean, var, (x - mean) / np.sqrt(var + 1e-3)

    case = Case(function, (None, None), dtype="float16")
    x, mean, var, out = case.stages
    cache = x.cache_after()
    case.s.transform_like(out.split(1, 8))
    partials = [stage.rfactor([1]) for stage in (mean, var)]
    case.s.parallelize_like(out.parallelize(0, "block.x").parallelize(2, "vector"))
    case.s.inline_most()
    cache.compute_with(-1, best_effort=True)
    assert case.check(normal(6, 43, dtype="float16")).computed_with(cache) == (partials[0],)


def test_the_text_of_a_schedule():
    case = Case(lambda x: (half := x * 0.5, half.sum(1)), (None, None))
    _, half, total = case.stages
    half.recompute()
    total.split(1, 8).parallelize(0, "block.x").parallelize(2, "vector").rfactor([1]).inline_at(1)
    assert str(case.s).splitlines() == [
        "input v0: f32[n0,n1]",
        "output v3: f32[n0]",
        "for i0 in block.x(n0):",
        "  allocate v3_partial: local f32[8]",
        "  for i1 in range(cdiv(n1, 8)):",
        "    for i2 in vector(8):",
        "      v3_partial = sum(multiply(v0, 0.5)) over i1  # store position 1",
        "  for i1 in vector(8):",
        "    v3 = sum(v3_partial) over i1  # store position 0",
    ]


def two_sums(x):
    total, top = x.sum(1), x.max(1)
    return total, top, total + top


def test_grouped_reductions_are_siblings():
    case = Case(two_sums, (10, 50))
    _, total, top, _ = case.stages
    case.s.group_reductions([top, total])
    partial = top.split(1, 8).parallelize(1, "block.x").rfactor([2])
    assert (total.siblings, len(partial.siblings), extents(total)) == ((total, top), 2, [10, 7])
    case.check()
    assert case.s.compile(target="cpu").source("loops").count("in block.x(") == 2


@pytest.mark.parametrize(
    ("prepare", "message"),
    [
        (lambda total: total.split(1, 4), "axis 1 differs"),
        (lambda total: total.parallelize(0, "block.x"), "axis 0 differs"),
        (lambda total: total.inline_at(1), "their store positions are 0 and 1"),
        (lambda total: total.compute_with(1), "their compute-with positions are 0 and 1"),
    ],
)
def test_reductions_that_differ_are_not_grouped(prepare, message):
    case = Case(two_sums, (10, 50))
    _, total, top, _ = case.stages
    prepare(total)
    with case.refuses(rf"v2 \(max\): it cannot be grouped with v1 \(sum\): {message}"):
        case.s.group_reductions([total, top])


def test_what_else_is_not_grouped():
    def function(x):
        top, least = x.max(1, keepdims=True), x.min(1, keepdims=True)
        total = (x - top).sum(1, keepdims=True)
        return top, least, total, total + least

    case = Case(function, (10, 50))
    _, top, least, total, out = case.stages
    with case.refuses(r"v4 \(sum\): it depends on v1 \(max\)"):
        case.s.group_reductions([top, total])
    with case.refuses(r"v5 \(add\): only reductions can be grouped"):
        case.s.group_reductions([least, out])
    with case.refuses("takes a list of stages"):
        case.s.group_reductions(top)
    top.compute_with(1), least.compute_with(1)
    with case.refuses("with compute_with set, they must have the same consumers"):
        case.s.group_reductions([top, least])


def test_reductions_with_compute_with_and_the_same_consumers_are_grouped():
    case = Case(two_sums, (10, 50))
    _, total, top, out = case.stages
    case.s.group_reductions([total.compute_with(1), top.compute_with(1)])
    assert case.check().computed_with(top) == (out,)


def test_whatever_is_done_to_a_sibling_is_done_to_all():
    case = Case(lambda x: (*(w := plait.welford(x, 1)), w[0] + w[1]), (10, 50))
    _, mean, m2, count, _ = case.stages
    count.split(1, 4).parallelize(0, "block.x").inline_at(1)
    assert mean.axes == m2.axes == count.axes
    assert mean.store_position == 1
    case.check()


@pytest.mark.parametrize("shape", [(3, 0, 2), (0, 4, 2), (3, 4, 0)])
def test_empty_axes_split_and_merge(shape):
    case = Case(chain, shape)
    _, a, b, _ = case.stages
    a.merge(0).split(0, 2, inner=False).merge(1)
    b.split(1, 3, inner=False).merge(0).merge(1)
    case.s.inline_most()
    case.check()
