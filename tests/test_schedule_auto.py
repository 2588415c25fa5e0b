"""`Schedule.auto` and the scripts that `explain` prints are what `fuse` runs."""

import random
import re
import textwrap
from unittest import mock

import numpy as np
import pytest
import scipy.special
from random_graphs import array, assert_same_bits, random_program

import plait
from plait import ScheduleError, Spec
from plait.base.sizes import Symbol, evaluate
from plait.compiler import compile_schedule
from plait.compiler.script import format_script
from plait.cpu.target import host_target
from plait.runtime.launch import runner

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def normal(*shape, dtype="float32"):
    return np.random.default_rng(len(shape)).standard_normal(shape).astype(dtype)


def softmax(x):
    e = np.exp(x - x.max(-1, keepdims=True))
    return (e / e.sum(-1, keepdims=True),)


def layer_norm(x, w):
    return ((x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * w,)


def batch_norm(x):
    wide = x.astype(np.float32)
    return (((wide - wide.mean((0, 1, 2))) / wide.std((0, 1, 2))).astype(x.dtype),)


def both_ways(x, y):
    return y - (x * y).mean(1, keepdims=True), (x * y).sum(0), y.sum(0)


def group_norm(x):
    groups = x.reshape(x.shape[0], 4, -1)
    return ((groups - groups.mean(-1, keepdims=True)).reshape(x.shape),)


CASES = {
    "softmax": (softmax, [normal(70, 1000)]),
    "softmax of columns": (softmax, [normal(300, 70).T]),
    "layer norm": (layer_norm, [normal(70, 600, dtype="float16"), normal(600, dtype="float16")]),
    "batch norm": (batch_norm, [normal(16, 14, 14, 64, dtype="float16")]),
    "rows and columns": (both_ways, [normal(600, 256), normal(600, 256) + 1]),
    "group norm": (group_norm, [normal(9, 8, 100)]),
    "gelu": (lambda x: (x * (1 + scipy.special.erf(x * 0.7)),), [normal(5000)]),
}


def fusion_of(function, specs):
    with plait.Fusion() as f:
        f.output(*function(*[f.input(spec.shape, spec.dtype) for spec in specs]))
    return f


def results_of(schedule, arguments, target=None):
    results = schedule.compile(target)(*arguments)
    return results if isinstance(results, tuple) else (results,)


def scripts(text):
    kernels = re.split(r"\n\nkernel\d+", text)[1:]
    return [textwrap.dedent(kernel[kernel.index("  with plait") :]) for kernel in kernels]


def pasted(script):
    names = {"np": np, "plait": plait, "scipy": scipy}
    exec(script, names)
    return names["s"]


def run_time_specs(arguments):
    return [Spec([None if n > 8 else n for n in x.shape], x.dtype) for x in arguments]


# A GPU cuts off the sums across rows whose length it does not know.
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.host] * (name == "rows and columns")) for name in CASES]
)
def test_auto_and_the_pasted_script_give_the_bits_of_fuse(name):
    function, arguments = CASES[name]
    fused = plait.fuse(function, strict=True)
    expected = fused(*arguments)
    s = plait.Schedule.auto(fusion_of(function, arguments), *arguments)
    assert_same_bits(results_of(s, arguments), expected)
    (script,) = scripts(fused.explain(*arguments))
    results = zip(results_of(pasted(script), arguments), expected, strict=True)
    assert_same_bits(
        [ours.reshape(theirs.shape) for ours, theirs in results], expected
    )  # a view is no kernel
    specs, packed = run_time_specs(arguments), [np.ascontiguousarray(x) for x in arguments]
    s = plait.Schedule.auto(fusion_of(function, specs))
    assert_same_bits(results_of(s, packed), fused.compile(*specs)(*packed))


@pytest.mark.parametrize("name", ["softmax", "layer norm", "batch norm", "rows and columns"])
def test_auto_makes_the_loops_of_fuse(name):
    function, arguments = CASES[name]
    s = plait.Schedule.auto(fusion_of(function, arguments), *arguments)
    expected = plait.fuse(function, strict=True).compile(*arguments).source("loops")
    assert s.compile().source("loops") == expected


