"""Arrays that lie across a kernel's vectors. Squares of them are turned in registers, not gathered."""

from __future__ import annotations

from collections.abc import Sequence

from plait.auto.anchors import KERNEL_COST, SMALL, guess
from plait.auto.groups import ENOUGH_TASKS, SHORT, Group, Run, vector_run, volume
from plait.cpu.target import PAGE
from plait.graph.ir import Input, Node
from plait.schedule.schedule import Scheduler, Stage

SIDE = 16  # of a square

_MOST_BYTES = 4 << 20  # of the rows that are turned together


def lying_along(run: Run, group: Group, node: Node) -> list[Node | None]:
    """The large arrays that a member takes across its vectors, and that are contiguous along `run`."""
    vector = group.vector or vector_run(group.private[node])
    if vector is None or min(vector.length, run.length) <= SHORT:
        return []
    return [
        access.node
        for access in group.accesses[node]
        if access.weight >= group.largest.size
        and access.stride(vector.factors(node)[-1]) not in (0, 1, -1)
        and access.stride(run.factors(node)[-1]) == 1
    ]


def transposed_run(group: Group) -> Run | None:
    """The other side of the squares of a kernel without reductions."""
    if any(group.private.values()):
        return None
    return next(
        (run for node in group.members for run in group.shared if lying_along(run, group, node)), None
    )


def turned_loop(group: Group, node: Node) -> Run | None:
    """The other side of a member's squares, if that is a loop of its own."""
    if group.largest.size <= SMALL or SIDE * group.cost > KERNEL_COST:
        return None
    return next((run for run in group.private[node] if lying_along(run, group, node)), None)


def turned_rows_collide(group: Group) -> bool:
    """Whether one array's rows lie whole pages apart, so that a walk down them finds few cache sets."""
    return any(
        guess(step) * access.node.dtype.itemsize % PAGE == 0
        for node, member in group.members.items()
        for run in group.private[node]
        for access in member.accesses
        if access.node and (step := access.stride(run.factors(node)[-1]))
    )


def turned_inputs(group: Group) -> list[Node]:
    """The inputs whose columns a kernel takes as its rows. Some are copied at a time, for all its passes."""
    if (
        group.vector
        or group.folds
        or group.largest.size <= SMALL
        or volume(group.shared) < SIDE * ENOUGH_TASKS
    ):
        return []
    found = (array for node in group.members for array in lying_along(group.shared[-1], group, node))
    inputs = [node for node in dict.fromkeys(found) if node and isinstance(node.op, Input)]
    return inputs if SIDE * _row_bytes(group, inputs) <= _MOST_BYTES else []


def rows_to_turn(group: Group, inputs: Sequence[Node], room: int) -> int:
    """As many as there is `room` for, since each visit to a row of an input may miss the TLB."""
    most = min(room // _row_bytes(group, inputs), volume(group.shared) // (2 * ENOUGH_TASKS))
    return next((rows for rows in (4 * SIDE, 2 * SIDE) if rows <= most), SIDE)


def _row_bytes(group: Group, inputs: Sequence[Node]) -> int:
    return volume(group.private[group.largest.node]) * sum(node.dtype.itemsize for node in inputs)


def turn(s: Scheduler, cache: Stage, position: int, lanes: int) -> None:
    """Fill a cache for the rows of the loop at `position`, unless its consumers' loops forbid that."""
    with s.attempt():
        cache.compute_at(cache.consumers[0], position)  # this leaves the axes of a row, and then the rows
        for _ in cache.axes[position + 2 :]:
            cache.merge(position)
        cache.split(position, lanes).reorder([*range(position + 1), position + 2, position + 1])
        cache.split(-2, SIDE).parallelize(-2, "unroll").parallelize(-1, "vector")
        return
    cache.recompute()
