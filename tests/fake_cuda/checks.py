"""What only the stand-in can show: which calls are made, and what becomes of the driver's failures."""

import gc
import itertools
import os
import sys
import time

import numpy as np
import pytest
import torch
from gpu_libraries import CuPy, Torch, normal
from numpy.testing import assert_array_equal
from test_gpu_arrays import A, B, accumulate, axpy

import plait
from fake_cuda.driver import GPUS
from plait.base.dtypes import I32
from plait.base.sizes import Symbol
from plait.cuda.module import Fact, Module
from plait.cuda.target import SM80
from plait.driver import api, device, memory, queues
from plait.runtime.device_code import DeviceCode
from plait.runtime.launch import runner_on
from plait.runtime.plan import Allocation, Launch, LibraryCall, Operand, Plan

N = Symbol("n")


def names(driver):
    found = [call[0] for call in driver.calls]
    driver.calls.clear()
    return found


def handmade(body, **launch):
    """The function that runs a kernel of `x`, `out` and `n`, whose zeroed output has four elements."""
    head = 'extern "C" __global__ void kernel(const int* x, int* out, long long n, unsigned char* workspace)'
    module = Module(
        f'#include "hardware.cuh"\n{head} {{ {body} }}', 2, (N,), **{"blocks": 1, "threads": 1} | launch
    )
    plan = Plan(
        1, (Allocation((4,), I32, (0,), True),), (Launch(DeviceCode(module, SM80), (0, 1), (N.size,)),), (1,)
    )
    return lambda n, x=None: runner_on(SM80, plan, {N: n}, True, ())(np.zeros(4, I32) if x is None else x)[0]


@pytest.mark.parametrize("has_core", [True, False])
def test_the_properties_come_from_the_device(has_core, monkeypatch):
    if not has_core:
        monkeypatch.setitem(sys.modules, "cuda.core", None)
    api.start()
    for ordinal in (0, 1):
        found, (model, gpu) = device.Device(ordinal), GPUS[ordinal]
        assert found.model == model
        assert vars(found.gpu) == vars(gpu) | {"name": "cuda", "l2_bytes": gpu.l2_bytes >> 6}


def test_a_warm_call_is_one_launch_on_the_current_stream(driver):
    add, stream = plait.fuse(lambda x: x + np.arange(40, dtype="f")), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        add(x := Torch().put(A))
        gc.collect()
        driver.calls.clear()
        add(x)
    assert driver.calls[1][9] == stream.cuda_stream
    assert names(driver) == ["cuCtxPushCurrent", "cuLaunchKernel", "cuCtxPopCurrent"]


def test_numbers_cost_no_wait(driver):
    axpy(2.0, x := Torch().put(A), x)
    driver.calls.clear()
    axpy(3.0, x, x)
    assert [name for name in names(driver) if "Synchronize" in name or "Memcpy" in name] == []


def test_the_stand_in_sees_a_missing_wait_and_an_early_free(driver, monkeypatch):
    for method, complaint in (("use", "a kernel is not ordered"), ("_release", "a free is not ordered")):
        with monkeypatch.context() as patch:
            patch.setattr(memory.Memory, method, lambda *args: None)
            t = plait.tensor(A, "cuda") + 1
            with torch.cuda.stream(torch.cuda.Stream()):
                t + 1
            del t
        assert any(complaint in each for each in driver.machine.violations)
        driver.machine.violations.clear()


def test_exported_memory_waits_for_streams_that_are_gone(driver):
    lib = CuPy()
    t = plait.tensor(A, "cuda") + 1
    with lib.new_stream():
        theirs = lib.module.from_dlpack(t)
        lib.write(theirs, B)
    del t, theirs
    assert names(driver)[-8:].count("cuCtxRecordEvent") == 1


def test_memory_that_is_dropped_during_a_capture_is_given_back_after_it(driver, monkeypatch):
    gc.collect()
    before, stream = driver.machine.pooled_bytes(), torch.cuda.Stream()
    dropped = [plait.tensor(A, "cuda"), torch.from_dlpack(plait.tensor(A, "cuda"))]
    with torch.cuda.stream(stream), monkeypatch.context() as patch:
        patch.setattr(driver, "capturing", {stream.cuda_stream})
        driver.calls.clear()
        dropped.clear()
        assert set(names(driver)) == {"cuCtxPushCurrent", "cuStreamIsCapturing", "cuCtxPopCurrent"}
    assert driver.machine.pooled_bytes() > before
    plait.tensor(A, "cuda")
    assert driver.machine.pooled_bytes() == before


