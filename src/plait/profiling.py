"""`plait.profile`: where the time went, by thread."""

from __future__ import annotations

import bisect
import os
import threading
import time
from collections import defaultdict
from typing import Self

from plait.base import events
from plait.base.chrome import Span, save_chrome_trace
from plait.base.events import Event
from plait.driver import timing
from plait.runtime.observe import Observation

_HEADINGS = ("thread", "kind", "name", "calls", "total ms", "mean us", "max us")
_TEXT_COLUMNS = 3


class Profile:
    """What all threads finished while it was open. `plait.profile` makes it, and `str` gives its table."""

    def __init__(self, path: str | os.PathLike[str] | None, quiet: bool) -> None:
        self._path, self._quiet = path, quiet
        self._log: list[tuple[int, Event]] = []
        self._observation: Observation | None = None
        self._events: tuple[Event, ...] | None = None
        self._threads: dict[int | None, str] = {}
        self._start = self._dropped = 0

    def __enter__(self) -> Self:
        if self._start:
            raise RuntimeError("a profile records once: call plait.profile() for another")
        self._note_threads()
        self._observation, self._start = Observation(), time.monotonic_ns()
        events.logs[id(self)] = self._log
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        assert self._observation is not None
        del events.logs[id(self)]
        kernels, self._dropped = self._observation.end()
        self._note_threads()
        by_thread: dict[int, list[Event]] = defaultdict(list)
        for thread, event in tuple(self._log):
            by_thread[thread].append(event._replace(start_ns=max(event.start_ns, self._start)))
        found = [event for each in by_thread.values() for event in each]
        for name, thread, start, end in kernels:
            found.append(Event("kernel", name, self._thread_name(thread, by_thread[thread], end), start, end))
        found += [Event("kernel", *each) for each in timing.kernels_since(self._start, not events.logs)]
        self._events = tuple(sorted(found, key=lambda event: (event.start_ns, -event.end_ns)))
        self._observation = None
        self._log.clear()
        if not self._quiet:
            print(self)
        if self._path is not None:
            self.save(self._path)

    def _note_threads(self) -> None:
        self._threads |= {thread.ident: thread.name for thread in threading.enumerate()}

    def _thread_name(self, thread: int, its_events: list[Event], moment: int) -> str:
        """A new thread may get the identifier of one that has ended, so the next event on it tells best."""
        following = bisect.bisect_left(its_events, moment, key=lambda event: event.end_ns)
        if following < len(its_events):
            return its_events[following].thread
        return self._threads.get(thread) or (its_events[-1].thread if its_events else f"thread {thread:x}")

    @property
    def events(self) -> tuple[Event, ...]:
        """In the order of their starts. Each has a `kind`, `name`, `thread`, `start_ns` and `end_ns`."""
        if self._events is None:
            raise RuntimeError("a profile can be read only after its `with` block")
        return self._events

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a Chrome trace, which Perfetto and chrome://tracing open."""
        spans = [
            Span(name, thread, (start - self._start) / 1e3, (end - start) / 1e3, kind)
            for kind, name, thread, start, end in self.events
        ]
        save_chrome_trace(path, spans)

    def __str__(self) -> str:
        if self._events is None:
            return repr(self)
        groups: dict[str, dict[tuple[str, str], list[int]]] = defaultdict(lambda: defaultdict(list))
        for kind, name, thread, start, end in self._events:
            groups[thread][kind, name].append(end - start)
        rows: list[tuple[str, ...]] = [_HEADINGS]
        for thread, kinds in groups.items():
            for (kind, name), times in sorted(kinds.items(), key=lambda item: -sum(item[1])):
                total, mean, longest = sum(times) / 1e6, sum(times) / len(times) / 1e3, max(times) / 1e3
                rows.append(
                    (
                        thread,
                        kind,
                        name,
                        f"{len(times):,}",
                        f"{total:,.3f}",
                        f"{mean:,.1f}",
                        f"{longest:,.1f}",
                    )
                )
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [
            "  ".join(
                cell.ljust(width) if column < _TEXT_COLUMNS else cell.rjust(width)
                for column, (cell, width) in enumerate(zip(row, widths, strict=True))
            )
            for row in rows
        ]
        if self._dropped:
            lines.append(f"The first {self._dropped:,} kernel calls are left out.")
        return "\n".join(lines)


def profile(path: str | os.PathLike[str] | None = None, *, quiet: bool = False) -> Profile:
    """A context manager that records traces, compiles, launches, waits, kernels and library calls.

    It sees every thread. At its end it prints a table, unless `quiet`, and saves a Chrome trace at `path`, if
    that is given. It does not wait for streams: synchronise them inside the block. Kernels on a GPU are timed
    by CUDA events, which it waits for, and have their CUDA stream in place of a thread.
    """
    return Profile(path, quiet)
