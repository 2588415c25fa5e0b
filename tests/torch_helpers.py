"""Compiling with the back end, such that a test fails if the work stays with PyTorch."""

import pytest
import torch
from torch._logging._internal import trace_log
from torch.utils._pytree import tree_leaves

from plait.pytorch import reports
from plait.runtime.plan import Launch

# Pytest gives a handler to each logger that does not propagate, and PyTorch then writes out every graph.
trace_log.propagate = True
trace_log.handlers.clear()


@pytest.fixture(autouse=True)
def fresh():
    torch.compiler.reset()
    reports(clear=True)
    torch.manual_seed(0)


def compiled(function, *, dynamic=None, **options):
    return torch.compile(
        function, backend="plait", fullgraph=True, dynamic=dynamic, options={"strict": True, **options}
    )


def launches(report):
    return [step for region in report._regions for step in region.plan.launches]


def left():
    return {name.split(".")[1] for report in reports() for name, _ in report.left}


def fused():
    return {name.split(".")[1] for report in reports() for name in report.fused}


def assert_ran_in_plait():
    assert reports()
    for report in reports():
        assert not report.reruns, report
        assert {type(step) for step in launches(report)} == {Launch}, report


def assert_alike(found, expected, **tolerances):
    """Strides count too, but for axes of extent 1."""
    torch.testing.assert_close(found, expected, equal_nan=True, **tolerances)
    for a, b in zip(tree_leaves(found), tree_leaves(expected), strict=True):
        assert all(n < 2 or s == t for n, s, t in zip(a.shape, a.stride(), b.stride(), strict=True))


def check(function, *args, dynamic=None, tolerances=None, **options):
    """The compiled function, once it has given eager mode's results."""
    fast = compiled(function, dynamic=dynamic, **options)
    assert_alike(fast(*args), function(*args), **tolerances or {})
    assert_ran_in_plait()
    return fast
