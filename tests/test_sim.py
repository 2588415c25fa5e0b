"""The "sim" target gives the bits of "cpu", and its timeline shows what happened."""

import json
import os
import random
from fractions import Fraction
from xml.etree import ElementTree

import numpy as np
import pipelined
import pytest
from pipelined import data, fresh
from random_graphs import assert_same_bits, random_program

import plait
import plait.lang as pl
from plait.base.dtypes import F32, F64
from plait.base.sizes import Symbol
from plait.compiler import kernels
from plait.loops.expr import Buffer, const, fma, holds, index, load
from plait.loops.ir import Allocate, For, Kernel, Prefetch, Redirect, Store
from plait.loops.primitives import function_of
from plait.loops.verify import MalformedError
from plait.sim.interpreter import interpret

EXAMPLES = int(os.environ.get("PLAIT_TEST_EXAMPLES", "120"))
RNG = np.random.default_rng(0)
SVG = "{http://www.w3.org/2000/svg}"

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def softmax(x):
    e = np.exp(x - x.max(axis=-1, keepdims=True))
    return e / e.sum(axis=-1, keepdims=True)


def test_random_programs_give_the_bits_of_numpy():
    compiles = kernels.counts["compiles"]
    for seed in range(EXAMPLES):
        program = random_program(random.Random(seed))
        function, arguments = program.function(), program.arguments()
        if max(map(np.size, arguments), default=0) > 10 * EXAMPLES:  # large ones take seconds
            continue
        assert_same_bits(plait.fuse(function, strict=True).on("sim")(*arguments), function(*arguments))
    assert kernels.counts["compiles"] == compiles


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize(
    "function",
    [
        softmax,
        lambda x: (np.sin(x * 1e4), np.tanh(x), np.log1p(x), np.arctan2(x, x[0]), abs(x) ** x),
        lambda x: (x.var(axis=0), x.argmax(axis=1), x.sum(), np.concatenate([x[::-1], x * 2])),
    ],
)
def test_functions_and_reductions_give_the_bits_of_cpu(function, dtype):
    x = (RNG.normal(size=(37, 45)) * 5).astype(dtype)[::-1, 1:]
    x[3, :4] = 0, np.inf, -np.inf, 3e4
    fused = plait.fuse(function, strict=True)
    for simulated, compiled in zip(fused.on("sim")(x), fused(x), strict=True):
        np.testing.assert_array_equal(simulated, compiled, strict=True)


