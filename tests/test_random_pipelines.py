"""Random loop bodies under random annotations, against an oracle that tries every pair of instances."""

import linecache
import os
import random
import re
from collections import Counter
from dataclasses import dataclass
from itertools import combinations, groupby

import numpy as np
import pytest
from every_statement import simulate_in_detail
from numpy.testing import assert_array_equal
from targets import COMPILED, TARGETS

import plait
import plait.lang as pl

EXAMPLES = int(os.environ.get("PLAIT_TEST_EXAMPLES", "120"))
FIRST = int(os.environ.get("PLAIT_TEST_SEED", "0"))
WIDTH, ROWS, SLOTS = 16, 16, 3
LONG = 12  # trips that show every dependence


@dataclass(frozen=True)
class Place:
    """A row of an array: `i + shift` if it moves, and else `shift`. The ring's rows go round."""

    array: str
    shift: int
    moves: bool = True

    def at(self, i):
        row = self.shift + i * self.moves
        return {"ring": ("ring", row % SLOTS), "own": ("own", i, row)}.get(self.array, (self.array, row))

    def __str__(self):
        row = f"i + {self.shift}" if self.moves else str(self.shift)
        return f"{self.array}, ({f'({row}) % {SLOTS}' if self.array == 'ring' else row}, 0)"


@dataclass
class Statement:
    """`v<k>` = a sum of loads and values. It may be stored, under a condition on the data."""

    loads: list[Place]
    values: list[int]
    carried: bool  # it reads the carried value
    store: Place | None
    predicated: bool
    stage: int = 0
    order: int = 0


@dataclass
class Loop:
    statements: list[Statement]
    result: int | None  # the value that is carried on
    queues: list[int]

    def source(self, trips):
        """One line for each statement, which events and errors then name."""
        lines = [
            "def kernel(a, count, c, kept):",
            f"    ring = pl.alloc(({SLOTS}, {WIDTH}), 'int32')",
            f"    pl.store(ring, (0, 0), pl.load(a, (0, 0), ({SLOTS}, {WIDTH})))",
            f"    first = pl.load(a, (1, 0), ({WIDTH},))",
            f"    @pl.for_loop({trips}, init_args=[first], async_stages={self.queues})",
            "    def loop(i, carried):",
            f"        own = pl.alloc((2, {WIDTH}), 'int32')",
        ]
        for k, s in enumerate(self.statements):
            terms = [f"pl.load({place}, ({WIDTH},))" for place in s.loads] + [f"v{j}" for j in s.values]
            terms += ["carried"] * s.carried
            value = " + ".join(f"{term} * {2 * n + 3}" for n, term in enumerate(terms))
            work = [f"v{k} = {terms[0] if len(terms) == len(s.loads) == 1 else value}"]
            if s.store:
                store = f"pl.store({s.store}, v{k})"
                work.append(f"pl.cond(v{k}.sum() % 3 != 0, lambda: {store})" if s.predicated else store)
            if s.predicated or not (s.store or any(k in other.values for other in self.statements)):
                work.append(f"pl.store(kept, (i * 6 + {k}, 0), v{k})")
            lines.append(f"        with pl.stage({s.stage}, order={s.order}): {'; '.join(work)}")
        lines += [
            f"        return {'carried' if self.result is None else f'v{self.result}'}",
            "    pl.store(kept, (48, 0), loop[0])",
            f"    pl.store(kept, (49, 0), pl.load(ring, (0, 0), ({SLOTS}, {WIDTH})))",
        ]
        return "\n".join(lines) + "\n"

    def instances(self, trips):
        return [(i, k) for i in range(trips) for k in range(len(self.statements))]

    def time(self, instance):
        i, k = instance
        return i + self.statements[k].stage, self.statements[k].order

    def touches(self, instance):
        """What it reads and writes. Each value has a place of its own, so only reading it is a dependence."""
        i, k = instance
        s = self.statements[k]
        reads = {place.at(i) for place in s.loads} | {("value", j, i) for j in s.values}
        reads |= {("value", self.result, i - 1)} if s.carried else set()
        return reads, {("value", k, i), *([s.store.at(i)] if s.store else [])}

    def is_legal(self):
        for first, second in combinations(self.instances(LONG), 2):
            (read, written), (later_read, later_written) = self.touches(first), self.touches(second)
            depends = written & (later_read | later_written) or read & later_written
            if depends and self.time(second) < self.time(first):
                return False
        return True

    def numpy(self, a, c, trips):
        """The plain loop's `c` and `kept`."""
        arrays = {"a": a, "c": c.copy(), "ring": a[:SLOTS].copy(), "own": np.zeros((LONG, 2, WIDTH), "int32")}
        kept, carried = np.zeros((52, WIDTH), "int32"), a[1]
        for i in range(trips):
            v = []
            for k, s in enumerate(self.statements):
                terms = [arrays[p.array][p.at(i)[1:]].copy() for p in s.loads] + [v[j] for j in s.values]
                terms += [carried] * s.carried
                alone = len(terms) == len(s.loads) == 1
                v.append(terms[0] if alone else sum(term * (2 * n + 3) for n, term in enumerate(terms)))
                if s.store and (not s.predicated or v[k].sum() % 3 != 0):
                    arrays[s.store.array][s.store.at(i)[1:]] = v[k]
                if s.predicated or not (s.store or any(k in other.values for other in self.statements)):
                    kept[i * 6 + k] = v[k]
            carried = carried if self.result is None else v[self.result]
        kept[48], kept[49:] = carried, arrays["ring"]
        return arrays["c"], kept


