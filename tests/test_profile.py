import json
import threading

import numpy as np
import pytest
from streaming import A, held, softmax, stream  # noqa: F401

import plait
from plait.runtime import observe


def kinds(profile):
    return [(event.kind, event.name, event.thread) for event in profile.events]


def test_each_step_is_recorded_on_its_own_thread(stream, tmp_path, capsys):  # noqa: F811
    @plait.fuse
    def spread(x):
        return np.cos(x) * 0.4321

    with plait.profile(tmp_path / "trace.json") as profile:
        with held(stream):
            y = spread(spread(stream.put(A)))
        y.result()
    here, device = threading.current_thread().name, stream._worker.name
    ours = [(kind, thread) for kind, name, thread in kinds(profile) if name == "spread"]
    on_device = ["run", "compile", "kernel", "run", "kernel"]
    assert ours == [("trace", here), ("launch", here), ("launch", here), *[(k, device) for k in on_device]]
    run, kernel = [event for event in profile.events if event.kind in ("run", "kernel")][-2:]
    assert run.start_ns <= kernel.start_ns <= kernel.end_ns <= run.end_ns

    assert capsys.readouterr().out == f"{profile}\n"
    assert [device, "kernel", "spread", "2"] in [line.split()[:4] for line in str(profile).splitlines()]
    saved = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    lanes = {event["tid"]: event["args"]["name"] for event in saved if event["name"] == "thread_name"}
    assert [(e["cat"], e["name"], lanes[e["tid"]]) for e in saved if e["ph"] == "X"] == kinds(profile)


def test_kernels_compiled_before_are_seen_one_by_one_and_only_inside():
    @plait.fuse
    def twice(x):
        return x * 0.123, x[:7, :9].sum(axis=0) * 0.321

    array = np.ones((300, 400))
    count = len(twice.compile(array).kernels)
    with plait.profile(quiet=True) as outer:
        twice(array)
        with plait.profile(quiet=True) as inner:
            twice(array)
        twice(array)
    twice(array)
    names = [f"twice.kernel{k}" for k in range(count)]
    assert count > 1 and [event.name for event in inner.events] == names
    assert [event.name for event in outer.events] == names * 3
    assert observe._observer.value is None


def test_library_calls_are_seen():
    product, matrix = plait.fuse(lambda a, v: v @ a, strict=True), np.ones((2048, 2048), np.float32)
    assert "BLAS gemv" in product.explain(matrix, matrix[0])
    with plait.profile(quiet=True) as profile:
        product(matrix, matrix[0])
    assert ("library", "BLAS gemv", threading.current_thread().name) in kinds(profile)


def test_a_profile_that_overflows_says_so(monkeypatch):
    monkeypatch.setattr(observe, "RECORDS", 8)
    monkeypatch.setattr(observe, "_ring", None)
    softmax(A)
    with plait.profile(quiet=True) as profile:
        for _ in range(11):
            softmax(A)
    assert len(profile.events) == 8 and "first 3 kernel calls" in str(profile)


def test_misuse_and_exceptions():
    with pytest.raises(KeyError), plait.profile(quiet=True) as profile:
        with pytest.raises(RuntimeError, match="after its `with`"):
            profile.save("never.json")
        raise KeyError
    assert profile.events == ()
    with pytest.raises(RuntimeError, match="records once"), profile:
        pass
