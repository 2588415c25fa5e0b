"""Writes a kernel as CUDA C++. Loops stay loops, and the C++ compiler is asked to unroll them."""

from __future__ import annotations

from collections.abc import Iterator

from plait.base.dtypes import SHORT_NAMES
from plait.base.sizes import Size, Symbol, symbols
from plait.cuda.ir import DeviceKernel, block_symbol, fits_registers, thread_symbol
from plait.cuda.memory import Memory
from plait.cuda.module import ENTRY, Fact, Module
from plait.cuda.target import MOST_THREADS
from plait.cuda.text import bare
from plait.loops.expr import Buffer, Expr, Index, Load, subexpressions
from plait.loops.ir import (
    Allocate,
    AtomicAdd,
    Barrier,
    Bind,
    Block,
    Commit,
    For,
    If,
    Issue,
    Let,
    Statement,
    Store,
    Wait,
    While,
    expressions,
    walk,
)

_MOST_COPIES = 1024  # of a statement, by nested unrolling
_FEW_COPIES = 4


def emit(kernel: DeviceKernel) -> Module:
    writer = _Writer(kernel)
    writer.body()
    facts = dict(writer.facts())
    reach = [size for size in writer.indices.reach if not isinstance(size, int)]
    wide = any(isinstance(size, int) and size >= 2**31 for size in writer.indices.reach)
    kind = "i64" if wide else "Either<PLAIT_FACT(0), int, i64>::type" if reach else "int"
    head = ['#include "plait.cuh"', "", f"typedef {kind} index_t;"]
    head += [writer.constant(name, fact) for name, fact in facts.items()]
    parts = ["\n".join(head), *writer.library.definitions.values(), writer.function()]
    launch = kernel.blocks, kernel.threads, kernel.shared_bytes, kernel.workspace_bytes, kernel.cooperative
    source = "\n\n".join(parts) + "\n"
    return Module(source, len(kernel.buffers), kernel.sizes, *launch, tuple(facts.values()), tuple(reach))


def _register_indices(block: Block) -> Iterator[Symbol]:
    """The symbols that must be constants for the local buffers to lie in registers."""
    for statement in walk(block):
        found: list[tuple[Buffer, Expr]] = [
            (e.buffer, e.args[0]) for e in subexpressions(*expressions(statement)) if isinstance(e, Load)
        ]
        found += [(statement.buffer, statement.index)] if isinstance(statement, Store) else []
        for buffer, at in found:
            if fits_registers(buffer) and isinstance(at, Index):
                yield from symbols(at.base)


