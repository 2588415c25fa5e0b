"""Runs graphs with NumPy, one node at a time, so that the tracer can be tested without the compiler."""

import numpy as np
import scipy.special
from numpy._core.umath import clip

from plait.base.dtypes import HALVES
from plait.base.sizes import evaluate
from plait.graph import ir

_FUNCTIONS = {"where": np.where, "clip": clip}


def _value(node, args, sizes):
    shape = tuple(evaluate(extent, sizes) for extent in node.shape)
    match node.op:
        case ir.Constant():
            return np.asarray(node.op.bits, f"i{node.dtype.itemsize}").view(node.dtype)
        case ir.SizeValue(size):
            return np.int64(evaluate(size, sizes))
        case ir.Map("power"):  # the graph's power has no special exponents, and does not raise
            base, exponent = (np.array(arg).ravel() for arg in np.broadcast_arrays(*args))
            exponent = np.maximum(exponent, 0) if exponent.dtype.kind == "i" else exponent
            return np.power(base, exponent).reshape(shape)
        case ir.Map(name):
            return (_FUNCTIONS.get(name) or getattr(np, name, None) or getattr(scipy.special, name))(*args)
        case ir.Cast():
            return args[0].astype(node.dtype)
        case ir.Reduce("argmin" | "argmax" as name, axes):
            moved = np.moveaxis(args[0], axes, range(-len(axes), 0))
            count = np.prod([args[0].shape[axis] for axis in axes])
            return getattr(np, name)(moved.reshape(*moved.shape[: -len(axes)], count), -1).reshape(shape)
        case ir.Reduce(name, axes):
            options = {"dtype": node.dtype} if name in ("sum", "prod") else {}
            function = getattr(np, name)
            return getattr(function, "reduce", function)(
                args[0], axes, keepdims=len(shape) == args[0].ndim, **options
            )
        case ir.Contract():
            a, b = (x.astype("f4") if x.dtype in HALVES else x for x in args)
            return np.broadcast_to((a * b).sum(-1, a.dtype).astype(node.dtype), shape)
        case ir.Broadcast():
            return np.broadcast_to(args[0], shape)
        case ir.Reshape():
            return args[0].reshape(shape)
        case ir.Transpose(order):
            return args[0].transpose(order)
        case ir.Slice(starts, steps):
            picks = [
                evaluate(a, sizes) + np.arange(n) * b for a, b, n in zip(starts, steps, shape, strict=True)
            ]
            assert all((pick >= 0).all() for pick in picks)
            return args[0][np.ix_(*picks)]
        case ir.Scan(name, axis):
            return getattr(np, name).accumulate(args[0], axis, node.dtype)
        case ir.Gather(axes):
            grid, indices = np.indices(shape, sparse=True), iter(args[1:])
            key = [
                np.minimum(next(indices).astype("u8"), n - 1) if k is None else grid[k]
                for k, n in zip(axes, args[0].shape, strict=True)
            ]
            return np.broadcast_to(args[0][tuple(key)], shape)
        case ir.Call(ir.Scatter(_, axes, ufunc)):
            *indices, values, result = *args[:-1], args[-1].copy()
            rows = np.moveaxis(result, axes, range(len(axes)))
            for *at, value in zip(*indices, values, strict=True):
                if all(-n <= int(i) < n for i, n in zip(at, rows.shape, strict=False)):
                    old = rows[*at]
                    rows[*at] = (
                        np.asarray(getattr(np, ufunc)(old, value)).astype(old.dtype) if ufunc else value
                    )
            return result
        case ir.Concat(axis):
            assert all(arg.dtype == node.dtype for arg in args)
            return np.concatenate(args, axis)


def evaluator(graph, sizes):
    """What `runner` gives for the compiled graph. It checks every node's shape and dtype."""

    def run(*inputs):
        assert all(type(array) is np.ndarray for array in inputs)
        values = dict(zip(graph.inputs, inputs, strict=True))
        with np.errstate(all="ignore"):
            for node in graph.nodes:
                if node not in values:
                    values[node] = np.asarray(_value(node, [values[arg] for arg in node.args], sizes))
                assert values[node].shape == tuple(evaluate(extent, sizes) for extent in node.shape)
                assert values[node].dtype == node.dtype
        packed = [values[output.node].transpose(output.order).copy() for output in graph.outputs]
        return tuple(a.transpose(np.argsort(o.order)) for a, o in zip(packed, graph.outputs, strict=True))

    return run if graph.outputs else None
