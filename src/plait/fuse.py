"""`plait.fuse`: trace a function for its arguments, compile the graph, and run it."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from plait.base.errors import FallbackWarning, TraceError


def set_num_threads(count: int) -> None:
    from plait.runtime import threads

    threads.set_num_threads(count)


def _map(leaf: Callable[[Any], Any], tree: Any) -> Any:
    if type(tree) in (tuple, list):
        return type(tree)(_map(leaf, item) for item in tree)
    if type(tree) is dict:
        return {name: _map(leaf, item) for name, item in tree.items()}
    return leaf(tree)


def _key(leaf: Any) -> Any:
    if isinstance(leaf, np.ndarray):
        return leaf.shape, leaf.strides, leaf.dtype
    return type(leaf) if isinstance(leaf, float | np.number) else (type(leaf), leaf)


def _native(leaf: Any) -> Any:
    if isinstance(leaf, np.ndarray) and not (leaf.flags.aligned and leaf.dtype.isnative):
        return leaf.astype(leaf.dtype.newbyteorder("="))
    return leaf


class Program:
    def __init__(self, fn: Callable[..., Any], arguments: Any) -> None:
        from plait.compiler import compile_graph
        from plait.cpu.target import host_target
        from plait.runtime.launch import runner
        from plait.trace.tracer import Tracer

        def stand_in(leaf: Any) -> Any:
            if isinstance(leaf, np.ndarray):
                return tracer.array(leaf.shape, leaf.dtype, tuple(s // leaf.itemsize for s in leaf.strides))
            return tracer.number(leaf) if isinstance(leaf, float | np.number) else leaf

        leaves: list[Any] = []
        with Tracer() as tracer:
            args, kwargs = _map(stand_in, arguments)
            self.tree = _map(leaves.append, fn(*args, **kwargs))
            self.trace = tracer.finish(leaves)
        self.compiled = compile_graph(self.trace.graph, host_target())
        self.kernels, self.source = self.compiled.kernels, self.compiled.source
        self.call = self.trace.bind(runner(self.compiled.plan) if self.trace.graph.outputs else None, {})

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        results = iter(self.call(*_sources(_map(_native, (args, kwargs)))))
        return _map(lambda _: next(results), self.tree)


def _sources(arguments: Any) -> list[Any]:
    leaves: list[Any] = []
    _map(leaves.append, arguments)
    return [leaf for leaf in leaves if isinstance(leaf, np.ndarray | float | np.number)]


def fuse(fn: Any = None, /, *, strict: bool = False) -> Any:
    if fn is None:
        return functools.partial(fuse, strict=strict)
    programs: dict[str, Program] = {}

    def compile(*args: Any, **kwargs: Any) -> Program:
        arguments = _map(_native, (args, kwargs))
        key = repr(_map(_key, arguments))
        program = programs.get(key)
        if program is None or (
            program.trace.condition and not program.trace.condition(_sources(arguments), {})
        ):
            program = programs[key] = Program(fn, arguments)
        return program

    @functools.wraps(fn)
    def fused(*args: Any, **kwargs: Any) -> Any:
        from plait.trace import current

        if current() is not None:
            return fn(*args, **kwargs)
        try:
            program = compile(*args, **kwargs)
        except TraceError as error:
            if strict:
                raise
            warnings.warn(str(error), FallbackWarning, stacklevel=2)
            return fn(*args, **kwargs)
        return program(*args, **kwargs)

    vars(fused).update(compile=compile, explain=lambda *a, **k: compile(*a, **k).compiled.explain())
    return fused
