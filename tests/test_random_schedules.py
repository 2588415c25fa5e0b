"""Random fusions under random primitives: each call is refused, or the result is NumPy's."""

import contextlib
import os
import random
from collections import Counter
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st
from random_graphs import array, assert_same_bits, view
from targets import COMPILED, TARGETS

import plait
from plait import DeviceError, ScheduleError
from plait.loops import passes
from plait.loops.verify import verify_kernel

EXAMPLES = int(os.environ.get("PLAIT_TEST_EXAMPLES", 60 if COMPILED == "cuda-emu" else 120)) * 2
KINDS = ["block.x", "block.y", "thread.x", "thread.y", "vector", "vector", "unroll", "unswitch", "serial"]
PRIMITIVES = [
    "split", "merge", "reorder", "parallelize", "set_memory", "inline_at", "compute_at", "compute_with",
    "clear_compute_with", "recompute", "stream_stores", "cache_after", "cache_before", "rfactor",
    "transform_like", "parallelize_like", "inline_most", "group_reductions", "circular_buffer",
]  # fmt: skip

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def moments(x, **options):
    """Welford's results, rounded to the whole numbers that they stand for."""
    mean, m2, count = plait.welford(x, **options)
    return np.rint(m2 * count) + np.rint(mean * count) + 0.0


def random_step(rng, x):
    """Values stay small whole numbers, so that every association gives the same bits."""
    axes = tuple(k for k in range(x.ndim) if rng.random() < 0.6) or (-1,)
    options = {"axis": axes, "keepdims": rng.random() < 0.7}
    one = options | {"axis": axes[-1]}
    return rng.choice([
        lambda x, y, z: x + y,
        lambda x, y, z: np.fmod(x * y, 7) + 0.0,
        lambda x, y, z: np.where(x > y, z, x),
        lambda x, y, z: np.abs(x - 1),
        lambda x, y, z: np.sum(x, **options),
        lambda x, y, z: np.max(x, **options) - np.sum(x, **options),
        lambda x, y, z: np.min(x, **options) + np.max(y, **options),
        lambda x, y, z: x - np.sum(x, axis=axes, keepdims=True),
        lambda x, y, z: np.argmax(x, **one).astype(x.dtype),
        lambda x, y, z: moments(np.fmod(x, 5), **options),
        view(rng, x, True),
        view(rng, x, True),
    ])  # fmt: skip


def random_fusion(rng):
    """The fusion, its values, its arguments and the results that NumPy gives."""
    shape = tuple(rng.choice([1, 2, 3, 4, 5, 7, 8, 12, 17, 33]) for _ in range(rng.choice([1, 2, 2, 2, 3])))
    shapes = [shape, rng.choice([shape, shape[-1:], (*shape[:-1], 1)])]
    arguments = []
    for each in shapes:
        layout = (range(len(each)), [rng.choice([1] * 6 + [-1, 2]) for _ in each], rng.random() < 0.7)
        arguments.append(array(rng.randrange(999), each, np.dtype("int8"), layout))
    real, steps = [x.astype(np.float64) for x in arguments], []
    while len(steps) < 2 or rng.random() < 0.65:
        picks = (len(real) - rng.choice([1, 1, 2]), rng.randrange(len(real)), rng.randrange(len(real)))
        step = random_step(rng, real[picks[0]])
        with contextlib.suppress(ValueError, IndexError):
            result = step(*[real[k] for k in picks])
            if 0 < result.size < 20_000 and result.ndim < 5 and np.abs(result).max() < 1e6:
                real.append(result)
                steps.append((step, picks))
    results = sorted({len(real) - 1, rng.randrange(len(real))})
    for dynamic in (rng.random() < 0.4, False):
        with contextlib.suppress(ValueError, plait.TraceError), plait.Fusion() as f:
            inputs = [f.input([None if dynamic and n > 4 else n for n in each], "int8") for each in shapes]
            values = [x.astype(np.float64) for x in inputs]
            for step, picks in steps:
                values.append(step(*[values[k] for k in picks]))
            f.output(*[values[k] for k in results])
            if not dynamic or assumptions_hold(inputs, shapes):
                return f, inputs + values, arguments, [np.asarray(real[k]) for k in results]
    raise AssertionError("the fusion cannot be traced")


def assumptions_hold(inputs, shapes):
    """Whether these extents are ones that the fusion takes: run-time extents never broadcast."""
    sizes = {}
    for x, shape in zip(inputs, shapes, strict=True):
        for extent, n in zip(x.node.shape, shape, strict=True):
            sizes |= dict.fromkeys(getattr(extent, "symbols", ()), n)
    return inputs[0].tracer.assume.hold(sizes)


def stages_of(s, values):
    found = dict.fromkeys(s[value] for value in values)
    for stage in list(found):
        found |= dict.fromkeys((*stage.producers, *stage.consumers))
    for _ in range(3):
        for stage in list(found):
            found |= dict.fromkeys((*stage.producers, *stage.siblings))
    return list(found)


def state(s):
    return dict(s._scheduler.flow.nests)


