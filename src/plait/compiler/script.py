"""A fusion and its schedule as the Python that makes them, to be pasted and edited."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence, Set
from itertools import groupby
from textwrap import fill
from typing import Any

from plait.base.dtypes import BF16, FLOATS, DType
from plait.base.sizes import Size, Symbol, as_atom, dense_strides, symbols
from plait.graph.indexing import computation
from plait.graph.ir import (
    Broadcast,
    Cast,
    Concat,
    Constant,
    Gather,
    Graph,
    Input,
    Map,
    Node,
    Reduce,
    Reshape,
    Scan,
    SizeValue,
    Slice,
    Transpose,
    free_symbols,
)
from plait.graph.ops import OPS, module_of
from plait.graph.printer import format_type, names
from plait.schedule.schedule import Named, Step


def format_script(fusion: Graph, steps: Sequence[Step]) -> str:
    body = [f"    {line}" for line in _definition(fusion)]
    return "\n".join(["with plait.Fusion() as f:", *body, "s = plait.Schedule(f)", *_calls(steps)])


def _definition(fusion: Graph) -> Iterator[str]:
    name = names(fusion)
    outputs = [output.node for output in fusion.outputs]
    # A number needs a name only where NumPy would otherwise compute with it at once.
    named = {
        arg
        for node in fusion.nodes
        if all(isinstance(a.op, Constant) for a in node.args)
        for arg in node.args
    }
    text = {
        node: _number(node.op.value(node.dtype), node.dtype)
        if isinstance(node.op, Constant) and node not in named and node not in outputs
        else name[node]
        for node in fusion.nodes
    }
    yield from _inputs(fusion, name)
    for key, same in groupby((node for node in fusion.nodes if node not in fusion.inputs), computation):
        first, *others = same
        if text[first] != name[first]:
            continue
        targets = name[first]
        if key is not first:
            results = {n.op.result: name[n] for n in (first, *others) if isinstance(n.op, Reduce)}
            targets = ", ".join(results.get(k, "_") for k in range(3))
        yield f"{targets} = {_expression(first, text)}" + f"  # {format_type(first)}" * bool(first.args)
    yield f"f.output({', '.join(name[node] for node in outputs)})"


def _inputs(fusion: Graph, name: Mapping[Node, str]) -> Iterator[str]:
    """The inputs and their run-time extents. One that no input gives by itself takes an input of its own."""
    known: set[Symbol] = set()

    def lengths(needed: Set[Symbol]) -> Iterator[str]:
        for symbol in sorted(needed - known, key=str):
            known.add(symbol)
            yield f'{symbol} = f.input((None,), "bool").shape[0]  # only its length is used'

    for node in fusion.inputs:
        assert isinstance(node.op, Input)
        yield from lengths(symbols(*[n for n in node.shape if not isinstance(as_atom(n), Symbol)]))
        atoms = enumerate(map(as_atom, node.shape))
        new = {k: atom for k, atom in atoms if isinstance(atom, Symbol) and atom not in known}
        shape = tuple(None if k in new else extent for k, extent in enumerate(node.shape))
        note = f"  # strides {node.op.strides}" * (node.op.strides != dense_strides(node.shape))
        yield f"{name[node]} = f.input({shape}, {_dtype(node.dtype)}){note}"
        for symbol, k in {symbol: k for k, symbol in new.items()}.items():
            known.add(symbol)
            yield f"{symbol} = {name[node]}.shape[{k}]"
    strides = symbols(*[s for node in fusion.inputs if isinstance(node.op, Input) for s in node.op.strides])
    shapes = symbols(*[extent for node in fusion.nodes for extent in node.shape])
    yield from lengths(set(free_symbols(fusion)) - (strides - shapes))


def _dtype(dtype: DType) -> str:
    return f'"{dtype.name}"'


def _number(value: bool | int | float, dtype: DType) -> str:
    short = str(dtype.type(value)) if dtype in FLOATS and dtype != BF16 else repr(value)
    literal = short if math.isfinite(value) else f'float("{"-" * (math.copysign(1, value) < 0)}{abs(value)}")'
    return f'np.dtype("bfloat16").type({literal})' if dtype == BF16 else f"np.{dtype.name}({literal})"


def _slice(start: Size, step: Size, count: Size, extent: Size) -> str:
    if count == 0:
        return ":0"
    stop = start + step * (count - 1) + (-1 if isinstance(step, int) and step < 0 else 1)
    if step == 1:
        return f"{start or ''}:{'' if stop == extent else stop}"
    return f"{start}:{'' if stop in (-1, extent) else stop}:{step}"


def _expression(node: Node, text: Mapping[Node, str]) -> str:
    args = [text[arg] for arg in node.args]
    match node.op:
        case Input():
            return text[node]
        case Constant() as constant:
            return f"f.constant({_number(constant.value(node.dtype), node.dtype)})"
        case SizeValue(size):
            return f"f.constant({size})"
        case Map(name):
            return f"{module_of(name).replace('numpy', 'np')}.{name}({', '.join(args)})"
        case Cast():
            return f"{args[0]}.astype({_dtype(node.dtype)})"
        case Reduce(name, axes):
            rank = len(node.args[0].shape)
            axis = axes[0] if len(axes) == 1 else None if len(axes) == rank else axes
            options = ", keepdims=True" * (len(node.shape) == rank)
            options += f", dtype={_dtype(node.dtype)}" * (name in ("sum", "prod") and node.dtype.kind != "f")
            name += ".reduce" * (name in OPS)
            return f"{'plait' if name == 'welford' else 'np'}.{name}({args[0]}, axis={axis}{options})"
        case Broadcast():
            return f"np.broadcast_to({args[0]}, {node.shape})"
        case Reshape():
            return f"{args[0]}.reshape({node.shape})"
        case Transpose(order):
            return f"{args[0]}.transpose({order})"
        case Slice(starts, steps):
            return f"{args[0]}[{', '.join(map(_slice, starts, steps, node.shape, node.args[0].shape))}]"
        case Concat(axis):
            return f"np.concatenate([{', '.join(args)}], axis={axis})"
        case Scan(name, axis):
            return f"np.{name}.accumulate({args[0]}, axis={axis}, dtype={_dtype(node.dtype)})"
        case Gather(axes):
            indices, rank = iter(args[1:]), len(node.shape)
            parts = [
                next(indices)
                if k is None
                else f"np.arange({n})" + f"[:{', None' * (rank - 1 - k)}]" * (k < rank - 1)
                for k, n in zip(axes, node.args[0].shape, strict=True)
            ]
            return f"{args[0]}[{', '.join(parts)}]"
    raise AssertionError("products and calls are not scheduled")


def _calls(steps: Sequence[Step]) -> Iterator[str]:
    """Those on one stage are chained."""
    made = {step.result for step in steps}

    def stage(name: str | None) -> str:
        return "s" if name is None else name if name in made else f"s[{name}]"

    def argument(arg: Any) -> str:
        if isinstance(arg, Named):
            return stage(arg.name)
        return f"[{', '.join(map(argument, arg))}]" if isinstance(arg, tuple) else repr(arg).replace("'", '"')

    def call(step: Step) -> str:
        args = [argument(arg) for arg in step.args]
        if step.args and isinstance(step.args[-1], bool):
            args[-1] = f"{'inner' if step.method == 'split' else 'best_effort'}={args[-1]}"
        return f".{step.method}({', '.join(args)})"

    def chain(step: Step) -> object:
        if step.method == "recompute":
            return step.method
        return id(step) if step.result or not step.stage else (step.stage,)

    for key, chained in groupby(steps, chain):
        first, *rest = chained
        if key == "recompute" and rest:
            values = ", ".join(step.stage or "" for step in (first, *rest))
            yield fill(f"for v in ({values}):", 100, subsequent_indent=" " * 10) + "\n    s[v].recompute()"
        else:
            calls = "".join(map(call, (first, *rest)))
            yield f"{first.result} = " * bool(first.result) + stage(first.stage) + calls
