"""Users' names stay text wherever they are written, and nothing that is stored is unpickled."""

import ast
import json
import pathlib
import re
from xml.etree import ElementTree

import numpy as np
import pytest

import plait
import plait.lang as pl
from plait.base import disk

X = np.arange(64.0)
HOSTILE = "../PAYLOAD\"'*/\\\n#error PAYLOAD\n</title><script>&\x1b{0}%s\udc80"
SOURCE = """
def formula(x):
    return np.sort(x * 2) + x.max()  # </title><script> */ \\\\

def body(table0, failed0, π, out, *, block=8):
    scratch = pl.alloc((8,), "float64")
    @pl.for_loop(0, out.shape[0], block, stages=2)
    def loop(i):
        pl.store(scratch, (0,), pl.load(table0, (i,), (8,)) + pl.load(failed0, (i,), (8,)) * np.arange(8.0))
        pl.store(out, (i,), pl.load(scratch, (0,), (8,)) - pl.load(π, (i,), (8,)))
"""


@pytest.fixture
def cases(tmp_path, monkeypatch):
    """Each with its arguments and its result. The sizes are named as Python and the compiler name things."""
    monkeypatch.setenv("PLAIT_CACHE_DIR", str(tmp_path / "cache"))
    scope = {"np": np, "pl": pl}
    exec(compile(SOURCE, HOSTILE.removeprefix("../") + ".py", "exec"), scope)
    for function in (scope["formula"], scope["body"]):
        function.__name__ = function.__qualname__ = HOSTILE
    kernel = plait.kernel("(lambda),(program0),(trip0)->(lambda)")(scope["body"])
    return [
        (plait.fuse(scope["formula"], strict=True), (X,), X * 2 + 63),
        (kernel, (X, X + 1, X * 3), X + (X + 1) * (X % 8) - X * 3),
    ]


def test_in_generated_source(cases):
    for function, args, expected in cases:
        assert np.array_equal(function(*args), expected)
        for target, stage, comment in (("cpu", "llvm", "; "), ("cuda-sm80", "cuda", "// ")):
            lines = function.on(target).compile(*args).source(stage).split("\n")
            named = [line for line in lines if re.search("PAYLOAD|script", line)]
            assert all(line.lstrip().startswith(comment) and not line.endswith("\\") for line in named)
            assert all(line.isprintable() for line in lines)
    assert named and cases[0][0].explain(X).replace("\n", "").isprintable()


def test_in_file_names_pictures_and_traces(cases, tmp_path):
    (function, args, _), (kernel, arrays, expected) = cases
    tuned = plait.autotune([{"block": 8}, {"block": 4}])(kernel)
    with plait.profile(tmp_path / "profile.json", quiet=True):
        function(*args)
        tuned(*arrays)
    timeline = plait.simulate(kernel, *arrays)
    assert np.array_equal(timeline.result, expected)
    for name in ("timeline.json", "timeline.svg"):
        timeline.save(tmp_path / name)
    for name in ("profile.json", "timeline.json"):
        events = json.loads((tmp_path / name).read_text())["traceEvents"]
        assert any(
            "</title><script>&" in text for e in events for text in (e["name"], e["args"].get("name", ""))
        )
    picture = ElementTree.parse(tmp_path / "timeline.svg").getroot()
    assert "<script>" in "".join(picture.itertext()) and not any("script" in e.tag for e in picture.iter())
    entries = {path.name for path in disk.folder().iterdir()} - {disk.LEDGER}
    assert entries and all(re.fullmatch("[0-9a-f]{64}", name) for name in entries)
    assert len(list(tmp_path.iterdir())) == 4


def test_no_module_can_unpickle():
    loaders = {"pickle": "Pickler HIGHEST_PROTOCOL", "marshal": "dumps", "cloudpickle": "", "shelve": ""}
    for path in pathlib.Path(plait.__file__).parent.rglob("*.py"):
        if not re.search("pickle|marshal|shelve", text := path.read_text()):
            continue
        for node in ast.walk(ast.parse(text)):
            match node:
                case ast.Attribute(ast.Name(module), name) if module in loaders:
                    assert name in loaders[module].split(), path
                case ast.ImportFrom(module) | ast.alias(module, str()):
                    assert module not in loaders, path
                case ast.keyword("allow_pickle", value):
                    assert value.value is False, path
