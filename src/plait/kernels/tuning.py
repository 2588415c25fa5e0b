"""Picks a kernel's constants by timing, and remembers the winner on disk."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import json
import math
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from plait.base import disk
from plait.base.errors import DeviceError, ScheduleError, ShapeError
from plait.base.source import user_line
from plait.driver import device as devices
from plait.driver import timing
from plait.driver.arrays import DeviceArray, empty, upload
from plait.driver.queues import Queue, current_queue
from plait.kernels.constants import key_of
from plait.kernels.fused import spelled
from plait.kernels.signature import Binding, Definition
from plait.kernels.variants import Variants
from plait.lang.tracer import KindError
from plait.runtime import threads
from plait.runtime.targets import Machine, is_real_gpu
from plait.tiles.printer import format_tiles

Constants: TypeAlias = dict[str, Any]
Trial: TypeAlias = Callable[[], float]
"""Runs one configuration once, and gives the seconds that it took."""
_Prepare: TypeAlias = Callable[[Binding, Sequence[Any]], Callable[..., Any]]

_ROUNDS = 3  # each takes every configuration in turn, so that a busy moment does not decide
_SECONDS_A_TURN = 0.01
_MOST_RUNS_A_TURN = 50
_HOPELESS = 3  # times the best


class Tuner:
    def __init__(self, definition: Definition, configurations: Sequence[Constants]) -> None:
        self._definition, self.configurations = definition, configurations
        self._winners: dict[str, int] = {}

    def candidates(
        self, given: Mapping[str, Any], bind: Callable[[Constants], Binding], variants: Variants | None
    ) -> list[tuple[Constants, Binding]]:
        """The configurations that fit a call, under the constants that the caller gave.

        Without `variants`, nothing is traced.
        """
        merged = [{**each, **given} for each in self.configurations]
        found, errors = [], []
        for constants in {key_of(each): each for each in merged}.values():
            try:
                binding = bind(constants)
                if variants is not None:
                    variants.find(binding)
                found.append((constants, binding))
            except ShapeError as error:  # such as a tile that is too large
                errors.append(error)
        if not found:
            raise errors[0]
        return found

    def choose(
        self,
        candidates: Sequence[tuple[Constants, Binding]],
        variants: Variants,
        trial: Callable[[Binding], Trial] | None,
        machine: Machine,
    ) -> Binding:
        """The winner. If none is known and there is no data for a `trial`, the first."""
        if len(candidates) == 1:
            return candidates[0][1]
        key = self._key(candidates, variants, machine)
        if (winner := self._winners.get(key, _remembered(key, len(candidates)))) is None:
            if trial is None:
                return candidates[0][1]
            seconds = self._race([binding for _, binding in candidates], trial)
            winner = seconds.index(min(seconds))
            self._report(key, candidates, seconds, winner)
        return candidates[self._winners.setdefault(key, winner)][1]

    def _key(
        self, candidates: Sequence[tuple[Constants, Binding]], variants: Variants, machine: Machine
    ) -> str:
        """Sizes share a winner up to the next power of two. The traces stand for the code and the dtypes."""
        scales = [max(int(n) - 1, 0).bit_length() for n in candidates[0][1].sizes.values()]  # type: ignore[arg-type]
        texts = [format_tiles(variants.find(binding)[0].recording.kernel) for _, binding in candidates]
        names = [spelled(constants) for constants, _ in candidates]
        workers = None if is_real_gpu(machine) else threads.num_threads()
        return disk.key("autotune", repr((scales, machine, workers)), *names, *texts)

    def _race(self, bindings: Sequence[Binding], trial: Callable[[Binding], Trial]) -> list[float]:
        best, trials, errors = [math.inf] * len(bindings), {}, []
        with _progress(f"tuning {self._definition.name}", len(bindings) * (1 + _ROUNDS)) as advance:
            for k, binding in enumerate(bindings):
                try:
                    run = trial(binding)
                    best[k], trials[k] = run(), run
                except (ShapeError, ScheduleError, DeviceError) as error:  # such as too much shared memory
                    errors.append(error)
                advance()
            for turn in range(_ROUNDS):
                for k in range(len(bindings)):
                    if k in trials and (turn == 0 or best[k] < _HOPELESS * min(best)):
                        runs = min(math.ceil(_SECONDS_A_TURN / max(best[k], 1e-9)), _MOST_RUNS_A_TURN)
                        best[k] = min(best[k], *[trials[k]() for _ in range(runs)])
                    advance()
        if not trials:
            raise errors[0]
        return best

    def _report(
        self, key: str, candidates: Sequence[tuple[Constants, Binding]], seconds: list[float], winner: int
    ) -> None:
        names, definition = [spelled(constants) for constants, _ in candidates], self._definition
        times = {name: each for name, each in zip(names, seconds, strict=True) if math.isfinite(each)}
        disk.write(key, json.dumps({"kernel": definition.name, "winner": winner, "seconds": times}).encode())
        sizes = ", ".join(f"{name}={size}" for name, size in candidates[winner][1].sizes.items())
        call = f"{definition.name}({', '.join([*definition.names[: definition.inputs], names[winner]])})"
        note = f"{seconds[winner] * 1e3:.3g} ms at {sizes or 'any size'}, the fastest of {len(times)}"
        if sys.stderr is not None:
            print(f"{call}  # autotuned: {note}", file=sys.stderr)


def _remembered(key: str, count: int) -> int | None:
    try:
        winner = json.loads(disk.read(key) or b"")["winner"]
    except (ValueError, LookupError, TypeError):
        return None
    return winner if type(winner) is int and 0 <= winner < count else None


@contextlib.contextmanager
def _progress(title: str, total: int) -> Iterator[Callable[[], None]]:
    if sys.stderr is None or not sys.stderr.isatty() or importlib.util.find_spec("rich") is None:
        yield lambda: None
        return
    from rich.console import Console
    from rich.progress import Progress

    # It draws only between trials: a thread that refreshes it would disturb them.
    with Progress(console=Console(stderr=True), transient=True, auto_refresh=False) as bar:
        task = bar.add_task(title, total=total)
        yield lambda: bar.update(task, advance=1, refresh=True)


def trials(
    values: Sequence[Any], count: int, prepare: _Prepare, machine: Machine
) -> Callable[[Binding], Trial]:
    """Every run starts from the outputs as they were given, in memory of its own with the same strides.

    The first `count` values are the inputs. `prepare` gives the function for a binding and such values.
    """
    if is_real_gpu(machine):
        placed = functools.cache(lambda: _on_gpu(values, count))  # only if there is a race
        return lambda binding: _gpu_trial(prepare(binding, placed()[1]), *placed())
    inputs, outputs = values[:count], values[count:]
    copies = [None if output is None else _alike(output) for output in outputs]

    def trial(binding: Binding) -> Trial:
        call = prepare(binding, values)

        def run() -> float:
            for copy, output in zip(copies, outputs, strict=True):
                if copy is not None:
                    copy[...] = output
            start = time.perf_counter()
            call(*inputs, *copies)
            return time.perf_counter() - start

        return run

    return trial


def _on_gpu(values: Sequence[Any], count: int) -> tuple[Queue, list[Any], list[tuple[Any, Any]]]:
    """The queue, the arguments of a trial, and each output's copy with what it starts from."""
    first = next((value for value in values if type(value) is DeviceArray), None)
    queue = current_queue(devices.current()) if first is None else first.queue()
    given = [upload(queue, value) if type(value) is np.ndarray else value for value in values]
    copies = [x if x is None else empty(queue, x.shape, x.dtype, x.strides) for x in given[count:]]
    pairs = zip(copies, given[count:], strict=True)
    return queue, [*given[:count], *copies], [(copy, output) for copy, output in pairs if copy is not None]


