"""The threads of a stream on a GPU. One feeds its CUDA stream, and never waits for it. The other does.

A launch is *issued* once its work is in the CUDA stream, and finished once the event behind that work is
complete. Until then it holds its arguments, so nobody can reuse their memory.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

from plait.base.source import line_at
from plait.driver import queues
from plait.driver.arrays import DeviceArray
from plait.driver.device import named
from plait.streams.failures import Failure
from plait.streams.promise import TensorAsync
from plait.streams.worker import Job, Worker, this_thread


class GpuWorker(Worker):
    def __init__(self, device: str, capacity: int, execute: Callable[[Job], Failure | None]) -> None:
        self._gpu = named(device)
        with self._gpu:
            self._queue = queues.new_queue(self._gpu)
        super().__init__(device, capacity, execute)

    def _reset(self) -> None:
        super()._reset()
        self._issued, self._progress = self.queued, threading.Condition()

    def _run_jobs(self) -> bool:
        jobs, flights = self._jobs, SimpleQueue[list[Any] | None]()
        queues.this_thread.queue = self._queue
        watcher = threading.Thread(
            target=self._watch, args=(flights,), name=f"{self.name}-events", daemon=True
        )
        watcher.start()
        while (job := jobs.get()) is not None:
            self._greet()
            flight = self._issue(job)
            del job
            if jobs is not self._jobs:
                return False
            with self._progress:
                self._issued += 1
                self._progress.notify_all()
            flights.put(flight)
            del flight
        flights.put(None)
        watcher.join()
        return True

    def _issue(self, job: Job) -> list[Any]:
        name, work, inputs, results, *place = job
        held = queues.this_thread.held = [job]
        failure, event = self._execute((name, work, [*map(_when_issued, inputs)], results, *place)), None
        queues.this_thread.held = None
        try:
            with self._gpu:
                event = self._queue.record()
        except Exception as error:  # the thread must go on, or its waiters would hang
            failure = failure or _failed(job, error)
        for result in results if failure is None else ():
            if (memory := result._outcome.memory).ready is self._queue:
                memory.ready = event  # another stream need not wait for our later launches
        return [job, failure, event, held]

    def _watch(self, flights: SimpleQueue[list[Any] | None]) -> None:
        this_thread.is_device = True
        while (flight := flights.get()) is not None:
            failure = self._landed(*flight[:3])  # the last only keeps memory alive
            flight.clear()  # the arguments go back to the pool before anybody hears that the launch is done
            if failure is not None:
                failure.release_locals()
                failure.enlist(self.unraised)
                del failure
            self.finished = ticket = self.finished + 1
            self._wake(ticket)

    def _landed(self, job: Job, failure: Failure | None, event: queues.Event | None) -> Failure | None:
        try:
            if event is not None:
                with self._gpu:
                    event.synchronize()
        except Exception as error:  # the thread must go on, or its waiters would hang
            return failure or _failed(job, error.with_traceback(None))
        return failure


def _when_issued(value: Any) -> Any:
    """A TensorAsync's array, which the GPU may still be computing. One that has failed stays as it is."""
    if type(value) is not TensorAsync or type(worker := value._stream._worker) is not GpuWorker:
        return value
    if worker._issued < value._ticket:
        with worker._progress:
            worker._progress.wait_for(lambda: worker._issued >= value._ticket)
    return outcome if type(outcome := value._outcome) is DeviceArray else value


def _failed(job: Job, error: Exception) -> Failure:
    *_, results, code, instruction = job
    failure = Failure(error, code and line_at(code, instruction))
    for result in results:
        result._outcome = failure
    return failure
