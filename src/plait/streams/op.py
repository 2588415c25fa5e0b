"""`launch_op` and `plait.op`: ordinary Python over Tensors, as one launch."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, Protocol, Self, TypeVar, overload

import numpy as np

from plait.base import events
from plait.base.errors import LaunchError
from plait.base.portable import Portable
from plait.base.source import user_line
from plait.streams import results
from plait.streams.devices import CPU
from plait.streams.dispatch import first_promise, is_host_array, launch
from plait.streams.gpu import common_device, exporter_for
from plait.streams.host import leaves_of, map_leaves
from plait.streams.overloaded import Overloaded
from plait.streams.promise import TensorAsync
from plait.streams.stream import Stream
from plait.streams.tensor import Tensor, holding, tensor, to_torch, unwrapped

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R")


class Shaped(Protocol):
    @property
    def shape(self) -> Any: ...
    @property
    def dtype(self) -> Any: ...


@overload
def launch_op(
    function: Callable[..., Any], /, *args: Any, out: Shaped, stream: Stream | None = None, **kwargs: Any
) -> TensorAsync: ...
@overload
def launch_op(
    function: Callable[..., Any],
    /,
    *args: Any,
    out: tuple[Shaped, ...],
    stream: Stream | None = None,
    **kwargs: Any,
) -> tuple[TensorAsync, ...]: ...
@overload
def launch_op(
    function: Callable[..., Any], /, *args: Any, out: object, stream: Stream | None = None, **kwargs: Any
) -> Any: ...
def launch_op(
    function: Callable[..., Any], /, *args: Any, out: Any, stream: Stream | None = None, **kwargs: Any
) -> Any:
    """Queue `function(*args, **kwargs)` on `stream`, by default that of the first `TensorAsync` argument.

    The function gets a read-only `Tensor` for each array, and returns what `out` describes: a `Spec`,
    anything with a shape and a dtype, or a tuple of those. The result has a `TensorAsync` in each place.
    """
    if not callable(function):
        raise TypeError(f"launch_op takes a function, but got {function!r}")
    if stream is None:
        if (first := first_promise(args)) is None and (first := first_promise(kwargs.values())) is None:
            problem = "the launch has no stream, since none of its arguments is a TensorAsync"
            raise LaunchError(problem, user_line(), "Pass stream=, or an argument from stream.put(array).")
        stream = first._stream
    elif type(stream) is not Stream:
        raise TypeError(f"`stream` must be a plait.Stream, but got {stream!r}")
    out = out(*args, **kwargs) if callable(out) else out
    return launch(stream, events.name_of(function), function, args, kwargs, out)


def _same(out: Any, /, *args: Any, **kwargs: Any) -> Any:
    return out


class Op(Portable, Overloaded[P, R]):
    """A function over Tensors that is one launch when it is given a TensorAsync. `plait.op` makes it."""

    if TYPE_CHECKING:
        __name__: str
        __qualname__: str
        __wrapped__: Callable[P, R]

    def __init__(self, function: Callable[P, R], out: Any) -> None:
        functools.update_wrapper(self, function, updated=())
        self._name, self._out = (
            events.name_of(function),
            out if callable(out) else functools.partial(_same, out),
        )

    def _call(self, /, *args: Any, **kwargs: Any) -> Any:
        first = args[0] if args and type(args[0]) is TensorAsync else first_promise((args, kwargs))
        if first is None:
            return self._run_here(args, kwargs)
        return launch(first._stream, self._name, self.__wrapped__, args, kwargs, self._out(*args, **kwargs))

    if not TYPE_CHECKING:
        __call__ = _call

    def _run_here(self, args: Any, kwargs: Any) -> Any:
        libraries: set[str] = set()
        device, given = CPU, (args, kwargs)

        def as_tensor(value: Any) -> Any:
            nonlocal device
            if type(value) is Tensor or is_host_array(value):
                if device == CPU and type(value._array if type(value) is Tensor else value) is not np.ndarray:
                    device = common_device(leaves_of(given))
                libraries.add(type(value).__module__.partition(".")[0])
                return tensor(value)
            return value

        args, kwargs = map_leaves(as_tensor, given)
        out = self._out(*args, **kwargs)
        layouts, outline = results.layouts(out, device), results.outline(out)
        found = results.flattened(self.__wrapped__(*args, **kwargs), outline)
        made = [holding(results.checked(*pair).view()) for pair in zip(found, layouts, strict=True)]
        if device != CPU:
            export = exporter_for(device, leaves_of(given))
            made = made if export.library is None else [export(t._array) for t in made]
        elif libraries == {"numpy"} or ("torch" in libraries and "plait" not in libraries):
            made = [to_torch(t.numpy()) if "torch" in libraries else unwrapped(t) for t in made]
        return results.filled(outline, made)

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__(
        self: Op[Concatenate[Any, Q], R], instance: object, owner: Any = None
    ) -> Overloaded[Q, R]: ...
    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __repr__(self) -> str:
        return f"<plait.op {getattr(self, '__qualname__', self._name)}>"

    def _parts(self) -> tuple[Any, ...]:
        return self.__wrapped__, self._out

    def _restore(self, *parts: Any) -> None:
        Op.__init__(self, *parts)


@overload
def op(function: Callable[P, R], /, *, out: object) -> Op[P, R]: ...
@overload
def op(*, out: object) -> Callable[[Callable[P, R]], Op[P, R]]: ...
def op(function: Any = None, /, *, out: Any) -> Any:
    """Make one operation of ordinary Python over Tensors, which is never traced.

    With a `TensorAsync` among the arguments, a call is one launch, however many operations the function
    calls. Otherwise it runs here and now. `out` takes the same arguments, reads only shapes and dtypes of the
    arrays, and gives a `Spec`, anything with a shape and a dtype, or a tuple of those.
    """
    if function is None:
        return functools.partial(op, out=out)
    if not callable(function):
        raise TypeError(f"op takes a function, but got {function!r}")
    return Op(function, out)
