"""The arrays that a function may change, and the guards that keep a trace from missing their aliases."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from plait.base.strided import arrays_may_share
from plait.capture.guards import Source
from plait.driver.arrays import DeviceArray
from plait.streams.devices import CPU
from plait.trace import Traced
from plait.trace.dispatch import NO_MUTATION

if TYPE_CHECKING:
    from plait.capture.mirror import Mirror

_FEW = 6  # pairs: for more, sorting the addresses is quicker


@dataclass(frozen=True, slots=True)
class _Held:
    """An array, which `place` finds at each call. `array` is None for a Spec."""

    place: Source
    array: Any
    traced: Traced


class Aliases:
    def __init__(self, mirror: Mirror) -> None:
        self.mirror = mirror
        self.overlap = False  # whether a changed array shares memory with another: stores must then come last
        self._held: list[_Held] = []

    def array(self, layout: tuple[Any, Any, Any], place: Source, array: Any, copied: bool = False) -> Traced:
        """The stand-in for an array. If it is `copied`, kernels get a copy of the one at `place`."""
        mirror, guards = self.mirror, self.mirror.guards

        def permit() -> bool:
            if mirror.launching:
                raise mirror.refuse("the function changes an array that outlives the call", NO_MUTATION)
            flag = "writeable" if type(array) is DeviceArray else "flags.writeable"
            writeable = array is None or (array if type(array) is DeviceArray else array.flags).writeable
            guards.require(f"{'' if writeable else 'not '}{place.name}.{flag}")
            if writeable and (copied or (array is not None and overlaps_itself(array))):
                problem = "the function changes an array that is unaligned, byte-swapped or overlaps itself"
                raise mirror.refuse(problem, "Pass an ordinary array.")
            return bool(writeable)

        self._held.append(_Held(place, array, mirror.tracer.array(*layout, permit=permit)))
        return self._held[-1].traced

    def changed(self) -> list[Traced]:
        """The stand-ins of the arrays that the function has written into."""
        return [each.traced for each in self._held if each.traced.memory in self.mirror.tracer.changed]

    def finish(self) -> None:
        """A trace takes its arrays to be apart. That is right too if no read could see a write to another."""
        mirror, turns = self.mirror, {memory: k for k, memory in enumerate(self.mirror.tracer.changed)}
        held = sorted(self._held, key=lambda each: turns.get(each.traced.memory, len(turns)))  # type: ignore[arg-type]
        if mirror.device not in (None, CPU) and any(type(h.array) is np.ndarray for h in held[: len(turns)]):
            raise mirror.refuse("a function on a GPU changes an array on the host", "Move it to the GPU.")
        for count, others in mirror.tracer.read_aside:
            self._require_apart(held[:count], others)
        if not turns or len(held) == 1:
            return
        pairs = overlaps(len(turns), *[np.empty(0) if each.array is None else each.array for each in held])
        name, places = mirror.guards.name, ", ".join(each.place.name for each in held)
        mirror.guards.require(f"{name(overlaps)}({len(turns)}, {places}) == {name(pairs)}")
        self.overlap = bool(pairs)
        for changed, other in pairs:
            memory = held[other].traced.memory
            if other < len(turns) or (memory is not None and memory.read_after > changed):
                raise mirror.refuse(
                    "the function changes an array, and then uses another that shares its memory",
                    "Pass the whole array once, and take the views inside the function.",
                )

    def _require_apart(self, changed: list[_Held], others: list[Any]) -> None:
        """A kernel takes the data of the arrays that it can reach as they were before the call."""
        guards, places = self.mirror.guards, ", ".join(each.place.name for each in changed)
        if not others:
            return
        meets = _any_shared(others, *[each.array for each in changed if each.array is not None])
        guards.require(f"{guards.name(_any_shared)}({guards.name(others)}, {places}) is {meets}")
        if meets:
            raise self.mirror.refuse(
                "the function changes an array, and then calls a kernel that captures it",
                "Pass the array to the kernel as an argument.",
            )

    def close(self) -> None:
        self._held.clear()


def overlaps(changed: int, *arrays: Any) -> list[tuple[int, int]]:
    """The pairs of arrays that may share memory, and whose first is among the first `changed`."""
    for array in arrays:
        if type(array) is not np.ndarray or not array.flags.owndata:
            break
    else:
        return []
    if changed * len(arrays) <= _FEW:
        pairs = [(i, j) for i in range(changed) for j in range(i + 1, len(arrays))]
    else:
        spans = [
            (*(x.bounds() if type(x) is DeviceArray else byte_bounds(x)), k) for k, x in enumerate(arrays)
        ]
        spans.sort()
        pairs = []
        for place, (_, end, i) in enumerate(spans):
            while (place := place + 1) < len(spans) and spans[place][0] < end:
                pairs.append((min(i, spans[place][2]), max(i, spans[place][2])))
    return sorted((i, j) for i, j in pairs if i < changed and _share(arrays[i], arrays[j]))


def _any_shared(others: list[Any], *arrays: Any) -> bool:
    return any(_share(a, b) for a in arrays for b in others)


def _share(a: Any, b: Any) -> bool:
    if (type(a) is DeviceArray) is not (type(b) is DeviceArray):
        return False
    return arrays_may_share(a.shadow(), b.shadow()) if type(a) is DeviceArray else arrays_may_share(a, b)


def overlaps_itself(array: Any) -> bool:
    """Whether two of its elements may be one, as in a broadcast or a sliding window."""
    reach = array.itemsize
    for step, extent in sorted(zip(map(abs, array.strides), array.shape, strict=True)):
        if extent > 1 and step < reach:
            return bool(array.size)
        reach += step * (extent - 1)
    return False