def test_nothing_leaks(driver):
    def work():
        with plait.Stream("cuda") as stream:
            (stream.put(A) + plait.tensor(B, "cuda")).result().T.numpy()
        accumulate(CuPy().put(A[0]), 2.0)
        axpy.on("cuda")(2.0, A, B)

    def held():
        work()
        gc.collect()
        return driver.machine.pooled_bytes(), len(driver.events), len(driver.machine.streams)

    assert held() == held()


def test_a_lasting_tensor_keeps_few_streams_alive(driver):
    t, before = plait.tensor(A, "cuda"), len(driver.machine.streams)
    for _ in range(100):
        with CuPy().new_stream():
            t + 1
    assert len(driver.machine.streams) - before <= 64


def test_variants_are_loaded_as_they_are_needed():
    run = handmade(
        "store(out, i32(PLAIT_UNMET));", facts=(Fact(2, 0, 16, ()), Fact(4, None, 1, ((N.size, 4),)))
    )
    x = plait.tensor(np.zeros(8, I32), "cuda")
    found = [run(n, x[k:][:4]._array).download().tolist() for n, k in ((4, 0), (4, 1), (3, 0), (3, 2))]
    assert found == [[unmet, 0, 0, 0] for unmet in (0, 2, 4, 6)]


def test_large_shared_memory_is_asked_for(driver):
    run = handmade("store(shared_memory() + n - 1, u8(1)); store(out, 1);", shared_bytes=N.size)
    for size, asks in ((48 << 10, False), (200 << 10, True), (100 << 10, False), (200 << 10, False)):
        assert run(size)[0] == 1
        assert ("cuFuncSetAttribute" in names(driver)) == asks
    with pytest.raises(plait.DeviceError, match=r"(?s)300,000 bytes of shared memory.*smaller tiles"):
        run(300_000)


def test_threads_are_limited_by_their_registers(driver):
    run = handmade("", threads=N.size)
    with pytest.raises(plait.DeviceError, match="a GPU allows 1,024"):
        run(2048)
    driver.registers = 128
    run(512)
    with pytest.raises(plait.DeviceError, match=r"(?s)128 registers.*allows 512.*fewer threads"):
        run(1024)


def test_an_empty_grid_is_not_launched(driver):
    assert handmade("store(out, 1);", blocks=N.size)(0).tolist() == [0] * 4
    assert "cuLaunchKernel" not in names(driver)


def test_cooperative_launches(driver):
    body = "auto w = (int*)workspace; "
    body += "if (!(blockIdx.x | threadIdx.x)) store(out, 1 + load(w) + load(w + 63));"
    run = handmade(body, blocks=N.size, threads=256, workspace_bytes=1024, cooperative=True)
    driver.registers = 128
    assert run(264)[0] == 1 and "cuLaunchCooperativeKernel" in names(driver)
    with pytest.raises(plait.DeviceError, match=r"128 registers for each thread, only 264 can run at once"):
        run(265)


def test_a_library_call_runs_on_the_host():
    call = LibraryCall("sort", np.sort, (Operand(0, 3, (3,), (-1,)),), (1,))
    plan = Plan(1, (Allocation((3,), I32, (0,)),), (call,), (1,))
    x = plait.tensor(np.int32([0, 9, 7, 8, 1]), "cuda")
    (found,) = runner_on(SM80, plan, {}, True, ())(x._array)
    assert found.download().tolist() == [7, 8, 9]


def test_two_devices(driver):
    first, second = (torch.from_numpy(A).cuda(k) for k in range(2))
    for x in (first, second, first):
        y = axpy(2.0, x, x)
        assert y.get_device() == x.get_device()
        assert accumulate(x[0], 1.0).get_device() == x.get_device()
        assert_array_equal(Torch().get(y), 3 * A)
    with pytest.raises(plait.DeviceError, match="on 'cuda:1' cannot be used on 'cuda:0'"):
        axpy(2.0, first, second)
    with pytest.raises(plait.DeviceError, match="for sm_90, but cuda:1 is sm_80"):
        axpy.on("cuda-sm90")(2.0, second, second)
    assert_array_equal((plait.tensor(first, "cuda:1") + second).numpy(), 2 * A)
    with device.numbered(1):  # as torch.cuda.set_device does
        assert plait.tensor(A, "cuda").device == "cuda:1"
        axpy(2.0, first, first)
        assert driver.device == 1
    with pytest.raises(plait.DeviceError, match=r"(?s)Fake T4, has compute capability 7.5.*Ampere"):
        plait.tensor(A, "cuda:2")
    with pytest.raises(plait.DeviceError, match="no device 'cuda:3': the driver sees 3"):
        plait.Stream("cuda:3")


