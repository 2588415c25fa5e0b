"""Each limit in docs/errors.md refuses in its own words, before it has taken much memory or time."""

import json
import pathlib
import sys

import numpy as np
import pytest
from handmade import python

import plait
import plait.lang as pl

X = np.arange(8.0)


def strict(function):
    return plait.fuse(function, strict=True)


def nested(levels, value):
    for _ in range(levels):
        value = [value]
    return value


def innermost(value):
    while isinstance(value, list):
        value = value[0]
    return value


def run(body):
    """A kernel whose body is given its input and its output."""
    return plait.kernel("(n)->(n)")(body)(X)


def endless(step, value):
    while True:
        value = step(value)


def regions(levels):
    def body(a, c):
        def enter(left):
            if not left:
                pl.store(c, (0,), pl.load(a, (0,), (8,)))
            elif left % 2:
                pl.cond(pl.load(a, (1,), ()) > 0, lambda: enter(left - 1))
            else:
                pl.for_loop(a.shape[0] // 8)(lambda i: enter(left - 1))

        enter(levels)

    return body


def staged(stages):
    def body(a, c):
        pl.for_loop(8, stages=stages)(lambda i: pl.store(c, (i,), pl.load(a, (i,), (1,))))

    return body


def scheduled(step, times):
    with plait.Fusion() as fusion:
        fusion.output(y := fusion.input((None,), "float64") * 1)
    schedule = plait.Schedule(fusion)
    for _ in range(times):
        step(schedule[y])
    return schedule.compile()(X)


def endless_fusion():
    with plait.Fusion() as fusion:
        endless(np.negative, fusion.input((8,), "float64"))


OPERATIONS, DEEP = "more than 50,000 operations", "nest too deeply"
REFUSED = {
    "a Spec's rank": (lambda: plait.Spec((1,) * 65, "f4"), "ShapeError", "at most 64 axes"),
    "a value's rank": (lambda: strict(lambda x: x.reshape(8, *[1] * 64).sum())(X), "ShapeError", "64 axes"),
    "a signature's rank": (lambda: plait.kernel(f"(n)->({'1,' * 65})")(regions(0)), "ShapeError", "64 axes"),
    "a function's operations": (lambda: strict(endless)(np.negative, X), "TraceError", OPERATIONS),
    "operations on numbers": (lambda: strict(endless)(lambda s: s * 2, 1.0), "TraceError", OPERATIONS),
    "a kernel's operations": (
        lambda: run(lambda a, c: endless(lambda _: pl.store(c, (0,), 1.0), None)),
        "TraceError",
        "pl.for_loop",
    ),
    "a Fusion's operations": (endless_fusion, "TraceError", OPERATIONS),
    "an argument's nesting": (lambda: strict(innermost)(nested(5000, X)), "TraceError", DEEP),
    "a result's nesting": (lambda: strict(nested)(5000, X), "TraceError", DEEP),
    "a kernel's nesting": (lambda: run(regions(10**6)), "TraceError", "more than 64 deep"),
    "a tile": (lambda: run(lambda a, c: pl.load(a, (0,), (10**12,))), "ShapeError", "16 MiB"),
    "a range": (lambda: run(lambda a, c: pl.arange(10**12)), "ShapeError", "16 MiB"),
    "scratch": (lambda: run(lambda a, c: pl.alloc((10**6, 10**6), "f4")), "ShapeError", "16 MiB"),
    "stages": (lambda: run(staged(10**9)), "ScheduleError", "to 64"),
    "a split's factor": (lambda: scheduled(lambda s: s.split(0, 1 << 31), 1), "ScheduleError", "a tile of"),
    "splits": (lambda: scheduled(lambda s: s.split(0, 1), 10**6), "ScheduleError", "too many splits"),
    "merges": (lambda: scheduled(lambda s: s.split(0, 2).merge(0), 10**6), "ScheduleError", "and merges"),
}


def refusals():
    """In a process of its own. The time is the processor's, and only ends what would otherwise hang."""
    import resource

    mapped = int(pathlib.Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (mapped + (256 << 20),) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
    for name, (action, *_) in REFUSED.items():
        try:
            action()
        except plait.PlaitError as error:
            yield name, [type(error).__name__, str(error)]


@pytest.fixture(scope="module")
def found():
    return json.loads(
        python("import json, test_limits; print(json.dumps(dict(test_limits.refusals())))", 600)
    )


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("name", REFUSED)
def test_beyond_a_limit(name, found):
    (kind, message), (_, expected, words) = found[name], REFUSED[name]
    assert kind == expected and words in message


def test_the_arrays_of_a_trace_are_limited(monkeypatch):
    monkeypatch.setattr(plait.entry, "MOST_OPERATIONS", 10)
    assert np.array_equal(strict(lambda xs: xs[-1] + 0)([X + k for k in range(10)]), X + 9)
    with pytest.raises(plait.TraceError, match="more than 10 arrays"):
        strict(lambda xs: xs[-1] + 0)([X + k for k in range(11)])


def test_up_to_the_limits():
    x = np.arange(16.0).reshape((1,) * 60 + (2,) * 4)
    assert np.array_equal(strict(lambda x: (x + x.T).sum(-1))(x), (x + x.T).sum(-1))
    assert np.array_equal(innermost(strict(lambda t: nested(100, -innermost(t)))(nested(100, X))), -X)
    assert np.array_equal(run(regions(64)), X) and np.array_equal(run(staged(64)), X)
    assert np.array_equal(scheduled(lambda s: s.split(0, 1), 80), X)


def test_what_nests_too_deeply_falls_back():
    captured = nested(5000, X)
    with pytest.warns(plait.FallbackWarning, match=DEEP):
        assert np.array_equal(plait.fuse(lambda x: x + innermost(captured))(X), 2 * X)
