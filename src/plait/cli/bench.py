"""`plait bench`: checks a function against NumPy, and times both."""

from __future__ import annotations

import contextlib
import copy
import functools
import os
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from plait.cli import subject, values
from plait.cli.compare import compare, widened
from plait.cli.status import Status
from plait.cpu.target import host_target
from plait.runtime import threads
from plait.streams.host import leaves_of, map_leaves

Call: TypeAlias = tuple[list[Any], dict[str, Any]]

_LEAST_RUNS = 3
_SLOW = 10  # A function that has taken this many times the time allowed is not run again.


def run(place: str, words: Sequence[str], target: str, seconds: float) -> Status:
    call = values.parse(words, with_data=True)
    function = subject.load(place, target)
    function.check_call(*call)
    with _plainly():
        expected, _ = _outcome(function.plain, call)
    found, first = _outcome(function.compiled, call)

    @functools.cache
    def in_float64() -> dict[str, Any] | None:
        with contextlib.suppress(Exception):  # The function may insist on its dtypes.
            return _outcome(function.plain, map_leaves(widened, call))[0]
        return None

    with _plainly():
        verdict = compare(found, expected, in_float64)
        changed = _changed(call, expected)
    reference = "eager" if function.is_kernel else "NumPy"
    machine = (
        f"{host_target().name}, threads: {threads.num_threads()}" if target == "cpu" else "on host arrays"
    )
    print(f"{function.name}({', '.join(words)}) on {target} ({machine})")
    if verdict.problem:
        _row("result", f"WRONG: {verdict.problem}")
        return Status.FAILED
    checked = ", also in the arguments that it changes" if changed else ""
    error = f"error {verdict.error:.0e} of the largest value" if verdict.error else "equal"
    _row("result", f"agrees with {reference}{checked} ({error})")
    del found, expected
    _row("first call", _duration(first))
    with _plainly():
        plain = _times(function.plain, call, changed, seconds)
    _row(reference, _summary(plain))
    ours = _times(function.compiled, call, changed, seconds)
    _row("Plait", _summary(ours))
    _row("speed-up", f"{statistics.median(plain) / statistics.median(ours):.2f}x")
    return Status.OK


@contextlib.contextmanager
def _plainly() -> Iterator[None]:
    """The fused functions that the plain one calls must not be a part of what they are checked against."""
    before, os.environ["PLAIT_TARGET"] = os.environ.get("PLAIT_TARGET"), "eager"
    try:
        with np.errstate(all="ignore"):
            yield
    finally:
        del os.environ["PLAIT_TARGET"]
        os.environ.update({} if before is None else {"PLAIT_TARGET": before})


def _outcome(function: Callable[..., Any], call: Call) -> tuple[dict[str, Any], float]:
    """The result, and what has become of a copy of the arguments; and the seconds that it took."""
    args, kwargs = copy.deepcopy(call)
    start = time.perf_counter()
    result = function(*args, **kwargs)
    seconds = time.perf_counter() - start
    named = {f"argument {name}": value for name, value in (*enumerate(args, 1), *kwargs.items())}
    return {"the result": result, **named}, seconds


def _changed(call: Call, outcome: dict[str, Any]) -> list[int]:
    """The places, among the leaves of the call, of the arrays that the function has written to."""
    pairs = zip(leaves_of(call), leaves_of([*outcome.values()][1:]), strict=False)
    return [
        k
        for k, (before, after) in enumerate(pairs)
        if isinstance(before, np.ndarray) and before.tobytes() != np.asarray(after).tobytes()
    ]


def _times(function: Callable[..., Any], call: Call, changed: list[int], seconds: float) -> list[float]:
    """Every run starts from the same values: repeated updates could end in slow subnormals or in NaN."""
    args, kwargs = own = copy.deepcopy(call)
    originals, leaves = leaves_of(call), leaves_of(own)
    samples: list[float] = []
    begin = time.perf_counter()
    while True:
        start = time.perf_counter()
        function(*args, **kwargs)
        samples.append((end := time.perf_counter()) - start)
        if end - begin > (seconds if len(samples) >= _LEAST_RUNS else max(_SLOW * seconds, 1)):
            return samples
        for k in changed:
            leaves[k][...] = originals[k]


def _summary(samples: list[float]) -> str:
    median, best = _duration(statistics.median(samples)), _duration(min(samples))
    return f"{median}  (median of {len(samples):,}, best {best})"


def _duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 0.9995 else (1e3, "ms") if seconds >= 0.9995e-3 else (1e6, "us")
    return f"{seconds * scale:.{3 if seconds < 100 else 6}g} {unit}"


def _row(label: str, text: str) -> None:
    print(f"  {label:<12}{text}", flush=True)
