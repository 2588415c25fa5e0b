"""Random programs against NumPy, and specialised kernels against generalised ones."""

import os
from unittest import mock

import numpy as np
import pytest
from hypothesis import HealthCheck, assume, given, note, seed, settings
from hypothesis import strategies as st
from random_graphs import assert_same_bits, random_program

import plait
from plait import compiler

EXAMPLES = int(os.environ.get("PLAIT_TEST_EXAMPLES", "120"))
THOROUGH = settings(
    max_examples=EXAMPLES, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
RANDOMS = st.randoms(use_true_random=True)

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.mark.parametrize("width", [16, 32, 64])
def test_random_programs_give_the_bits_of_numpy(width):
    @seed(width)
    @THOROUGH
    @given(RANDOMS)
    def check(rng):
        program = random_program(rng)
        function, arguments = program.function(), program.arguments()
        fused = plait.fuse(function, strict=True)
        got = fused(*arguments)
        note(fused.compile(*arguments).source("graph"))
        assert_same_bits(got, function(*arguments))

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
    @seed(2)
    @settings(THOROUGH, max_examples=EXAMPLES // 2)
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
