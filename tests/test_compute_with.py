"""The rules of `compute_with`."""

import numpy as np
import pytest
from scheduling import Case, chain, softmax

import plait


def positions(stage):
    return stage.store_position, stage.compute_with_position, stage.has_compute_with


@pytest.mark.parametrize("where", [1, 2, 3])
def test_it_stops_at_a_vector_axis_here_or_in_any_consumer(where):
    case = Case(softmax, (10, 8))
    e, stage = case.stages[1], case.stages[where].parallelize(1, "vector")
    with case.refuses(rf"v1 \(exp\): position 2 is too high: axis 1 is vector in {stage.name}"):
        e.compute_with(-1)
    assert positions(e.compute_with(-1, best_effort=True)) == (0, 1, True)
    case.check()


@pytest.mark.parametrize(("best_effort", "position"), [(False, 2), (True, 1)])
def test_it_stops_at_an_unrolled_axis_only_with_best_effort(best_effort, position):
    case = Case(softmax, (10, 8))
    case.stages[3].parallelize(1, "unroll")
    assert case.stages[1].compute_with(-1, best_effort).compute_with_position == position
    case.check()


def test_every_consumer_must_match():
    case = Case(softmax, (10, 8))
    _, e, _, out = case.stages
    out.split(1, 2)
    with case.refuses(r"axis 1 matches no axis of its consumer v3 \(divide\)"):
        e.compute_with(2)


def test_siblings_take_the_lowest_limit():
    case = Case(lambda x: (*(w := plait.welford(x, 2)), w[0] + 1, w[1] + 1), (4, 6, 8), outputs=2)
    _, mean, m2, _, first, second = case.stages
    second.split(1, 2)
    mean.compute_with(-1, best_effort=True)
    assert positions(mean) == positions(m2) == (0, 1, True)
    assert case.check().computed_with(m2) == (first,)


def test_low_positions_inputs_and_outputs():
    case = Case(chain, (4, 5, 6))
    x, a, _, out = case.stages
    a.inline_at(1)
    for best_effort in (False, True):
        with case.refuses(r"v1 \(exp\): position 0 is below its store position 1"):
            a.compute_with(0, best_effort)
        with case.refuses(r"v3 \(tanh\): it has no consumer"):
            out.compute_with(1, best_effort)
    assert positions(a.compute_with(1)) == (1, 1, False)
    assert positions(a.compute_with(3).compute_with(2)) == (1, 3, True)
    assert positions(x.compute_with(-1)) == (0, 0, False)


def test_inlining_up_to_it_clears_it():
    case = Case(chain, (4, 5, 6))
    _, a, b, _ = case.stages
    assert positions(a.compute_with(2).inline_at(1)) == (1, 2, True)
    assert positions(a.inline_at(2)) == (2, 2, False)
    assert positions(b.compute_with(2).inline_at(3)) == (3, 3, False)
    assert case.check().computed_with(a) == ()


@pytest.mark.parametrize(
    "call",
    [
        lambda stage: stage.split(0, 2),
        lambda stage: stage.merge(0),
        lambda stage: stage.reorder([1, 0, 2]),
        lambda stage: stage.parallelize(0, "vector"),
    ],
)
def test_the_stage_and_all_consumers_are_guarded_until_it_is_cleared(call):
    case = Case(softmax, (4, 5, 12))
    _, e, total, out = case.stages
    e.compute_with(1)
    for stage in (e, total, out):
        with case.refuses(rf"stage {stage.name} .*axis 0 is left of the compute-with position 1 of v1"):
            call(stage)
    call(e.clear_compute_with())
    case.check()


def test_later_consumers_are_guarded_too():
    case = Case(softmax, (10, 12))
    _, e, total, _ = case.stages
    case.s.transform_like(e.split(1, 4))
    e.compute_with(-1)
    for make in (lambda: total.rfactor([2]), e.cache_after):
        stage = make()
        with case.refuses(f"stage {stage.name}.*: axis 2 is left of the compute-with position 3"):
            stage.split(2, 2)
        assert case.check().computed_with(e) == (stage,)


@pytest.mark.parametrize(
    ("change", "why"),
    [
        (lambda out: out.parallelize(1, "vector"), "is vector in v3"),
        (lambda out: out.split(1, 2), "matches no"),
    ],
)
def test_recomputing_cannot_bring_a_consumer_that_breaks_the_rules(change, why):
    case = Case(chain, (10, 8))
    _, a, b, out = case.stages
    change(out)
    a.compute_with(-1)
    with case.refuses(rf"v1 \(exp\): it could not stay at position 2, because then axis 1 {why}"):
        b.recompute()


def test_the_target_is_the_first_consumer_in_sorted_order():
    def function(x):
        e = np.exp(x)
        first, second = e + 1, e * 2
        return e, first, second, first.sum(1), second.max(1)

    case = Case(function, (10, 8), outputs=2)
    _, e, first, second, _, _ = case.stages
    e.compute_with(-1)
    assert case.check().computed_with(e) == (first,)
    assert (e.compute_position(first), e.compute_position(second)) == (2, 0)


def test_the_first_consumer_written_may_run_later():
    def function(x):
        e = np.exp(x)
        late, total = e + 1, e.sum(1, keepdims=True)
        return e, late, total, late / total

    case = Case(function, (10, 8))
    _, e, late, total, _ = case.stages
    case.s.inline_most()
    e.compute_with(-1)
    assert case.check().computed_with(e) == (total,)
    assert (e.compute_position(total), e.compute_position(late)) == (2, 1)


def test_the_last_consumer_cannot_be_recomputed_away():
    case = Case(lambda x: (e := np.exp(x), e + 1, x * 2), (10, 8))
    _, e, unused, _ = case.stages
    e.compute_with(-1)
    with case.refuses(r"v1 \(exp\): it would have no consumer left"):
        unused.recompute()
    case.check()
