"""Software pipelines: the transform, and the verifier that checks its work."""

from __future__ import annotations

from plait.loops.ir import For, Issue, Kernel, Staged, Wait, walk
from plait.pipeline.transform import inline_iterations, transform_pipelines
from plait.pipeline.verifier import verify_pipelines

__all__ = ["inline_iterations", "run_pipelines"]


def run_pipelines(kernel: Kernel) -> Kernel:
    """The kernel with its loops pipelined, once it is verified that nothing asynchronous in it races."""
    if not any(
        isinstance(s, Staged | Issue | Wait) or (isinstance(s, For) and s.pipeline is not None)
        for s in walk(kernel.body)
    ):
        return kernel
    by_hand = any(isinstance(s, Issue) for s in walk(kernel.body))
    kernel = transform_pipelines(kernel)
    verify_pipelines(inline_iterations(kernel), by_hand)
    return kernel
