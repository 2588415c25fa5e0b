"""A short run of tools/soak.py, with caches so small that they are soon full."""

import gc
import runpy
from collections import Counter
from pathlib import Path

import pytest

import plait
from plait.compiler import kernels

KEPT = 4


def alive():
    gc.collect()
    kinds = Counter(map(type, gc.get_objects()))
    watched = ("Fused", "Entry", "Mirror", "Tracer", "Graph", "Plan", "Code", "Loaded")
    return {kind: n for kind, n in kinds.items() if "plait" in str(kind) and kind.__name__ in watched}


@pytest.mark.parametrize(("step", "period"), [("new_shape", 10), ("new_function", 6)])
def test_traces_and_code_do_not_pile_up(step, period, monkeypatch):
    monkeypatch.setitem(plait.fuse.__globals__, "_MOST_ENTRIES", KEPT)
    monkeypatch.setattr(kernels, "_MOST_ENTRIES", KEPT)
    kernels.clear_memory()
    run = runpy.run_path(str(Path(__file__).parents[1] / "tools" / "soak.py"))[step]
    counts = []
    for start in (0, 2 * period):
        for number in range(start, start + 2 * period):
            run(number)
        counts.append(alive())
    before, after = counts
    assert {"Loaded", "Graph"} <= {kind.__name__ for kind in after}
    assert {
        kind: n - before.get(kind, 0) for kind, n in after.items() if n >= before.get(kind, 0) + period
    } == {}
