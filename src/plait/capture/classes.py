"""Classes and instances in the mirror.

Each of the user's classes gets a twin: a real class with twins for bases, whose members are read from the
original on first use. So `isinstance`, `super`, `match`, operators and descriptors need no imitation, and
objects that the function makes are ordinary instances of twins. A captured object is an empty instance of
its twin, whose attributes are read from the original.
"""

from __future__ import annotations

import enum
import functools
import types
import typing
from typing import TYPE_CHECKING, Any

from plait.capture import trust
from plait.capture.guards import MISSING, Source
from plait.capture.standins import Dict, stays, unchanged

if TYPE_CHECKING:
    from plait.capture.mirror import Mirror

_SCALAR_BASES = (int, float, str)
INSTANCE_BASES = (object, types.SimpleNamespace, tuple, list, dict, *_SCALAR_BASES)

_LAYOUT = frozenset(
    {"__dict__", "__weakref__", "__slots__", "__abstractmethods__", "_abc_impl", "__slotnames__"}
    | {"__classcell__", "__classdictcell__"}  # a library that copies a class's namespace may leave them there
)
_READ_BY_PYTHON = frozenset({"__module__", "__doc__", "__qualname__"})
_NEED_ALL_ATTRIBUTES = frozenset({"__reduce_ex__", "__reduce__", "__getstate__", "__replace__"})
_ORIGINAL = "__original__"


def native_base(cls: type) -> type:
    """The class that gives its instances their memory layout."""
    while trust.is_python_class(cls) or cls is typing.Generic:  # native since 3.12, but without state
        assert cls.__base__ is not None
        cls = cls.__base__
    return cls


def original(cls: type) -> Any:
    """The class that `cls` is the twin of, if it is one."""
    return _own(cls).get(_ORIGINAL, (None, None))[0]


def instantiate(cls: type, base: Any, contents: Any, attributes: dict[str, Any]) -> Any:
    """An instance of `cls`, whose native base is `base`, made without running any of its code."""
    immutable = base is tuple or base in _SCALAR_BASES
    instance = base.__new__(cls, contents) if immutable else base.__new__(cls)
    if contents is not None and not immutable:
        base.__init__(instance, contents)
    for name, value in attributes.items():
        if type(slot := _lookup(cls, name)) is types.MemberDescriptorType:
            slot.__set__(instance, value)
        else:
            attributes_of(instance)[name] = value
    return instance


def attributes_of(instance: object) -> dict[str, Any]:
    try:
        attributes: dict[str, Any] = object.__getattribute__(instance, "__dict__")
    except AttributeError:
        return {}
    return attributes


_own = vars(type)["__dict__"].__get__  # a class's namespace, whatever its metaclass says


def _lookup(cls: type, name: str) -> Any:
    return next((_own(base)[name] for base in cls.__mro__ if name in _own(base)), MISSING)


def _is_data_descriptor(member: object) -> bool:
    return hasattr(type(member), "__set__") or hasattr(type(member), "__delete__")


def _slot(instance: object, name: str) -> Any:
    try:
        return object.__getattribute__(instance, name)
    except AttributeError:
        return MISSING


class _Member:
    """An entry of a class's namespace, mirrored when it is first used."""

    def __init__(self, mirror: Mirror, cls: type, name: str) -> None:
        self.mirror, self.cls, self.name = mirror, cls, name
        self.real = _own(cls)[name]

    @functools.cached_property
    def _source(self) -> Source:
        return self.mirror.classes.member_source(self.cls, self.name)

    def _value(self) -> Any:
        if "value" not in vars(self):
            self.value = self.mirror.of(self.real, self._source)
        return self.value

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if not self.mirror.is_open():  # twins linger until collected, and abc looks at every subclass
            return getattr(self.cls, self.name)
        value = self._value()
        bind = getattr(type(value), "__get__", None) if hasattr(type(self.real), "__get__") else None
        return value if bind is None else bind(value, instance, owner)


class _DataMember(_Member):
    def __set__(self, instance: object, value: object) -> None:
        self._value().__set__(instance, value)

    def __delete__(self, instance: object) -> None:
        self._value().__delete__(instance)