def random_loop(rng):
    def place(arrays):
        array = rng.choice(arrays)
        return Place(array, rng.randrange(2 if array == "own" else 4), array != "own" and rng.random() < 0.9)

    count, statements, filled = rng.randint(2, 6), [], []
    result = rng.randrange(count) if rng.random() < 0.5 else None
    for k in range(count):
        loads = [place(["a", "a", "a", "c", "ring"]) for _ in range(rng.choice([0, 1, 1, 2] if k else [1]))]
        loads += [rng.choice(filled)] if filled and rng.random() < 0.6 else []
        values = rng.sample(range(k), min(k, rng.choice([0, 1, 1, 2] if loads else [1, 2])))
        store = place(["c", "c", "ring", "own"]) if rng.random() < 0.4 else None
        predicated = store is not None and store.array != "own" and rng.random() < 0.3
        carried = result is not None and rng.random() < 0.35
        filled += [store] if store and store.array == "own" else []
        statements.append(Statement(loads, values, carried, store, predicated))
    loop = Loop(statements, result, [])
    for _ in range(rng.choice([1, 30, 30])):  # few annotations are legal by chance
        stages = [rng.randint(0, 3) for _ in statements]
        stages = sorted(stages) if rng.random() < 0.7 else stages
        for s, stage, order in zip(statements, stages, rng.sample(range(count), count), strict=True):
            s.stage, s.order = stage, order
        loop.queues = sorted(stage for stage in set(stages) if rng.random() < 0.55)
        if loop.is_legal():
            break
    return loop


def kernel_of(source, name):
    linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name
    scope = {"pl": pl}
    exec(compile(source, name, "exec"), scope)
    return plait.kernel(f"({ROWS},{WIDTH}),()->({ROWS},{WIDTH}),(52,{WIDTH})")(scope["kernel"])


def check_order(loop, events, trips):
    """The statements start in the order of their ticks, and those of asynchronous stages are issued."""
    statements = loop.statements
    expected = [k for _, k in sorted(loop.instances(trips), key=loop.time)]
    started = [(e.line.number - 8, e.queue) for e in events if e.kind in ("run", "issue") and e.line]
    started = [(k, queue) for k, queue in started if 0 <= k < len(statements)]
    issued = [(k, statements[k].stage) for k in expected if statements[k].stage in loop.queues]
    assert [(k, queue) for k, queue in started if queue is not None] == issued
    remaining = (k for k, _ in started)  # moving a carried value is one more event of its line
    assert all(k in remaining for k, _ in groupby(expected))


def check_prefetches(loop, text):
    """Every asynchronous load of a new row is prefetched in the loop that computes."""
    body = re.search(r"^( *)for trip0t in .*\n((\1 .*\n)+)", text, re.MULTILINE)[2]
    moving = [p for s in loop.statements if s.stage in loop.queues for p in s.loads if p.moves]
    for array in {place.array for place in moving} & {"a", "c"} if COMPILED == "cpu" else ():
        assert f"prefetch {array}[" in body
    return bool(moving)


