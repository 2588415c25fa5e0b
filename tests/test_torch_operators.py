"""Every translated operation, on PyTorch's own operator samples.

By default each has one sample compiled, and the graph of another, with symbolic sizes, run by NumPy.
PLAIT_TEST_OPINFO=compiled compiles all samples in four dtypes. PLAIT_TEST_OPINFO=traced has NumPy run the
graphs of all in five more dtypes, and of a dozen for each operation with symbolic sizes.
"""

import os
from types import SimpleNamespace

import pytest

pytest.importorskip("torch")
pytest.importorskip("expecttest")
pytest.importorskip("scipy")

import scipy.special
import torch
from aten_samples import TRANSLATED, recorded, spread
from graph_evaluator import _FUNCTIONS, evaluator
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten
from torch_helpers import launches

from plait.program import default_target
from plait.pytorch import region, reports
from plait.pytorch.compiler import compile_aten, decompositions
from plait.runtime.plan import Launch

DEPTH = os.environ.get("PLAIT_TEST_OPINFO")
DTYPES = [torch.float32, torch.int64, torch.bfloat16, torch.bool]
if DEPTH == "traced":
    DTYPES = [torch.float32, torch.float64, torch.float16, torch.int32, torch.int8, torch.uint8]

# The reasons for which a sample may be left to PyTorch.
EXCUSES = (
    "its result is empty",
    "its result is not packed",
    "a size that depends on the data",
    "does not fit",
)


@pytest.fixture(scope="session")  # a worker may come back to this module, and recording is slow
def calls():
    return recorded(DTYPES) if DEPTH else recorded(DTYPES, most=5)


def without_compiling(patch):
    def compile_graph(graph, machine, **options):
        return SimpleNamespace(plan=SimpleNamespace(graph=graph, launches=()), kernels=())

    patch.setitem(_FUNCTIONS, "erfc", scipy.special.erfc)
    patch.setattr(region, "compile_graph", compile_graph)
    patch.setattr(region, "is_native", lambda plan: False)
    patch.setattr(region, "runner_on", lambda machine, plan, sizes, *rest: evaluator(plan.graph, sizes))


def run(call, symbolic):
    """Plait's results, and its report."""
    leaves, structure = tree_flatten((call.args, call.kwargs))

    def function(*tensors):
        given = iter(tensors)
        args, kwargs = tree_unflatten([next(given) if torch.is_tensor(x) else x for x in leaves], structure)
        results = tree_leaves(call.op(*args, **kwargs))
        return results[: RESULTS.get(call.op.overloadpacket.__name__)]

    graph = make_fx(function, decompositions(), "symbolic" if symbolic else "fake")(*call.tensors)
    graph.graph.set_codegen(torch.fx.graph.CodeGen())
    results = compile_aten(graph, (), kind="inference", target=default_target())(call.tensors)
    return results, reports(clear=True)[-1]


# How many results count, where the others are only for PyTorch's own backward pass.
RESULTS = {
    op.overloadpacket.__name__: 1 for op in TRANSLATED if "attention" in str(op) or "no_training" in str(op)
}
RESULTS["log_sigmoid_forward"] = 1


def in_float64(call):
    def widened(x):
        return x.double() if x.is_floating_point() else x

    args, kwargs = tree_map_only(torch.Tensor, widened, (call.args, call.kwargs))
    args, kwargs = tree_map_only(
        torch.dtype, lambda x: torch.float64 if x.is_floating_point else x, (args, kwargs)
    )
    return tree_leaves(call.op(*args, **kwargs))


def assert_as_good(found, expected, exact):
    """Within PyTorch's own tolerances of its result, or, where rounding errors add up, of the exact one."""
    try:
        torch.testing.assert_close(found, expected, equal_nan=True)
    except AssertionError:
        if not found.is_floating_point() or (found.shape, found.dtype) != (expected.shape, expected.dtype):
            raise
        exact = exact().double()
        theirs = (expected - exact).nan_to_num(0, 0, 0).abs().max()
        slack = 2 * theirs + 4 * torch.finfo(found.dtype).eps * exact.nan_to_num(0, 0, 0).abs().max()
        torch.testing.assert_close(found.double(), exact, rtol=0, atol=float(slack), equal_nan=True)


def check(call, symbolic=False):
    """Whether Plait computed all of it."""
    reference = call.reference or call
    expected = tree_leaves(reference.op(*reference.args, **reference.kwargs))
    results, report = run(call, symbolic)
    reasons = [reason for _, reason in report.left]
    empty = any(x is not None and not x.numel() for x in (*call.tensors, *expected))
    assert empty or all(any(excuse in reason for excuse in EXCUSES) for reason in reasons), report
    assert set(report.reruns) <= {"a value is out of range"} and (not report.reruns or "pow" in str(call.op))
    assert all(type(step) is Launch for step in launches(report))
    for k, (found, wanted) in enumerate(zip(results, expected, strict=False)):
        if k and "batch_norm_legit" in str(call.op):  # PyTorch's metadata has these wider than its kernel
            found = found.to(wanted.dtype)
        if wanted is not None and not (wanted.numel() == 0 and k):
            assert_as_good(found, wanted, lambda k=k: in_float64(reference)[k])
    return not reasons and not report.reruns


@pytest.mark.parametrize("op", TRANSLATED, ids=str)
def test_an_operation_gives_pytorchs_results(op, calls, monkeypatch, record_property):
    assert op in calls, "no sample covers it"
    if op.is_view or op is torch.ops.aten._unsafe_view.default:  # alone, a view needs no kernel
        samples = [call._replace(op=Copied(op)) for call in calls[op]]
    else:
        samples = calls[op]
    full = [call for call in samples if all(x.numel() for x in call.tensors)]
    if DEPTH == "compiled":
        compiled, traced = samples, []
    elif DEPTH == "traced":
        compiled, traced = (
            [],
            [(call, False) for call in samples] + [(call, True) for call in spread(full, 12)],
        )
    else:
        ranked = sorted(full, key=lambda call: -sum(min(x.ndim, 3) for x in call.tensors))
        compiled, traced = ranked[:1], [(ranked[len(ranked) // 2], True)]
    outcomes = [attempt(call) for call in compiled]
    while not DEPTH and not any(outcomes) and len(outcomes) < len(ranked):  # as for an empty result
        outcomes.append(attempt(ranked[len(outcomes)]))
    without_compiling(monkeypatch)
    outcomes += [attempt(*each) for each in traced]
    record_property("samples", len(outcomes))
    record_property("taken", outcomes.count(True))
    if errors := [outcome for outcome in outcomes if isinstance(outcome, Exception)]:
        raise ExceptionGroup(f"{len(errors)} of {len(outcomes)} samples failed", errors)
    assert any(outcomes), "every sample was left to PyTorch"


def attempt(call, symbolic=False):
    try:
        return check(call, symbolic)
    except Exception as error:
        error.add_note(f"in {call!r}, with {'symbolic' if symbolic else 'constant'} sizes")
        return error


class Copied:
    def __init__(self, op):
        self.op, self.overloadpacket = op, op.overloadpacket

    def __call__(self, *args, **kwargs):
        return [view.clone() for view in tree_leaves(self.op(*args, **kwargs))]

    def __str__(self):
        return str(self.op)
