"""A kernel for a GPU, in the place of a kernel's machine code."""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from typing import Any

from plait.base.errors import DeviceError
from plait.cuda.module import Module
from plait.cuda.target import Gpu
from plait.driver import nvrtc
from plait.runtime.interpreted import Interpreted


class DeviceCode(Interpreted):
    """NVRTC runs only when a launch, or a question about the machine code, needs a variant."""

    def __init__(self, module: Module, gpu: Gpu) -> None:
        super().__init__(self._emulate, hostile=True)
        self.module, self.gpu = module, gpu

    def binary(self, unmet: int = 0) -> nvrtc.Binary:
        return nvrtc.build(self.module.source, self.gpu.arch, unmet)

    def _emulate(self, arrays: Sequence[Any], sizes: Sequence[int], offsets: Sequence[int]) -> None:
        if not self.gpu.emulated:
            raise DeviceError(f'code for "{self.gpu.name}" runs only on a GPU', remedy='Use "cuda-emu".')
        importlib.import_module("plait.emulator").run(self.module, self.gpu, arrays, sizes, offsets)
