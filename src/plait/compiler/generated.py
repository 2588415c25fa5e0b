"""One generated kernel of a program, as users see it."""

from __future__ import annotations

from plait.base.sizes import Size, evaluate, symbols
from plait.compiler.kernels import Code
from plait.cpu import codegen, jit
from plait.cuda.codegen import emit
from plait.cuda.ir import DeviceKernel
from plait.cuda.target import Gpu
from plait.graph.ir import Graph, free_symbols
from plait.graph.printer import format_graph
from plait.loops.printer import format_kernel
from plait.runtime.device_code import DeviceCode
from plait.runtime.targets import Machine


def check_stage(stage: str, target: Machine) -> None:
    stages = ("graph", "loops", *(("cuda", "ptx") if isinstance(target, Gpu) else ("llvm", "asm")))
    if stage not in stages:
        raise ValueError(f"there is no stage {stage!r}: choose from {', '.join(map(repr, stages))}")


class Kernel:
    """One generated kernel of a program."""

    def __init__(self, name: str, code: Code, sizes: tuple[Size, ...], call: Graph | None = None) -> None:
        self.name, self._code, self._sizes, self._call = name, code, sizes, call

    def __repr__(self) -> str:
        return f"<plait kernel {self.name}>"

    @property
    def registers(self) -> int:
        """Of one thread on a GPU."""
        return self._on_device("registers").binary().registers

    @property
    def spill_bytes(self) -> int:
        """What a thread on a GPU stores and loads for want of registers."""
        return self._on_device("spill_bytes").binary().spill_bytes

    @property
    def shared_bytes(self) -> int | None:
        """Of one block on a GPU; None if that depends on sizes that are not known yet."""
        module = self._on_device("shared_bytes").module
        known = {s: size for s, size in zip(module.sizes, self._sizes, strict=False) if isinstance(size, int)}
        return evaluate(module.shared_bytes, known) if symbols(module.shared_bytes) <= known.keys() else None

    def _on_device(self, what: str) -> DeviceCode:
        if not isinstance(self._code.loaded, DeviceCode):
            raise AttributeError(f"only a kernel for a CUDA target has `{what}`")
        return self._code.loaded

    def source(self, stage: str) -> str:
        """Its text at one stage of compilation: "graph", "loops", then "llvm", "asm" or "cuda", "ptx"."""
        code, target = self._code, self._code.target
        check_stage(stage, target)
        fusion = self._call or code.fusion
        pairs = zip(code.loops.sizes if self._call else free_symbols(fusion), self._sizes, strict=False)
        title = self.name + "".join(f", {symbol} = {size}" for symbol, size in pairs if size != symbol.size)
        if stage in ("graph", "loops"):
            return f"# {title}\n{format_graph(fusion) if stage == 'graph' else format_kernel(code.loops)}"
        if isinstance(target, Gpu):
            kernel = code.loops
            assert isinstance(kernel, DeviceKernel)
            text = emit(kernel).source if stage == "cuda" else self._on_device(stage).binary().ptx
            return f"// {title}: {kernel.blocks} blocks of {kernel.threads} threads\n{text}"
        if target.simulated:
            raise ValueError(f'the target "sim" runs the stage "loops", and has no stage {stage!r}')
        text = codegen.emit(code.loops, target)
        return f"; {title}\n{text}" if stage == "llvm" else jit.assembly(text, target)