class _TwinType(type):
    """The metaclass of twins, and so of the classes that a traced function derives from them."""

    def __setattr__(cls, name: str, value: object) -> None:
        if original(cls) is not None and name != "__slotnames__":  # a cache of copyreg's
            raise _own(cls)[_ORIGINAL][1].refuse_store(f"the class attribute {cls.__name__}.{name}")
        super().__setattr__(name, value)

    def __delattr__(cls, name: str) -> None:
        if original(cls) is not None:
            setattr(cls, name, None)
        super().__delattr__(name)

    @property  # type: ignore[misc, unused-ignore]
    def __dict__(cls) -> Any:  # type: ignore[override, misc, unused-ignore]
        real, mirror = _own(cls).get(_ORIGINAL, (None, None))
        if real is None or not mirror.is_open():
            return _own(real or cls)
        return Dict(mirror, _own(real), mirror.guards.fixed(_own(real)))

    def __instancecheck__(cls, value: object) -> bool:
        real, mirror = _own(cls).get(_ORIGINAL, (None, None))
        if getattr(real, "_is_protocol", False) and mirror.is_open():
            return type.__instancecheck__(cls, value) or mirror.substitutes.follows(value, real)
        return type.__instancecheck__(cls, value) or _TwinType.__subclasscheck__(cls, value.__class__)

    def __subclasscheck__(cls, other: type) -> bool:
        real, mirror = _own(cls).get(_ORIGINAL, (None, None))
        if real is None or not mirror.is_open():
            return type.__subclasscheck__(cls, other)
        other = mirror.real(other)
        if type.__subclasscheck__(cls, other) or mirror.substitutes.is_registered(other, real):
            return True
        return issubclass(other, real)


@functools.cache
def _twin_type(metaclass: type) -> Any:
    if metaclass is type:
        return _TwinType
    return type(metaclass.__name__, (*map(_twin_type, metaclass.__bases__), metaclass), {})


