"""Writes the Chrome trace format, which Perfetto and chrome://tracing open."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True, slots=True)
class Span:
    """Something that took time in one lane. Spans of a lane must nest or be apart."""

    name: str
    lane: str
    start_us: float
    duration_us: float
    category: str = ""
    args: Mapping[str, object] = field(default_factory=dict)


def save_chrome_trace(path: str | os.PathLike[str], spans: Iterable[Span], process: str = "plait") -> None:
    """Each lane becomes a named thread, in the order of their first spans."""
    lanes: dict[str, int] = {}
    events: list[dict[str, object]] = [
        {
            "ph": "X",
            "name": span.name,
            "cat": span.category,
            "pid": 1,
            "tid": lanes.setdefault(span.lane, len(lanes) + 1),
            "ts": span.start_us,
            "dur": span.duration_us,
            "args": dict(span.args),
        }
        for span in spans
    ]
    names = [("process_name", 0, process), *[("thread_name", tid, lane) for lane, tid in lanes.items()]]
    events += [
        {"ph": "M", "name": kind, "pid": 1, "tid": tid, "ts": 0, "args": {"name": name}}
        for kind, tid, name in names
    ]
    Path(path).write_text(json.dumps({"traceEvents": events}, default=str), encoding="utf-8")
