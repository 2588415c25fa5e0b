"""The ways to launch a kernel: as text, as a module on addresses, and as a module on arrays."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from plait.base.errors import DeviceError
from plait.cuda.module import COUNTER_BYTES, ENTRY, Configuration, Module, check_resources
from plait.cuda.target import EMULATED, Gpu
from plait.emulator.calls import Grid, Region, execute

_POISON = 0xFF
_WORKSPACE_ALIGNMENT = 256
_BOUNDS = re.compile(r"__launch_bounds__\(\s*(\d+)\s*[,)]")
_PARAMETERS = re.compile(rf"\b{ENTRY}\s*\(([^()]*)\)\s*\{{")


def launch_source(
    source: str,
    blocks: int,
    threads: int,
    arguments: Sequence[int],
    regions: Sequence[Region],
    *,
    shared_bytes: int = 0,
    cooperative: bool = False,
    unmet: int = 0,
    gpu: Gpu = EMULATED,
    seed: int = 0,
) -> None:
    """Runs the `kernel` of `source`, as the driver would. `seed` picks the order of blocks and threads."""
    if min(blocks, threads, shared_bytes) < 0:
        raise DeviceError(f"a launch cannot have {blocks} blocks, {threads} threads and {shared_bytes} bytes")
    if not blocks or not threads:
        return
    check_resources(blocks, threads, shared_bytes, cooperative, gpu, DeviceError)
    if (bounds := _BOUNDS.search(source)) and threads > int(bounds[1]):
        raise DeviceError(f"a block has {threads} threads, but the kernel's launch bounds allow {bounds[1]}")
    execute(
        source, unmet, Grid(blocks, threads, shared_bytes, cooperative, gpu.arch, seed), arguments, regions
    )


def launch(
    module: Module,
    configuration: Configuration,
    addresses: Sequence[int],
    sizes: Sequence[int],
    regions: Sequence[Region],
    gpu: Gpu,
) -> None:
    """Runs `module` on the host's memory, of which it may touch `regions` and a workspace of its own."""
    if not configuration.blocks or not configuration.threads:
        return
    workspace = _workspace(configuration.workspace_bytes, module.cooperative)
    start = workspace.ctypes.data
    launch_source(
        module.source,
        configuration.blocks,
        configuration.threads,
        [*addresses, *sizes, start],
        [*regions, Region(start, start + workspace.size, True, "the workspace")],
        shared_bytes=configuration.shared_bytes,
        cooperative=module.cooperative,
        unmet=configuration.variant(addresses),
        gpu=gpu,
    )


def run(
    module: Module,
    gpu: Gpu,
    arrays: Sequence[np.ndarray[Any, Any]],
    sizes: Sequence[int],
    offsets: Sequence[int],
) -> None:
    """Runs `module` on arrays. The first pointers start `offsets` bytes from their arrays' first elements."""
    addresses = [array.ctypes.data for array in arrays]
    for k, offset in enumerate(offsets):
        addresses[k] += offset
    names = _parameter_names(module.source)
    regions = [region_of(a, names[k] if k < len(names) else f"array {k}") for k, a in enumerate(arrays)]
    launch(module, module.configure(sizes, gpu), addresses, sizes, regions, gpu)


def region_of(array: np.ndarray[Any, Any], name: str) -> Region:
    start, stop = byte_bounds(array) if array.size else (array.ctypes.data,) * 2
    return Region(start, stop, array.flags.writeable, name)


def _parameter_names(source: str) -> list[str]:
    found = _PARAMETERS.search(source)
    return [f"`{name}`" for name in re.findall(r"(\w+)\s*(?:,|$)", found[1])] if found else []


def _workspace(size: int, cooperative: bool) -> np.ndarray[Any, Any]:
    try:
        storage = np.full(size + _WORKSPACE_ALIGNMENT, _POISON, np.uint8)
    except (MemoryError, ValueError):
        raise DeviceError(
            f"the emulator has no memory for a workspace of {size:,} bytes", remedy="Emulate smaller arrays."
        ) from None
    workspace = storage[-storage.ctypes.data % _WORKSPACE_ALIGNMENT :][:size]
    if cooperative:
        workspace[:COUNTER_BYTES] = 0
    return workspace
