"""What became of each graph: what was fused, and what was left to PyTorch and why."""

from __future__ import annotations

import logging
import warnings
from collections import Counter, deque
from dataclasses import dataclass, field

from plait.base.errors import FallbackWarning
from plait.compiler import Compiled

log = logging.getLogger("plait.pytorch")


@dataclass(eq=False, repr=False)
class Report:
    """One graph of kind "inference", "forward" or "backward". `str` gives a summary.

    `fused` counts ATen's operations by name, and `left` by name and reason. `reruns` counts, by reason, the
    calls of a region that PyTorch has run in Plait's place.
    """

    kind: str
    fused: Counter[str] = field(default_factory=Counter)
    left: Counter[tuple[str, str]] = field(default_factory=Counter)
    reruns: Counter[str] = field(default_factory=Counter)
    _regions: list[Compiled] = field(default_factory=list, init=False)

    def _note_rerun(self, region: str, reason: str) -> None:
        log.info("PyTorch runs %s of the %s graph, because %s", region, self.kind, reason)
        self.reruns[reason] += 1

    def explain(self) -> str:
        """The kernels of each region, as a fused function's `explain` has them."""
        return "\n\n".join(f"region{k}: {region.explain()}" for k, region in enumerate(self._regions))

    def __repr__(self) -> str:
        kernels = [kernel for region in self._regions for kernel in region.kernels]
        distinct = {
            launch.code
            for region in self._regions
            for launch in region.plan.launches
            if hasattr(launch, "code")
        }
        lines = [
            f"{self.kind} graph: {self.fused.total()} operations fused, {self.left.total()} left to PyTorch",
            f"  regions: {len(self._regions)}, launches: {len(kernels)}, distinct kernels: {len(distinct)}",
        ]
        if self.fused:
            lines.append(
                "  fused: " + ", ".join(f"{name} x{count}" for name, count in self.fused.most_common())
            )
        lines += [f"  left: {name} x{count}: {reason}" for (name, reason), count in self.left.most_common()]
        lines += [f"  run again by PyTorch x{count}: {reason}" for reason, count in self.reruns.items()]
        return "\n".join(lines)


def warn_of_failure(error: Exception) -> str:
    """It gives the reason for the report. Unlike an operation that has no translation, this is unforeseen."""
    reason = f"Plait failed to compile it ({type(error).__name__}: {error})"
    warnings.warn(f"a part of the model runs in PyTorch: {reason}", FallbackWarning, stacklevel=2)
    return reason


recent: deque[Report] = deque(maxlen=64)


def reports(*, clear: bool = False) -> list[Report]:
    """A report for each of the last 64 graphs that were compiled, the oldest first. `clear` forgets them."""
    found = list(recent)
    if clear:
        recent.clear()
    return found
