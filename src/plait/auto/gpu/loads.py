"""The arrays that a kernel loads element for element, which a stage of their own can load early or keep."""

from __future__ import annotations

from typing import NamedTuple

from plait.auto.groups import Group
from plait.auto.spaces import Access, Space
from plait.base.dag import postorder
from plait.base.sizes import dot, symbols
from plait.graph.indexing import Element, domain, operands
from plait.graph.ir import Cast, Input, Map, Node, View


class Load(NamedTuple):
    """An input or a view of one. It has the shape of `member`'s loops, in whose symbols `access` is."""

    node: Node
    member: Node
    access: Access


def whole_loads(group: Group) -> list[Load]:
    found: dict[Node, Load] = {}
    for member, space in group.members.items():
        shape = domain(member)

        def below(node: Node, member: Node = member) -> tuple[Node, ...]:
            pointwise = isinstance(node.op, Map | Cast) and node not in group.members
            through = pointwise or (node is member and not isinstance(node.op, View))
            return tuple(arg for arg in node.args if through and arg.shape == domain(member))

        for node in postorder([member], below) if space.size == group.largest.size else ():
            if node.shape == shape and node not in found and (access := _access(group, space, node)):
                found[node] = Load(node, member, access)
    return list(found.values())


def _access(group: Group, space: Space, node: Node) -> Access | None:
    point = [sum(f.symbol.size * f.step for f in space.factors if f.dim == k) for k in range(len(node.shape))]
    element = Element(node, tuple(point))
    while isinstance(element.node.op, View) and element.node not in group.members:
        (element,) = operands(element.node.op, element.node.args, element)
    if not isinstance(element.node.op, Input) or element.node in group.tables:
        return None
    address = dot(element.point, element.node.op.strides)
    return Access(element.node, address, 0) if symbols(address) >= {f.symbol for f in space.factors} else None


def levels_reading(group: Group, node: Node | None) -> set[int]:
    """The passes over the data that read an input or a member."""
    members = group.members.items()
    return {group.levels[m] for m, space in members if any(read.node is node for read in space.reads)}


def read_again(group: Group) -> tuple[list[Load], list[Node]]:
    """What is needed in more than one pass: loads, and members that are as large."""
    loads = [load for load in whole_loads(group) if len(levels_reading(group, load.access.node)) > 1]
    members = [
        node
        for node, space in group.members.items()
        if space.size == group.largest.size and node.shape == domain(node)
        if levels_reading(group, node) - {group.levels[node]}
    ]
    return loads, members
