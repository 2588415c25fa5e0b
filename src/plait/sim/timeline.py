"""`Timeline`: what a simulation did, step by step."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from plait.base.chrome import Span, save_chrome_trace
from plait.sim.picture import draw
from plait.sim.queues import Event
from plait.sim.spans import place


class Timeline:
    """`result` is what the call returned, and `events` are its steps in program order.

    Its time is logical: every operation lasts until the wait that covers it, and nothing is measured.
    """

    def __init__(self, name: str, result: Any, launches: Sequence[Sequence[Event]]) -> None:
        self.result = result
        self.events: list[Event] = [event for events in launches for event in events]
        self._name, self._launches = name, launches

    def __repr__(self) -> str:
        return f"<Timeline of {self._name}: {len(self.events)} events>"

    def _repr_svg_(self) -> str:
        return draw(place(self._launches), self._name)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a picture to a `.svg` file, or a Chrome trace, which Perfetto opens, to a `.json` file."""
        match Path(path).suffix.lower():
            case ".svg":
                Path(path).write_text(self._repr_svg_(), encoding="utf-8")
            case ".json":
                save_chrome_trace(path, self._trace(), self._name)
            case _:
                raise ValueError(f"a timeline is saved as .svg or .json, but the path is {os.fspath(path)!r}")

    def _trace(self) -> Iterator[Span]:
        spans = place(self._launches)
        for step in spans.steps:
            event = step.event
            lane = "main" if event.engine is None else f"queue {event.engine}: waits"
            facts = {name: getattr(event, name) for name in ("queue", "in_flight", "group")}
            facts |= {"program": event.program or None, "line": event.line and event.line.quote()}
            known = {name: value for name, value in facts.items() if value is not None}
            yield Span(step.label, lane, step.start, step.end - step.start, event.kind, known)
        # Groups overlap without nesting, which one thread of a trace cannot show.
        for group in sorted(spans.groups, key=lambda group: (group.queue, group.row)):
            lane = f"queue {group.queue}" + f" ({group.row + 1})" * bool(group.row)
            yield Span(group.label, lane, group.start, (group.end or 0) - group.start, "group")
