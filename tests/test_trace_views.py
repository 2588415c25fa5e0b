import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from tracing import DTYPES, agree, cases, compiled, evaluated, layouts, sample, trace

VIEWS = cases("""
    x, x[...], x[()], x[:], x[None]
    x[1], x[-1, 2], x[1, 2, 3], x[1, 2, 3, ...], x[..., np.int8(1)]
    x[::-1, 1:, ::2], x[:, None, -2:, 5:], x[-9:9, 2:0:-1], x[..., 3:-9:-2]
    x.T, x.mT, x.transpose(1, 0, 2), x.transpose((2, -3, 1)), np.permute_dims(x, axes=(0, 2, 1))
    x.swapaxes(0, -1), np.moveaxis(x, 0, -1), np.rollaxis(x, 2), np.flip(x), np.flip(x, 1)
    x.reshape(6, 4), x.reshape(2, -1), np.reshape(x, -1), x.reshape((2, 3, 2, 1, 2)), x.reshape(4, 6)
    x.reshape(6, 4, order="F"), x.reshape(2, 12, order="A"), x.reshape(x.shape), x.reshape(-1, copy=True)
    x.reshape(6, 4, copy=False)
    x.ravel(), x.ravel("F"), x.ravel("A"), np.ravel(x, "K"), x.flatten(), x.flatten("F"), x.flatten("K")
    x.squeeze(), x[:1, :, :1].squeeze(), np.squeeze(x[:1, :1], 1), x[:1, :1, :1].squeeze()
    np.expand_dims(x, 1), np.expand_dims(x, (0, -1)), np.atleast_2d(x[0, 0]), np.atleast_1d(x)
    np.broadcast_to(x, (5, 2, 3, 4)), np.broadcast_to(x[:, :1], x.shape)[1], np.broadcast_to(x, x.shape)
    np.broadcast_arrays(x, x[0, :, :1])
    [*x, *x[0, 0]]
    [*np.split(x, 2, -1), *np.array_split(x, [1, 5], 1), *np.unstack(x, axis=1)]
    x[0, 0, 0].reshape(1), x[0, 0, 0].reshape(()), x[0, 0, 0][None], x[0, 0, 0][...], x[0, 0, 0].T
    np.concatenate([x, x]), np.concatenate((x, x[:, :0], x[:, 1:]), 1), np.concat([x, x.T], axis=None)
    np.concatenate(x), np.concatenate([x]), np.concatenate([x, np.ones((2, 3, 1), "i8")], -1)
    np.stack([x, x]), np.stack([x, -x], -1), np.stack([x[0, 0, 0], 2.0]), np.stack(x, 1, dtype="f8")
    np.hstack([x, x]), np.vstack([x[0, 0], x[1]])
    np.hstack([x[0, 0], 1]), np.column_stack([x[0, :, 0], x[1]])
    np.repeat(x, 2, 1), x.repeat(3), x.repeat(1, -1), x.repeat(0, 0), np.repeat(x[0, 0, 0], np.int8(2), -1)
""")


@pytest.mark.parametrize("fn", VIEWS)
def test_views_of_arguments_and_temporaries_in_every_layout(fn):
    for x in layouts():
        agree(fn, x)
        agree(lambda x: fn(x + 1), x)
        agree(lambda x: [-y for y in fn(x)], x)


@pytest.mark.parametrize("fn", VIEWS)
def test_compiled(fn):
    agree(lambda x: [-y for y in fn(x + 1)], np.asfortranarray(sample((2, 3, 4))), how=compiled)


