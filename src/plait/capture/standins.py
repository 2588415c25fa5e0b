"""Stand-ins for captured containers and modules, and for objects that cannot be looked into."""

from __future__ import annotations

import collections
import functools
import operator
import sys
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from plait.capture import trust
from plait.capture.callees import as_used
from plait.capture.guards import MISSING, Source
from plait.trace import is_traced
from plait.trace.deferred import Deferred
from plait.trace.local import Local

if TYPE_CHECKING:
    from plait.capture.mirror import Mirror

_get = object.__getattribute__


def stays(new: object, old: object) -> bool:
    """Whether a store puts an array back where it was, as `self.w -= step` does after changing it."""
    return new is old and isinstance(new, np.ndarray)


class Opaque:
    """It can be passed around, returned and asked for its class. Any other use ends the trace."""

    __slots__ = ("_mirror", "_real", "_why")

    def __init__(self, mirror: Mirror, real: object, problem: str, remedy: str) -> None:
        for name, value in (("_mirror", mirror), ("_real", real), ("_why", (problem, remedy))):
            object.__setattr__(self, name, value)

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise _get(self, "_mirror").refuse(*_get(self, "_why"))

    def __getattribute__(self, name: str) -> Any:
        if name != "__class__":
            Opaque._refuse(self)
        kind = type(_get(self, "_real"))
        return kind if trust.is_pure_class(kind) else _get(self, "_mirror").fixed(kind)

    def __subclasscheck__(self, cls: Any) -> bool:
        return issubclass(_get(self, "_mirror").real(cls), _get(self, "_real"))

    def __instancecheck__(self, value: object) -> bool:
        return Opaque.__subclasscheck__(self, value.__class__)


_BINARY = "add sub mul matmul truediv floordiv mod divmod pow lshift rshift and or xor"
_OTHERS = """
    call get setattr delattr bool len iter next reversed contains getitem setitem delitem enter exit
    eq ne lt le gt ge hash repr str format int float complex index round neg pos abs invert
    array array_ufunc array_function dir fspath
"""
_SPECIAL = (*_OTHERS.split(), *[side + name for name in _BINARY.split() for side in ("", "r")])


@functools.lru_cache(maxsize=256)
def _opaque_class(kind: type) -> Any:
    """It has the special methods that `kind` has, which is all that `callable` and `Iterable` look at."""
    names = [f"__{name}__" for name in _SPECIAL]
    present = [name for name in names if any(name in vars(base) for base in kind.__mro__)]
    methods: dict[str, Any] = dict.fromkeys((*present, "__bool__", "__array__"), Opaque._refuse)
    if issubclass(kind, type):  # `Generator | None`, in an annotation or for isinstance
        methods |= dict.fromkeys(("__or__", "__ror__"), lambda a, b: (a, type(b) if b is None else b))
    return type("Opaque", (Opaque,), {"__slots__": (), **methods})


def opaque(mirror: Mirror, real: object, problem: str, remedy: str) -> Any:
    return _opaque_class(type(real))(mirror, real, problem, remedy)  # type: ignore[arg-type]


class Module(types.ModuleType):
    """Reads an attribute of the real module when it is asked for."""

    __slots__ = ("_mirror", "_read", "_real")

    def __init__(self, mirror: Mirror, real: types.ModuleType) -> None:
        for name, value in (("_mirror", mirror), ("_real", real), ("_read", {})):
            object.__setattr__(self, name, value)

    def __getattribute__(self, name: str) -> Any:
        read = _get(self, "_read")
        if name not in read:
            read[name] = _module_attribute(_get(self, "_mirror"), _get(self, "_real"), name)
        if read[name] is MISSING:
            raise AttributeError(f"module {_get(self, '_real').__name__!r} has no attribute {name!r}")
        return as_used(read[name], name, sys._getframe(1))

    def __setattr__(self, name: str, value: object = None) -> None:
        if not stays(value, _get(self, "_read").get(name)):
            raise _get(self, "_mirror").refuse_store(f"the attribute `{name}` of a module")

    __delattr__ = __setattr__


def _module_attribute(mirror: Mirror, module: types.ModuleType, name: str) -> Any:
    guards = mirror.guards
    value = getattr(module, name, MISSING)  # which may import a submodule, as np.linalg does
    if vars(module).get(name, MISSING) is value is not MISSING:
        source = guards.step(guards.fixed(vars(module)), "{}[{}]", name)
    else:
        source = guards.step(guards.fixed(module), "getattr({}, {}, {})", name, MISSING)
    return MISSING if mirror.is_missing(value, source) else mirror.of(value, source)


class List(list[Any]):
    """A copy that refuses changes at the line that makes them. It is filled at once: C code reads it raw."""

    __slots__ = ("_mirror",)
    _mirror: Mirror

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return list

    def __reduce_ex__(self, protocol: object) -> Any:
        return list, (list(self),)

    def __setitem__(self, index: Any, value: Any) -> None:
        if not (isinstance(index, int | np.integer) and stays(value, self[index])):
            self._refuse()

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise self._mirror.refuse_store("a list")