def _gpu_trial(
    call: Callable[..., Any], queue: Queue, args: list[Any], starts: list[tuple[Any, Any]]
) -> Trial:
    def run() -> float:
        for copy, output in starts:
            copy.assign(output)
        return timing.seconds(queue, lambda: call(*args))

    run()  # this one compiles
    return run


def _alike(array: Any) -> Any:
    if not array.size:
        return array
    low, high = np.lib.array_utils.byte_bounds(array)
    memory = np.empty((high - low) // array.itemsize, array.dtype)
    return np.ndarray(array.shape, array.dtype, memory, array.ctypes.data - low, array.strides)


def checked_configurations(definition: Definition, given: Any) -> tuple[Constants, ...]:
    found = list(given) if np.iterable(given) and not isinstance(given, Mapping) else []
    if not found or not all(isinstance(each, Mapping) for each in found):
        problem = f"autotune takes a list of dicts, with at least one, but got {given!r}"
        raise KindError(problem, user_line(), 'Write @plait.autotune([{"block": 64}, {"block": 128}]).')
    for name in (name for each in found for name in each):
        if name not in definition.constants:
            remedy = f"Its keyword-only parameters are: {', '.join(definition.constants) or 'none'}."
            raise KindError(f"`{definition.name}` has no constant `{name}` to tune", user_line(), remedy)
    return tuple(map(dict, found))
