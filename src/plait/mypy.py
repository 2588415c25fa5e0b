"""A plugin for mypy, by which NumPy's functions too give Tensors for Tensors and TensorAsyncs for those.

NumPy's annotations know nothing of its dispatch: to them an argument is either no array at all, or one that
gives an ndarray. So this makes tensors arrays, and then puts right what the calls on them return.
"""

from __future__ import annotations

import pkgutil
import re
from collections.abc import Callable, Iterator
from functools import cache

import numpy as np
from mypy.nodes import ListExpr, StarExpr
from mypy.plugin import ClassDefContext, FunctionContext, MethodContext, Plugin
from mypy.plugins.common import add_method_to_class
from mypy.types import AnyType, Instance, TupleType, Type, UnionType, get_proper_type

from plait.streams.operators import BINARY, COMPARISONS, Operators
from plait.streams.promise import TensorAsync
from plait.streams.tensor import Tensor

_BASE, _NOW, _LATER = (f"{cls.__module__}.{cls.__name__}" for cls in (Operators, Tensor, TensorAsync))
_OPERATOR = re.compile(rf"numpy\..*\.__r?({'|'.join([*BINARY, *COMPARISONS, 'divmod'])})__")
_SEQUENCES = ("builtins.list", "builtins.tuple", "typing.Sequence")


class _Plugin(Plugin):
    def get_base_class_hook(self, fullname: str) -> Callable[[ClassDefContext], None] | None:
        return _add_array_method if fullname == _BASE else None

    def get_function_hook(self, fullname: str) -> Callable[[FunctionContext], Type] | None:
        return _result if fullname.startswith("numpy.") and _dispatches(fullname) else None

    def get_method_hook(self, fullname: str) -> Callable[[MethodContext], Type] | None:
        if not fullname.startswith("numpy."):
            return None
        return _result if _OPERATOR.fullmatch(fullname) else _result_of_ufunc


def plugin(version: str) -> type[Plugin]:
    return _Plugin


@cache
def _dispatches(fullname: str) -> bool:
    """Whether the function asks `__array_function__`, as `np.sum` does and `np.asarray` does not."""
    try:
        return isinstance(pkgutil.resolve_name(fullname), type(np.sum))
    except (ImportError, AttributeError, ValueError):  # a name that only the annotations have
        return False


def _add_array_method(context: ClassDefContext) -> None:
    if (array := context.api.named_type_or_none("numpy.ndarray")) is not None:
        add_method_to_class(context.api, context.cls, "__array__", [], array)
    elif not context.api.final_iteration:
        context.api.defer()


def _result_of_ufunc(context: MethodContext) -> Type:
    owner = get_proper_type(context.type)
    is_ufunc = isinstance(owner, Instance) and owner.type.has_base("numpy.ufunc")
    return _result(context) if is_ufunc else context.default_return_type


def _result(context: FunctionContext | MethodContext) -> Type:
    named = dict(zip(context.callee_arg_names, context.arg_types, strict=True))
    types = [each for formal in context.arg_types for each in formal]
    for given in (each for formal in context.args for each in formal):
        if isinstance(given, ListExpr):  # its own type is whatever the parameter asks for
            types += [context.api.get_expression_type(x) for x in given.items if not isinstance(x, StarExpr)]
    found = {tensor.type.fullname: tensor for each in types for tensor in _tensors(each)}
    tensor = found.get(_LATER) or found.get(_NOW)
    if tensor is None or named.get("out"):  # `out` is returned as it is
        return context.default_return_type
    return _replaced(context.default_return_type, tensor)


def _tensors(argument: Type) -> Iterator[Instance]:
    match get_proper_type(argument):
        case Instance() as found if found.type.fullname in (_NOW, _LATER):
            yield found
        case Instance() as sequence if sequence.type.fullname in _SEQUENCES:
            yield from _tensors(sequence.args[0])
        case TupleType(items=items):
            for item in items:
                yield from _tensors(item)


def _replaced(result: Type, tensor: Instance) -> Type:
    """With the tensor in the place of each array or scalar of NumPy's."""
    match get_proper_type(result):
        case AnyType():
            return tensor
        case Instance() as found if any(map(found.type.has_base, ("numpy.ndarray", "numpy.generic"))):
            return tensor
        case Instance() as sequence if sequence.type.fullname in _SEQUENCES:
            if not isinstance(get_proper_type(sequence.args[0]), AnyType):  # as a shape has
                return sequence.copy_modified(args=[_replaced(sequence.args[0], tensor)])
        case TupleType() as several:
            return several.copy_modified(items=[_replaced(item, tensor) for item in several.items])
        case UnionType(items=items):
            return UnionType.make_union(list(dict.fromkeys(_replaced(item, tensor) for item in items)))
    return result
