"""A stream's queue and device thread, and what becomes of them at exit and after a fork.

Launches are numbered in the order of the queue, and `finished` counts up to those tickets. Every wait, for a
result, for room or for the whole stream, is a wait for one ticket. A ticket exists only once its launch is
queued, so a launch waits for earlier ones alone, and no cycle of waits can form.
"""

from __future__ import annotations

import atexit
import contextlib
import itertools
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from queue import SimpleQueue
from typing import Any, TypeAlias

from plait.base import events
from plait.base.errors import LaunchError
from plait.base.source import user_line
from plait.streams.failures import Failure

Job: TypeAlias = tuple[Any, ...]
"""Whatever `execute` needs."""

_SLICE_SECONDS = 0.05  # Ctrl-C does not end a wait on a lock if the signal reaches another thread.
_HANDOVER_SECONDS = 0.001
_MOST_MENTIONED = 16


class _Thread(threading.local):
    is_device = False


this_thread = _Thread()
_workers: set[Worker] = set()
_numbers = itertools.count(1)


def refuse_on_device(what: str) -> LaunchError:
    return LaunchError(
        f"a device thread cannot {what}: it could wait for itself",
        user_line(),
        "Pass each TensorAsync to the launch as an argument, and it arrives as a Tensor.",
    )


class Worker:
    """It knows nothing of its `Stream`, so a stream that nobody holds is freed, which ends the thread."""

    def __init__(self, device: str, capacity: int, execute: Callable[[Job], Failure | None]) -> None:
        self.name, self.capacity, self._execute = f"plait-{device}-{next(_numbers)}", capacity, execute
        self.queued = 0
        self.closed = self._abandoned = False
        self._reset()
        self._start()
        _workers.add(self)

    def _reset(self) -> None:
        # Reentrant, because a signal handler or a finaliser may launch in the middle of a launch.
        self._lock = threading.RLock()
        self._jobs: SimpleQueue[Job | None] = SimpleQueue()
        self._thread: threading.Thread | None = None
        self._limit = 0  # the capacity while the thread takes launches, so that one test covers all
        self._waiting: dict[int, list[Callable[[], object]]] = {}
        self._greeting: threading.Lock | None = None
        self.finished = self.queued
        self.unraised: dict[Failure, None] = {}

    def _start(self) -> None:
        _arrange_exit()
        thread = threading.Thread(target=self._serve, name=self.name, daemon=True)
        thread.start()
        self._thread, self._limit = thread, self.capacity

    def push(self, job: Job, hand_over: bool) -> int:
        """Queue a launch, as soon as there is room, and return its ticket.

        With `hand_over`, an idle thread gets the GIL at once, so the launch had better soon give it back.
        """
        while True:
            with self._lock:
                if (pending := self.queued - self.finished) < self._limit:
                    # Python runs signal handlers only after calls, so none falls between these two steps.
                    self.queued = ticket = self.queued + 1
                    self._jobs.put(job)
                    break
                self.require_open()
                if self._thread is None:
                    self._start()
                    continue
                oldest = self.queued - self.capacity + 1
            self.wait(oldest, what="room in the queue", unless=lambda: self.closed)
        if hand_over and not pending:
            self._hand_over()
        return ticket

    def _hand_over(self) -> None:
        """A busy caller would keep the GIL for 5 ms, and the thread needs it to begin."""
        greeting = threading.Lock()
        greeting.acquire()
        self._greeting = greeting
        greeting.acquire(timeout=_HANDOVER_SECONDS)

    def require_open(self) -> None:
        if self.closed:
            raise LaunchError(
                "the stream is closed", user_line(), "Its results stay valid. Open a new stream."
            )

    @contextlib.contextmanager
    def calling(self, ticket: int, callback: Callable[[], object]) -> Iterator[None]:
        """Call back, on any thread, if the launch finishes while this is open or has finished before."""
        try:
            with self._lock:
                self._waiting.setdefault(ticket, []).append(callback)
            if self.finished >= ticket:
                callback()
            yield
        finally:
            with self._lock:
                if callback in (callbacks := self._waiting.get(ticket, [])):
                    callbacks.remove(callback)
                if not callbacks:
                    self._waiting.pop(ticket, None)

    def wait(
        self,
        ticket: int,
        timeout: float | None = None,
        what: str = "a result",
        unless: Callable[[], bool] = bool,
    ) -> bool:
        """Whether the launch has finished in time."""
        if self.finished >= ticket:
            return True
        deadline = float("inf") if timeout is None else time.monotonic() + timeout
        # A lock, since `SimpleQueue.get` blocks for good if its timeout runs out just as it begins.
        bell = threading.Lock()
        bell.acquire()

        def ring() -> None:
            with contextlib.suppress(RuntimeError):  # both threads may ring
                bell.release()

        with events.span("wait", what), self.calling(ticket, ring):
            while self.finished < ticket and not unless() and (left := deadline - time.monotonic()) > 0:
                bell.acquire(timeout=min(left, _SLICE_SECONDS))
        return self.finished >= ticket

    def _serve(self) -> None:
        this_thread.is_device = True
        if self._run_jobs():
            self._thread = None
            if self._abandoned:
                self._retire()

    def _greet(self) -> None:
        if (greeting := self._greeting) is not None:
            self._greeting = None
            greeting.release()

    def _run_jobs(self) -> bool:
        """Until the stream ends. False if a launch has forked, and this is the child."""
        jobs, execute = self._jobs, self._execute
        while (job := jobs.get()) is not None:
            if self._greeting is not None:
                self._greet()
            failure = execute(job)
            del job  # the arguments go back to the pool before anybody hears that the launch is done
            if jobs is not self._jobs:
                return False
            if failure is not None:
                failure.release_locals()
                failure.enlist(self.unraised)
                del failure
            self.finished = ticket = self.finished + 1
            if ticket in self._waiting:  # without the lock, which a waiting signal handler may hold
                self._wake(ticket)
        return True

    def _wake(self, ticket: int) -> None:
        for callback in tuple(self._waiting.pop(ticket, ())):
            callback()

    def stop(self) -> None:
        """Take no more launches. The thread ends after those that are queued."""
        with self._lock:
            self.closed, self._limit = True, 0
            self._jobs.put(None)

    def close(self) -> None:
        self.stop()
        self.wait(self.queued, what="the stream")
        if (thread := self._thread) is not None:
            thread.join()

    def raise_unraised(self) -> None:
        """Raise the oldest exception that has not been raised. Its notes tell of the others."""
        for failure in tuple(self.unraised):
            if self.unraised.pop(failure, failure) is None:  # or another thread has taken it
                self.mention_unraised(failure.error)
                failure.throw()

    def mention_unraised(self, beside: BaseException) -> None:
        for failure in tuple(self.unraised)[:_MOST_MENTIONED]:
            failure.mention(beside)
            failure.mentioned = self.closed  # or else a later call may still raise it

    def abandon(self) -> None:
        """Called when the stream is freed: on any thread, and at any point of it."""
        self.closed = self._abandoned = True
        self._jobs.put(None)
        if self._thread is None:
            self._retire()

    def _retire(self) -> None:
        self._report()
        _workers.discard(self)

    def _report(self) -> None:
        """Print the exceptions that nobody is left to raise."""
        lost = [failure for failure in tuple(self.unraised) if not (failure.raised or failure.mentioned)]
        self.unraised.clear()
        lines = [
            f"Exception in a launch on {self.name} was never raised:\n{f}" for f in lost[:_MOST_MENTIONED]
        ]
        if len(lost) > _MOST_MENTIONED:
            lines.append(f"{len(lost) - _MOST_MENTIONED} more launches on {self.name} failed.\n")
        for failure in lost:
            failure.mentioned = True
        if lines and sys.stderr is not None:
            sys.stderr.write("".join(lines))


_exit_arranged = _interrupted = False


def _drain() -> None:
    global _interrupted
    if not _interrupted:
        _interrupted = True  # stays so after Ctrl-C, which should not be needed twice
        for worker in tuple(_workers):
            worker.wait(worker.queued)
        _interrupted = False


def _shut_down() -> None:
    for worker in tuple(_workers):
        worker.stop()
    try:
        _drain()
    finally:
        for worker in tuple(_workers):
            worker._report()


def _arrange_exit() -> None:
    """Drain before the exit handlers of what is already there, which the launches may need."""
    global _exit_arranged
    if not _exit_arranged:
        _exit_arranged = True
        atexit.register(_drain)
        if (processes := sys.modules.get("multiprocessing")) and processes.parent_process():
            from multiprocessing.util import Finalize  # its children end without running exit handlers

            Finalize(None, _shut_down, exitpriority=100)


def _in_child() -> None:
    """What was pending stays the parent's. A stream starts a new thread at its next launch."""
    global _exit_arranged
    this_thread.is_device = _exit_arranged = False
    for worker in tuple(_workers):
        worker._reset()


atexit.register(_shut_down)
os.register_at_fork(after_in_child=_in_child)
