"""The stand-in for an array. It knows all about the array but its values, and hands each call to a rule."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from plait.base.dtypes import DType
from plait.base.sizes import Shape, product
from plait.graph.ir import Node
from plait.trace.dispatch import NO_MUTATION, RULES, check_owner, nested, record, refuse, unfused
from plait.trace.layout import Layout
from plait.trace.memory import Memory, Step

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
_COMPLEX_NAMES = {complex, np.complex64, np.complex128, "complex", "complex64", "complex128", "c8", "c16"}
_TYPED = (np.ndarray, np.generic, np.dtype)
_UNARY = {"neg": np.negative, "pos": np.positive, "abs": np.absolute, "invert": np.invert}


class Traced:
    """An ndarray, or a NumPy scalar if `scalar`, whose value is `node`.

    `element_strides` are those that NumPy would have given it. An array has a `memory` once it is an
    argument or has had a view, and a view has the `step` that leads to it from that memory. `permit` is
    called before a write: it says whether the real array is writeable, or refuses.
    """

    __slots__ = (
        *("__weakref__", "_node", "_version", "element_strides", "memory"),
        *("permit", "scalar", "step", "tracer", "writeable"),
    )

    def __init__(self, tracer: Tracer, node: Node, strides: Shape, scalar: bool = False) -> None:
        self.tracer = tracer
        self._node, self._version = node, 0
        self.element_strides = strides
        self.scalar = scalar
        self.writeable = True
        self.permit: Callable[[], bool] | None = None
        self.memory: Memory | None = None
        self.step: Step | None = None

    @property
    def node(self) -> Node:
        if (memory := self.memory) is not None:
            memory.read_after = len(self.tracer.changed)
            if self._version != memory.version:
                self._node, self._version = memory.read(self.step), memory.version
        return self._node

    @node.setter
    def node(self, node: Node) -> None:
        if self.memory is None:
            self._node = node
        else:
            self.memory.write(self.step, node)

    @property
    def first(self) -> Node:
        """Its value before any write to its memory. Views are built on this, which reads nothing."""
        return self._node if self.memory is None else (self.step or self.memory).node

    @property
    def place(self) -> object:
        """Equal for arrays that are the same view of one memory."""
        return self.memory, self.step.offset if self.step else 0, self.layout

    @property
    def layout(self) -> Layout:
        assume = self.tracer.assume
        if assume.replaced:
            return assume.resolve_all(self._node.shape), assume.resolve_all(self.element_strides)
        return self._node.shape, self.element_strides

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
        return self._node.dtype

    @property
    def ndim(self) -> int:
        return len(self._node.shape)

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
        return partial(_call, attribute, implementation, self, self)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        if any(map(_goes_first, inputs)):
            return NotImplemented
        if _is_complex((inputs, kwargs)):
            return record(self.tracer, RULES["library"], getattr(ufunc, method), *inputs, **kwargs)
        return record(self.tracer, RULES[np.ufunc], ufunc, method, *inputs, **kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if any(hasattr(kind, "defers_traced") for kind in types):
            return NotImplemented
        return _call(function, RULES.get(function), self, *args, **kwargs)

    def __array_namespace__(self, *, api_version: str | None = None) -> object:
        np.empty(0).__array_namespace__(api_version=api_version)  # type: ignore[arg-type]  # it may refuse
        return self.tracer.namespace

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NoReturn:
        self._needs_value(
            "a conversion to a real array",
            "Use .astype(dtype) for a cast and np.stack for a list of arrays, or make this call outside.",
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

    def __setitem__(self, key: Any, value: Any) -> None:
        record(self.tracer, RULES[operator.setitem], self, key, value)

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


def _goes_first(other: object) -> bool:
    """Whether it is a stand-in of another kind, which knows what to do with a traced array."""
    return hasattr(type(other), "defers_traced")


def _is_complex(value: Any) -> bool:
    """Whether it holds a complex constant, or names a complex dtype."""
    for leaf in nested(value):
        if issubclass(kind := type(leaf), _TYPED):
            if getattr(leaf, "dtype", leaf).kind == "c":
                return True
        elif kind is complex or (kind in (str, type) and leaf in _COMPLEX_NAMES):
            return True
    return False


def _call(function: Any, implementation: Any, array: Traced, /, *args: Any, **kwargs: Any) -> Any:
    """A NumPy function or method: by its rule, or else as a library call."""
    if _is_complex((args, kwargs)):
        implementation = partial(RULES["complex"], function)
    if implementation is None:
        return record(array.tracer, RULES["library"], function, *args, **kwargs)
    return record(array.tracer, implementation, *args, **kwargs)


def _unfused(name: str, *args: object, **kwargs: object) -> NoReturn:
    raise unfused(f"ndarray.{name}")


def _operator(name: str, key: object, *leading: object, reflected: bool = False) -> Callable[..., Any]:
    def method(self: Traced, other: Any) -> Any:
        if getattr(type(other), "__array_ufunc__", True) is None or _goes_first(other):
            return NotImplemented
        operands = (other, self) if reflected else (self, other)
        if _is_complex(other) and name != "divmod":
            return record(self.tracer, partial(RULES["complex"], getattr(operator, f"__{name}__")), *operands)
        return record(self.tracer, RULES[key], *leading, *operands)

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
        methods[name] = _operator(name, *how)
        methods[f"r{name}"] = _operator(name, *how, reflected=True)
        if ufunc.nout == 1:
            methods[f"i{name}"] = _in_place(ufunc)
    for name, ufunc in COMPARISONS.items():
        methods[name] = _operator(name, np.ufunc, ufunc, "__call__")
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
