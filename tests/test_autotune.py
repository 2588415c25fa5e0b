"""Tuning: what it picks, what it leaves alone, what it prints and what it remembers."""

import io
import json
import sys
import types

import numpy as np
import pytest
from kernel_helpers import assert_same

import plait
import plait.lang as pl
from plait.kernels import tuning

X = np.arange(100.0)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("PLAIT_CACHE_DIR", str(tmp_path))
    return tmp_path


def tuned(configurations=({"waste": 300_000}, {"waste": 1}, {"waste": 600_000})):
    """It adds to its output, and tells which constants ran. Wasted work decides the race by a wide margin."""

    @plait.autotune(configurations)
    @plait.kernel("(n)->(n),(2)", grid=lambda n, block: pl.cdiv(n, block))
    def accumulate(x, y, chosen, *, block=128, waste):
        i = pl.program_id(0) * block
        pl.store(y, (i,), pl.load(y, (i,), (block,)) + pl.load(x, (i,), (block,)))
        (chain,) = pl.for_loop(waste, init_args=[pl.load(x, (1,), ())])(lambda _, value: np.sqrt(value))
        pl.store(chosen, (0,), np.array([block, waste]) * chain, mask=i == 0)

    return accumulate


def test_the_fastest_wins_and_accumulates_once(capsys):
    kernel, y = tuned(), np.ones(200)[::-2]
    assert kernel(X, y)[1].tolist() == [128, 1]
    assert_same(y, X + 1)
    assert kernel(X, y)[0] is y
    assert_same(y, 2 * X + 1)
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("accumulate(x, waste=1)  # autotuned: ")
    assert eval(line, {"accumulate": kernel, "x": X})[1].tolist() == [128, 1]


def test_an_output_that_is_an_input():
    x = X.copy()
    tuned()(x, x)
    assert_same(x, X * 2)


def test_the_winner_is_remembered_for_similar_sizes(cache, capsys, monkeypatch):
    tuned()(X)
    entries = [path.read_bytes()[32:] for path in cache.glob("*/*")]
    (record,) = [json.loads(entry) for entry in entries if entry.startswith(b"{")]
    assert (record["winner"], len(record["seconds"])) == (1, 3)
    capsys.readouterr()
    with monkeypatch.context() as patch:
        patch.delattr(tuning.Tuner, "_race")
        assert tuned()(X[:70])[1][1] == 1
        assert tuned().compile(plait.Spec((100,), "float64"))(X)[1][1] == 1
    assert capsys.readouterr().err == ""
    tuned()(X[:20])
    assert "n=20" in capsys.readouterr().err


@pytest.mark.parametrize("damage", [b"", b"[1]", b'{"winner": 7}', b'{"winner": "1"}', b"\xff"])
def test_a_damaged_record_is_a_miss(damage, monkeypatch):
    monkeypatch.setattr(
        tuning, "disk", types.SimpleNamespace(**vars(tuning.disk) | {"read": lambda _: damage})
    )
    assert tuned()(X)[1][1] == 1


def test_given_constants_and_other_targets_need_no_race(monkeypatch):
    monkeypatch.delattr(tuning.Tuner, "_race")
    kernel = tuned([{"waste": 2}, {"waste": 1}])
    assert kernel(X, waste=5)[1].tolist() == [128, 5]
    for target in ("eager", "sim"):
        assert kernel.on(target)(X)[1].tolist() == [128, 2]


def test_a_configuration_that_cannot_run_is_left_out():
    assert tuned([{"block": 2**24}, {"block": 32}, {"block": 2**25}])(X, waste=0)[1][0] == 32
    with pytest.raises(plait.ShapeError, match="too large"):
        tuned([{"block": 2**24}])(X, waste=0)


def test_inside_a_fused_function_and_on_a_stream():
    kernel = tuned()
    total, chosen = plait.fuse(lambda x: kernel(x * 1, x + 1), strict=True)(X)
    assert_same(total, 2 * X + 1)
    assert chosen[1] == 1
    with plait.Stream("cpu") as stream:
        assert kernel(stream.put(X[:9]))[1].result().numpy()[1] == 1


def test_a_terminal_gets_a_progress_bar(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setenv("TERM", "xterm")
    for name in ("TTY_COMPATIBLE", "TTY_INTERACTIVE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    tuned()(X)
    assert "tuning accumulate" in terminal.getvalue()
    assert "50%" in terminal.getvalue()


@pytest.mark.parametrize(
    ("configurations", "text"),
    [([], "at least one"), ({"waste": 1}, "list of dicts"), ([{"blok": 1}], "no constant `blok`")],
)
def test_bad_configurations(configurations, text):
    with pytest.raises(plait.TraceError, match=text):
        tuned(configurations)


def test_the_decorators_in_the_wrong_order():
    with pytest.raises(plait.TraceError, match=r"above @plait\.kernel"):
        plait.autotune([{}])(lambda y: None)
