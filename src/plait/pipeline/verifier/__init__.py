"""Checks a kernel's asynchronous statements at compile time. It knows nothing of how they were made.

It follows the kernel's control flow and addresses, without its data, for a few values of the run-time
sizes. Slots that are affine in the loop index modulo a constant repeat, so the first and last few trips of
a loop show every way in which its operations can meet, and short loops are tried at each length. What it
reports is therefore a run that really races. What it cannot tell, such as a slot that is read from memory,
it leaves to "sim" and "eager".
"""

from __future__ import annotations

from plait.base.errors import RaceError
from plait.loops.ir import Issue, Kernel, walk
from plait.pipeline.verifier.outline import Outline
from plait.pipeline.verifier.run import Run
from plait.pipeline.verifier.witnesses import witnesses

_MOST_STEPS = 20_000  # statements followed, after which only the run in hand is finished, and in haste


def verify_pipelines(kernel: Kernel, by_hand: bool = True) -> None:
    """Raises `RaceError` if an access may meet an unfinished operation, or one is left at the end.

    Primitives that are written `by_hand` may rest on what their author knows of the data. Others may not.
    """
    if not any(isinstance(statement, Issue) for statement in walk(kernel.body)):
        return
    outline, steps = Outline(kernel, by_hand), _MOST_STEPS
    for witness in witnesses(kernel, outline):
        try:
            steps = Run(outline, witness, steps).check(kernel)
            suspect = False
        except RaceError:
            if not (suspect := kernel.grid is not None):
                raise
        # The user's function is asked only now: these sizes may have a smaller grid, or none.
        if suspect and kernel.grid and (grid := kernel.grid(witness.sizes)) is not None:
            Run(outline, witness._replace(sizes={**witness.sizes, **grid}), steps).check(kernel)
        if steps <= 0:
            break
