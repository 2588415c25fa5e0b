"""A kernel's statements as LLVM text. The module exports, with the C calling convention:

    i64  workspace_bytes(const i64 *sizes, i64 workers)
    void kernel(void **buffers, const i64 *sizes, u8 *workspace, Team *team)

    struct Team { void (*run)(Team *, Task, void *context, i64 count, i64 cost); i64 workers; }
    typedef void (*Task)(void *context, i64 begin, i64 end, i64 worker)

The workspace is aligned to 64 bytes. Each outermost block loop becomes a task, and a call of `run`
with its number of iterations and an estimate of the instructions in one.
"""

from __future__ import annotations

from collections.abc import Callable

from plait.base.dtypes import U8
from plait.base.sizes import Size, Symbol, bounds, maximum, product, substitute, symbols
from plait.cpu.atomics import atomic_add
from plait.cpu.builder import BYTES, Builder, Module, Value, integer
from plait.cpu.expressions import Evaluator, Name
from plait.cpu.prefetch import prefetch_runs
from plait.cpu.storage import Storage, is_block_loop, plan_storage
from plait.cpu.target import Target
from plait.cpu.unchanged import changed_lanes
from plait.loops.expr import Buffer
from plait.loops.ir import (
    Allocate,
    AtomicAdd,
    Bind,
    Block,
    For,
    If,
    Kernel,
    Let,
    Prefetch,
    Redirect,
    Statement,
    Store,
    While,
    walk,
    written,
)

EXPORTS = ("kernel", "workspace_bytes")

_WORKSPACE = Buffer("workspace", U8, "global")
_WORKER = Symbol("<worker>")
_CONTEXT_SLOT = 8
_UNKNOWN_TRIPS = 64


def emit(kernel: Kernel, target: Target) -> str:
    kernel = prefetch_runs(kernel)
    module, storage = Module(target), plan_storage(kernel.body)
    for guest, host in storage.hosts.items():
        module.share_memory(guest, host)

    b = Builder(module)
    _Statements(b, _arguments(b, kernel), storage, in_task=False).block(kernel.body)
    _drain(b, kernel.body)
    b.finish("void @kernel(ptr %buffers, ptr %sizes, ptr %workspace, ptr %team)")

    b = Builder(module)
    size = Evaluator(b, _arguments(b, kernel)).indices.size
    private = b.binary("mul", size(storage.worker_bytes), Value("i64", 1, "%workers"))
    b.finish(
        "i64 @workspace_bytes(ptr %sizes, i64 %workers)", b.binary("add", size(storage.shared_bytes), private)
    )
    return module.text()


def _drain(b: Builder, block: Block) -> None:
    """Streaming stores are not ordered with the stores that tell other threads that the work is done."""
    if any(isinstance(statement, Store) and statement.buffer.streamed for statement in walk(block)):
        b.effect(b.declared("void", "x86.sse.sfence") if b.target.is_x86 else "fence seq_cst")


def _arguments(b: Builder, kernel: Kernel) -> Callable[[Name], Value]:
    places: dict[Name, tuple[str, str, int]] = {}
    places.update({buffer: ("ptr", "%buffers", i) for i, buffer in enumerate(kernel.buffers)})
    places.update({symbol: ("i64", "%sizes", i) for i, symbol in enumerate(kernel.sizes)})

    def find(name: Name) -> Value:
        if name is _WORKSPACE:
            return Value("ptr", 1, "%workspace")
        if name not in places:
            raise KeyError(f"the kernel uses {name.name}, which nothing binds")
        element, array, position = places[name]
        pointer = b.at_start("ptr", 1, f"getelementptr {element}, ptr {array}, i64 {position}")
        return b.at_start(element, 1, f"load {element}, {pointer}")

    return find