def test_an_automatic_schedule_can_be_edited():
    with plait.Fusion() as f:
        x = f.input((None, 1000), "float32")
        unused, e, again = x + 1, np.exp(x), np.exp(x)
        f.output(out := e / again.sum(1, keepdims=True))
    s = plait.Schedule.auto(f, Spec((64, 1000), "float32"))
    assert s[e] is s[again]
    with pytest.raises(ScheduleError, match="no output needs it"):
        s[unused]
    data = normal(3, 1000)
    before = s.compile()(data)
    s[out].stream_stores()
    assert "streamed" in str(s)
    assert_same_bits([s.compile()(data)], [before])


def test_auto_says_where_fuse_would_cut():
    def function(x, y):
        return np.exp(x), np.tanh(y)

    specs = [Spec((2000, 2000), "float32"), Spec((777,), "float32")]
    assert len(plait.fuse(function, strict=True).compile(*specs).kernels) == 2
    with pytest.raises(ScheduleError, match=r"fuse would cut this fusion into 2 kernels.* tanh.* because "):
        plait.Schedule.auto(fusion_of(function, specs), *specs)


@pytest.mark.host
def test_row_and_column_sums_take_one_pass():
    function, arguments = CASES["rows and columns"]
    s = plait.Schedule.auto(fusion_of(function, arguments), *arguments)
    assert str(s).count("in block.x(") == 1


def test_auto_checks_its_arguments():
    f = fusion_of(softmax, [Spec((None, 8), "float32")])
    with pytest.raises(plait.ShapeError, match=r"but got shape \(3, 9\)"):
        plait.Schedule.auto(f, normal(3, 9))
    with pytest.raises(TypeError, match="takes arrays or Specs, not str"):
        plait.Schedule.auto(f, "cpu")


def test_a_script_names_extents_that_none_of_its_inputs_has():
    (script,) = scripts(plait.fuse(lambda x: np.ones_like(x) * 3 + 5).explain(Spec((None,), "f4")))
    assert_same_bits(results_of(pasted(script), [np.zeros(5, bool)]), [np.full(5, 8, np.float32)])


def check_scripts(number):
    """Every kernel's script runs, and computes what the kernel does. Returns how many there were."""
    program = random_program(random.Random(number), exact=number % 3 == 0, indexing=False)
    arguments = program.arguments()
    specs = run_time_specs(arguments) if number % 2 else arguments
    with mock.patch("plait.compiler.explain.format_script", wraps=format_script) as spy:
        try:
            text = plait.fuse(program.function(), strict=True).explain(*specs)
        except (plait.TraceError, ValueError):  # it needs an extent's value, or to broadcast it
            return 0
    extents = [
        n
        for x, spec in zip(arguments, specs, strict=True)
        for n, k in zip(x.shape, spec.shape, strict=True)
        if k is None
    ]
    sizes = {Symbol(f"n{k}"): n for k, n in enumerate(extents)}
    for script, call in zip(scripts(text), spy.call_args_list, strict=True):
        fusion, steps = call.args
        given = []
        for k, node in enumerate(fusion.inputs):
            shape = [evaluate(n, sizes) for n in node.shape]
            strides = [evaluate(n, sizes) for n in node.op.strides]
            reach = sum(abs(step) * n for step, n in zip(strides, shape, strict=True)) + 1
            memory = array(k + 1, (2 * reach,), node.dtype, ([0], [1], True))
            given.append(
                np.lib.stride_tricks.as_strided(memory[reach:], shape, [s * memory.itemsize for s in strides])
            )
        expected = runner(compile_schedule(fusion, tuple(steps), host_target(), {}).plan, sizes)(*given)
        rest = iter(given)
        inputs = [
            np.zeros(sizes[Symbol(name)], bool) if name.startswith("n") else next(rest)
            for name in re.findall(r"(\w+) = f\.input", script)
        ]
        try:
            assert_same_bits(results_of(pasted(script), inputs, "cpu"), expected)
        except Exception as error:
            error.add_note(script)
            raise
    return len(spy.call_args_list)


def test_the_scripts_of_random_programs_run_and_give_the_bits_of_their_kernels():
    assert sum(map(check_scripts, [*range(130, 165), 195, 203, 265])) > 25
