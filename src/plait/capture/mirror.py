"""The mirror itself: which stand-in each kind of object gets, and which guards come with it.

Whatever is not understood here becomes `Opaque`, so using it is a fallback and never a stale result.
"""

from __future__ import annotations

import builtins
import collections
import enum
import functools
import sys
import traceback
import types
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np

from plait.base.dtypes import SHORT_NAMES
from plait.base.errors import LaunchError, TraceError
from plait.base.sizes import Symbol
from plait.base.source import NUMPY_FOLDER, Line, user_line
from plait.capture import arrays, classes, trust
from plait.capture.aliases import Aliases
from plait.capture.copies import likeness
from plait.capture.functions import Functions, is_copied
from plait.capture.guards import MISSING, Guards, Source, same, same_items
from plait.capture.records import records
from plait.capture.spec import Spec
from plait.capture.standins import Dict, List, Module, Type, opaque, unchanged
from plait.capture.substitutes import Substitutes, has_substitute
from plait.driver.arrays import PLAIT, Library, packed_strides
from plait.driver.libraries import is_cupy, library_of
from plait.streams.devices import CPU, device_of, is_gpu, mixed, require_device
from plait.streams.dispatch import is_host_array
from plait.streams.gpu import Exporter
from plait.streams.host import essential_strides
from plait.streams.op import Op
from plait.streams.promise import TensorAsync
from plait.streams.stream import Stream, snapshot
from plait.streams.tensor import Tensor, device_array, host_array, wrapped
from plait.trace import Tracer, current
from plait.trace.complexes import Complex
from plait.trace.pairs import PART_OF, as_pairs

T = TypeVar("T")

_MANY = 64  # a longer run of constants gets one guard, and none of its floats becomes an input
_MAPPINGS = (dict, collections.OrderedDict, collections.defaultdict, types.MappingProxyType)
_CONVERT = "Convert it outside the fused function, as with np.asarray."
_BY_PIECES = {
    "dask": "Apply the fused function to its chunks, with map_blocks or map_overlap.",
    "xarray": "Apply the fused function with xarray.apply_ufunc.",
}

