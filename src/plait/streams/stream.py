"""`Stream`, and the one road by which a launch gets from the caller to the device thread."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable, Sequence
from time import monotonic_ns
from typing import Any, NoReturn, Self, TypeAlias, final

import numpy as np

from plait.base import events
from plait.base.source import line_at, user_frame
from plait.driver import queues
from plait.driver.arrays import PLAIT, DeviceArray, upload
from plait.driver.device import named
from plait.runtime import memory
from plait.streams.devices import CPU, checked_device, mixed
from plait.streams.failures import Failure
from plait.streams.gpu_worker import GpuWorker
from plait.streams.host import Array, Layout, byte_strides, frozen
from plait.streams.promise import TensorAsync
from plait.streams.tensor import array_for
from plait.streams.worker import Job, Worker, refuse_on_device, this_thread

Work: TypeAlias = Callable[[list[Any]], Sequence[Array | DeviceArray]]
"""Runs on the device thread: from the inputs' values to frozen arrays with the layouts that were promised."""

_new = object.__new__


@final
class Stream:
    """A device thread, and the queue of launches that it runs in order. Any thread may use it.

    On "cuda" the thread feeds a CUDA stream of its own, and a launch is done once the GPU has run it.
    It holds at most `max_pending` launches, and a further one blocks its caller. Leaving `with` closes it.
    """

    __slots__ = ("__weakref__", "_device", "_worker")

    def __init__(self, device: str = CPU, max_pending: int = 1024) -> None:
        self._device = checked_device(device)
        if isinstance(max_pending, bool) or not hasattr(max_pending, "__index__"):
            raise TypeError(f"max_pending must be an int, not {max_pending!r}")
        if operator.index(max_pending) < 1:
            raise ValueError(f"max_pending must be at least 1, not {max_pending}")
        kind = Worker if self._device == CPU else GpuWorker
        self._worker = kind(self._device, operator.index(max_pending), _execute)
        weakref.finalize(self, self._worker.abandon).atexit = False

    @property
    def device(self) -> str:
        return self._device

    @property
    def max_pending(self) -> int:
        return self._worker.capacity

    @property
    def launches(self) -> int:
        """How many launches it has taken so far. `put` is not one."""
        return self._worker.queued

    @property
    def closed(self) -> bool:
        return self._worker.closed

    def put(self, array: Any) -> TensorAsync:
        """A `TensorAsync` on this stream, from a copy of anything that `plait.tensor` takes."""
        if this_thread.is_device:
            raise refuse_on_device("put an array on a stream")
        self._worker.require_open()
        copy: Any = array_for(array, self._device)
        if type(copy) is DeviceArray:
            copy = snapshot(copy)
        elif self._device == CPU:
            copy = frozen(memory.aligned_copy(copy))
        else:
            with (device := named(self._device)):
                is_packed = copy.flags.c_contiguous or copy.flags.f_contiguous
                copy = upload(queues.upload_queue(device), copy if is_packed else copy.copy("K"))
            copy.memory.frozen = True
        made = _new(TensorAsync)
        made._layout = Layout(copy.shape, copy.dtype, byte_strides(copy), self._device)
        made._outcome, made._stream, made._ticket = copy, self, 0
        return made

    def synchronize(self, timeout: float | None = None) -> None:
        """Wait for the launches so far, and raise the oldest exception that no result has raised yet.

        After `timeout` seconds it raises `TimeoutError`, and the launches go on.
        """
        if this_thread.is_device:
            raise refuse_on_device("wait for a stream")
        if not self._worker.wait(self._worker.queued, timeout, "the stream"):
            raise TimeoutError(f"{self!r} is not done after {timeout} s")
        self._worker.raise_unraised()

    def close(self) -> None:
        """Take no more launches, then do as `synchronize`, and end the thread. Results stay valid."""
        self.__exit__(None, None, None)

    def __enter__(self) -> Self:
        self._worker.require_open()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if this_thread.is_device:
            raise refuse_on_device("close a stream")
        self._worker.close()
        if error is None or isinstance(error, SystemExit):
            self._worker.raise_unraised()
        elif isinstance(error, Exception | KeyboardInterrupt):  # Nobody reads the notes of a cancellation.
            self._worker.mention_unraised(error)

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Stream cannot be copied or pickled")

    def __repr__(self) -> str:
        worker = self._worker
        return (
            f"<Stream {worker.name}, {worker.queued - worker.finished} pending{', closed' * worker.closed}>"
        )


def snapshot(array: Any) -> Any:
    """A copy that can never change, packed in the array's own order of axes, and on its device."""
    if type(array) is not DeviceArray:
        return frozen(memory.copy(array))
    copy = array.copy("K").view(PLAIT)
    with copy.device:
        copy.memory.frozen, copy.memory.ready = True, copy.memory.queue.record()
    return copy


def submit(
    stream: Stream, name: str, work: Work, inputs: Sequence[Any], layouts: Sequence[Layout], hand_over: bool
) -> list[TensorAsync]:
    """One launch. `work` gets `inputs`, with each TensorAsync among them replaced by its ndarray.

    `hand_over` is for `Worker.push`. This is most of what a launch costs its caller, so it makes few calls.
    """
    if this_thread.is_device:
        raise refuse_on_device("launch")
    start = monotonic_ns() if events.logs else 0
    results = []
    for layout in layouts:
        result = _new(TensorAsync)
        result._layout, result._outcome, result._stream = layout, None, stream
        results.append(result)
    frame = user_frame(4)  # every road here has two more frames of ours
    ticket = stream._worker.push(
        (name, work, inputs, results, frame and frame.f_code, frame and frame.f_lasti), hand_over
    )
    for result in results:
        result._ticket = ticket
    if start:
        events.record("launch", name, start)
    return results


def _execute(job: Job) -> Failure | None:
    name, work, inputs, results, code, instruction = job
    start = 0
    try:
        values = []
        for value in inputs:
            if type(value) is TensorAsync:
                if (worker := value._stream._worker).finished < value._ticket:
                    worker.wait(value._ticket, what="another stream")
                if type(outcome := value._outcome) is not np.ndarray:
                    if type(outcome) is DeviceArray:  # a stream on a GPU has taken these out
                        raise mixed(CPU, value.device)
                    failure = outcome or value._settled()
                    break
                value = outcome
            values.append(value)
        else:
            start = monotonic_ns() if events.logs else 0
            for k, array in enumerate(work(values)):
                results[k]._outcome = array
            return None
    except BaseException as error:  # SystemExit too: the thread must outlive whatever a launch does
        failure = Failure(error, code and line_at(code, instruction))
    finally:
        if start:
            events.record("run", name, start)
    for result in results:
        result._outcome = failure
    assert type(failure) is Failure
    return failure
