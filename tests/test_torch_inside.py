"""Fused functions and kernels on PyTorch's tensors, and inside compiled models."""

import operator
import os
import sys

import numpy as np
import pytest

pytest.importorskip("torch")

import torch
from handmade import python
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import forward_ad
from torch_helpers import assert_alike, fresh, fused, left  # noqa: F401

import plait
import plait.lang as pl


@plait.fuse(strict=True)
def softmax(x, scale=1.0):
    e = np.exp(x * scale - (x * scale).max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


@plait.kernel("(n),(n)->(n)", grid=lambda n: (pl.cdiv(n, 16),))
def add(a, b, out):
    at = pl.program_id(0) * 16
    pl.store(out, (at,), pl.load(a, (at,), (16,)) + pl.load(b, (at,), (16,)))


def counted(function, backend="plait", **options):
    counter = CompileCounterWithBackend(backend)
    return torch.compile(function, backend=counter, **options), counter


def names_of_kernels(function, *args):
    with plait.profile(quiet=True) as profile:
        result = function(*args)
    return result, [event.name for event in profile.events if event.kind == "kernel"]


def test_tensors_pass_without_a_copy():
    x, out = torch.arange(12.0).reshape(3, 4), torch.zeros(8)
    view, doubled = plait.fuse(lambda x: (x[1:], x * 2), strict=True)(x.t())
    assert view.data_ptr() == x.t()[1:].data_ptr() and doubled.stride() == (1, 4)
    assert not doubled.untyped_storage().resizable()  # the memory is still the array's that Plait made
    half = out[::2]
    assert add(x[0], x[1], half) is half and out.tolist() == [4, 0, 6, 0, 8, 0, 10, 0]


@pytest.mark.parametrize("backend", ["plait", "inductor"])
@torch.no_grad()
def test_calls_are_operations_of_the_graph(backend):
    """The model leaves Inductor nothing to generate, which would take it a C++ compiler and a long time."""

    def model(x, weight):
        for scale in (0.5, 2.0):
            x = softmax(x @ weight, scale=scale)
        top, flipped = ends(x)
        return add(top, x.view(-1)[: x.shape[0]]), flipped, program(weight)

    def expected(x, weight):
        x = ((x @ weight * 0.5).softmax(-1) @ weight * 2).softmax(-1)
        return x.amax(1) + x.view(-1)[: x.shape[0]], x.t() * 2, weight.softmax(-1)

    ends = plait.fuse(lambda x: (x.max(1), x.T * 2), strict=True)
    program, weight = softmax.compile(plait.Spec((None, 8), "float32")), torch.randn(8, 8)
    fast, counter = counted(model, backend, fullgraph=True)
    for rows in (3, 5, 20, 33):
        x = torch.randn(rows, 8)
        found, kernels = names_of_kernels(fast, x, weight)
        assert_alike(found, expected(x, weight))
        assert len(kernels) >= 5
    assert counter.frame_count == 2
    assert backend != "plait" or (left() == {"call"} and fused() >= {"mm"})


@pytest.mark.parametrize("backend", ["plait", "inductor"])
@torch.no_grad()
def test_calls_with_effects_break_the_graph(backend):
    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.shift = np.ones(4, np.float32)

        @plait.fuse(strict=True)
        def shifted(self, x):
            return x + self.shift

        def forward(self, x, out):
            y = x @ x
            double(y)
            add(y[0], first(y), out)
            return self.shifted(y @ x)

    @plait.fuse(strict=True)
    def double(x):
        x *= 2

    first, layer, x, out = plait.fuse(lambda x: x[1], strict=True), Layer(), torch.randn(4, 4), torch.zeros(4)
    fast, counter = counted(layer, backend)
    for shift in (1, 5):
        layer.shift[:] = shift
        assert_alike((fast(x, out), out), (2 * x @ x @ x + shift, (2 * x @ x)[:2].sum(0)))
    traced = {node.target for graph in counter.graphs for node in graph.graph.nodes if "call" in node.op}
    assert operator.matmul in traced <= {operator.matmul, operator.getitem}, "Dynamo traced Plait's own code"
    with pytest.raises(Exception, match="it changes an array"):
        torch.compile(lambda x: bump(x), backend=backend, fullgraph=True)(x)


@plait.fuse(strict=True)
def bump(x):
    x += 1
    return x * 2


def test_sizes_that_the_trace_did_not_foresee_break_the_graph():
    head = plait.fuse(lambda x: x[:10] * 2, strict=True)
    fast = torch.compile(lambda x: head(x + 1) - 1, backend="plait", dynamic=True)
    for length in (30, 4, 12, 7):
        x = torch.randn(length)
        assert_alike(fast(x), (x[:10] + 1) * 2 - 1)


def test_a_result_that_changes_its_shape_unseen_is_an_error():
    count = 2
    head = plait.fuse(lambda x: x[:count] * 2, strict=True)
    fast = torch.compile(lambda x: head(x) + 1, backend="plait")
    assert fast(torch.ones(5)).tolist() == [3, 3]
    count = 1
    with pytest.raises(plait.ShapeError, match="other shapes or dtypes than when the model was compiled"):
        fast(torch.ones(5))


@pytest.mark.parametrize("inside", [False, True], ids=["alone", "inside"])
def test_gradients_are_never_dropped(inside):
    def called(function):
        return torch.compile(lambda x: function(x * 1) + 1, backend="plait") if inside else function

    x, square = torch.ones(3, requires_grad=True), plait.fuse(lambda x: x * x)
    with torch.no_grad():
        assert not called(square)(x).requires_grad
    with pytest.warns(plait.FallbackWarning, match="requires grad"):
        called(square)(x).sum().backward()
    assert x.grad.tolist() == [2, 2, 2]
    program = softmax.compile(x.detach())
    for function in (softmax, program, lambda x: add(x, x), lambda x: add(x.detach(), x.detach(), x)):
        with pytest.raises(plait.TraceError, match="requires grad"):
            called(function)(x)
    with pytest.warns(plait.FallbackWarning), pytest.raises(RuntimeError, match="requires grad"):
        called(plait.fuse(lambda x: np.exp(x)))(x)


@pytest.mark.filterwarnings("ignore::plait.FallbackWarning")
@pytest.mark.parametrize("inside", [False, True], ids=["alone", "inside"])
def test_transforms_see_the_plain_function(inside):
    def forward(x):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(square(forward_ad.make_dual(x, torch.ones(2)))).tangent

    x, square = torch.tensor([1.0, 3]), plait.fuse(lambda x: x * x)
    assert square(x).tolist() == [1, 9]  # the entry for plain tensors must not take the others
    for function, expected in [
        (forward, [2, 6]),
        (lambda x: torch.func.jvp(lambda x: square(x), (x,), (torch.ones(2),))[1], [2, 6]),
        (lambda x: torch.func.grad(lambda x: square(x).sum())(x), [2, 6]),
        (lambda x: torch.vmap(lambda x: square(x))(x[None])[0], [1, 9]),
    ]:
        assert (torch.compile(function, backend="plait") if inside else function)(x).tolist() == expected
    with forward_ad.dual_level(), pytest.raises(plait.TraceError, match="forward-mode"):
        add(x, forward_ad.make_dual(x, x))


def test_a_backward_pass_notices_that_a_saved_tensor_has_changed():
    @plait.fuse(strict=True)
    def accumulate(total, x):
        total[1:] += x[1:]

    weight, total, x = torch.ones(3, requires_grad=True), torch.ones(3), torch.ones(3)
    for change in (accumulate, accumulate, lambda total, x: add(x, x, total)):
        stale, sound = (weight * total).sum(), (weight * x).sum()
        change(total, x)
        sound.backward()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            stale.backward()


def test_an_autograd_function_trains_through_fused_functions():
    class Softmax(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(y := softmax(x))
            return y

        @staticmethod
        def backward(context, grad):
            return derivative(grad, *context.saved_tensors)

    derivative = plait.fuse(lambda grad, y: y * (grad - (grad * y).sum(-1, keepdims=True)), strict=True)
    x, grad = torch.randn(3, 5, requires_grad=True), torch.randn(3, 5)
    fast = torch.compile(lambda x: Softmax.apply(x * 2), backend="plait", fullgraph=True)
    for result in (fast(x), Softmax.apply(x * 2)):
        assert_alike(torch.autograd.grad(result, x, grad), torch.autograd.grad((x * 2).softmax(-1), x, grad))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_fresh_process_needs_no_import_and_no_compiler_and_follows_pytorchs_threads():
    script = """
        import os, sys
        import numpy as np
        import plait

        double = plait.fuse(lambda x: x * 2, strict=True)
        assert double(np.ones(2)).tolist() == [2, 2] and "torch" not in sys.modules

        import torch

        def started_by(function):
            before = set(os.listdir("/proc/self/task"))
            function(x)
            return len(set(os.listdir("/proc/self/task")) - before)

        torch.set_num_threads(1)
        model = torch.compile(lambda x: double(x.sin()).cos(), backend="plait", fullgraph=True)
        x = torch.randn(1 << 20)
        torch.testing.assert_close(model(x), (x.sin() * 2).cos())
        for count in (1, 3, 4):
            torch.set_num_threads(count)
            print(started_by(model), started_by(torch.sin), end=" ")
    """
    # The model starts the team that PyTorch asks for, and PyTorch finds it there.
    found = python(script, 600, PLAIT_OPENMP="", OMP_WAIT_POLICY="passive", PATH=os.devnull)
    assert found == "0 0 2 0 1 0 "