class Dict(dict[Any, Any]):
    """Reads the keys that are asked for, and all of them only for a method that needs them all."""

    __slots__ = ("_filled", "_mirror", "_read", "_real", "_source")

    def __init__(self, mirror: Mirror, real: Any, source: Source) -> None:
        self._mirror, self._real, self._source = mirror, real, source
        self._read: dict[object, Any] = {}
        self._filled = False
        # What dict.items(d) or dict.get(d, key) would find, going past the methods here.
        unread = opaque(
            mirror, real, "a captured dict is read by a method of `dict` itself", "Call d.method()."
        )
        dict.update(self, dict.fromkeys([key for key in real if type(key) is str], unread))
        intact = unchanged(lambda: dict.values(self))
        mirror.watch(lambda: self._filled or intact(), "a dict")

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._real)

    def get(self, key: Any, default: Any = None, /) -> Any:
        if self._filled or not trust.is_constant(key):
            return dict.get(self._fill(), key, default)
        if key not in self._read:
            value = self._real.get(key, MISSING)
            source = self._mirror.guards.step(self._source, "{}.get({}, {})", key, MISSING, item=True)
            self._read[key] = (
                MISSING if self._mirror.is_missing(value, source) else self._mirror.of(value, source)
            )
        return default if self._read[key] is MISSING else self._read[key]

    def __contains__(self, key: object) -> bool:
        if self._filled or not trust.is_constant(key):
            return dict.__contains__(self._fill(), key)
        guards, found = self._mirror.guards, key in self._real
        guards.require(f"{guards.name(key)} {'in' if found else 'not in'} {self._source.name}")
        return found

    def __getitem__(self, key: Any) -> Any:
        if (value := self.get(key, MISSING)) is MISSING:
            if type(self._real) is collections.defaultdict:
                self._refuse()
            raise KeyError(key)
        return value

    def __setitem__(self, key: Any, value: Any) -> None:
        if type(self._real) is types.MappingProxyType or not stays(value, self.get(key)):
            self._refuse()

    def copy(self) -> Any:
        if (kind := type(self._real)) is collections.defaultdict:
            return kind(self._mirror.attribute(self._real, self._source, "default_factory"), self.items())
        return (kind if kind is collections.OrderedDict else dict)(self.items())

    def _fill(self) -> Dict:
        if not self._filled:
            items = self._mirror.entries(self._real, self._source)
            dict.clear(self)
            dict.update(self, items)
            self._filled = True
            self._mirror.watch_entries(self, "a dict")
        return self

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise self._mirror.refuse_store("a dict")


def _after_filling(name: str) -> Callable[..., Any]:
    return lambda *args: getattr(dict, name)(*[arg._fill() if type(arg) is Dict else arg for arg in args])


def _on_a_copy(name: str) -> Callable[..., Any]:
    return lambda self, *args: getattr(self.copy(), name)(*args)


_METHODS: tuple[tuple[type, str, Callable[[str], object]], ...] = (
    (Dict, "keys values items __iter__ __reversed__ __len__ __eq__ __ne__", _after_filling),
    (Dict, "__or__ __ror__ __repr__ __reduce_ex__", _on_a_copy),
    (Dict, "clear pop popitem setdefault update __delitem__ __ior__", lambda _: Dict._refuse),
    (List, "append clear extend insert pop remove reverse sort", lambda _: List._refuse),
    (List, "__delitem__ __iadd__ __imul__", lambda _: List._refuse),
)
for _class, _names, _make in _METHODS:
    for _name in _names.split():
        setattr(_class, _name, _make(_name))


class _TypeType(type):
    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if len(args) != 1:
            return type(*args, **kwargs)
        (value,) = args
        if issubclass(type(value), type):
            metaclass = next(kind for kind in type(value).__mro__ if not kind.__module__.startswith("plait."))
            return cls if metaclass is type else metaclass
        disguised = is_traced(value) or issubclass(
            type(value), Opaque | Module | List | Dict | Local | Deferred
        )
        kind = value.__class__ if disguised or "__disguised__" in vars(type(value)) else type(value)
        return cls if kind is type else kind

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, type)

    def __subclasscheck__(cls, other: type) -> bool:
        return issubclass(other, type)


class Type(type, metaclass=_TypeType):
    """Stands in for `type`, so that `type(x) is np.ndarray` and `type(d) is dict` hold as they would."""


def unchanged(items: Callable[[], Any]) -> Callable[[], bool]:
    """A test of whether `items()` still gives the very objects that it gives now."""
    before = list(items())
    return lambda: len(now := list(items())) == len(before) and all(map(operator.is_, now, before))
