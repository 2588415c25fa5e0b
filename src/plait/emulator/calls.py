"""Runs a compiled kernel in the engine. The structures here mirror those of `engine/state.h`."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Sequence
from ctypes import POINTER, c_char_p, c_uint64, c_void_p
from typing import Any, NamedTuple

from plait.base.errors import DeviceError, PlaitError, RaceError
from plait.emulator import build, counts, quoting


class Region(NamedTuple):
    """The bytes from `start` up to `stop` are global memory. Errors call them `name`."""

    start: int
    stop: int
    writable: bool
    name: str


class Grid(NamedTuple):
    blocks: int
    threads: int
    shared_bytes: int
    cooperative: bool
    arch: int
    seed: int


def _words(names: str) -> list[tuple[str, Any]]:
    return [(name, c_uint64) for name in names.split()]


class _Region(ctypes.Structure):
    _fields_ = (*_words("start stop writable"), ("name", c_char_p))


class _Request(ctypes.Structure):
    _fields_ = (
        ("entry", c_void_p),
        ("arguments", POINTER(c_uint64)),
        ("regions", POINTER(_Region)),
        *_words("region_count blocks threads shared_bytes cooperative arch seed counting frame_bytes"),
    )


class _Site(ctypes.Structure):
    _fields_ = (("file", c_char_p), ("line", c_uint64), ("callers", c_uint64 * 8))


class _Fault(ctypes.Structure):
    _fields_ = (
        ("race", c_uint64),
        ("sites", c_uint64 * 2),
        ("remedy", c_char_p),
        ("problem", ctypes.c_char * 1024),
    )


class _Row(ctypes.Structure):
    _fields_ = _words("operation width site instructions bytes sectors conflicts")


@functools.cache
def _library() -> ctypes.CDLL:
    library = build.engine()
    signatures: dict[str, tuple[Any, ...]] = {
        "plait_begin": (c_void_p, POINTER(_Request)),
        "plait_advance": (ctypes.c_int, c_void_p),
        "plait_fault": (POINTER(_Fault), c_void_p),
        "plait_site": (None, c_void_p, c_uint64, POINTER(_Site)),
        "plait_row": (POINTER(_Row), c_void_p, c_uint64),
        "plait_end": (None, c_void_p),
    }
    for name, (result, *parameters) in signatures.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, parameters
    return library


def execute(source: str, unmet: int, grid: Grid, arguments: Sequence[int], regions: Sequence[Region]) -> None:
    collectors = counts.collectors()
    kernel, library = build.kernel(source, unmet, bool(collectors)), _library()
    if len(arguments) != kernel.parameters:
        raise DeviceError(f"the kernel takes {kernel.parameters} arguments, but was given {len(arguments)}")
    spelled = [_Region(*region[:3], region.name.encode(errors="replace")) for region in regions]
    request = _Request(
        kernel.entry,
        (c_uint64 * len(arguments))(*arguments),
        (_Region * len(regions))(*spelled),
        len(regions),
        *grid,
        bool(collectors),
        kernel.frame_bytes,
    )
    if not (launch := library.plait_begin(request)):
        raise DeviceError("the emulator ran out of memory")

    try:
        while library.plait_advance(launch):  # It comes back often, so that Ctrl-C is noticed.
            pass
        if fault := library.plait_fault(launch):
            raise _error(kernel, launch, fault.contents)
        rows = _rows(kernel, launch) if collectors else []
    finally:
        library.plait_end(launch)
    for collector in collectors:
        collector.launches += 1
        collector.rows += rows


def _site(launch: int, number: int) -> quoting.Site:
    site = _Site()
    _library().plait_site(launch, number, site)
    return quoting.Site(site.file.decode(errors="replace"), site.line, tuple(site.callers))


def _error(kernel: build.Kernel, launch: int, fault: _Fault) -> PlaitError:
    sites = [_site(launch, number) for number in fault.sites if number]
    problem = "\n".join([fault.problem.decode(errors="replace"), *quoting.quote(kernel, sites)])
    return (RaceError if fault.race else DeviceError)(problem, None, fault.remedy and fault.remedy.decode())


def _rows(kernel: build.Kernel, launch: int) -> list[counts.Row]:
    rows: list[_Row] = []
    while pointer := _library().plait_row(launch, len(rows)):
        rows.append(pointer.contents)
    lines = quoting.own_lines(kernel, [_site(launch, row.site) for row in rows])
    return [
        counts.Row(
            counts.OPERATIONS[r.operation], r.width, line, r.instructions, r.bytes, r.sectors, r.conflicts
        )
        for r, line in zip(rows, lines, strict=True)
    ]
