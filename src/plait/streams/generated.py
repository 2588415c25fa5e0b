"""Generated code as the work of a launch: a fused function's, a kernel's or a program's."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from time import monotonic_ns
from typing import Any

from plait.streams.dispatch import kept
from plait.streams.host import Layout
from plait.streams.promise import TensorAsync
from plait.streams.results import settled
from plait.streams.stream import Stream, submit
from plait.streams.tensor import Tensor

_LONG_NS = 2_000_000


class Generated:
    """It serves all launches on inputs of one kind. `prepare` compiles, on the device thread, given those.

    `native` code leaves the GIL to the caller, so if it runs long, the caller waits for it to begin.
    """

    __slots__ = ("_is_long", "_layouts", "_name", "_native", "_prepare", "_run")

    def __init__(
        self,
        name: str,
        layouts: Sequence[Layout],
        prepare: Callable[[Sequence[Any]], Callable[..., Any]],
        native: bool,
    ) -> None:
        self._name, self._layouts, self._prepare, self._native = name, layouts, prepare, native
        self._run: Callable[..., Any] | None = None
        self._is_long = False

    def launch(self, stream: Stream, inputs: Sequence[Any]) -> list[TensorAsync]:
        """The inputs are TensorAsyncs, numbers, and arrays that stay as they are."""
        return submit(stream, self._name, self._work, inputs, self._layouts, self._is_long)

    def call(self, stream: Stream, args: Sequence[Any]) -> TensorAsync | tuple[TensorAsync, ...]:
        """As `launch`, for arguments as the user gives them."""
        inputs = [x._array if type(x) is Tensor else kept(x, stream._device) for x in args]
        made = submit(stream, self._name, self._work, inputs, self._layouts, self._is_long)
        return made[0] if len(made) == 1 else tuple(made)

    def _work(self, inputs: list[Any]) -> list[Any]:
        if self._run is None:  # Two streams may both get here. The compiler's cache lets only one compile.
            self._run = self._prepare(inputs)
        start = monotonic_ns()
        made = self._run(*inputs)
        self._is_long = self._native and monotonic_ns() - start >= _LONG_NS
        made = [*made] if isinstance(made, tuple | list) else [made]
        return settled(made, self._layouts)
