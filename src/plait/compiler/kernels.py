"""Finds the machine code for a fusion: in memory, on disk, in a more general kernel, or by compiling."""

from __future__ import annotations

import os
import threading
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from types import MappingProxyType
from typing import Generic, TypeVar, cast

from plait.base import disk
from plait.base.errors import ScheduleError
from plait.base.sizes import Shape, Size
from plait.compiler.backend import choose_schedule, fusion_loops, tile_loops
from plait.compiler.generalise import Numbers, Pattern, abstract, abstract_steps, generalise
from plait.cpu import codegen, jit
from plait.cuda.codegen import emit
from plait.cuda.ir import DeviceKernel
from plait.cuda.module import Module
from plait.cuda.target import Gpu
from plait.graph.ir import Graph, Node, free_symbols
from plait.graph.printer import graph_key
from plait.library.fusions import is_product, library_kernel
from plait.loops.ir import Kernel
from plait.runtime.device_code import DeviceCode
from plait.runtime.targets import Machine
from plait.schedule.schedule import Scheduler, Step
from plait.sim.code import simulated_code

T = TypeVar("T")

SPECIALISED = 2
"""How many sets of sizes of one structure may each get a kernel of their own."""
_REMEMBERED = 32
_MOST_ENTRIES = 1024

counts: Counter[str] = Counter()


class _Recent(Generic[T]):
    """A mapping that forgets what was used longest ago."""

    def __init__(self) -> None:
        self.entries: OrderedDict[Hashable, T] = OrderedDict()

    def get(self, key: Hashable) -> T | None:
        if key in self.entries:
            self.entries.move_to_end(key)
        return self.entries.get(key)

    def put(self, key: Hashable, value: T) -> T:
        self.entries[key] = value
        if len(self.entries) > _MOST_ENTRIES:
            self.entries.popitem(last=False)
        return value


@dataclass(frozen=True)
class Code:
    """A compiled kernel. One from a cache is scheduled and lowered only if somebody asks for its text."""

    fusion: Graph
    target: Machine
    loaded: jit.Loaded
    lower: Callable[[], Kernel]

    @cached_property
    def loops(self) -> Kernel:
        return self.lower()


@dataclass
class _Family:
    """The fusions of one structure that needed a kernel, and the general kernels for each schedule."""

    examples: list[tuple[str, Numbers]] = field(default_factory=list)
    foreseen: list[Numbers] = field(default_factory=list)
    general: dict[str, list[tuple[Pattern, Code]]] = field(default_factory=dict)


class History:
    """What was compiled before, to generalise from."""

    def __init__(self) -> None:
        self.families: _Recent[_Family] = _Recent()
        self.answers: _Recent[tuple[Code, tuple[Size, ...]]] = _Recent()


_lock = threading.RLock()
_loaded: _Recent[tuple[jit.Loaded, str]] = _Recent()
process_history = History()


def _reset_lock() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_reset_lock)


def clear_memory() -> None:
    with _lock:
        for cache in (_loaded, process_history.families, process_history.answers):
            cache.entries.clear()


def code_for(fusion: Graph, target: Machine, history: History) -> tuple[Code, tuple[Size, ...]]:
    """A kernel that computes `fusion`, and the values of its size parameters."""
    text = graph_key(fusion) + _lines(fusion, target)
    with _lock:
        key = text, target
        return history.answers.get(key) or history.answers.put(key, _choose(fusion, text, target, history))


def foresee(fusions: Iterable[Graph], target: Machine, history: History) -> None:
    """Of the fusions of one plan, those that differ only in their numbers get a general kernel at once."""
    found: dict[str, dict[Numbers, None]] = defaultdict(dict)
    for structure, numbers in (_abstract(fusion, target) for fusion in fusions if not free_symbols(fusion)):
        found[structure][numbers] = None
    with _lock:
        for structure, sets in found.items():
            if len(sets) > SPECIALISED:
                _family(structure, target, history).foreseen = [*sets][-_REMEMBERED:]


def _lines(fusion: Graph, target: Machine) -> str:
    """For keys. A timeline names the user's lines, so on "sim" only fusions of the same lines share code."""
    simulated = not isinstance(target, Gpu) and target.simulated
    return repr([node.line for node in fusion.nodes]) if simulated else ""


def _abstract(fusion: Graph, target: Machine) -> tuple[str, Numbers]:
    structure, numbers = abstract(fusion)
    return structure + _lines(fusion, target), numbers


def _family(structure: str, target: Machine, history: History) -> _Family:
    return history.families.get((structure, target)) or history.families.put((structure, target), _Family())


