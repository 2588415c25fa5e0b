import numpy as np
import pytest
from tracing import agree, cases, sample, trace

from plait.graph.ir import Constant


def operations(fn):
    x = sample((4, 6))
    assert agree(fn, x)
    return [getattr(node.op, "name", type(node.op).__name__) for node in trace(fn, x).graph.nodes[1:]]


def test_common_subexpressions_and_dead_nodes_go():
    assert operations(lambda x: (x / 3, (x * 2) - (x * 2))[1]) == ["Constant", "multiply", "subtract"]


def test_zeros_of_either_sign_are_different_constants():
    assert operations(lambda x: 1 / (x * 0.0) - 1 / (x * -0.0)).count("multiply") == 2


def test_equal_constants_stay_apart():
    assert operations(lambda x: x * 2 + 2) == operations(lambda x: x * 2 + 3)


def test_unused_inputs_stay():
    graph = trace(lambda x, y: -y, sample(2), sample(3)).graph
    assert [node.shape for node in graph.inputs] == [(2,), (3,)]


@pytest.mark.parametrize(
    "fn",
    cases("""
        -x.T.T
        -x.reshape(-1).reshape(2, 12).reshape(4, 6)
        -x[:, :].astype("f4")
        -x[::-1][::-1]
        -x[None][0]
        -np.broadcast_to(x, (4, 6))
        -np.concatenate([x[:0], x])
    """),
)
def test_views_that_change_nothing_go(fn):
    assert operations(fn) == ["negative"]


def test_views_of_one_kind_merge():
    assert operations(lambda x: -x[1:, ::2][::-2, 1:]) == ["Slice", "negative"]
    cube = operations(lambda x: -x.reshape(2, 2, 6).transpose(1, 0, 2).transpose(0, 2, 1))
    assert cube == ["Reshape", "Transpose", "negative"]


def test_a_cast_of_a_constant_is_folded_with_its_rounding():
    def fn(x):
        return x + np.array(0.1, "f2")

    assert operations(fn) == ["Constant", "add"]
    assert trace(fn, sample(2)).graph.nodes[1].op == Constant.of(np.float16(0.1), np.dtype("f4"))


def test_outputs_that_become_equal_are_copied():
    assert operations(lambda x: (-x, -x, x.copy())) == ["negative", "Cast", "Cast"]
