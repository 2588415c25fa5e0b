"""Runs a plan on bare addresses, for a caller that owns all its arrays and whose sizes change at every call.

`launch.runner` lays a plan out anew for each set of sizes. Here that is done once, with holes for the sizes.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np

from plait.base.sizes import Poly, Size, Symbol, product
from plait.runtime import launch, memory
from plait.runtime.interpreted import is_interpreted
from plait.runtime.plan import Launch, Plan

_HEAD, _LAUNCH = 8, 5  # words in launch.ll's %Plan and %Launch


def is_native(plan: Plan) -> bool:
    """Whether all its steps are the host's machine code, given that it is for the host."""
    return all(isinstance(step, Launch) for step in plan.launches) and not is_interpreted(plan)


def evaluator(symbols: Sequence[Symbol], nest: object) -> Callable[..., Any]:
    """The function from the symbols' values to these tuples and lists of sizes. No divisor may be 0."""
    function: Callable[..., Any] = eval(f"lambda {', '.join(map(str, symbols))}: {nest!r}")
    return function


class _Template(NamedTuple):
    words: Any
    pointers: Any  # the words that count bytes from the start of the table
    holes: Any  # the words that depend on the sizes
    picks: Any  # which of `fill`'s results goes into each hole
    fill: Callable[..., list[int]]


class AddressedPlan:
    """Temporaries get room for the next power of two of their bytes, so their places seldom change."""

    def __init__(self, plan: Plan, symbols: Sequence[Symbol]) -> None:
        self._plan, self._symbols = plan, symbols
        self._bytes = {
            slot: product(each.shape) * each.dtype.itemsize
            for slot, each in enumerate(plan.allocations, plan.inputs)
        }
        self._varying = list(dict.fromkeys(n for n in self._bytes.values() if isinstance(n, Poly)))
        self._measure = evaluator(symbols, self._varying)
        self._template = lru_cache(32)(self._lay_out)

    def bind(self, *values: int) -> Callable[..., object]:
        """The function that takes the address of each input, and then that of each output."""
        template = self._template(*[1 << n.bit_length() for n in self._measure(*values)])
        words = template.words.copy()
        address = words.ctypes.data
        words[template.pointers] += address
        words[template.holes] = np.array(template.fill(*values), np.int64)[template.picks]
        return launch.builtin(address, words, self._plan)

    def _lay_out(self, *capacities: int) -> _Template:
        plan, room = self._plan, dict[Size, int](zip(self._varying, capacities, strict=True))
        steps = [step for step in plan.launches if isinstance(step, Launch)]
        bases = {slot: base for base, slot in enumerate((*range(plan.inputs), *plan.outputs))}
        temporaries = {
            slot: n if isinstance(n, int) else room[n] for slot, n in self._bytes.items() if slot not in bases
        }
        offsets, scratch = memory.pack(temporaries, [step.slots for step in steps])
        launch.check_possible(scratch, "the temporaries")
        to_clear = {slot: n for slot, n in self._bytes.items() if plan.allocations[slot - plan.inputs].zeroed}
        widest = max((len(step.slots) for step in steps), default=0)
        words: list[Size] = [len(bases), 0, 0, len(steps), _HEAD * 8, widest, scratch, 1]
        words += [0] * (_LAUNCH * len(steps))
        pointers = [4]
        for at, step in zip(range(_HEAD, len(words), _LAUNCH), steps, strict=True):
            functions = step.code.address("kernel"), step.code.address("workspace_bytes")
            sizes_at, places_at = len(words) * 8, (len(words) + len(step.sizes)) * 8
            words[at : at + _LAUNCH] = *functions, sizes_at, len(step.slots), places_at
            pointers += at + 2, at + 4
            words += step.sizes
            for slot, skipped in zip_longest(step.slots, step.offsets, fillvalue=0):
                base, offset = (bases[slot], 0) if slot in bases else (len(bases), offsets[slot])
                words += base, offset + skipped, to_clear.pop(slot, 0)
        holes = {at: word for at, word in enumerate(words) if isinstance(word, Poly)}
        distinct = {word: k for k, word in enumerate(dict.fromkeys(holes.values()))}
        lists = [0 if at in holes else word for at, word in enumerate(words)], pointers, list(holes)
        arrays = [np.array(each, np.int64) for each in (*lists, [distinct[x] for x in holes.values()])]
        return _Template(arrays[0], arrays[1], arrays[2], arrays[3], evaluator(self._symbols, list(distinct)))
