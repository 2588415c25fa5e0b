"""The public names and signatures are those of docs/api.md: none is missing, changed or added."""

import inspect
import pathlib
import re

import numpy as np
import pytest

import plait
import plait.lang as pl

PAGE = (pathlib.Path(__file__).parents[1] / "docs/api.md").read_text()
ENTRIES = [
    (owner, name, signature)
    for cell in re.findall(r"^\| (`.*?`) \|", PAGE, re.MULTILINE)
    for owner, name, signature in re.findall(r"`(\w+)\.(\w+)(\(.*?\))?`", cell)
]
RECORDS = {"axis", "step", "event", "error"}  # the compiler's own, of which only some fields are public


@pytest.fixture(scope="module")
def owners():
    pytest.importorskip("torch")
    from plait import pytorch

    @plait.kernel("(n)->(n)")
    def kernel(x, y):
        pl.store(y, (0,), pl.load(x, (0,), (4,)))

    with plait.Fusion() as fusion:
        fusion.output(value := fusion.input((4,), "float64") + 1)
    x, fused, schedule = np.ones(4), plait.fuse(lambda x: x + 1, strict=True), plait.Schedule(fusion)
    with plait.profile(quiet=True) as profile:
        fused(x)
    with plait.Stream() as stream:
        promise = stream.put(x)
    timeline, program = plait.simulate(kernel, x), fused.compile(x)
    instances = [fusion, schedule, schedule[value], plait.Spec((), "f4"), stream, promise, promise.result()]
    instances += [profile, timeline, pytorch.Report("inference")]
    return {type(each).__name__: each for each in instances} | {
        **{"plait": plait, "pl": pl, "pytorch": pytorch, "fused": fused, "kernel": kernel},
        **{
            "Program": program,
            "generated": program.kernels[0],
            "Buffer": pl.Buffer,
            "error": plait.PlaitError(""),
        },
        **{"axis": schedule[value].axes[0], "step": timeline.events[0], "event": profile.events[0]},
    }


def spelled(function):
    signature = inspect.signature(function)
    parameters = [
        p.replace(annotation=p.empty, default=p.empty if " at 0x" in repr(p.default) else p.default)
        for p in signature.parameters.values()
    ]
    return str(inspect.Signature(parameters))


def test_the_page_has_every_public_name(owners):
    assert {owner for owner, _, _ in ENTRIES} == set(owners)
    for owner, thing in owners.items():
        listed = {name for each, name, _ in ENTRIES if each == owner}
        found = set(getattr(thing, "__all__", None) or [n for n in dir(thing) if not n.startswith("_")])
        if owner in ("Tensor", "TensorAsync"):
            found -= set(dir(np.ndarray)) - listed
        assert listed == (found & listed if owner in RECORDS else found), owner


def test_the_page_has_every_signature(owners):
    for owner, name, signature in ENTRIES:
        if signature:
            assert spelled(getattr(owners[owner], name)) == signature, (owner, name)
        else:
            assert not inspect.isroutine(inspect.getattr_static(owners[owner], name)), (owner, name)


def test_an_autotuned_kernel_is_used_like_any(owners):
    tuned = plait.autotune([{}])(owners["kernel"])
    assert [name for name in dir(tuned) if not name.startswith("_")] == ["compile", "on"]
