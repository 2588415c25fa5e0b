"""What lowering must know of a kernel's values before it starts: which are used, by whom, and how."""

from __future__ import annotations

from collections import Counter, defaultdict

from plait.base.sizes import dot
from plait.graph.ir import Broadcast, Constant, Node, Reshape, SizeValue, Slice, Transpose
from plait.loops.ir import Array, Window
from plait.tiles import ir
from plait.tiles.ir import Region, Step, Values
from plait.tiles.ranges import Ranges

_MOST_VIEWS = 64  # of one another, before one is stored: each use follows the whole chain


class Facts:
    """A *free* value is never stored: each user evaluates it again, from the stored values below it.

    `users` has the steps that read a value and the regions that return it. A value without any is dead.
    """

    def __init__(self, body: Region) -> None:
        steps = list(ir.walk(body.steps))
        self.users: defaultdict[Node, list[Step | Region]] = defaultdict(list)
        for region in [inner for step in steps for inner in ir.regions(step)]:
            for value in region.results:
                self.users[value].append(region)
        for step in reversed(steps):
            if not isinstance(step, Node) or self.users[step]:
                for value in ir.operands(step):
                    self.users[value].append(step)

        self.free: dict[Node, Values] = {}
        self.ranges = Ranges()
        unstaged: set[Node] = set()
        depths: Counter[Node] = Counter()
        for step in steps:
            if isinstance(step, ir.Loop) and is_staged(step.body):
                unstaged |= _invariant_to_stages(step.body)
            elif isinstance(step, ir.Arange):
                self.ranges.note(step)
                self.free[step.result] = ()
            elif isinstance(step, Node) and (
                self.ranges.note(step)
                or isinstance(step.op, Constant | SizeValue)
                or (is_view(step) and depths[step.args[0]] < _MOST_VIEWS)
                or step in unstaged
            ):
                self.free[step] = self.sources(*step.args)
                depths[step] = 1 + max([depths[arg] for arg in step.args], default=0)

        writes = [step for step in steps if isinstance(step, ir.Store | ir.Scatter)]
        self.atomic = {step.array.buffer for step in writes if step.add}
        self.asynchronous = any(isinstance(step, ir.Issue | ir.Commit | ir.Wait) for step in steps)

    def sources(self, *values: Node) -> Values:
        """The stored values that evaluating these reads."""
        found = [source for value in values if self.users[value] for source in self.free.get(value, (value,))]
        return tuple(dict.fromkeys(found))

    def only_multiplied(self, value: Node) -> bool:
        """Whether it is used only as a factor of `dot`, transposed or not."""
        return all(
            self.only_multiplied(user)
            if isinstance(user, Node) and isinstance(user.op, Transpose)
            else isinstance(user, ir.Dot) and user.acc is not value
            for user in self.users[value]
        )

    def only_stored(self, value: Node, source: Array) -> bool:
        """Whether its one use is a plain store to another array than `source`."""
        match self.users[value]:
            case [ir.Store(array, _, stored, None, False)]:
                return stored is value and array.buffer is not source.buffer
        return False


def is_staged(body: Region) -> bool:
    return any(isinstance(step, ir.Stage) for step in body.steps)


def _invariant_to_stages(body: Region) -> set[Node]:
    """The pure steps outside any stage that need only the loop's index and outer values."""
    found = set(body.captures)
    for step in body.steps:
        if isinstance(step, ir.Arange):
            found.add(step.result)
        elif isinstance(step, Node) and found.issuperset(step.args):
            found.add(step)
    return found.difference(body.captures)


def is_zero(value: Node) -> bool:
    while isinstance(value.op, Broadcast):
        value = value.args[0]
    return value.op == Constant(0)


def is_view(node: Node) -> bool:
    """Whether its elements are its argument's at affine places, whatever the argument's strides."""
    if isinstance(node.op, Reshape):
        return [n for n in node.shape if n != 1] == [n for n in node.args[0].shape if n != 1]
    return isinstance(node.op, Broadcast | Transpose | Slice)


def view(node: Node, of: Window) -> Window:
    """Where a view lies, given where its argument does. Only a transposed window may cross an edge."""
    offset, pairs = of.offset, list(zip(of.shape, of.strides, strict=True))
    match node.op:
        case Transpose(order):
            return of.transposed(order)
        case Slice(starts, steps):
            offset += dot(starts, of.strides)
            strides = [stride * step for stride, step in zip(of.strides, steps, strict=True)]
        case Broadcast():
            strides = [0] * (len(node.shape) - len(pairs))
            strides += [0 if extent == 1 else stride for extent, stride in pairs]
        case _:
            long = iter([stride for extent, stride in pairs if extent != 1])
            strides = [0 if extent == 1 else next(long) for extent in node.shape]
    return Array(of.array.buffer, node.shape, tuple(strides), offset).whole
