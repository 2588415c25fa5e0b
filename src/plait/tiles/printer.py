"""The tile IR as text. Two kernels that print alike compute alike, so caches are keyed on this text."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import fields

from plait.base.dtypes import SHORT_NAMES
from plait.base.sizes import Symbol
from plait.graph.ir import Constant, Node
from plait.graph.printer import format_type, op_name
from plait.loops.expr import Buffer
from plait.loops.ir import Array, Pipeline
from plait.tiles import ir

_UNSAID = ("result", "results", "steps", "line")


def format_tiles(kernel: ir.TileKernel) -> str:
    printer = _Printer()
    printer.lines.append("kernel:")
    for array in kernel.arrays:
        printer.say(1, f"{array.buffer.memory} {printer.declare(array)}")
    for role, each in (("size", kernel.sizes), ("program", kernel.ids)):
        for symbol in each:
            printer.say(1, f"{role} {_facts(symbol)}")
    printer.steps(kernel.body.steps, 1)
    return "\n".join(printer.lines)


def _facts(symbol: Symbol) -> str:
    return f"{symbol} in [{symbol.low}, {symbol.limit})"


class _Printer:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.names: dict[Node, str] = {}
        self.buffers: dict[Buffer, str] = {}

    def say(self, depth: int, text: str) -> None:
        self.lines.append("  " * depth + text)

    def declare(self, array: Array) -> str:
        name = array.buffer.name
        self.buffers[array.buffer] = f"{name}#{len(self.buffers)}" if name in self.buffers.values() else name
        shape = f"{SHORT_NAMES[array.buffer.dtype]}{list(array.shape)}"
        return f"{self.buffers[array.buffer]}: {shape} with strides {list(array.strides)}"

    def bind(self, values: Iterable[Node]) -> str:
        return ", ".join(
            f"{self.names.setdefault(v, f'v{len(self.names)}')}: {format_type(v)}" for v in values
        )

    def steps(self, steps: Iterable[ir.Step], depth: int) -> None:
        for step in steps:
            if isinstance(step, ir.Alloc):
                self.say(depth, f"alloc {self.declare(step.array)}")
                continue
            results = self.bind(ir.defines(step))
            call = self.node(step) if isinstance(step, Node) else self.call(step)
            self.say(depth, f"{results} = {call}" if results else call)
            if isinstance(step, ir.Stage):
                self.steps(step.steps, depth + 1)
            for region in ir.regions(step):
                self.say(
                    depth + 1, f"region({self.bind(region.params)}) captures {self.text(region.captures)}:"
                )
                self.steps(region.steps, depth + 2)
                self.say(depth + 2, f"yield {self.text(region.results)}")

    def node(self, node: Node) -> str:
        said = [*map(self.text, node.args)]
        said += [
            f"{field.name}={getattr(node.op, field.name)}"
            for field in fields(node.op)
            if field.name != "name"
        ]
        number = (
            isinstance(node.op, Constant)
            and isinstance(node.op.bits, int)
            and f"  # {node.op.value(node.dtype)}"
        )
        return f"{op_name(node)}({', '.join(said)}){number or ''}"

    def call(self, step: ir.Step) -> str:
        given = [(field.name, getattr(step, field.name)) for field in fields(step)]
        said = [
            f"{name}={self.text(value)}"
            for name, value in given
            if name not in _UNSAID and value is not None and not isinstance(value, ir.Region)
        ]
        return f"{type(step).__name__.lower()}({', '.join(said)})"

    def text(self, value: object) -> str:
        match value:
            case Node():
                return self.names.setdefault(value, f"v{len(self.names)}")
            case Array(buffer):
                return self.buffers[buffer]
            case Symbol():
                return _facts(value)
            case Pipeline(versions, async_stages):
                return f"({versions} stages, async {list(async_stages)})"
            case tuple():
                return f"[{', '.join(map(self.text, value))}]"
        return repr(value)