def call(rng, s, stages, name):
    """One primitive, mostly with arguments that have a chance, and sometimes with bad ones."""
    reductions = [stage for stage in stages if any(axis.reduced for axis in stage.axes)]
    liked = {
        "rfactor": [stage for stage in reductions if sum(axis.reduced for axis in stage.axes) > 1],
        "group_reductions": reductions,
        "clear_compute_with": [stage for stage in stages if stage.has_compute_with],
        "circular_buffer": [stage for stage in stages if stage.store_position and stage.consumers],
        "stream_stores": [stage for stage in stages if not stage.consumers],
        "parallelize_like": [stage for stage in stages if any(axis.kind != "serial" for axis in stage.axes)],
        "compute_with": [stage for stage in stages if stage.producers and stage.consumers and stage.axes],
    }
    most = max(len(stage.axes) for stage in stages)
    for each in ("split", "merge", "reorder", "parallelize", "transform_like"):
        liked[each] = [stage for stage in stages if len(stage.axes) == most]
    stage = rng.choice(liked.get(name) or stages)
    rank = len(stage.axes)
    axis = rng.randrange(-rank, rank) if rank and rng.random() < 0.95 else rank
    position, lenient = rng.choice([-1, rng.randint(0, rank)]), rng.random() < 0.6
    reduced = [k for k, each in enumerate(stage.axes) if each.reduced]
    kind = rng.choice(KINDS)
    arguments = {
        "split": (axis, rng.choice([1, 2, 3, 4, 4, 8, 16]), rng.random() < 0.8),
        "merge": (rng.randrange(max(rank - 1, 1)),),
        "reorder": (rng.sample(range(rank), rank),),
        "parallelize": (
            -1 if kind == "vector" and lenient else 0 if "block" in kind and lenient else axis,
            kind,
        ),
        "set_memory": (rng.choice(["local", "shared", "global", "global"]),),
        "inline_at": (position, lenient),
        "compute_at": (rng.choice(stage.consumers or stages), rng.choice([1, 1, 2, -1])),
        "compute_with": (position, lenient),
        "circular_buffer": (rng.choice([2, 2, 3, 5]),),
        "cache_after": () if lenient else (rng.sample(stage.consumers, min(len(stage.consumers), 1)),),
        "rfactor": (rng.sample(reduced, max(len(reduced) - 1, 0) if lenient else len(reduced) // 2),),
    }
    if name in ("transform_like", "parallelize_like"):
        getattr(s, name)(stage)
    elif name == "inline_most":
        s.inline_most()
    elif name == "group_reductions":
        alike = [other for other in reductions if other.axes == stage.axes and other not in stage.siblings]
        s.group_reductions([stage, rng.choice(alike or stages)])
    else:
        made = getattr(stage, name)(*arguments.get(name, ()))
        stages += [sibling for sibling in made.siblings if sibling not in stages]


def random_names(rng):
    """Mostly in the order that a person would work in, since then most calls are legal."""
    shaping = [rng.choice(["split", "split", "merge", "reorder"]) for _ in range(rng.randint(0, 4))]
    phases = [
        ["group_reductions"] * 3 + ["cache_after", "cache_before", "recompute"],
        [name for each in shaping for name in (each, "transform_like")],
        ["rfactor", "rfactor", "parallelize", "parallelize", "parallelize", "parallelize_like"],
        ["compute_at", "compute_with", "inline_at", "inline_at", "inline_most"],
        ["compute_with", "compute_with", "clear_compute_with", "set_memory", "stream_stores"],
        ["circular_buffer"] * rng.choice([0, 1, 3]),
        rng.sample(PRIMITIVES, 4),
    ]
    names = [name for phase in phases for name in phase if rng.random() < 0.7]
    return rng.sample(names, len(names)) if rng.random() < 0.15 else names


def run_verified_passes(kernel):
    for apply in passes.PASSES:
        verify_kernel(kernel)
        kernel = replace(kernel, body=apply(kernel.body))
    return kernel


def exceeds_a_gpu(error):
    """Whether it refuses more threads in a block, or more blocks that wait for each other, than a GPU has."""
    refusal = isinstance(error, ScheduleError | DeviceError)
    return refusal and ("threads, but" in str(error) or "can run at once" in str(error))


def check_one(rng):
    """The primitives that took effect, or None if the schedule as a whole was refused."""
    f, values, arguments, expected = random_fusion(rng)
    s = plait.Schedule(f)
    stages, effective = stages_of(s, values), set()
    for name in random_names(rng):
        before = state(s)
        try:
            call(rng, s, stages, name)
        except ScheduleError:
            assert state(s) == before
        if state(s) != before:
            effective.add(name)
    text = f"{f}\n{s}\n{s._scheduler.steps}"
    try:
        simulated = "sim" in TARGETS and "circular_buffer" in effective and arguments[0].size < 200
        for target in [COMPILED] + ["sim"] * simulated:
            results = s.compile(target)(*arguments)
            assert_same_bits(results if isinstance(results, tuple) else [results], expected)
    except Exception as error:
        if exceeds_a_gpu(error) or (isinstance(error, ScheduleError) and "cannot be lowered" in text):
            return None
        error.add_note(text)
        raise
    return effective


def test_random_schedules_are_refused_or_right():
    outcomes = []

    @seed(3)
    @settings(max_examples=EXAMPLES, deadline=None, database=None, suppress_health_check=list(HealthCheck))
    @given(st.integers(0, 2**32), st.sampled_from(["16", "32", "64"]))
    def check(number, width):
        with mock.patch.dict(os.environ, PLAIT_VECTOR_BYTES=width):
            outcomes.append(check_one(random.Random(number)))

    with mock.patch("plait.compiler.backend.run_passes", run_verified_passes):
        check()
    compiled = [effective for effective in outcomes if effective is not None]
    assert len(compiled) > 0.75 * len(outcomes)
    counts = Counter(name for effective in compiled for name in effective)
    assert {name: counts[name] for name in PRIMITIVES if counts[name] < len(compiled) / 10} == {}