class _Writer(Memory):
    def __init__(self, kernel: DeviceKernel) -> None:
        super().__init__(kernel)
        self.copies = 1
        self.issued = False
        self.loop_names: set[str] = set()  # these end with their loop, and can serve again

    def constant(self, name: str, fact: Fact) -> str:
        needs = [f"{size} % {number} == 0" for size, number in fact.multiples]
        note = ", ".join([f"to {fact.alignment} bytes", *needs])
        note = "".join(char for char in note if char.isascii() and char.isprintable() and char != "\\")
        return f"constexpr bool {name} = PLAIT_FACT({fact.bit.bit_length() - 1});  // {note}"

    def body(self) -> None:
        kernel, indices = self.kernel, self.indices
        for buffer in kernel.buffers:
            self.name(buffer)
        for symbol, source in (
            (block_symbol(kernel.blocks), "blockIdx"),
            (thread_symbol(kernel.threads), "threadIdx"),
        ):
            self.text.say(f"const {indices.declare(symbol, symbol.limit)} = {source}.x;")
        for buffer, offset in kernel.offsets.items():
            kind, base = (
                SHORT_NAMES[buffer.dtype],
                "shared_memory()" if buffer.memory == "shared" else "workspace",
            )
            start = base if offset == 0 else f"{base} + {indices.text(offset)}"
            self.text.say(f"{kind}* const {self.name(buffer)} = reinterpret_cast<{kind}*>({start});")
        self.block(kernel.body)

    def function(self) -> str:
        kernel = self.kernel
        kinds = {"input": "const {}* __restrict__", "output": "{}*"}
        params = [f"{kinds[b.memory].format(SHORT_NAMES[b.dtype])} {self.name(b)}" for b in kernel.buffers]
        given = {symbol: self.integer(symbol.size) for symbol in kernel.sizes}
        params += [*[f"i64 {name}" for name in given.values()], "u8* workspace"]
        used = [symbol for symbol in given if symbol in self.indices.used]
        sizes = [f"    const index_t {self.indices.name(symbol)} = {given[symbol]};" for symbol in used]
        threads = (
            min(max(kernel.threads, 1), MOST_THREADS) if isinstance(kernel.threads, int) else MOST_THREADS
        )
        bounds = f"__launch_bounds__({threads}, {kernel.blocks_per_processor})"
        head = f'extern "C" __global__ void {bounds} {ENTRY}(\n    ' + ",\n    ".join(params) + ") {"
        return "\n".join([head, *sizes, *self.text.lines, "}"])

    def block(self, block: Block) -> None:
        for statement in block:
            self.statement(statement)

    def statement(self, statement: Statement) -> None:
        text = self.text
        text.cite(statement.line)
        self.begin(*expressions(statement))
        match statement:
            case For():
                self.loop(statement)
            case While(condition, body):
                with text.braces("while (true)"):
                    text.say(f"if (!{self.value(condition).lane(0)}) break;")
                    self.block(body)
            case If(condition, body, otherwise):
                with text.braces(f"if ({bare(self.value(condition).lane(0))})"):
                    self.block(body)
                if otherwise:
                    with text.braces("else"):
                        self.block(otherwise)
            case Allocate(buffers, body):
                self.allocate([buffer for buffer in buffers if buffer.memory == "local"], body)
            case Let(var, value):
                self.variables[var] = self.named(self.value(value), var.dtype, var.name)
            case Bind(symbol, Index(base=size)):
                spelled = bare(self.indices.text(size))
                self.rename(symbol)
                text.say(f"const {self.indices.declare(symbol, size, size)} = {spelled};")
            case Bind(symbol, value):
                spelled = bare(self.value(value).lane(0))
                self.rename(symbol)
                text.say(f"const {self.indices.declare(symbol, None)} = {spelled};")
            case Store():
                if not (self.issued and self.copy(statement)):
                    self.store(statement)
            case AtomicAdd(buffer, at, value):
                text.say(f"add_atomically({self.pointer(buffer, at)}, {bare(self.value(value).lane(0))});")
            case Barrier(grid):
                text.say("grid_barrier(workspace);" if grid else "barrier();")
            case Issue(_, body):
                self.issued = True
                self.block(body)
                self.issued = False
            case Commit():
                text.say("commit_group();")
            case Wait(_, in_flight):
                text.say(f"wait_group<{in_flight}>();")
            case _:
                raise AssertionError(f"{type(statement).__name__} was not lowered")

    def rename(self, thing: Symbol | Buffer) -> None:
        """What is declared again gets a new name, so that an `Allocate` needs no braces."""
        self.names.given.pop(thing, None)

    def allocate(self, buffers: list[Buffer], body: Block) -> None:
        for buffer in buffers:
            assert isinstance(buffer.size, int)
            self.rename(buffer)
            start = " = {}" * fits_registers(buffer)  # slots beyond a tile's edge are computed with, too
            self.text.say(
                f"Local<{SHORT_NAMES[buffer.dtype]}, {max(buffer.size, 1)}> {self.name(buffer)}{start};"
            )
        self.block(body)

    def loop(self, loop: For) -> None:
        var, limit = loop.var, loop.var.limit
        stop: Size = loop.stop
        unrolls = loop.kind == "unroll" or var in _register_indices(loop.body)
        trips = stop if isinstance(stop, int) else limit
        copies = self.copies
        if unrolls and isinstance(trips, int) and copies * trips <= _MOST_COPIES:
            self.copies, stop = copies * max(trips, 1), trips
            self.text.say("#pragma unroll")
        elif copies > _FEW_COPIES:  # NVRTC judges a loop before it has copied it, and could take minutes
            self.text.say("#pragma unroll 1")
        end = self.indices.text(stop)
        if self.names.given.get(var) not in self.loop_names:
            self.rename(var)
        head = self.indices.declare(var, stop)
        name = self.indices.name(var)
        self.loop_names.add(name)
        with self.text.braces(f"for ({head} = 0; {name} < {end}; ++{name})"):
            if stop != loop.stop:  # a constant trip count keeps the indices of registers constant
                self.text.say(f"if ({name} >= {self.indices.text(loop.stop)}) continue;")
            self.block(loop.body)
        self.copies = copies