def _choose(fusion: Graph, text: str, target: Machine, history: History) -> tuple[Code, tuple[Size, ...]]:
    if symbols := free_symbols(fusion):
        return _specialised(fusion, text, target)[0], tuple(symbol.size for symbol in symbols)
    structure, numbers = _abstract(fusion, target)
    family = _family(structure, target, history)
    if len(family.examples) < SPECIALISED and not family.foreseen:
        code, calls = _specialised(fusion, text, target)
        family.examples.append((calls, numbers))
        return code, ()
    steps = _choices(fusion, target)
    calls = abstract_steps(steps)
    for pattern, code in family.general.get(calls, ()):
        if (values := pattern.bind(numbers, steps)) is not None:
            return code, values
    # Fusions that were scheduled alike keep more in common, such as a short row.
    alike = [example for other, example in family.examples if other == calls]
    pattern = generalise(
        fusion, steps, (alike or [example for _, example in family.examples]) + family.foreseen
    )
    family.examples = [*family.examples[-_REMEMBERED:], (calls, numbers)]
    if (values := pattern.bind(numbers, steps)) is not None and (general := _general(pattern, target)):
        family.general[calls] = [*family.general.get(calls, [])[-_REMEMBERED:], (pattern, general)]
        return general, values
    return _specialised(fusion, text, target)[0], ()


def _specialised(fusion: Graph, text: str, target: Machine) -> tuple[Code, str]:
    """The kernel for just this fusion, and the calls that scheduled it: a cached one needs no scheduling."""
    key = disk.key(text, repr(target))

    def lowered() -> tuple[Kernel, Sequence[Step]]:
        if is_product(fusion):
            return _lower_product(fusion, steps := _choices(fusion, target), target), steps
        schedule = choose_schedule(fusion, target)
        return fusion_loops(schedule, target), schedule.steps

    if (found := _cached(key, target)) is None:
        kernel, steps = lowered()
        found = _compile(key, kernel, target, abstract_steps(steps))
    return Code(fusion, target, found[0], lambda: lowered()[0]), found[1]


def _choices(fusion: Graph, target: Machine) -> Sequence[Step]:
    """The scheduling calls. A library kernel has just one choice: its tiles."""
    if is_product(fusion):
        return [Step(None, "blocks", (library_kernel(fusion).blocking(target),))]
    return choose_schedule(fusion, target).steps


def _lower_product(fusion: Graph, steps: Sequence[Step], target: Machine) -> Kernel:
    return tile_loops(library_kernel(fusion).trace(*steps[0].args), target)


def _general(pattern: Pattern, target: Machine) -> Code | None:
    try:
        return scheduled_code(pattern.fusion, pattern.steps, target)
    except ScheduleError:  # it rested on a relation between sizes that the symbols do not keep
        return None


def scheduled_code(
    fusion: Graph,
    steps: tuple[Step, ...],
    target: Machine,
    strides: Mapping[Node, Shape] = MappingProxyType({}),
) -> Code:
    """The kernel for a fusion under these calls. `strides` take the place of some inputs' own."""

    def lowered() -> Kernel:
        if is_product(fusion):
            return _lower_product(fusion, steps, target)
        schedule = Scheduler(fusion)
        schedule.trusting = True
        schedule.replay(steps)
        return fusion_loops(schedule, target, strides)

    layouts = [strides.get(node) for node in fusion.inputs]
    key = disk.key(graph_key(fusion) + _lines(fusion, target), repr(target), repr(steps), repr(layouts))
    return Code(fusion, target, load(key, lowered, target), lowered)


def load(key: str, lowered: Callable[[], Kernel], target: Machine) -> jit.Loaded:
    """The machine code for a key of the disk cache. `lowered` is called only if no cache has it."""
    with _lock:
        return (_cached(key, target) or _compile(key, lowered(), target, ""))[0]


def _cached(key: str, target: Machine) -> tuple[jit.Loaded, str] | None:
    """The code and its note. On disk they are the note, a newline, and an object file or a module."""
    if (found := _loaded.get(key)) is None and (entry := disk.read(key)) is not None:
        note, _, image = entry.partition(b"\n")
        if isinstance(target, Gpu):
            code: jit.Loaded = DeviceCode(Module.from_bytes(image), target)
        else:
            code = jit.load(image, codegen.EXPORTS)
        found = _loaded.put(key, (code, note.decode()))
        counts["disk_hits"] += 1
    return found


def _compile(key: str, kernel: Kernel, target: Machine, note: str) -> tuple[jit.Loaded, str]:
    if isinstance(target, Gpu):
        assert isinstance(kernel, DeviceKernel)
        module = emit(kernel)
        image, code = module.to_bytes(), cast(jit.Loaded, DeviceCode(module, target))
    elif target.simulated:
        return _loaded.put(key, (simulated_code(kernel), note))
    else:
        image = jit.compile_object(codegen.emit(kernel, target), target)
        code = jit.load(image, codegen.EXPORTS)
    counts["compiles"] += 1
    disk.write(key, note.encode() + b"\n" + image)
    return _loaded.put(key, (code, note))
