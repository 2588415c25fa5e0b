"""Python calls that are made again at every call of a fused function: scalar arithmetic, guards, views."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

from plait.base.dag import postorder


@dataclass(frozen=True, eq=False, slots=True)
class Term:
    """`function(*args)`, where the arguments are terms or plain values. Without a function, a parameter."""

    function: Callable[..., Any] | None = None
    args: tuple[Any, ...] = ()


SIZES = Term()
"""The mapping from symbols to their values."""


def subterms(term: Term) -> list[Term]:
    return [arg for arg in term.args if type(arg) is Term]


def replay(
    parameters: Sequence[Term], results: Sequence[object], given: Mapping[Term, object]
) -> Callable[..., Sequence[Any]]:
    """A function from the parameters' values to the results'. `given` replaces terms by terms or values."""

    def actual(values: Sequence[object]) -> list[object]:
        return [given.get(value, value) if type(value) is Term else value for value in values]

    def needed(values: Sequence[object]) -> list[Term]:
        return [value for value in actual(values) if type(value) is Term]

    terms = postorder(needed(results), lambda term: needed(term.args))
    calls = [(term, term.function) for term in terms if term.function is not None]
    slots = {term: slot for slot, term in enumerate([*parameters, *(term for term, _ in calls)])}
    rest: list[object] = [None] * len(calls)

    def slot_of(value: object) -> int:
        if type(value) is Term:
            return slots[value]
        rest.append(value)
        return len(parameters) + len(rest) - 1

    def getter(values: Sequence[object]) -> Callable[[list[Any]], Sequence[Any]]:
        picks = [slot_of(value) for value in actual(values)]
        if len(picks) > 1:
            return itemgetter(*picks)
        return itemgetter(slice(picks[0], picks[0] + 1) if picks else slice(0))

    steps = [(slots[term], function, getter(term.args)) for term, function in calls]
    get_results = getter(results)

    def call(*arguments: object) -> Sequence[Any]:
        values = [*arguments, *rest]
        for slot, function, get_args in steps:
            values[slot] = function(*get_args(values))
        return get_results(values)

    return call