class Classes:
    def __init__(self, mirror: Mirror) -> None:
        self.mirror = mirror
        self.twins: dict[type, type] = {}
        self.read: dict[tuple[int, str], Any] = {}

    @staticmethod
    def can_copy(cls: type) -> bool:
        users = [base for base in cls.__mro__ if not trust.is_pure_class(base)]
        return trust.is_pure_class(type(cls)) and all(
            trust.is_python_class(base) and "__getattribute__" not in _own(base) for base in users
        )

    def member_source(self, cls: type, name: str) -> Source:
        guards = self.mirror.guards
        return guards.step(Source(guards.name(_own(cls)), id(cls)), "{}[{}]", name)

    def twin(self, cls: type) -> type:
        """For a library's class, which needs no twin, this is a subclass for its captured instances."""
        if cls not in self.twins:
            namespace: dict[str, Any]
            if trust.is_pure_class(cls):
                bases = [cls]
                namespace = {"__class__": property(lambda _: cls), "__disguised__": True}
            else:
                bases = [base if trust.is_pure_class(base) else self.twin(base) for base in cls.__bases__]
                namespace = self._members(cls)
            namespace |= {"__qualname__": cls.__qualname__, _ORIGINAL: (cls, self.mirror)}
            # type.__new__ runs no metaclass, and the first base keeps __init_subclass__ from running again.
            twin = type.__new__(_twin_type(type(cls)), cls.__name__, (self._hooks(cls), *bases), namespace)
            if abstract := getattr(cls, "__abstractmethods__", None):
                type.__setattr__(twin, "__abstractmethods__", abstract)
            self.twins[cls] = twin
            self.mirror.remember(cls, self.mirror.guards.fixed(cls), twin, unique=False)
        return self.twins[cls]

    def _members(self, cls: type) -> dict[str, Any]:
        guards, members = self.mirror.guards, dict(_own(cls))
        # One guard for every name that is absent, including those that operators look up unseen.
        guards.require(f"[*{guards.name(_own(cls))}] == {guards.name([*members])}")
        namespace = {}
        for name, member in members.items():
            if name in _READ_BY_PYTHON or (name == "__hash__" and member is None):
                namespace[name] = member
            elif name not in _LAYOUT and type(member) is not types.MemberDescriptorType:
                namespace[name] = (_DataMember if _is_data_descriptor(member) else _Member)(
                    self.mirror, cls, name
                )
        return namespace

    def _hooks(self, cls: type) -> type:
        """The base that comes right after a twin, and sends captured instances to their originals."""
        mirror, read = self.mirror, self._attribute

        class Hooks:
            __slots__ = ()

            def __init_subclass__(cls, **options: Any) -> None:
                if original(cls) is None:
                    super().__init_subclass__(**options)

            def __getattribute__(self, name: str) -> Any:
                value = MISSING if mirror.origin(self) is None else read(self, name)
                return object.__getattribute__(self, name) if value is MISSING else value

            def __setattr__(self, name: str, value: object) -> None:
                if mirror.origin(self) is None:
                    return super().__setattr__(name, value)
                if isinstance(_lookup(type(self), name), _DataMember):
                    return object.__setattr__(self, name, value)
                if not stays(value, read(self, name)):
                    raise mirror.refuse_store(f"the attribute `{name}` of a {type(self).__name__}")

            def __dir__(self) -> Any:
                raise mirror.refuse("`dir` of an object cannot be followed", "Use vars(obj), or name them.")

            def __delattr__(self, name: str) -> None:
                if mirror.origin(self) is not None:
                    raise mirror.refuse_store(f"the attribute `{name}` of a {type(self).__name__}")
                super().__delattr__(name)

        if issubclass(cls, types.SimpleNamespace):  # its native comparison would see no attributes
            type.__setattr__(Hooks, "__eq__", _same_namespace)
        return Hooks

    def instance(self, real: Any, source: Source, base: Any) -> Any:
        mirror, guards, twin = self.mirror, self.mirror.guards, self.twin(type(real))
        contents = None
        if base is tuple:
            contents = mirror.items(*self._native(real, source, _as_tuple))
        elif base in _SCALAR_BASES:
            contents, place = self._native(real, source, getattr(base, "__getnewargs__"))  # noqa: B009
            guards.require_value(place, contents)
            (contents,) = contents
        instance = mirror.remember(real, source, instantiate(twin, base, contents, {}))
        what = f"a {type(real).__name__}"
        if base is list:
            list.extend(instance, mirror.items(*self._native(real, source, list.copy)))
            mirror.watch(unchanged(lambda: list.copy(instance)), what)
        elif base is dict:
            dict.update(instance, mirror.entries(*self._native(real, source, _as_dict)))
            mirror.watch_entries(instance, what)
        # object.__setattr__ goes past the hooks. Only what was read from the original may be there.
        stored, key = attributes_of(instance), id(instance)
        mirror.watch(lambda: all(self.read.get((key, n), MISSING) is stored[n] for n in stored), what)
        return instance

    def _native(self, real: Any, source: Source, convert: Any) -> tuple[Any, Source]:
        return convert(real), self.mirror.guards.step(source, "{1}({0})", convert, item=True)

    def _attribute(self, instance: object, name: str) -> Any:
        """An attribute of a captured object itself, or MISSING if that is for its class to say."""
        if (key := (id(instance), name)) not in self.read:
            origin = self.mirror.origin(instance)
            assert origin is not None
            self.read[key] = self._read_attribute(*origin, name)
            if name in _NEED_ALL_ATTRIBUTES:  # copy.copy is about to read the instance natively
                members = [name for base in type(origin[0]).__mro__ for name in _own(base)]
                names = [
                    *(self._attribute(instance, "__dict__") if attributes_of(origin[0]) else ()),
                    *members,
                ]
                found = {n: self._attribute(instance, n) for n in names if not n.startswith("__")}
                attributes_of(instance).update({n: v for n, v in found.items() if v is not MISSING})
        return self.read[key]

    def _read_attribute(self, real: object, source: Source, name: str) -> Any:
        mirror, guards = self.mirror, self.mirror.guards
        member, attributes = _lookup(type(real), name), _slot(real, "__dict__")
        if name == "__dict__":
            return MISSING if attributes is MISSING else mirror.attribute(real, source, name)
        if type(member) is types.MemberDescriptorType:
            value, place = _slot(real, name), guards.step(source, "{1}({0}, {2})", _slot, name)
            return MISSING if mirror.is_missing(value, place) else mirror.of(value, place)
        if attributes is MISSING or _is_data_descriptor(member):
            return MISSING
        if name in attributes:
            return mirror.of(attributes[name], guards.step(source, "getattr({}, {})", name))
        guards.require(f"{guards.name(name)} not in {source.name}.__dict__")
        return MISSING


def _same_namespace(a: object, b: object) -> bool:
    return isinstance(b, types.SimpleNamespace) and vars(a) == vars(b)


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return tuple(tuple.__iter__(value))


def _as_dict(value: Any) -> dict[Any, Any]:
    return dict(dict.items(value))


def is_named_tuple(kind: type) -> bool:
    """Whether its instances are only their items, which have names."""
    return issubclass(kind, tuple) and hasattr(kind, "_fields") and not kind.__dictoffset__


def is_library_descriptor(value: object) -> bool:
    """Descriptors that only read the instance they are given, which may as well be a twin's."""
    kind = type(value)
    return kind.__name__ == "_tuplegetter" or (kind is enum.property and value.fget is None)  # type: ignore[attr-defined]
