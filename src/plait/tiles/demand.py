"""How much of each product is ever used. A tile at a ragged edge then costs only what it stores.

Zeros beyond a factor's edge would not do: their products with an infinity are NaN, which a kernel may see.
"""

from __future__ import annotations

from plait.base.sizes import Shape, Size, maximum, minimum, symbols
from plait.graph.ir import Broadcast, Cast, Map, Node, Reduce, Reshape, Transpose
from plait.tiles import ir
from plait.tiles.values import is_view


def used_extents(body: ir.Region) -> dict[Node, Shape]:
    """For each value that is used, a bound along each axis on the elements that matter."""
    demand = _Demand()
    if any(isinstance(step, ir.Dot) for step in ir.walk(body.steps)):
        demand.region(body)
    return demand.needs


class _Demand:
    """Walks backwards. Needs only ever grow, so a loop's body can be walked again."""

    def __init__(self) -> None:
        self.needs: dict[Node, Shape] = {}

    def want(self, value: Node, extents: Shape | None) -> None:
        if extents is not None:
            self.needs[value] = tuple(map(maximum, self.needs.get(value, extents), extents))

    def region(self, region: ir.Region) -> None:
        for step in reversed(list(ir.flatten(region.steps))):
            self.step(step)

    def step(self, step: ir.Step) -> None:
        whole = list(ir.operands(step))
        match step:
            case Node():
                if step in self.needs:
                    for arg in step.args:
                        self.want(arg, _through(step, arg, self.needs[step]))
                return
            case ir.Dot(result, a, b, acc):
                if result in self.needs:
                    rows, columns = self.needs[result]
                    self.want(a, (rows, a.shape[1]))
                    self.want(b, (b.shape[0], columns))
                    if acc is not None:
                        self.want(acc, (rows, columns))
                return
            case ir.Store(array, starts, value):
                whole.remove(value)
                axes = zip(value.shape[::-1], starts[::-1], array.shape[::-1], strict=False)
                self.want(value, tuple(_within(*axis) for axis in axes)[::-1])
            case ir.Loop():
                whole = [step.trips]
                self.loop(step)
            case ir.Cond(results):
                for branch in ir.regions(step):
                    for result, value in zip(results, branch.results, strict=True):
                        self.want(value, self.needs.get(result))
                    self.region(branch)
            case _:
                for inner in ir.regions(step):
                    for value in inner.results:
                        self.want(value, value.shape)
                    self.region(inner)
        for value in whole:
            self.want(value, value.shape)

    def loop(self, loop: ir.Loop) -> None:
        body = loop.body
        for result, param in zip(loop.results, body.params, strict=True):
            self.want(param, self.needs.get(result, param.shape))
        while True:
            assumed = {param: self.needs[param] for param in body.params}
            for value, param in zip(body.results, body.params, strict=True):
                self.want(value, assumed[param])
            self.region(body)
            wrong = [param for param in body.params if self.needs[param] != assumed[param]]
            for param in wrong:
                axes = zip(assumed[param], self.needs[param], param.shape, strict=True)
                self.needs[param] = tuple(old if old == new else full for old, new, full in axes)
            if not wrong:
                break
        for init, param in zip(loop.inits, body.params, strict=True):
            self.want(init, self.needs[param])
        for value in self.needs.keys() & set(body.captures):
            axes_of = zip(self.needs[value], value.shape, strict=True)
            self.needs[value] = tuple(full if loop.var in symbols(need) else need for need, full in axes_of)


def _within(extent: Size, start: Node, limit: Size) -> Size:
    return extent if (first := ir.as_size(start)) is None else minimum(extent, limit - first)


def _through(node: Node, arg: Node, need: Shape) -> Shape:
    match node.op:
        case Map() | Cast() | Broadcast():
            aligned = need[len(need) - len(arg.shape) :]
            return tuple(1 if extent == 1 else n for extent, n in zip(arg.shape, aligned, strict=True))
        case Transpose(order):
            return tuple(need[order.index(axis)] for axis in range(len(order)))
        case Reshape() if is_view(node):
            long = iter([n for extent, n in zip(node.shape, need, strict=True) if extent != 1])
            return tuple(1 if extent == 1 else next(long) for extent in arg.shape)
        case Reduce(_, axes):
            keeps = len(node.shape) == len(arg.shape)
            kept = iter([n for axis, n in enumerate(need) if not keeps or axis not in axes])
            return tuple(extent if axis in axes else next(kept) for axis, extent in enumerate(arg.shape))
    return arg.shape
