"""`TensorAsync`: the result of a launch, which may not be there yet."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Generator
from typing import TYPE_CHECKING, Any, NoReturn, Self, final

from plait.base.dtypes import DType
from plait.base.errors import LaunchError
from plait.base.source import user_line
from plait.driver.arrays import DeviceArray
from plait.streams.failures import Failure, refuse_write
from plait.streams.host import Array, Layout
from plait.streams.operators import Operators
from plait.streams.tensor import Tensor, holding
from plait.streams.worker import refuse_on_device, this_thread

if TYPE_CHECKING:
    from plait.streams.stream import Stream


@final
class TensorAsync(Operators):
    """A value that a stream computes. An operation on it is a launch, and gives another `TensorAsync`.

    Its shape, dtype and device are known at once. `result` and `await` are the only ways to its data.
    """

    __slots__ = ("_layout", "_outcome", "_stream", "_ticket")
    _layout: Layout
    _outcome: Array | DeviceArray | Failure | None  # to be read only once the stream has finished the ticket
    _stream: Stream
    _ticket: int

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise TypeError("make a TensorAsync with stream.put(array), or by a launch")

    @property
    def shape(self) -> tuple[int, ...]:
        return self._layout.shape

    @property
    def dtype(self) -> DType:
        return self._layout.dtype

    @property
    def device(self) -> str:
        return self._layout.device

    @property
    def stream(self) -> Stream:
        """The stream that computes it, and that operations on it are launched on."""
        return self._stream

    def done(self) -> bool:
        """Whether `result` would return or raise at once."""
        return self._stream._worker.finished >= self._ticket

    def result(self, timeout: float | None = None) -> Tensor:
        """Wait for the value, which is read-only, or raise the exception of a launch that it depends on.

        After `timeout` seconds it raises `TimeoutError`, and the launch goes on.
        """
        if this_thread.is_device:
            raise refuse_on_device("wait for a result")
        if not self._stream._worker.wait(self._ticket, timeout):
            raise TimeoutError(f"{self!r} is not done after {timeout} s")
        if isinstance(outcome := self._settled(), Failure):
            outcome.throw()
        return holding(outcome)

    if not TYPE_CHECKING:  # a type checker would take any name

        def __getattr__(self, name: str) -> NoReturn:
            hint = f": use .result().{name}" if hasattr(Tensor, name) and name[0] != "_" else ""
            raise AttributeError(f"a TensorAsync has no attribute {name!r}{hint}", name=name, obj=self)

    def _settled(self) -> Array | DeviceArray | Failure:
        if self._outcome is None:
            problem = (
                "this process was forked before the launch had finished, so only its parent has the result"
            )
            raise LaunchError(problem, user_line(), "Call stream.synchronize() before the fork.")
        return self._outcome

    def __await__(self) -> Generator[Any, None, Tensor]:
        """As `result`, without blocking the event loop. Cancelling the wait leaves the launch alone."""
        if not self.done() and not this_thread.is_device:
            import asyncio  # slow to import, and whoever gets here has done that

            loop = asyncio.get_running_loop()
            finished = loop.create_future()

            def wake() -> None:
                with contextlib.suppress(RuntimeError):  # the loop is closed
                    loop.call_soon_threadsafe(lambda: None if finished.done() else finished.set_result(None))

            with self._stream._worker.calling(self._ticket, wake):
                yield from finished
        return self.result()

    def _no_data(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError(f"{self!r} has no data to read: get its Tensor with .result(), or await it")

    if not TYPE_CHECKING:
        __array__ = __bool__ = __int__ = __float__ = __complex__ = __contains__ = __reduce__ = _no_data

    def __setitem__(self, key: Any, value: Any) -> NoReturn:
        raise refuse_write("assigning to elements of a TensorAsync")

    def _update(self, function: Callable[[Any, Any], Any], other: Any) -> NoReturn:
        raise refuse_write("an in-place operator on a TensorAsync")

    def __hash__(self) -> int:
        return object.__hash__(self)

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __repr__(self) -> str:
        failed = isinstance(self._outcome, Failure | None)
        state = "pending" if not self.done() else "failed" if failed else "done"
        return f"<TensorAsync {self.dtype}[{', '.join(map(str, self.shape))}] on {self.device}, {state}>"