def check_one(seed):
    rng = random.Random(seed)
    loop = random_loop(rng)
    constant = rng.choice([None, None, rng.randint(0, 8)])
    source = loop.source("count" if constant is None else constant)
    a, c = np.random.default_rng(seed).integers(-99, 99, (2, ROWS, WIDTH), "int32")
    try:
        kernel = kernel_of(source, f"<loop {seed}>")
        try:
            program = kernel.compile(a, np.int64(0), c, np.zeros((52, WIDTH), "int32"))
        except plait.ScheduleError as error:
            assert not loop.is_legal(), "it is refused, though it breaks no dependence"
            assert "break a dependence" in str(error) and str(error).count("with pl.stage") == 2
            return "refused"
        assert loop.is_legal() or constant is not None
        for trips in range(9) if constant is None else [constant]:
            ours, simulated = ([c.copy(), np.zeros((52, WIDTH), "int32")] for _ in range(2))
            program(a, np.int64(trips), *ours)
            expected = loop.numpy(a, c, trips)
            for found, wanted in zip(ours, expected, strict=True):
                assert_array_equal(found, wanted)
            if "sim" in TARGETS:
                timeline = simulate_in_detail(kernel, a, np.int64(trips), *simulated)
                for found, wanted in zip(simulated, expected, strict=True):
                    assert_array_equal(found, wanted)
                check_order(loop, timeline.events, trips)
        prefetched = constant is None and check_prefetches(loop, program.source("loops") + "\n")
        return "prefetched" if prefetched else "equal"
    except Exception as error:
        error.add_note(f"seed {seed}\n{source}")
        raise


def test_stages_never_raises_and_keeps_the_plain_loop():
    issues = 0
    for seed in range(FIRST, FIRST + EXAMPLES // 6):
        rng = random.Random(seed)
        loop = random_loop(rng)
        source = re.sub(r"with pl.stage\(.*?\): ", "", loop.source("count"))
        source = re.sub(r"async_stages=\[.*\]", f"stages={rng.randint(2, 5)}", source)
        kernel = kernel_of(source, f"<loop {seed}>")
        a, c = np.random.default_rng(seed).integers(-99, 99, (2, ROWS, WIDTH), "int32")
        for trips in range(9):
            ours, simulated = ([c.copy(), np.zeros((52, WIDTH), "int32")] for _ in range(2))
            kernel(a, np.int64(trips), *ours)
            events = plait.simulate(kernel, a, np.int64(trips), *simulated).events
            for found, wanted in zip(ours + simulated, loop.numpy(a, c, trips) * 2, strict=True):
                assert_array_equal(found, wanted, err_msg=source)
            issued = sum(event.kind == "issue" for event in events)
            assert issued >= trips * sum(p.array == "a" for s in loop.statements for p in s.loads), source
            issues += issued
    assert issues


@pytest.mark.parametrize("part", range(4))
def test_random_pipelines_are_refused_or_equal_to_the_plain_loop(part):
    outcomes = Counter(map(check_one, range(FIRST + part, FIRST + EXAMPLES * 2 // 3, 4)))
    assert min(outcomes[kind] for kind in ("refused", "equal", "prefetched")) >= outcomes.total() // 20


def test_a_ring_in_a_loop_of_as_many_trips_is_not_refused():
    """There `i % 3` is just `i`, while `(i + 2) % 3` keeps its period."""
    kernel = kernel_of(
        "def kernel(a, count, c, kept):\n"
        "    ring = pl.alloc((3, 16), 'int32')\n"
        "    pl.store(ring, (0, 0), pl.load(a, (0, 0), (3, 16)))\n"
        "    @pl.for_loop(3, async_stages=[0])\n"
        "    def loop(i):\n"
        "        with pl.stage(0, order=0): v = pl.load(ring, (i % 3, 0), (16,)); pl.store(kept, (i, 0), v)\n"
        "        with pl.stage(1, order=1): pl.store(ring, ((i + 2) % 3, 0), v * 2)\n",
        "<short ring>",
    )
    a, c = np.random.default_rng(0).integers(-99, 99, (2, ROWS, WIDTH), "int32")
    kernel(a, np.int64(3), c, kept := np.zeros((52, WIDTH), "int32"))
    assert_array_equal(kept[:3], [a[0], a[1], a[0] * 2])
