"""A finished trace: which values the graph must compute, and how a call gets from them to its results."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from plait.base.dag import postorder
from plait.base.errors import PlaitError, ShapeError
from plait.base.sizes import Poly, Shape, Symbol, evaluate, product
from plait.base.source import Line
from plait.base.strided import may_share
from plait.graph.ir import Broadcast, Graph, Node, Output
from plait.graph.stores import Store
from plait.trace.array import Traced
from plait.trace.assumptions import Assumptions
from plait.trace.host import SIZES, Term, replay, subterms
from plait.trace.layout import named_order
from plait.trace.memory import Memory, Step
from plait.trace.number import Number

Sizes: TypeAlias = Mapping[Symbol, int]
Condition: TypeAlias = Callable[[Sequence[object], Sizes], bool]

_COMPUTED = Term()  # the graph's outputs
_MOST_PIECES = 32  # views are checked for overlap in pairs
_quietly = np.errstate(all="ignore")


@dataclass(frozen=True, slots=True)
class Check:
    """An error that depends on the data: it is raised if the bool `failed` is true."""

    failed: Node
    problem: str
    line: Line | None
    kind: type[Exception] = ShapeError


@dataclass(frozen=True, slots=True)
class Recipe:
    """Terms for the checks and the leaves. It is `plain` if the leaves are just the graph's outputs."""

    checks: tuple[Term, ...]
    leaves: tuple[object, ...]
    plain: bool


@dataclass(frozen=True, eq=False)
class Trace:
    """`condition(sources, sizes)` says whether the trace is right for a call; None means always."""

    graph: Graph
    condition: Condition | None
    sources: tuple[Term, ...]
    feeds: tuple[object, ...]  # for each input of the graph, a term or a constant array
    recipe: Recipe
    computes_numbers: bool
    stores: tuple[Store, ...] = ()  # no check has failed if they change anything
    errors: tuple[type[Exception], ...] = ()  # that its checks raise

    @property
    def constants(self) -> list[object]:
        return [feed for feed in self.feeds if type(feed) is not Term]

    def bind(
        self, run: Callable[..., Sequence[Any]] | None, sizes: Sizes, view: Callable[..., Any] | None = None
    ) -> Callable[..., Sequence[Any]]:
        """The function from sources to leaves, given the one from the graph's inputs to its outputs.

        For arrays that are not NumPy's, `view(take, array, how)` does what `take(array, how)` would.
        """
        direct = len(self.feeds) == len(self.sources) and all(map(operator.is_, self.feeds, self.sources))
        if run is not None and direct and self.recipe.plain:
            return run
        effects, leaves = (*self.recipe.checks, *[_COMPUTED] * bool(self.stores)), self.recipe.leaves
        terms = postorder([root for root in (*self.feeds, *leaves) if type(root) is Term], subterms)
        given = {term: _concrete(term.args[0], sizes) for term in terms if SIZES in subterms(term)}
        if view is not None:
            given |= {term: Term(view, (term.function, *term.args)) for term in terms if _is_view(term)}
        given[_COMPUTED] = Term(run, self.feeds)
        if self.recipe.plain and run is not None:
            inputs = replay(self.sources, self.feeds, given)
            call = lambda *sources: run(*inputs(*sources))  # noqa: E731
        else:
            values = replay(self.sources, (*leaves, *effects), given)
            call = (lambda *sources: values(*sources)[: len(leaves)]) if effects else values
        return _quietly(call) if self.computes_numbers else call


def _is_view(term: Term) -> bool:
    return any(arg.function is _concrete for arg in subterms(term))


def _concrete(how: Any, sizes: Sizes) -> Any:
    match how:
        case Poly():
            return evaluate(how, sizes)
        case tuple():
            return tuple(_concrete(part, sizes) for part in how)
        case slice():
            return slice(*_concrete((how.start, how.stop, how.step), sizes))
    return how


def _raise_if(failed: Any, kind: type[Exception], problem: str, line: Line | None) -> None:
    if failed:
        if issubclass(kind, PlaitError):
            raise kind(problem, line)
        error = kind(problem)
        if line is not None:
            error.add_note(f"  {line.quote()}")
        raise error


