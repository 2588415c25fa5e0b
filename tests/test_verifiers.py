"""The verifiers of both IRs object to what would make a kernel misbehave."""

import pytest

from plait.base.dtypes import F16, F32, F64
from plait.base.sizes import Symbol
from plait.graph import ir
from plait.graph.verify import verify_graph
from plait.loops.expr import Buffer, Var, const, index, load, shuffle
from plait.loops.ir import Allocate, For, If, Kernel, Store
from plait.loops.printer import format_kernel
from plait.loops.verify import MalformedError, verify_kernel

X, Y, SCRATCH = Buffer("x", F32, "input"), Buffer("y", F32, "output"), Buffer("t", F32, "local", 4)
ROW = Symbol("i", 0, 8)
ONE = const(1, F32)


def test_a_kernel_prints_as_nested_loops():
    value = load(X, index(ROW.size * 4, 1, 4))
    body = (For(ROW, 8, "block.x", (Store(Y, index(ROW.size * 4, 1, 4), value * value + 1),)),)
    kernel = Kernel((X, Y), (), body)
    verify_kernel(kernel)
    assert format_kernel(kernel).splitlines() == [
        "kernel(x: input f32, y: output f32):",
        "  for i in block.x(8):",
        "    t0 = x[ramp(i*4, 1, 4)]",
        "    y[ramp(i*4, 1, 4)] = ((t0 * t0) + 1.0)",
    ]


@pytest.mark.parametrize(
    ("body", "problem"),
    [
        ([Store(X, index(0), ONE)], "input x is written"),
        ([Store(Y, index(ROW.size), ONE)], "not bound"),
        ([Store(Y, index(0), const(1, F64))], "float64 is stored into y"),
        ([Store(Y, index(0), load(X, index(0, 1, 4)))], "wrong number of lanes"),
        ([Store(Y, index(0), Var(F32, 1, (), "v"))], "v is used outside its block"),
        ([Allocate((SCRATCH,), ()), Store(SCRATCH, index(0), ONE)], "t is used outside its allocation"),
        ([For(ROW, 8, "serial", (For(ROW, 8, "serial", ()),))], "bound twice"),
        ([If(load(X, index(0, 1, 4)) > 0, ())], "not one bool"),
        ([Store(Y, index(0), (const(1, F16) + 1).cast(F32))], "add of"),
        ([Store(Y, index(0), shuffle([4], load(X, index(0, 1, 4))))], "picks no lane"),
    ],
)
def test_malformed_loops(body, problem):
    with pytest.raises(MalformedError, match=problem):
        verify_kernel(Kernel((X, Y), (), tuple(body)))


@pytest.mark.parametrize(
    ("op", "shape"),
    [
        (ir.Slice((0, 1), (1, 1)), (3, 4)),
        (ir.Slice((1, 0), (-1, 1)), (3, 4)),
        (ir.Reshape(), (13,)),
        (ir.Transpose((1, 0)), (3, 4)),
        (ir.Broadcast(), (6, 4)),
        (ir.Map("negative"), (3, 5)),
        (ir.Reduce("sum", (0,)), (3,)),
        (ir.Reduce("argmax", (0,)), (4,)),
        (ir.Concat(0), (4, 4)),
    ],
)
def test_malformed_graphs(op, shape):
    x = ir.Node(ir.Input((4, 1)), (), (3, 4), F32)
    y = ir.Node(op, (x,), shape, F32)
    with pytest.raises(MalformedError, match="cannot give"):
        verify_graph(ir.Graph((x,), (x, y), (ir.Output(y, tuple(range(len(shape)))),)))