def test_a_driver_that_is_old_or_sees_no_gpu(driver, monkeypatch):
    monkeypatch.setattr(driver, "version", 12040)
    with pytest.raises(plait.DeviceError, match=r"(?s)supports CUDA 12.4.*Upgrade the NVIDIA driver"):
        api.start.__wrapped__()
    driver.failing = lambda name: "NO_DEVICE"
    with pytest.raises(plait.DeviceError, match=r"(?s)cuInit failed with CUDA_ERROR_NO_DEVICE.*cuda-emu"):
        api.start.__wrapped__()


def test_a_full_pool_is_trimmed_before_giving_up(driver):
    x = plait.tensor(A, "cuda")
    x + 1
    refusals = iter(["OUT_OF_MEMORY"])
    driver.failing = lambda name: name == "cuMemAllocFromPoolAsync" and next(refusals, None)
    assert_array_equal((x + 1).numpy(), A + 1)
    assert "cuMemPoolTrimTo" in names(driver)
    driver.capacity = 0
    with pytest.raises(plait.DeviceError, match="cannot allocate 1,920 bytes on cuda:0"):
        x + 1


def test_every_failure_of_the_driver_is_raised(driver):
    def work():
        t = plait.tensor(normal(8, 8)[::4], "cuda")
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.from_dlpack(accumulate(axpy(2.0, t, t)[0], 2.0))
            t[:, ::2].numpy()
        del t
        with device.numbered(0):  # a failure in a finaliser waits for this
            queues.Queue(device.numbered(0), 0).synchronize()

    work()
    gc.collect()
    driver.calls.clear()
    work()
    made = names(driver)
    assert len(set(made)) >= 15
    for k, name in enumerate(made):
        count = itertools.count()
        driver.failing = lambda name, k=k, count=count: next(count) == k and "ECC_UNCORRECTABLE"
        with pytest.raises(plait.DeviceError, match=f"{name} failed with CUDA_ERROR_ECC_UNCORRECTABLE"):
            work()
        driver.contexts.clear()  # after a failed pop
        gc.collect(1)
    driver.machine.violations.clear()  # a wait that failed has ordered nothing


def test_launches_are_issued_before_earlier_ones_are_done(driver):
    with plait.Stream("cuda") as stream, plait.Stream("cuda") as other:
        x, z = stream.put(A), other.put(A)
        kept = [twice := x + x, thrice := twice + x, z + thrice]  # freeing these would be counted below
        kept[-1].result()
        gc.collect()
        driver.running.clear()
        driver.calls.clear()
        try:
            y = z + (x + x + x)
            deadline = time.monotonic() + 20
            while sum(call[0] == "cuLaunchKernel" for call in driver.calls) < 3:
                assert time.monotonic() < deadline
                time.sleep(0.01)
            assert not y.done()
            with pytest.raises(TimeoutError):
                y.result(timeout=0.05)
            assert not any(call[0] in ("cuMemFreeAsync", "cuMemcpyDtoDAsync") for call in driver.calls)
        finally:
            driver.running.set()
        assert_array_equal(y.result().numpy(), A + (A + A + A))


def test_a_fault_on_the_gpu_reaches_the_result(driver):
    with plait.Stream("cuda") as stream:
        x = stream.put(A)
        driver.failing = lambda name: name == "cuEventSynchronize" and "ILLEGAL_ADDRESS"
        with pytest.raises(plait.DeviceError, match=r"(?s)ILLEGAL_ADDRESS.*restart the process") as caught:
            (x + 1).result()
    assert "checks.py" in caught.value.__notes__[0]
    driver.machine.wait_on_host(driver.machine.everything(0))  # the wait that failed has ordered nothing
    driver.machine.violations.clear()


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_leaves_the_gpu_alone(driver):
    t = plait.tensor(A, "cuda")
    t + 1
    if not (child := os.fork()):
        status = 1
        try:
            driver.calls.clear()
            for use in (t.__add__, lambda _: plait.tensor(A, "cuda")):
                with pytest.raises(plait.DeviceError, match=r"(?s)forked.*spawn"):
                    use(1)
            del t, use
            gc.collect()
            assert_array_equal(axpy(2.0, A, A), 3 * A)
            status = len(driver.calls)
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0
