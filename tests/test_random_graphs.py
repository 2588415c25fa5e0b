"""Random programs against NumPy, and specialised kernels against generalised ones."""

import itertools
import os
from unittest import mock

import numpy as np
import pytest
from hypothesis import HealthCheck, assume, given, seed, settings
from hypothesis import strategies as st
from random_graphs import array, assert_same_bits, random_mutation, random_program
from targets import COMPILED

import plait
from plait import compiler

EXAMPLES = int(os.environ.get("PLAIT_TEST_EXAMPLES", 30 if COMPILED == "cuda-emu" else 90))
THOROUGH = settings(
    max_examples=EXAMPLES, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
RANDOMS = st.randoms(use_true_random=True)

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def check_program(rng):
    program = random_program(rng)
    function, arguments = program.function(), program.arguments()
    fused = plait.fuse(function, strict=True)
    got = fused(*arguments)
    try:
        assert_same_bits(got, function(*arguments))
    except AssertionError as error:
        error.add_note(fused.compile(*arguments).source("graph"))
        raise


@pytest.mark.parametrize("width", [16, 32, 64] if COMPILED == "cpu" else [16])
def test_random_programs_give_the_bits_of_numpy(width):
    @seed(width)
    @THOROUGH
    @given(RANDOMS)
    def check(rng):
        check_program(rng)

    with mock.patch.dict(os.environ, PLAIT_VECTOR_BYTES=str(width)):
        check()


def test_a_generalised_kernel_gives_the_bits_of_a_specialised_one():
    general = []

    @seed(1)
    @settings(THOROUGH, max_examples=EXAMPLES // 2)
    @given(RANDOMS)
    def check(rng):
        program = random_program(rng, exact=False)
        function, arguments = program.function(), program.arguments()
        compiler.clear_memory()
        special = plait.fuse(function, strict=True)(*arguments)
        compiler.clear_memory()
        fused = plait.fuse(function, strict=True)
        for others in program.variations():
            fused(*others)
        with mock.patch("plait.compiler.compiled.Launch", wraps=compiler.compiled.Launch) as launch:
            assert_same_bits(fused(*arguments), special)
        general.append(any(call.args[2] for call in launch.call_args_list))

    check()
    assert sum(general) > len(general) / 3


def test_a_program_for_run_time_sizes_gives_the_bits_of_numpy():
    @seed(2)  # a GPU's grids are sized for large arrays here, which is slow to emulate
    @settings(THOROUGH, max_examples=EXAMPLES // (6 if COMPILED == "cuda-emu" else 2))
    @given(RANDOMS)
    def check(rng):
        program = random_program(rng)
        function, arguments = program.function(), program.arguments()
        specs = [plait.Spec([None if n > 8 else n for n in x.shape], x.dtype) for x in arguments]
        try:
            compiled = plait.fuse(function, strict=True).compile(*specs)
        except (plait.TraceError, ValueError):  # it needs an extent's value, or to broadcast it
            assume(False)
        for values in (arguments, *program.variations()):
            values = [np.array(x, order="C") for x in values]
            assert_same_bits(compiled(*values), function(*values))

    check()


def check_mutation(rng):
    function, arguments = random_mutation(rng)
    ours, theirs = arguments(), arguments()
    got, expected = [*plait.fuse(function, strict=True)(*ours), *ours], [*function(*theirs), *theirs]
    assert_same_bits(got, expected)
    for (a, b), (c, d) in itertools.combinations(zip(got, expected, strict=True), 2):
        assert np.shares_memory(a, c) == np.shares_memory(b, d)


def test_random_views_and_writes_have_the_effects_of_numpy():
    @seed(3)
    @THOROUGH
    @given(RANDOMS)
    def check(rng):
        check_mutation(rng)

    check()


def normalise(x, axis):
    return (x - x.mean(axis, keepdims=True)) / np.sqrt(x.var(axis, keepdims=True) + 1)


def softmax(x, axis):
    e = np.exp(x - x.max(axis, keepdims=True))
    return e / e.sum(axis, keepdims=True)


SMOOTH = [
    lambda x, y, axis: normalise(x, axis),
    lambda x, y, axis: softmax(x, axis) + y,
    lambda x, y, axis: np.tanh(x + y) * np.exp(-x * x) + np.sin(y),
    lambda x, y, axis: y - (x * y).mean(axis, keepdims=True),
    lambda x, y, axis: x / np.sqrt(np.square(x).mean(axis, keepdims=True) + 1),
    lambda x, y, axis: normalise(x.reshape(x.shape[0], -1), 1).reshape(x.shape),
]


def check_normalisations(rng):
    """Large enough for threads, Welford and sums across rows, which small whole numbers do not reach."""
    shape = [rng.choice([2, 3, 7, 16, 40, 130, 600, 3000]) for _ in range(rng.randint(1, 4))]
    while np.prod(shape) > 600_000:
        shape[shape.index(max(shape))] //= 3
    rank = len(shape)

    def axes():
        return tuple(k for k in range(rank) if rng.random() < 0.5) or (rng.randrange(rank),)

    steps = tuple((rng.choice(SMOOTH), axes()) for _ in range(rng.randint(1, 3)))
    extras = tuple(
        (rng.choice([np.mean, np.var, np.max]), rng.randrange(4), axes()) for _ in range(rng.randrange(3))
    )

    def function(x, y):
        values = [x]
        for step, axis in steps:
            values.append(step(values[-1], y, axis))
        return values[-1], *[reduce(values[k % len(values)], axis) for reduce, k, axis in extras]

    orders = [rng.sample(range(rank), rank) if rng.random() < 0.3 else range(rank) for _ in range(2)]
    x, y = (array(k, shape, np.dtype("f4"), (order, [1] * rank, True)) for k, order in enumerate(orders))
    y = y[0] if rng.random() < 0.5 else y
    expected = function(x.astype(np.float64), np.asarray(y, np.float64))
    for got, wanted in zip(plait.fuse(function, strict=True)(x, y), expected, strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-5, atol=1e-5 * max(1, np.abs(expected[0]).max()))


def test_random_normalisations_agree_with_float64():
    @seed(4)
    @settings(THOROUGH, max_examples=EXAMPLES // 2)
    @given(RANDOMS)
    def check(rng):
        check_normalisations(rng)

    check()