class _Statements:
    """Writes the statements of one function. Each method returns an estimate of the instructions run."""

    def __init__(
        self, b: Builder, outer: Callable[[Name], Value], storage: Storage, *, in_task: bool
    ) -> None:
        self.b, self.storage, self.in_task = b, storage, in_task
        self.values = Evaluator(b, outer)
        self.size = self.values.indices.size

    def block(self, block: Block) -> Size:
        with self.values.scope():
            cost: Size = sum([self.statement(statement) for statement in block])
        return substitute(cost, {s.symbol: _guess(s.symbol) for s in block if isinstance(s, Bind)})

    def statement(self, statement: Statement) -> Size:
        before = self.b.work
        match statement:
            case Let(var, value):
                self.values.bind(var, self.values.value(value))
            case Store():
                self.store(statement)
            case Bind(symbol, value):
                self.values.bind(symbol, self.values.value(value))
            case Redirect(buffer, condition, source, offset, otherwise):
                self.values.redirect(buffer, condition, source, offset, otherwise)
            case AtomicAdd(buffer, index, value):
                atomic_add(self.b, self.values.address(buffer, index), self.values.value(value), buffer.dtype)
                self.values.overwrite(buffer)
            case Prefetch(buffer, index, write, level):
                hints = [integer(hint, "i32") for hint in (int(write), 4 - level, 1)]
                self.b.effect(
                    self.b.declared("void", "prefetch.p0", self.values.address(buffer, index), *hints)
                )
            case Allocate(buffers, body):
                with self.values.scope():
                    for buffer in buffers:
                        self.values.overwrite(buffer)
                        self.values.bind(buffer, self.allocate(buffer))
                    return self.block(body)
            case While(condition, body):
                self.forget_writes(body)
                with self.b.repeat() as go_on_if, self.values.scope():
                    go_on_if(self.values.value(condition))
                    return self.block(body) * _UNKNOWN_TRIPS
            case If(condition, body, otherwise):
                costs: list[Size] = []
                self.b.branch(
                    self.values.value(condition),
                    lambda: costs.append(self.block(body)),
                    lambda: costs.append(self.block(otherwise)),
                )
                return maximum(*costs)
            case For():
                self.forget_writes(statement.body)
                parallel = is_block_loop(statement) and not self.in_task
                return self.launch(statement) if parallel else self.serial(statement)
            case _:
                raise TypeError(f"no code for {type(statement).__name__}")
        return self.b.work - before

    def store(self, store: Store) -> None:
        def write() -> None:
            self.values.store(store.buffer, store.index, store.value, store.mask)

        if (changed := changed_lanes(store)) is None:
            return write()
        wanted = self.b.any(self.values.value(changed))
        with self.values.scope():
            self.b.branch(wanted, write)

    def forget_writes(self, body: Block) -> None:
        """What an earlier iteration stores makes stale what was read before the loop."""
        for inner in walk(body):
            for buffer in (inner.source, inner.otherwise) if isinstance(inner, Redirect) else written(inner):
                self.values.overwrite(buffer)

    def allocate(self, buffer: Buffer) -> Value:
        storage, key = self.storage, (buffer, self.in_task)
        if key in storage.stack:
            return self.b.slot(storage.stack[key], buffer)
        start = storage.shared_bytes + _WORKER.size * storage.worker_bytes if self.in_task else 0
        return self.b.offset(self.values.find(_WORKSPACE), "i8", self.size(start + storage.offsets[key]))

    def serial(self, loop: For) -> Size:
        with self.b.loop(integer(0), self.size(loop.stop)) as counter, self.values.scope():
            self.values.bind(loop.var, counter)
            cost = self.block(loop.body)
        return (substitute(cost, {loop.var: 0}) + 1) * maximum(loop.stop, 0)

    def launch(self, loop: For) -> Size:
        """Outlines a block loop. What its body uses from outside travels in a context on the stack."""
        nest = _collapsible(loop)
        b, task = self.b, Builder(self.b.module)
        context: list[tuple[Value, int]] = []
        context_bytes = 0

        def capture(name: Name) -> Value:
            nonlocal context_bytes
            if name == _WORKER:
                return Value("i64", 1, "%worker")
            x = self.values.find(name)
            if x.is_constant:
                return x
            context.append((x, context_bytes))
            pointer = task.at_start("ptr", 1, f"getelementptr i8, ptr %context, i64 {context_bytes}")
            context_bytes += -(-x.lanes * BYTES[x.element] // _CONTEXT_SLOT) * _CONTEXT_SLOT
            return task.at_start(x.element, x.lanes, f"load {x.type}, {pointer}, align {BYTES[x.element]}")

        cost = _Statements(task, capture, self.storage, in_task=True).iterations(nest)
        _drain(task, loop.body)
        header = "internal void {}(ptr %context, i64 %begin, i64 %end, i64 %worker)"
        name = b.module.once(task, "task", lambda name: task.finish(header.format(name)))

        slot = b.slot(context_bytes, "context")
        for x, offset in context:
            b.store(x, b.offset(slot, "i8", offset))
        count = self.size(product([maximum(each.stop, 0) for each in nest]))
        run = b.load("ptr", 1, Value("ptr", 1, "%team"))
        b.effect(f"call void {run.name}(ptr %team, ptr {name}, {slot}, {count}, {self.size(cost)})")
        return 0

    def iterations(self, nest: list[For]) -> Size:
        """A task's body: iterations `begin` to `end` of the nest, counted like the digits of an odometer."""
        b, first = self.b, Value("i64", 1, "%begin")
        stops = [self.size(loop.stop) for loop in nest]
        digits = [b.slot(8, ("digit", position)) for position in range(len(nest))]
        rest = first
        for digit, stop in zip(digits[:0:-1], stops[:0:-1], strict=True):
            radix = b.intrinsic("smax", stop, integer(1))
            b.store(b.binary("urem", rest, radix), digit)
            rest = b.binary("udiv", rest, radix)
        b.store(rest, digits[0])

        with b.loop(first, Value("i64", 1, "%end")) as counter:
            current = [b.load("i64", 1, digit) for digit in digits] if nest[1:] else [counter]
            for loop, value in zip(nest, current, strict=True):
                self.values.bind(loop.var, value)
            cost = self.block(nest[-1].body)
            carry = integer(1)
            for digit, value, stop in reversed(list(zip(digits, current, stops, strict=True))):
                following = b.binary("add", value, carry)
                wraps = b.binary("icmp eq", following, stop)
                b.store(b.select(wraps, integer(0), following), digit)
                carry = b.convert("zext", wraps, "i64")
        return substitute(cost, {loop.var: 0 for loop in nest}) + 1


def _guess(symbol: Symbol) -> int:
    """A value for the estimate of a cost, which is needed before the symbol is bound."""
    return int(min(bounds(symbol.size)[1], _UNKNOWN_TRIPS))


def _collapsible(loop: For) -> list[For]:
    """`loop`, and the block loops directly inside it whose extents do not depend on the outer ones."""
    nest = [loop]
    while len(body := nest[-1].body) == 1 and isinstance(inner := body[0], For) and is_block_loop(inner):
        if not symbols(inner.stop).isdisjoint([each.var for each in nest]):
            break
        nest.append(inner)
    return nest