class Results:
    """Chooses the graph's outputs, such that the leaves share memory wherever NumPy's would."""

    def __init__(self, leaves: Sequence[object], checks: Sequence[Check]) -> None:
        self.outputs: list[Output] = []
        self._fresh: list[Term] = []
        self._made: dict[Memory | Step, Term] = {}
        arrays = {id(leaf): leaf for leaf in leaves if isinstance(leaf, Traced)}
        sharing: dict[Memory, list[Step | None]] = defaultdict(list)
        for array in arrays.values():
            if array.memory is not None and array.memory.source is None:
                sharing[array.memory].append(array.step)
        self._pieces = {piece for memory, steps in sharing.items() for piece in _pieces(memory, steps)}
        terms = {key: self._term(array) for key, array in arrays.items()}
        results = tuple(
            leaf.term if isinstance(leaf, Number) else terms.get(id(leaf), leaf) for leaf in leaves
        )
        raises = tuple(
            Term(_raise_if, (self._output(c.failed, ()), c.kind, c.problem, c.line)) for c in checks
        )
        plain = len(results) == len(self._fresh) and all(map(operator.is_, results, self._fresh))
        self.recipe = Recipe(raises, results, plain)

    def _output(self, node: Node, strides: Shape) -> Term:
        self._fresh.append(Term(operator.getitem, (_COMPUTED, len(self.outputs))))
        self.outputs.append(Output(node, named_order("K", (node.shape, strides))))
        return self._fresh[-1]

    def _term(self, array: Traced) -> Term:
        if (memory := array.memory) is None:
            term = self._output(array.node, array.element_strides)
            return Term(operator.getitem, (term, ())) if array.scalar else term
        pending, step = [], array.step
        while step is not None and step not in self._made and step not in self._pieces:
            pending.append(step)
            step = step.parent
        if (base := step or memory) not in self._made:
            self._made[base] = memory.source or self._output(memory.read(step), base.strides)
        term = self._made[base]
        for step in reversed(pending):
            term = self._made[step] = Term(step.take, (term, Term(_concrete, (step.how, SIZES))))
        return term


def _pieces(memory: Memory, returned: Sequence[Step | None]) -> list[Step]:
    """Slices of a temporary that can be computed in its stead, because nobody could tell."""
    pieces: dict[Step, None] = {}
    for step in returned:
        piece = None
        while step is not None:
            if isinstance(step.node.op, Broadcast):
                piece = None  # its elements share memory, which those of a computed array do not
            elif piece is None and product(step.node.shape) != product((step.parent or memory).node.shape):
                piece = step
            step = step.parent
        if piece is None:
            return []
        pieces[piece] = None
    windows = [(piece.offset, piece.node.shape, piece.strides) for piece in pieces]
    if len(pieces) > _MOST_PIECES or any(may_share(a, b) for a, b in itertools.combinations(windows, 2)):
        return []
    return list(pieces)


def _same(a: Any, b: Any) -> bool:
    """Equality that tells 0.0 from -0.0, and lets NaN match NaN."""
    if a is b:
        return True
    if type(a) is not type(b):
        return False
    if isinstance(a, complex | np.complexfloating):
        return _same(a.real, b.real) and _same(a.imag, b.imag)
    if a == b:
        return bool(a != 0 or math.copysign(1, a) == math.copysign(1, b))
    return bool(a != a and b != b)


def condition(
    sources: Sequence[Term], guards: Mapping[Term, object], assume: Assumptions
) -> Condition | None:
    assumed = functools.lru_cache(256)(lambda items: assume.hold(dict(items)))
    if not guards:
        return (lambda _, sizes: assumed(tuple(sizes.items()))) if assume.facts else None
    outcomes = replay((SIZES, *sources), list(guards), {})
    expected = list(guards.values())

    @_quietly
    def holds(values: Sequence[object], sizes: Sizes) -> bool:
        if assume.facts and not assumed(tuple(sizes.items())):
            return False
        try:
            return all(map(_same, outcomes(sizes, *values), expected))
        except (ArithmeticError, ValueError, TypeError):
            return False  # tracing again raises it where the function can catch it

    return holds
