"""From LLVM text to an object file, and from an object file to code in this process."""

from __future__ import annotations

import itertools
import os
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache, lru_cache
from types import MappingProxyType
from typing import Any

import llvmlite.binding as llvm

from plait.cpu.target import Target

# llvmlite takes this lock around every call. A child forked in the middle of one would inherit
# the lock held and LLVM's state half changed, so a fork waits its turn.
_LOCK = llvm.ffi.lib._lock
os.register_at_fork(before=_LOCK.__enter__, after_in_parent=_LOCK.__exit__, after_in_child=_LOCK.__exit__)

# An engine takes about 100 KB, and keeps a little of every library that it ever held until it is freed.
_LIBRARIES_PER_ENGINE = 32
_library_numbers = itertools.count()


def compile_object(llvm_text: str, target: Target, *, optimise: bool = True) -> bytes:
    """Without `optimise` it takes about a third of the time, for code whose speed does not matter."""
    with _module(llvm_text, target, optimise) as (machine, module):
        return bytes(machine.emit_object(module))


def assembly(llvm_text: str, target: Target) -> str:
    with _module(llvm_text, target, True) as (machine, module):
        return str(machine.emit_assembly(module))


@contextmanager
def _module(llvm_text: str, target: Target, optimise: bool) -> Iterator[tuple[Any, Any]]:
    machine = _machine(target.triple, target.cpu, target.features, optimise)
    # A context keeps every constant that it has seen, so each module gets its own.
    with llvm.create_context() as context, llvm.parse_assembly(llvm_text, context) as module:
        module.triple, module.data_layout = target.triple, str(machine.target_data)
        module.verify()
        if optimise:
            _optimise(module, machine)
        yield machine, module


def _optimise(module: Any, machine: Any) -> None:
    with (
        llvm.create_pipeline_tuning_options(speed_level=1) as options,
        llvm.create_pass_builder(machine, options) as builder,
    ):
        _passes().run(module, builder)


@cache  # llvmlite never frees one
def _passes() -> Any:
    """Put small buffers in registers. LLVM's full pipeline doubles the time and gives no faster loops."""
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    return passes


@cache
def _machine(triple: str, cpu: str, features: str, optimise: bool) -> Any:
    if triple == llvm.get_process_triple():  # the other targets would page in 6 MiB of LLVM
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
    else:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
    # The small code model reaches constants relative to the instruction, without a register each.
    return llvm.Target.from_triple(triple).create_target_machine(
        cpu, features, opt=2 if optimise else 0, reloc="pic", codemodel="small"
    )


class Loaded:
    """Machine code in this process. It is unmapped when this object is dropped."""

    def __init__(self, engine: Any, library: Any, exports: tuple[str, ...]) -> None:
        self._addresses = {name: int(library[name]) for name in exports}
        # The finaliser keeps the engine reachable, so the cycle collector cannot free it before its library.
        weakref.finalize(self, _unload, engine, library).atexit = False

    def address(self, name: str) -> int:
        return self._addresses[name]


def _unload(engine: Any, library: Any) -> None:
    library.close()


def load(
    object_bytes: bytes, exports: tuple[str, ...], imports: Mapping[str, int] = MappingProxyType({})
) -> Loaded:
    """Link an object file. Symbols that `imports` lacks, such as `fmod`, come from this process."""
    library = llvm.JITLibraryBuilder().add_object_img(object_bytes).add_current_process()
    for name in exports:
        library.export_symbol(name)
    for name, address in imports.items():
        library.import_symbol(name, address)
    number = next(_library_numbers)
    engine = _engine(number // _LIBRARIES_PER_ENGINE)
    return Loaded(engine, library.link(engine, f"plait{number}"), exports)


@lru_cache(maxsize=1)
def _engine(generation: int) -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    # JITLink keeps the sections of an object together, which the small code model needs.
    return llvm.create_lljit_compiler(use_jit_link=True, suppress_errors=True)
