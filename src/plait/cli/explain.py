"""`plait explain`: what a function compiles to. It is traced, and never run."""

from __future__ import annotations

from collections.abc import Sequence

from plait.cli import subject, values
from plait.cli.status import Status, UsageError
from plait.runtime.targets import CUDA_TARGETS

STAGES = ("graph", "loops", "llvm", "asm", "cuda", "ptx")


def run(place: str, words: Sequence[str], target: str, stage: str | None) -> Status:
    if stage in (absent := STAGES[2:4] if target in CUDA_TARGETS else STAGES[4:]):
        others = ", ".join(each for each in STAGES if each not in absent)
        raise UsageError(f"the target {target} has no stage {stage!r}: choose from {others}")
    args, kwargs = values.parse(words, with_data=False)
    function = subject.load(place, target)
    function.check_call(args, kwargs)
    if stage or function.is_kernel:  # Nothing is chosen for a kernel, so its tiles are all there is to tell.
        print(function.compiled.compile(*args, **kwargs).source(stage or "graph"))
    else:
        print(function.compiled.explain(*args, **kwargs))
    return Status.OK
