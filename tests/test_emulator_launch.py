"""Launching modules on the emulator, and living in a process with threads, forks and signals."""

import gc
import mmap
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from emulating import aligned, emulate, zeros
from handmade import python

from plait import DeviceError, RaceError, emulator
from plait.base.sizes import Symbol
from plait.cuda.module import Fact, Module
from plait.cuda.target import EMULATED
from plait.emulator import build

COUNT, STEP = Symbol("n", None), Symbol("step", None)


def module(body, **more):
    head = "__launch_bounds__(64) kernel(const i32* __restrict__ x, i32* y, i64 n, i64 step, u8* workspace)"
    source = (
        f'#include "plait.cuh"\nextern "C" __global__ void {head} {{\nconst i64 t = threadIdx.x;\n{body}\n}}'
    )
    return Module(source, 2, (COUNT, STEP), **{"blocks": 1, "threads": COUNT.size} | more)


def run(module, x, y, n, step=1, offsets=()):
    emulator.run(module, EMULATED, [x, y], [n, step], offsets)
    return y.tolist()


GATHER = module("store(y + t, load(x + t * step));")


def test_views_have_offsets_and_any_strides():
    x = np.arange(10, dtype=np.int32)
    assert run(GATHER, x[::-2], zeros(5), 5, -2) == [9, 7, 5, 3, 1]
    assert run(GATHER, np.broadcast_to(x[4], 3), zeros(3), 3, 0) == [4, 4, 4]
    assert run(GATHER, x, zeros(3), 3, offsets=[8]) == [2, 3, 4]
    assert run(GATHER, x[::-1], zeros(3), 2, -1, offsets=[-4, 4]) == [0, 8, 7]


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (zeros(9)[:3], zeros(4), "offset 12 of `x`, which has 12 bytes"),
        (zeros(9)[:0], zeros(4), "of `x`, which has 0 bytes"),
        (zeros(4), np.broadcast_to(zeros(4), 4), "of `y`, which is read-only"),
    ],
)
def test_only_an_arrays_own_bytes_exist(x, y, message):
    with pytest.raises(DeviceError, match=message):
        run(GATHER, x, y, 4)


def test_a_view_may_span_more_than_four_gigabytes():
    step = 3 << 27
    y = np.frombuffer(mmap.mmap(-1, 4 * (3 * step + 1), mmap.MAP_PRIVATE), np.int32)[::step]
    assert run(module("store(y + t * step, load(x + t));"), aligned([5, 6, 7, 8], "i4"), y, 4, step) == [
        5,
        6,
        7,
        8,
    ]
    with pytest.raises(RaceError, match=f"offset {12 * step} of `y`"):
        run(module("store(y + 3 * step, 0);"), zeros(1), y, 2, step)


def test_the_variant_follows_the_sizes_and_the_addresses():
    facts = Fact(2, 0, 16, ()), Fact(1 << 63, None, 1, ((STEP.size, 4),))
    variants = module("store((u64*)y, u64(PLAIT_UNMET));", facts=facts, reach=(STEP.size,))
    x = zeros(8)
    found = [
        run(variants, x[k:], zeros(1, np.uint64), 1, step)[0] for k, step in [(0, 4), (1, 4), (4, 2**31 + 1)]
    ]
    assert found == [0, 2, 1 << 63 | 1]


@pytest.mark.parametrize("cooperative", [False, True])
def test_the_workspace_is_aligned_and_poison_but_for_the_counter(cooperative):
    body = "store(y + t, t ? load((i32*)workspace + step + t) : i32(u64(workspace) % 256));"
    peek = module(body, workspace_bytes=260, cooperative=cooperative)
    assert run(peek, zeros(1), zeros(3), 3, 62) == [0, 0 if cooperative else -1, -1]
    with pytest.raises(DeviceError, match="offset 260 of the workspace"):
        run(peek, zeros(1), zeros(4), 4, 62)


def test_an_empty_launch_compiles_nothing():
    broken = module("nonsense")
    run(broken, zeros(1), zeros(1), 0)
    run(replace(broken, blocks=0), zeros(1), zeros(1), 1)
    with pytest.raises(DeviceError, match="nonsense"):
        run(broken, zeros(1), zeros(1), 1)


def test_launches_that_the_driver_would_refuse():
    with pytest.raises(DeviceError, match="65 threads, but the kernel's launch bounds allow 64"):
        run(GATHER, zeros(65), zeros(65), 65)
    with pytest.raises(DeviceError, match="takes 5 arguments, but was given 2"):
        emulator.launch_source(GATHER.source, 1, 1, [0, 0], [])
    with pytest.raises(DeviceError, match="no memory for a workspace"):
        run(replace(GATHER, workspace_bytes=1 << 60), zeros(1), zeros(1), 1)


@pytest.mark.parametrize(
    ("variables", "message"),
    [({"PATH": os.devnull, "CXX": ""}, "apt install g"), ({"CXX": "no-such-compiler"}, "CXX is 'no-such")],
)
def test_without_a_compiler(monkeypatch, variables, message):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(DeviceError, match=message):
        emulate("// not compiled before")


def test_libraries_are_built_once(monkeypatch):
    first = build.Kernel(GATHER.source, 0, False)
    build.engine()
    monkeypatch.setattr(build, "_run", None)
    assert build.Kernel(GATHER.source, 0, False).parameters == first.parameters == 5
    assert build.engine().plait_begin


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_library_is_unloaded_with_its_last_reference():
    kernel = build.Kernel(GATHER.source, 0, False)

    def file_at(address):
        for line in Path("/proc/self/maps").read_text().splitlines():
            start, stop = (int(end, 16) for end in line.split()[0].split("-"))
            if start <= address < stop:
                return line.split()[5]

    name = file_at(kernel.entry)
    del kernel
    gc.collect()
    assert name not in Path("/proc/self/maps").read_text()


def test_threads_launch_one_kernel_at_once_and_faults_stay_their_own():
    def work(k):
        body = "store(s + t, int(k)); barrier(); store(y + b * 64 + t, load(s + 63 - t + k % 2));"
        try:
            emulate(body, blocks=200, threads=64, shared=256, k=k, y=(y := zeros(200 * 64)))
        except DeviceError:
            return "fault"
        return set(y.tolist())

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(16))) == ["fault" if k % 2 else {k} for k in range(16)]


def test_an_endless_kernel_leaves_python_running_and_can_be_forked_beside_and_interrupted():
    script = """
        import os, signal, threading, time, warnings
        from emulating import emulate, zeros

        warnings.simplefilter("ignore", DeprecationWarning)  # of forking beside a thread
        started = zeros(1)

        def works():
            emulate("barrier(); store(y + t, t);", y=(y := zeros(32)))
            return y.tolist() == list(range(32))

        def meanwhile():
            while not started[0]:
                time.sleep(0.01)
            if (child := os.fork()) == 0:
                os._exit(7 if works() else 1)
            print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
            os.kill(os.getpid(), signal.SIGINT)

        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Thread(target=meanwhile).start()
        try:
            emulate("for (;;) store(started, 1);", threads=1, started=started)
        except KeyboardInterrupt:
            print(works())
    """
    assert python(script).split() == ["7", "True"]


def test_subnormals_survive_a_host_that_flushes_them():
    torch = pytest.importorskip("torch")
    x, y = aligned([2.0**-140], np.float32), zeros(1, np.float32)
    torch.set_flush_denormal(True)
    try:
        emulate("store(y, load(x) * 2);", threads=1, x=x, y=y)
        assert (x * 2).view(np.uint32)[0] == 0
    finally:
        torch.set_flush_denormal(False)
    assert y[0] == 2.0**-139
