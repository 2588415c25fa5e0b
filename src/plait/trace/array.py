"""The stand-in for an array. It knows all about the array but its values, and hands each call to a rule."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from plait.base.dtypes import DType
from plait.base.sizes import Shape, Size, product
from plait.graph.ir import Node
from plait.trace.dispatch import NO_MUTATION, RULES, check_owner, record, refuse, unfused
from plait.trace.host import Term
from plait.trace.layout import Layout

if TYPE_CHECKING:
    from plait.trace.tracer import Tracer

ARITHMETIC: dict[str, np.ufunc] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "truediv": np.divide,
    "floordiv": np.floor_divide,
    "mod": np.remainder,
    "lshift": np.left_shift,
    "rshift": np.right_shift,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}
COMPARISONS: dict[str, np.ufunc] = {
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "eq": np.equal,
    "ne": np.not_equal,
}
_UNARY = {"neg": np.negative, "pos": np.positive, "abs": np.absolute, "invert": np.invert}


@dataclass(eq=False, slots=True)
class Memory:
    """What an array shares with its views. `source` is the argument that it is, if it is one."""

    node: Node
    strides: Shape
    source: Term | None = None
    users: list[weakref.ref[Traced]] = field(default_factory=list)


@dataclass(frozen=True, eq=False, slots=True)
class Step:
    """A view: `take(parent, how)` makes the real one. `how` may hold symbolic sizes."""

    parent: Step | None
    take: Callable[[Any, Any], Any]
    how: Any
    node: Node
    strides: Shape
    offset: Size


class Traced:
    """An ndarray, or a NumPy scalar if `scalar`, whose value is `node`.

    `element_strides` are those that NumPy would have given it. An array has a `memory` once it is an
    argument or has had a view, and a view has the `step` that leads to it from that memory.
    """

    __slots__ = ("__weakref__", "element_strides", "memory", "node", "scalar", "step", "tracer", "writeable")

    def __init__(self, tracer: Tracer, node: Node, strides: Shape, scalar: bool = False) -> None:
        self.tracer = tracer
        self.node = node
        self.element_strides = strides
        self.scalar = scalar
        self.writeable = True
        self.memory: Memory | None = None
        self.step: Step | None = None

    @property
    def layout(self) -> Layout:
        assume = self.tracer.assume
        if assume.replaced:
            return assume.resolve_all(self.node.shape), assume.resolve_all(self.element_strides)
        return self.node.shape, self.element_strides

    @property
    def extents(self) -> Shape:
        return self.layout[0]

    def dummy(self, shape: tuple[int, ...] | None = None) -> Any:
        """Real ones of the same kind, by default with all extents 1, to ask NumPy what it would do."""
        ones = np.ones((1,) * self.ndim if shape is None else shape, self.dtype)
        return ones[()] if self.scalar else ones

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """What `isinstance` tries after the real type."""
        return self.dtype.type if self.scalar else np.ndarray

    @property
    def dtype(self) -> DType:
        return self.node.dtype

    @property
    def ndim(self) -> int:
        return len(self.node.shape)

    def __getattr__(self, name: str) -> Any:
        match name:
            case "shape":
                return tuple(map(self.tracer.extent, self.extents))
            case "size" | "nbytes":
                return self.tracer.extent(product(self.extents) * (1 if name == "size" else self.itemsize))
            case "itemsize" | "device" | "__array_priority__":
                return getattr(self.dummy(), name)
        attribute = getattr(self.__class__, name, None)
        if attribute is None or name in Traced.__slots__:
            raise AttributeError(f"'numpy.{self.__class__.__name__}' object has no attribute '{name}'")
        implementation = RULES.get(f"ndarray.{name}")
        if not callable(attribute):
            if name.startswith("__array_"):
                self.__array__()
            return record(self.tracer, implementation or partial(_unfused, name), self)
        if name in ("item", "tolist", "tobytes"):
            return lambda *args, **kwargs: self._needs_value(f"`.{name}()`")
        return partial(record, self.tracer, implementation or partial(_unfused, name), self)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        return record(self.tracer, RULES[np.ufunc], ufunc, method, *inputs, **kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function not in RULES:
            check_owner(self.tracer)
            raise unfused(f"{function.__module__}.{function.__name__}".replace("numpy.", "np."))
        return record(self.tracer, RULES[function], *args, **kwargs)

    def __array_namespace__(self, *, api_version: str | None = None) -> object:
        return self.tracer.namespace

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NoReturn:
        self._needs_value(
            "a conversion such as np.asarray(x), np.float32(x), np.sum([x, y]) or table[x]",
            "Use the value as it is, with .astype(dtype) for a cast and np.stack for a list of arrays.",
        )

    def _needs_value(self, what: str, remedy: str = "Keep it as an array, or return it.") -> NoReturn:
        check_owner(self.tracer)
        raise refuse(f"{what} needs the value of an array, which is not known while tracing", remedy)

    def __bool__(self) -> bool:
        if isinstance(size := product(self.extents), int) and size != 1:
            record(self.tracer, lambda _: bool(np.empty(min(size, 2))))
        self._needs_value("`if`, like any use as a bool,", "Use np.where(condition, a, b).")

    def __hash__(self) -> int:
        if self.scalar:
            self._needs_value("`hash`")
        raise TypeError("unhashable type: 'numpy.ndarray'")

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("len() of unsized object")
        return operator.index(self.shape[0])

    def __iter__(self) -> Iterator[Traced]:
        if not self.ndim:
            raise TypeError("iteration over a 0-d array")
        return (self[i] for i in range(len(self)))

    def __getitem__(self, key: Any) -> Traced:
        result: Traced = record(self.tracer, RULES[operator.getitem], self, key)
        return result

    def __setitem__(self, key: Any, value: Any) -> NoReturn:
        check_owner(self.tracer)
        raise refuse("assigning to elements changes an array in place", NO_MUTATION)

    def __contains__(self, item: object) -> bool:
        self._needs_value("`in`", "Use (x == value).any() with np.where.")

    def __copy__(self) -> Any:
        return self if self.scalar else self.copy("K")

    def __deepcopy__(self, memo: object) -> Any:
        return self.__copy__()

    def __repr__(self) -> str:
        return f"<traced {self.dtype}[{', '.join(map(str, self.extents))}]>"

    def __format__(self, spec: str) -> str:
        return self._needs_value("formatting") if spec else repr(self)


def _unfused(name: str, *args: object, **kwargs: object) -> NoReturn:
    raise unfused(f"ndarray.{name}")


def _operator(key: object, *leading: object, reflected: bool = False) -> Callable[[Traced, Any], Any]:
    def method(self: Traced, other: Any) -> Any:
        if getattr(type(other), "__array_ufunc__", True) is None:
            return NotImplemented
        return record(self.tracer, RULES[key], *leading, *((other, self) if reflected else (self, other)))

    return method


def _in_place(ufunc: np.ufunc) -> Callable[[Traced, Any], Any]:
    def method(self: Traced, other: Any) -> Any:
        # A scalar is immutable, so Python goes on to the plain operator.
        return (
            NotImplemented if self.scalar else record(self.tracer, RULES[operator.iadd], ufunc, self, other)
        )

    return method


def _assignable(name: str) -> property:
    def assign(self: Traced, value: object) -> None:
        raise refuse(f"assigning to `.{name}` changes an array in place", NO_MUTATION)

    known = vars(Traced).get(name)
    return property(known.fget if known else lambda self: self.__getattr__(name), assign)


def _install() -> None:
    methods: dict[str, object] = {}
    for name, ufunc in {**ARITHMETIC, "divmod": np.divmod, "matmul": np.matmul, "pow": np.power}.items():
        how = (operator.pow,) if ufunc is np.power else (np.ufunc, ufunc, "__call__")
        methods[name] = _operator(*how)
        methods[f"r{name}"] = _operator(*how, reflected=True)
        if ufunc.nout == 1:
            methods[f"i{name}"] = _in_place(ufunc)
    for name, ufunc in COMPARISONS.items():
        methods[name] = _operator(np.ufunc, ufunc, "__call__")
    for name, unary in _UNARY.items():
        methods[name] = lambda self, ufunc=unary: self.__array_ufunc__(ufunc, "__call__", self)
    for name in ("float", "int", "complex", "index", "round", "trunc", "floor", "ceil"):
        methods[name] = lambda self, *args, name=name: self._needs_value(f"`{name}()`")
    methods["reduce_ex"] = lambda self, protocol: self._needs_value("pickling")
    for name, method in methods.items():
        setattr(Traced, f"__{name}__", method)
    for name in ("shape", "dtype", "strides", "real", "imag", "flat"):
        setattr(Traced, name, _assignable(name))


_install()