# Immutable objects that are made anew from stand-ins for these attributes.
_PARTS: dict[type, tuple[str, ...]] = {
    slice: ("start", "stop", "step"),
    range: ("start", "stop", "step"),
    types.MethodType: ("__func__", "__self__"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset", "fdel"),
    enum.property: ("fget",),
}


class Inlined:
    """Something that a trace replaces by its attribute `_inlined`."""

    __slots__ = ()


class History:
    """The captured floats of one function. One that was seen to change is an input from then on."""

    _MOST = 1 << 12

    def __init__(self) -> None:
        self._first: dict[Hashable, object] = {}

    def varies(self, path: Hashable, value: object) -> bool:
        if len(self._first) > self._MOST:
            self._first.clear()
        if not same(self._first.setdefault(path, value), value):
            self._first[path] = MISSING
        return self._first[path] is MISSING


class Mirror:
    """The stand-ins of one trace.

    `inputs` are the sources of the tracer's arrays and numbers, in order, and `sizes` are the expressions
    that give each symbol its value. With `real_numbers`, every number is a constant of the trace.
    `overload` is TensorAsync or Tensor if an argument is one. For a launch, `at_launch` has a template for
    each input that the queue gets a copy of. `device` is that of the arrays, once one has settled it.
    """

    def __init__(
        self, tracer: Tracer, history: History, *, specs: bool, real_numbers: bool, overload: type | None
    ) -> None:
        self.tracer, self.history, self.specs, self.real_numbers = tracer, history, specs, real_numbers
        self.guards = Guards()
        self.functions = Functions(self)
        self.classes = classes.Classes(self)
        self.substitutes = Substitutes(self)
        self.aliases = Aliases(self)
        self.inputs: list[Source] = []
        self.sizes: dict[Symbol, str] = {}
        self.overload, self.launching = overload, overload is TensorAsync
        self.at_launch: dict[Source, str] = {}
        self.device: str | None = None
        self._library: Library | None = None  # of the first array on a GPU
        self._kinds: set[tuple[str, bool]] = set()  # of the arrays that were met, and whether as arguments
        self._stand_ins: dict[int, tuple[Source, Any]] = {}
        self._origins: dict[int, tuple[Any, Source]] = {}
        self._alive: list[object] = []  # whatever the two are keyed on
        self._distinct: dict[type, list[Source]] = collections.defaultdict(list)
        self._watched: list[tuple[Callable[[], bool], str, Callable[[], Line | None]]] = []

    def is_open(self) -> bool:
        return self.tracer is current()

    @property
    def export(self) -> Callable[[Any], Any] | None:
        """What makes a result the same kind of array as the arguments. Failing those, as the Tensors read."""
        if self.device not in (None, CPU):
            return Exporter(self.device, PLAIT if self.gives_tensors else self._library)
        return wrapped if self.gives_tensors else arrays.to_torch if "torch" in self._deciding else None

    @property
    def gives_tensors(self) -> bool:
        return bool(self.overload) or "plait" in self._deciding

    @property
    def _deciding(self) -> set[str]:
        return {kind for kind, direct in self._kinds if direct} or {kind for kind, _ in self._kinds}

    def settle(self, device: str) -> None:
        if self.device not in (None, device):
            raise mixed(self.device or CPU, device)
        self.device = device

    def arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        given = self.items(args, Source("args", "args", True, True), together=False)
        self.guards.require(f"[*kwargs] == {self.guards.name([*kwargs])}" if kwargs else "not kwargs")
        source = Source("kwargs", "kwargs", True, True)
        step = functools.partial(self.guards.step, source, "{}[{}]", item=True)
        return given, {name: self.of(value, step(name)) for name, value in kwargs.items()}

    def of(self, value: Any, source: Source) -> Any:
        """The stand-in for `value`, with guards that make it right for what later calls find at `source`."""
        guards, kind = self.guards, type(value)
        if id(value) in self._stand_ins:
            first, stand_in = self._stand_ins[id(value)]
            guards.require(f"{source.name} is {first.name}")
            return stand_in
        if kind is float or (issubclass(kind, np.generic) and value.dtype in SHORT_NAMES):
            if not self.real_numbers and (source.direct or self.history.varies(source.path, value)):
                guards.require_type(source, kind)
                self.inputs.append(source)
                return self.tracer.number(value)
        elif kind is tuple:
            guards.require_type(source, tuple)
            return tuple(self.items(value, source))
        elif kind is Spec and source.direct:
            return self._spec(value, source)
        elif has_substitute(value):
            guards.require_object(source, value)
            return self.remember(value, guards.fixed(value), self.substitutes.of(value))
        elif issubclass(kind, trust.SelfGuarding) and getattr(value, "_is_copy", False):
            alike = f"{guards.name(likeness)}({source.name}) == {guards.name(likeness(value))}"
            guards.require_type(source, kind)
            guards.require(f"{source.name} is {guards.name(value)} or {alike}")
            return value
        if trust.is_constant(value) or classes.is_library_descriptor(value):
            if callable(value) or value is None or kind is bool:
                guards.require_object(source, value)
            else:
                guards.require_value(source, value)
            return value
        if (
            _is_definition(value)
            and not (source.given and kind is types.FunctionType)
            and not is_copied(value)
        ):
            guards.require_object(source, value)
            source = guards.fixed(value)
        guards.require_type(source, kind)
        if kind in _PARTS:
            return kind(*[self.attribute(value, source, name) for name in _PARTS[kind]])
        stand_in = self._make(value, source)
        if id(value) not in self._stand_ins and id(stand_in) not in self._origins:
            self.remember(value, source, stand_in)
        return stand_in

    def _make(self, value: Any, source: Source) -> Any:
        kind, guards = type(value), self.guards
        if arrays.is_array(value) or (self.overload and source.direct and is_host_array(value)):
            return self._array(value, source)
        if kind is TensorAsync:
            return self._promise(value, source)
        if kind is Op or kind is Stream or value is Stream:
            problem = f"{'a plait.op function' if kind is Op else 'a stream'} is never traced"
            return self.opaque(value, source, problem, "Make the outer function a plait.op instead.")
        if kind is types.FunctionType and not trust.is_impure(value.__module__, value.__name__):
            return self.functions.copy(value, source)
        if issubclass(kind, types.ModuleType):
            return Module(self, value)
        if kind in _MAPPINGS:
            return Dict(self, value, source)
        if kind is list:
            copy = self.remember(value, source, List())
            copy._mirror = self
            list.extend(copy, self.items(value, source))
            self.watch(unchanged(lambda: copy), "a list")
            return copy
        if kind in (set, frozenset, collections.deque):
            bound = [self.attribute(value, source, "maxlen")] if kind is collections.deque else []
            made = kind(self.items(tuple(value), guards.step(source, "tuple({})")), *bound)
            self.watch(unchanged(lambda: made), f"a {kind.__name__}")
            return made
        if value is type:
            return Type
        if value is builtins.print:
            return self.functions.print
        if issubclass(kind, Inlined):
            return self.attribute(value, source, "_inlined")
        if kind is functools.partial:
            function, args, keywords = (
                self.attribute(value, source, n) for n in ("func", "args", "keywords")
            )
            return functools.partial(function, *args, **dict(keywords))
        if kind is functools.cached_property:
            descriptor = functools.cached_property(self.attribute(value, source, "func"))
            descriptor.attrname = self.attribute(value, source, "attrname")
            return descriptor
        if kind is functools._lru_cache_wrapper and value.cache_info().maxsize != 0:
            return self.functions.cached(value, source)
        if kind is types.BuiltinFunctionType and type(value.__self__) in (list, *_MAPPINGS):
            return getattr(
                self.attribute(value, source, "__self__"), self.attribute(value, source, "__name__")
            )
        if issubclass(kind, type):
            if self.classes.can_copy(value):
                return self.classes.twin(value)
        elif self.classes.can_copy(kind) and not hasattr(kind, "__array_ufunc__"):
            base = classes.native_base(kind)
            if base in classes.INSTANCE_BASES:
                return self.classes.instance(value, source, base)
        return self.opaque(value, source, *_complaint(value))

    def _array(self, value: Any, source: Source) -> Any:
        guards, array, place = self.guards, value, source
        kind = "plait" if type(value) is Tensor else "torch" if arrays.is_tensor(value) else "numpy"
        kind = "cupy" if is_cupy(value) else kind
        if kind in ("torch", "cupy") and not source.direct and (kind, True) not in self._kinds:
            return self.opaque(value, source, *_complaint(value))
        self._kinds.add((kind, source.direct))
        library = library_of(value)
        if (library or kind != "torch") and is_gpu(
            device := library.device_name(value) if library else device_of(value)
        ):
            return self._device_array(value, source, device, library)
        if self.overload and not isinstance(value, np.ndarray | Tensor):
            require_device(value, CPU)
            if kind != "torch":  # another library's, such as JAX's
                source = place = guards.step(source, "{1}({0})", host_array, item=True)
                value = array = host_array(value)
        if type(value) is np.ndarray and value.dtype in PART_OF and not self.overload:
            guards.require(f"{source.name}.dtype == {guards.name(value.dtype)}")
            return Complex(self._array(as_pairs(value), guards.step(source, "{1}({0})", as_pairs, item=True)))
        if type(value) is np.ndarray and value.dtype.names and not self.overload:
            return records(self, value, source)
        if obstacle := arrays.obstacle(value):
            guards.require(f"{guards.name(arrays.obstacle)}({source.name})")
            return self.opaque(value, source, f"{obstacle[0]} cannot be fused", obstacle[1])
        # A captured array, a single number and one that a launch copies go to any device.
        if source.direct and (kind == "plait" or (array.shape and not self.launching)):
            self.settle(CPU)
        if kind == "plait":
            array, place = value._array, guards.step(source, "{}._array")
        elif not arrays.is_ready(value):
            array, place = arrays.prepared(value), guards.step(source, "{1}({0})", arrays.prepared)
        strides = arrays.byte_strides(array)
        self._require_layout(place, array.shape, array.dtype, strides, array.strides)
        self.inputs.append(place)
        if self.launching and source.direct and kind != "plait":
            self.at_launch[place] = guards.name(snapshot) + "({})"
            strides = arrays.byte_strides(np.empty_like(array))
        layout = array.shape, array.dtype, [stride // array.itemsize for stride in strides]
        if isinstance(value, np.ndarray):
            return self.aliases.array(layout, source, value, copied=not arrays.is_ready(np.asarray(value)))
        return self.aliases.array(layout, place, array, copied=kind == "torch" and value.is_neg())

    def _device_array(self, value: Any, source: Source, device: str, library: Library | None) -> Any:
        guards, name = self.guards, self.guards.name
        self.settle(device)
        self._library = self._library or library or PLAIT
        if arrays.is_array(value) and (obstacle := arrays.obstacle(value)):
            guards.require(f"{name(arrays.obstacle)}({source.name})")
            return self.opaque(value, source, f"{obstacle[0]} cannot be fused", obstacle[1])
        array = device_array(value, own := self.overload is not None)
        assert array is not None
        place = guards.step(source, "{1}({0}, {2})", device_array, own)
        x, strides = place.name, arrays.byte_strides(array)
        guards.require(
            f"{x}.device is {name(array.device)} and {x}.shape == {name(array.shape)}"
            f" and {x}.dtype == {name(array.dtype)} and ({x}.strides == {name(array.strides)}"
            f" or {name(arrays.byte_strides)}({x}) == {name(strides)})"
        )
        self.inputs.append(place)
        if self.launching and source.direct and type(value) is not Tensor:
            self.at_launch[place] = name(snapshot) + "({})"
            packed = packed_strides(array.shape, array.itemsize, strides)
            strides = essential_strides(array.shape, packed if array.size else None, array.itemsize)
        layout = array.shape, array.dtype, [stride // array.itemsize for stride in strides]
        return self.aliases.array(layout, place, array)

    def _promise(self, value: TensorAsync, source: Source) -> Any:
        if not self.launching:
            raise LaunchError(
                "the function reads a TensorAsync, but no argument is one, so the call is not a launch",
                user_line(),
                "Pass it as an argument, or in a tuple, a list or a dict.",
            )
        shape, dtype, strides, device = layout = value._layout
        self.settle(device)
        self.guards.require(f"{source.name}._layout == {self.guards.name(layout)}")
        if dtype not in SHORT_NAMES:
            return self.opaque(value, source, f"a tensor of dtype {dtype} cannot be fused", "Cast it first.")
        self.inputs.append(source)
        return self.tracer.array(shape, dtype, [stride // dtype.itemsize for stride in strides])

    def _require_layout(
        self, source: Source, shape: object, dtype: object, strides: object, seen: object
    ) -> None:
        x, name = source.name, self.guards.name
        self.guards.require(
            f"{x}.shape == {name(shape)} and ({x}.dtype is {name(dtype)} or {x}.dtype == {name(dtype)})"
            f" and ({x}.strides == {name(seen)} or {name(arrays.byte_strides)}({x}) == {name(strides)})"
            f" and {x}.flags.aligned"
        )

    def _spec(self, spec: Spec, source: Source) -> Any:
        """It stands for packed arrays. A program traces others when it meets them."""
        if not self.specs:
            raise TypeError(f"{spec} holds no data: pass it to compile or explain, and an array to a call")
        guards, x = self.guards, source.name
        guards.require_type(source, np.ndarray)
        guards.require(f"{x}.ndim == {len(spec.shape)} and {x}.dtype == {guards.name(spec.dtype)}")
        guards.require(f"{x}.flags.c_contiguous and {x}.flags.aligned")
        actual, shape = guards.let(f"{x}.shape"), []
        for axis, extent in enumerate(spec.shape):
            if extent is None:
                self.sizes[symbol := Symbol(f"n{len(self.sizes)}")] = f"{actual}[{axis}]"
            else:
                guards.require(f"{actual}[{axis}] == {extent}")
            shape.append(symbol.size if extent is None else extent)
        self._distinct[np.ndarray].append(source)
        self.inputs.append(source)
        return self.aliases.array((shape, spec.dtype, None), source, None)

    def fixed(self, value: object) -> Any:
        return self.of(value, self.guards.fixed(value))

    def attribute(self, value: object, source: Source, name: str) -> Any:
        """`name` is one of ours, so it may be source text."""
        return self.of(getattr(value, name), self.guards.step(source, "{}." + name))

    def items(self, values: Sequence[Any], source: Source, together: bool = True) -> list[Any]:
        guards, values = self.guards, tuple(values)
        if together and len(values) > _MANY and trust.is_constant(values):
            guards.require(f"{guards.name(same_items)}({source.name}, {guards.name(values)})")
            return list(values)
        guards.require(f"len({source.name}) == {len(values)}")
        steps = [guards.step(source, f"{{}}[{i}]", item=True) for i in range(len(values))]
        return [self.of(value, step) for value, step in zip(values, steps, strict=True)]

    def entries(self, mapping: Any, source: Source) -> dict[Any, Any]:
        keys = self.items(tuple(mapping), self.guards.step(source, "tuple({})"))
        values = self.items(
            tuple(mapping.values()), self.guards.step(source, "tuple({}.values())", item=True)
        )
        return dict(zip(keys, values, strict=True))

    def is_missing(self, value: object, source: Source) -> bool:
        """Any other stand-in's guards fail on MISSING by themselves."""
        if value is MISSING:
            self.guards.require_object(source, MISSING)
        return value is MISSING

    def opaque(self, value: object, source: Source, problem: str, remedy: str) -> Any:
        return self.remember(value, source, opaque(self, value, problem, remedy))

    def remember(self, value: object, source: Source, stand_in: T, unique: bool = True) -> T:
        """From now on, `value` has this stand-in wherever it is found."""
        if unique:
            self._stand_ins[id(value)] = source, stand_in
            self._distinct[type(value)].append(source)
        self._origins[id(stand_in)] = value, source
        self._alive.append(stand_in)
        return stand_in

    def origin(self, stand_in: object) -> tuple[Any, Source] | None:
        return self._origins.get(id(stand_in))

    def real(self, stand_in: Any) -> Any:
        origin = self.origin(stand_in)
        return stand_in if origin is None else origin[0]

    def watch(
        self, intact: Callable[[], bool], what: str, line: Callable[[], Line | None] = lambda: None
    ) -> None:
        """For stores that nothing intercepts. They reach only a stand-in, and `finish` finds them there."""
        self._watched.append((intact, what, line))

    def watch_entries(self, copy: dict[Any, Any], what: str) -> None:
        self.watch(unchanged(lambda: (*dict.keys(copy), *dict.values(copy))), what)

    def finish(self) -> None:
        """Raise if the function did anything that a trace cannot repeat."""
        for sources in self._distinct.values():  # `a is b` was false
            self.guards.require_distinct(sources)
        self.functions.require_labels(self.classes.twins)
        if self.tracer.refusal is not None:
            raise self.tracer.refusal
        self.functions.check_globals()
        self.aliases.finish()
        for intact, what, line in self._watched:
            if not intact():
                raise self.refuse_store(what, line())

    def close(self) -> None:
        """Stand-ins form cycles, which must not keep the caller's arrays alive until the next collection."""
        for table in (self._stand_ins, self._origins, self._alive, self._watched, self.classes.read):
            table.clear()
        self.aliases.close()
        self.functions.close()

    def refuse(self, problem: str, remedy: str, line: Line | None = None) -> TraceError:
        """The error to raise. It is remembered, because the function may catch it and carry on."""
        error = TraceError(
            problem, line or line_outside_libraries(traceback.walk_stack(sys._getframe())), remedy
        )
        self.tracer.refusal = self.tracer.refusal or error
        return error

    def refuse_store(self, what: str, line: Line | None = None) -> TraceError:
        problem = f"the function stores into {what}, which outlives the call"
        return self.refuse(problem, "Return the new value, and store it outside the fused function.", line)


def _is_definition(value: object) -> bool:
    """Such objects are checked by identity. Others need only be alike, so a new instance costs no trace."""
    kinds = (type, types.FunctionType, types.ModuleType, enum.Enum, functools._lru_cache_wrapper)
    return issubclass(type(value), kinds) or value is builtins.print


def _complaint(value: Any) -> tuple[str, str]:
    owner = getattr(value, "__self__", None) if callable(value) else None
    named = callable(value) and isinstance(getattr(value, "__qualname__", None), str)
    name = f"`{value.__qualname__}`" if named else f"an object of type {type(value).__name__}"
    homes = (type(value).__module__, type(owner).__module__, named and getattr(value, "__module__", None))
    if any("random" in str(home) for home in homes):
        return f"{name} draws random numbers", "Draw them outside the fused function, and pass them in."
    if named and homes[2] == "torch":
        return f"`torch.{value.__name__}` takes tensors, and a fused function sees ndarrays", "Use NumPy's."
    if isinstance(value, type) and trust.is_python_class(value):
        problem = f"{name} has a metaclass, a native base or a `__getattribute__` that cannot be followed"
        return problem, "Use it outside the fused function, and pass the result in."
    if hasattr(type(value), "__array__") and not named:
        remedy = _BY_PIECES.get(str(homes[0]).partition(".")[0], _CONVERT)
        return f"{name} is not a NumPy array", remedy
    problem = f"{name} may change something, or give another result at the next call"
    return problem, "Use it outside the fused function, and pass the result in."


def line_outside_libraries(places: Iterable[tuple[types.FrameType, int]]) -> Line | None:
    """The first that is the user's: for `random.gauss`, the line to change is its caller's."""
    for frame, number in places:
        file = frame.f_code.co_filename
        if not (
            trust.is_pure(frame.f_globals.get("__name__"))
            or trust.is_standard(file)
            or file.startswith(NUMPY_FOLDER)
        ):
            return Line(file, number)
    return None