@pytest.mark.parametrize("dtype", [F32, F64])
def test_fma_rounds_once(dtype):
    info = np.finfo(dtype)
    a = (1 + RNG.integers(0, 64, 400) * 2.0 ** -(info.nmant // 2 + 1)).astype(dtype)
    c = (RNG.choice([-1, 1], 400) * 2.0 ** RNG.integers(-100, 1, 400)).astype(dtype)
    found = function_of(fma(*[const(0, dtype)] * 3))(a, a[::-1], c)
    assert (found != a * a[::-1] + c).any()
    for x, y, z, result in zip(a, a[::-1], c, found, strict=True):
        exact = Fraction(float(x)) * Fraction(float(y)) + Fraction(float(z))
        errors = [
            abs(Fraction(float(v)) - exact) for v in (result, *np.nextafter(result, dtype.type([-9, 9])))
        ]
        assert errors[0] == min(errors)


def test_products_and_attention():
    def layer(q, k, v):
        out = softmax(q @ k.T / 4) @ v
        return np.concatenate([np.maximum(out @ v.T, 0), q @ v.T])[::-1] + 1

    q, k, v = RNG.normal(size=(3, 40, 24)).astype("float32")
    timeline = plait.simulate(plait.fuse(layer, strict=True), q, k, v)
    np.testing.assert_allclose(timeline.result, layer(q, k, v), rtol=1e-4, atol=1e-4)
    assert timeline.events


def test_the_environment_chooses_sim(monkeypatch):
    monkeypatch.setenv("PLAIT_TARGET", "sim")
    compiles, x = kernels.counts["compiles"], data(3)
    np.testing.assert_array_equal(plait.fuse(lambda x: x * 2 + 0.75)(x), x * 2 + 0.75)
    np.testing.assert_array_equal(fresh(pipelined.automatic)(x), x * 2)
    assert kernels.counts["compiles"] == compiles


def test_a_simulated_program_has_loops_but_no_machine_code():
    program = fresh(pipelined.automatic).on("sim").compile(data(1))
    np.testing.assert_array_equal(program(data(5)), data(5) * 2)
    assert "commit" in program.source("loops")
    with pytest.raises(ValueError, match="sim"):
        program.source("llvm")


def test_a_pipelined_kernel_inside_a_fused_function():
    kernel = fresh(pipelined.automatic)
    timeline = plait.simulate(plait.fuse(lambda x: kernel(x + 1) - 2, strict=True), data(5))
    np.testing.assert_array_equal(timeline.result, data(5) * 2)
    assert sum(event.kind == "issue" for event in timeline.events) == 5
    assert "kernel 1" in timeline._repr_svg_()


def test_a_redirected_buffer_is_another_name():
    a, out = Buffer("a", F32, "input"), Buffer("out", F32, "output")
    spare, name, i = Buffer("spare", F32, "local", 1), Buffer("name", F32, "local", 1), Symbol("i")
    body = (
        Store(spare, index(0), const(-1, F32)),
        Redirect(name, holds(2 - i.size), a, i.size + 1, spare),
        Prefetch(a, index(i.size + 99)),
        Store(out, index(i.size), load(name, index(0))),
    )
    result = np.zeros(4, F32)
    interpret(
        Kernel((a, out), (), (For(i, 4, "serial", (Allocate((spare,), body),)),)), [data(1), result], []
    )
    assert result.tolist() == [2, 3, 4, -1]


class TestBlockLoops:
    def run(self, at, value=None, kind="block.x"):
        out, i = Buffer("out", F32, "output"), Symbol("i")
        store = Store(out, index(at(i.size)), value(out, i.size) if value else const(1, F32))
        result = np.zeros(65, F32)
        interpret(Kernel((out,), (), (For(i, 64, kind, (store,)),)), [result], [])
        return result

    def test_iterations_that_share_an_element_race(self):
        assert self.run(lambda i: i).sum() == 64
        with pytest.raises(
            plait.RaceError, match=r"out\[0\] is written by program 40 and written by program 0"
        ):
            self.run(lambda i: i % 40)
        with pytest.raises(plait.RaceError, match=r"out\[1\] is read by program 1 and written by program 0"):
            self.run(lambda i: i + 1, lambda out, i: load(out, index(i)))

    def test_a_serial_loop_sees_its_earlier_trips(self):
        result = self.run(lambda i: i + 1, lambda out, i: load(out, index(i)) + 1, "serial")
        np.testing.assert_array_equal(result, np.arange(65))

    @pytest.mark.parametrize("shift", [-1, 2])
    def test_a_stray_access_is_caught(self, shift):
        with pytest.raises(MalformedError, match="outside its memory"):
            self.run(lambda i: i + shift)


class TestTimeline:
    def test_events_are_in_program_order(self):
        timeline = plait.simulate(fresh(pipelined.ring_by_hand), data(2), ahead=1, slots=2, in_flight=1)
        np.testing.assert_array_equal(timeline.result, data(2) * 2)
        steps = [(e.kind, e.queue, e.in_flight, e.group) for e in timeline.events if e.kind != "run"]
        assert steps == [
            *[("issue", 0, None, 0), ("commit", 0, None, 0)],
            *[("issue", 0, None, 1), ("commit", 0, None, 1), ("wait", 0, 1, 0)],
            *[("issue", 0, None, 2), ("commit", 0, None, 2), ("wait", 0, 1, 1)],
            ("wait", 0, 0, 2),
        ]
        assert [e.name for e in timeline.events if e.kind == "run"] == ["tile", "c"] * 2
        assert {e.queue for e in timeline.events if e.kind == "run"} == {None}

    def test_equal_functions_and_schedules_each_name_their_own_line(self):
        first = plait.fuse(lambda x: x * 3 + 1, strict=True)
        second = plait.fuse(lambda x: x * 3 + 1, strict=True)
        with plait.Fusion() as third:
            third.output(third.input((None,), "float64") + 1)
        with plait.Fusion() as fourth:
            fourth.output(fourth.input((None,), "float64") + 1)
        start = first.__wrapped__.__code__.co_firstlineno
        for below, run in {0: first, 1: second, 3: plait.Schedule(third), 5: plait.Schedule(fourth)}.items():
            for size in (40, 50, 60, 70):  # the later ones get a general kernel
                assert {e.line.number for e in plait.simulate(run, np.ones(size)).events} == {start + below}

    def test_each_wait_that_was_written_is_an_event(self):
        def kernel(a, c):
            pl.async_commit(0)
            for count in (0, 0, 5):
                pl.async_wait(0, in_flight=count)

        assert [e.in_flight for e in plait.simulate(fresh(kernel), data(1)).events] == [None, 0, 0, 5]

    def test_a_schedule(self):
        with plait.Fusion() as f:
            x = f.input((None, 8), "float32")
            f.output(x * 2)
        s = plait.Schedule(f)
        s[x].cache_after().inline_at(1).circular_buffer(3)
        timeline = plait.simulate(s, rows := data(10).reshape(5, 8))
        np.testing.assert_array_equal(timeline.result, rows * 2)
        assert [e.in_flight for e in timeline.events if e.kind == "wait"][:3] == [2, 2, 2]
        assert sum(e.kind == "issue" for e in timeline.events) == 5

    def test_the_picture_has_a_lane_for_each_queue(self, tmp_path):
        timeline = plait.simulate(fresh(pipelined.three_engines), data(2))
        timeline.save(tmp_path / "picture.svg")
        assert (tmp_path / "picture.svg").read_text("utf-8") == timeline._repr_svg_()
        svg = ElementTree.parse(tmp_path / "picture.svg").getroot()
        assert {"main", "queue 0", "queue 1"} <= {text.text for text in svg.iter(f"{SVG}text")}
        drawn = [item.get("class") for item in svg.iter(f"{SVG}g")]
        kinds = [event.kind for event in timeline.events]
        assert all(drawn.count(kind) == kinds.count(kind) > 0 for kind in ("issue", "commit", "wait", "run"))
        assert drawn.count("group") >= kinds.count("commit")

    def test_the_trace_ends_each_group_at_its_wait(self, tmp_path):
        plait.simulate(fresh(pipelined.ring_by_hand), data(5)).save(str(tmp_path / "trace.json"))
        events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
        groups = sorted((e for e in events if e.get("cat") == "group"), key=lambda e: e["ts"])
        waits = [e for e in events if e.get("cat") == "wait"]
        assert [wait["args"]["in_flight"] for wait in waits] == [2] * 5 + [0]
        for group, wait in zip(groups, [*waits, waits[-1]], strict=True):
            assert wait["ts"] <= group["ts"] + group["dur"] <= wait["ts"] + wait["dur"]
        assert len({group["tid"] for group in groups}) == 3

    def test_names_stay_text(self):
        def kernel(a, c):
            pl.store(c, (0,), 1.0)  # </title><script>alert("&")</script>

        kernel.__name__ = '<script a="b">&\x00\x1b'
        svg = ElementTree.fromstring(plait.simulate(fresh(kernel), data(1))._repr_svg_())
        assert not [item for item in svg.iter() if "script" in item.tag]
        texts = "".join(svg.itertext())
        assert '<script a="b">&' in texts and '</title><script>alert("&")' in texts

    def test_a_long_run_gets_a_bounded_picture(self):
        picture = plait.simulate(fresh(pipelined.automatic), data(1000))._repr_svg_()
        assert "more events are not drawn" in picture and len(picture) < 500_000

    def test_nothing_to_draw(self):
        timeline = plait.simulate(plait.fuse(lambda x: x), data(1))
        assert timeline.events == [] and "Nothing ran" in timeline._repr_svg_()

    def test_mistakes(self, tmp_path):
        with pytest.raises(TypeError, match=r"plait\.fuse"):
            plait.simulate(softmax, data(1))
        with pytest.raises(ValueError, match=r"\.svg or \.json"):
            plait.simulate(plait.fuse(softmax), data(1)).save(tmp_path / "picture.png")
        assert not list(tmp_path.iterdir())
        with plait.Stream("cpu") as stream, pytest.raises(TypeError, match="TensorAsync"):
            plait.simulate(plait.fuse(softmax), stream.put(data(1)))
