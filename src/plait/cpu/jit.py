"""From LLVM text to an object file, and from an object file to code in this process."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from functools import cache
from types import MappingProxyType
from typing import Any, TypeVar

import llvmlite.binding as llvm

from plait.cpu.target import Target

T = TypeVar("T")

# llvmlite takes this lock around every call. A child forked in the middle of one would inherit
# the lock held and LLVM's state half changed, so a fork waits its turn.
_LOCK = llvm.ffi.lib._lock
os.register_at_fork(before=_LOCK.__enter__, after_in_parent=_LOCK.__exit__, after_in_child=_LOCK.__exit__)


def compile_object(llvm_text: str, target: Target) -> bytes:
    return _compile(llvm_text, target, lambda machine, module: bytes(machine.emit_object(module)))


def assembly(llvm_text: str, target: Target) -> str:
    return _compile(llvm_text, target, lambda machine, module: str(machine.emit_assembly(module)))


def _compile(llvm_text: str, target: Target, finish: Callable[[Any, Any], T]) -> T:
    machine = _machine(target.triple, target.cpu, target.features)
    # A context keeps every constant that it has seen, so each module gets its own.
    with llvm.create_context() as context, llvm.parse_assembly(llvm_text, context) as module:
        module.triple, module.data_layout = target.triple, str(machine.target_data)
        module.verify()
        _optimise(module, machine)
        return finish(machine, module)


def _optimise(module: Any, machine: Any) -> None:
    with (
        llvm.create_pipeline_tuning_options(speed_level=1) as options,
        llvm.create_pass_builder(machine, options) as builder,
        llvm.create_new_module_pass_manager() as passes,
    ):
        passes.add_sroa_pass()
        passes.add_simplify_cfg_pass()
        passes.run(module, builder)


@cache
def _machine(triple: str, cpu: str, features: str) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    # The small code model reaches constants relative to the instruction, without a register each.
    return llvm.Target.from_triple(triple).create_target_machine(
        cpu, features, opt=2, reloc="pic", codemodel="small"
    )


class Loaded:
    """Machine code in this process. It is unmapped when this object is dropped."""

    def __init__(self, engine: Any, library: Any) -> None:
        self._engine, self._library = engine, library

    def address(self, name: str) -> int:
        return int(self._library[name])

    def __del__(self) -> None:
        self._library.close()  # before the engine that it belongs to


def load(
    object_bytes: bytes, exports: tuple[str, ...], imports: Mapping[str, int] = MappingProxyType({})
) -> Loaded:
    """Link an object file. Symbols that `imports` lacks, such as `fmod`, come from this process."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    library = llvm.JITLibraryBuilder().add_object_img(object_bytes).add_current_process()
    for name in exports:
        library.export_symbol(name)
    for name, address in imports.items():
        library.import_symbol(name, address)
    # An engine never forgets a library, so each gets its own. JITLink keeps the sections of an
    # object together, which the small code model needs.
    engine = llvm.create_lljit_compiler(use_jit_link=True, suppress_errors=True)
    return Loaded(engine, library.link(engine, "plait"))