@pytest.mark.parametrize(
    "fn",
    cases("""
        x[2]
        x[0, -4]
        x[0, 0, 0, 0]
        x[..., 0, ...]
        x[1.0]
        x["a"]
        x[::0]
        x[0.5:]
        x.reshape(5, -1)
        x.reshape(-1, -1)
        x.reshape(25)
        x.reshape(24.0)
        x.reshape(24, order="K")
        x[:0].reshape(0, -1)
        x.transpose(0, 1)
        x.transpose(0, 1, 1)
        x.swapaxes(0, 3)
        x[0, 0].mT
        x.squeeze(0)
        np.expand_dims(x, 5)
        np.broadcast_to(x, (3, 4))
        np.broadcast_to(x, (3, 3, 4))
        np.broadcast_arrays(x, x.T)
        np.concatenate([x, x.T])
        np.concatenate([x, x[0]])
        np.concatenate([x, x], 3)
        np.concatenate([x[0, 0, 0], x[0, 0, 0]])
        np.concatenate([x, x], dtype="i4")
        np.stack([x, x[0]])
        np.split(x, 2, 1)
        x.repeat(-1)
        x.repeat(2, 3)
        len(x[0, 0, 0])
        list(x[0, 0, 0, ...])
        bool(x)
        hash(x)
        x.no_such_thing
    """),
)
def test_mistakes_raise_what_numpy_raises(fn):
    assert not agree(fn, sample((2, 3, 4)), how=compiled)


def test_concatenate_promotes_and_orders_as_numpy_does():
    for a, b in itertools.product(DTYPES, repeat=2):
        agree(lambda x, y: np.concatenate([x, y]), sample(2, a), sample(0, b))
        agree(lambda x, y: np.concatenate([x, y, 1], axis=None), sample(2, a), sample(1, b))
    for x, y in itertools.product(layouts(), repeat=2):
        assert agree(lambda x, y: (np.concatenate([x, y[:1]]), np.stack([x, y], 1)), x, y)


@pytest.mark.parametrize("how", [evaluated, compiled])
def test_results_share_memory_only_where_numpys_do(how):
    def fn(x):
        y = x + 1
        return y, y, y.T, x + 1, y.copy(), x.copy(), x.copy(), (z := x * 2)[1:], z[:-1], (-x)[0]

    assert agree(fn, sample((3, 4)), how=how)


def test_only_the_returned_pieces_of_a_temporary_are_computed():
    def shapes(fn):
        assert agree(lambda x: fn(x + 1), sample((50, 40)))
        return [output.node.shape for output in trace(lambda x: fn(x + 1), sample((50, 40))).graph.outputs]

    assert shapes(lambda y: y.T[3]) == [(50,)]
    assert shapes(lambda y: (y[:, 0], y[:, -1])) == [(50,), (50,)]
    assert shapes(lambda y: np.broadcast_to(y[0], (1000, 40))) == [(40,)]
    assert shapes(lambda y: (y[0], y[:, 0])) == [(50, 40)]


def test_a_view_of_an_argument_needs_no_kernel():
    assert not trace(lambda x: x.T[1:, None].reshape(3, 3), sample((3, 4))).graph.outputs


@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.data())
def test_random_chains_of_views(data):
    x = data.draw(st.sampled_from(layouts((2, 4, 6))))
    steps, y = [], x
    for _ in range(data.draw(st.integers(1, 5))):
        key = data.draw(hnp.basic_indices(y.shape, allow_newaxis=True))
        axes = data.draw(st.permutations(range(y.ndim)))
        rows = data.draw(st.sampled_from([n for n in range(1, 9) if y.size % n == 0]))
        order = data.draw(st.sampled_from("CFA"))
        options = [
            lambda y, key=key: y[key],
            lambda y, axes=axes: y.transpose(axes),
            lambda y, rows=rows, order=order: y.reshape(rows, -1, order=order),
            lambda y, order=order: y.ravel(order),
            lambda y: np.broadcast_to(y, (2, *y.shape)),
            lambda y: y + 1,
        ]
        steps.append(data.draw(st.sampled_from(options)))
        y = steps[-1](y)
    returned = data.draw(st.lists(st.integers(0, len(steps)), min_size=1, max_size=3))

    def fn(x):
        values = list(itertools.accumulate(steps, lambda y, step: step(y), initial=x))
        return [values[i] for i in returned]

    assert agree(fn, x)
