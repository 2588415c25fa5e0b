"""`plait demo`: fuses the examples, checks them against NumPy, and times both."""

from __future__ import annotations

import inspect
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table

import plait
from plait.cli.examples import Example, examples
from plait.cpu.target import host_target
from plait.runtime import threads

# Of the largest value, against NumPy in float64. Reductions and elementary functions may round differently.
_TOLERANCE = {"float32": 1e-5, "float64": 1e-10}


def run(*, quick: bool) -> int:
    """Returns the exit status: 1 if any result is not NumPy's."""
    console = Console(highlight=False, markup=False)
    chosen = examples(rows=8 if quick else 1024)
    console.print(f"Plait {plait.__version__} on {host_target().name}, threads: {threads.num_threads()}\n")
    table = Table("function", "first input", box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for heading in ("kernels", "first\ncall ms", "NumPy\nms", "Plait\nms", "faster", "error"):
        table.add_column(heading, justify="right")
    wrong = []
    for example in chosen:
        name = example.function.__name__
        with console.status(f"Fusing and timing {name}", refresh_per_second=2):
            cells, error = _measure(example, seconds=0.02 if quick else 0.4)
        right = error <= _TOLERANCE[example.dtype]
        table.add_row(name, *cells, f"{error:.0e}" if right else "WRONG", style=None if right else "red")
        if not right:
            wrong.append(f"{name} (error {error:.1e})")

    shown = chosen[0]
    console.print(f"@plait.fuse\n{inspect.getsource(shown.function)}", soft_wrap=True)
    console.print(f">>> print({shown.function.__name__}.explain(x))", style="bold")
    console.print(plait.fuse(shown.function, strict=True).explain(*_inputs(shown)), soft_wrap=True)
    console.print(table)
    console.print(
        "A first call traces, compiles (or reads the disk cache) and runs. Other times are medians."
    )
    if wrong:
        console.print(f"Results that differ from NumPy's: {', '.join(wrong)}", style="bold red")
        return 1
    console.print("Every result agrees with NumPy's in float64; errors are relative to the largest value.")
    return 0


def _inputs(example: Example) -> list[Any]:
    generator = np.random.default_rng(0)
    return [generator.standard_normal(shape).astype(example.dtype) for shape in example.shapes]


def _measure(example: Example, seconds: float) -> tuple[list[str], float]:
    """The example's cells in the table, and its error."""
    inputs = _inputs(example)
    fused = plait.fuse(example.function, strict=True)
    start = time.perf_counter()
    result = fused(*inputs)
    first = time.perf_counter() - start
    expected = example.function(*(array.astype(np.float64) for array in inputs))
    alike = result.shape == expected.shape and result.dtype == example.dtype
    error = float(np.abs(result - expected).max() / np.abs(expected).max()) if alike else np.inf
    plain, ours = (_median_time(function, inputs, seconds) for function in (example.function, fused))
    given = f"f{inputs[0].itemsize * 8} {'x'.join(map(str, inputs[0].shape))}"
    kernels = len(fused.compile(*inputs).kernels)
    times = [f"{first * 1e3:.0f}", f"{plain * 1e3:.2f}", f"{ours * 1e3:.2f}", f"{plain / ours:.1f}x"]
    return [given, str(kernels), *times], error


def _median_time(function: Callable[..., Any], inputs: Sequence[Any], seconds: float) -> float:
    samples: list[float] = []
    end = time.perf_counter() + seconds
    while len(samples) < 3 or time.perf_counter() < end:
        start = time.perf_counter()
        function(*inputs)
        samples.append(time.perf_counter() - start)
    return statistics.median(samples)
