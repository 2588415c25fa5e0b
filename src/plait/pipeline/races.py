"""The wording of every `RaceError`, so that the verifier, "sim" and "eager" report one fault alike."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, NamedTuple, TypeAlias

from plait.base.errors import RaceError
from plait.base.source import Line

Verb: TypeAlias = Literal["read", "written", "added to"]

_DOING: dict[Verb, str] = {"read": "reading", "written": "writing", "added to": "adding to"}


class Touch(NamedTuple):
    verb: Verb
    line: Line | None


class InFlight(NamedTuple):
    """An unfinished operation. `newer` counts the groups after its own, and is None if it has none yet."""

    queue: int
    newer: int | None


def element_name(name: str, offset: int, shape: Sequence[int], strides: Sequence[int]) -> str:
    """`ring[2, 5]`, from an offset in elements. Without axes to go by, the offset is the index."""
    index = [0] * len(shape)
    rest = offset - sum(step * (extent - 1) for extent, step in zip(shape, strides, strict=True) if step < 0)
    for axis in sorted(range(len(shape)), key=lambda axis: -abs(strides[axis])):
        if shape[axis] > 1 and strides[axis]:
            count, rest = divmod(rest, abs(strides[axis]))
            index[axis] = count if strides[axis] > 0 else shape[axis] - 1 - count
    return f"{name}[{offset if rest else ', '.join(map(str, index)) or '()'}]"


def _at(what: str, line: Line | None) -> str:
    return f"{what}:\n  {line.quote()}\n" if line else ""


def _enough(work: InFlight) -> str:
    wait = f"`async_wait({work.queue}, in_flight={work.newer or 0})`"
    return f"It is in no group yet: `async_commit({work.queue})` and {wait}" if work.newer is None else wait


def overlaps(element: str, now: Touch, earlier: Touch, work: InFlight, when: str = "") -> RaceError:
    """An access meets an operation that no wait has covered."""
    return RaceError(
        f"{element} is {now.verb} while an operation on queue {work.queue} may still be "
        f"{_DOING[earlier.verb]} it{when}",
        now.line,
        f"{_at('That operation', earlier.line)}{_enough(work)} before the access would have been enough.",
    )


def left_over(
    element: str | None, issued: Line | None, end: Line | None, work: InFlight, when: str = ""
) -> RaceError:
    state = "uncommitted" if work.newer is None else "unfinished"
    writing = f", and may still be writing {element}" if element else ""
    return RaceError(
        f"an operation on queue {work.queue} is {state} at the end of the program{writing}{when}",
        issued,
        f"{_at('The last wait on that queue', end)}{_enough(work)} at the end would have been enough.",
    )


def unwritten(element: str, read: Line | None, allocated: Line | None) -> RaceError:
    return RaceError(
        f"{element} is read before it is written",
        read,
        f"{_at('It is scratch, and starts undefined', allocated)}Store to it first, or mask the load.",
    )


def contended(element: str, now: Touch, program: str, earlier: Touch, other: str) -> RaceError:
    return RaceError(
        f"{element} is {now.verb} by program {program} and {earlier.verb} by program {other}, "
        "and programs have no order",
        now.line,
        f"{_at(f'Program {other}', earlier.line)}No wait orders two programs: give each its own elements, "
        "or let all of them use `atomic_add`.",
    )
