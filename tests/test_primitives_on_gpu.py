"""The emulator's primitives against the hardware's: the same small kernels run on both."""

import numpy as np
import pytest
from emulating import BF16, source_of
from primitives import CASES, product_case

from plait import DeviceError
from plait.cuda.module import Module
from plait.driver import device, nvrtc
from plait.driver.api import cu
from plait.driver.functions import Launcher
from plait.driver.queues import LEGACY

# What each kernel must compile to, or the comparison would not be about that instruction.
INSTRUCTIONS = {
    "load_and_store-16": "st.shared.v4",
    "atomic_add-float32": ".global.add.f32",
    "atomic_add_of_subnormals": ".shared.add.f32",
    "compare_and_swap-16": "cas.b16",
    "shuffle_xor": "shfl.sync.bfly",
    "copy_async-4": "cp.async.ca",
    "copy_async-16": "cp.async.cg",
    "ldmatrix-load_matrices": "x4.shared",
    "ldmatrix-load_matrices_transposed": "x4.trans.shared",
    "mma-float16": "f32.f16.f16.f32",
    "mma-bfloat16": "f32.bf16.bf16.f32",
    "round_to-f16-float64": "cvt.rn.f16.f64",
    "only_fma_is_fused-float32": "mul.rn.f32",
}


def module_of(case):
    """A module's entry ends with a workspace."""
    arrays = case.arrays()
    source = source_of(case.body, arrays | {"workspace": np.zeros(0, np.uint8)})
    pointers = len(arrays.keys() - {"workspace"})
    return Module(source, pointers, (), case.blocks, case.threads, case.shared, 256, case.cooperative)


@pytest.fixture(scope="module")
def gpu():
    try:
        return device.current()
    except DeviceError as error:
        pytest.skip(error.problem)


def on_gpu(case, gpu):
    arrays = case.arrays()
    arrays.pop("workspace", None)
    with gpu:
        *addresses, workspace = [gpu.allocate(n, LEGACY) for n in [*(a.nbytes for a in arrays.values()), 256]]
        for address, array in zip(addresses, arrays.values(), strict=True):
            cu.cuMemcpyHtoDAsync(address, array.ctypes.data, array.nbytes, LEGACY)
        Launcher(gpu, module_of(case), ())(LEGACY, addresses, workspace)
        for address, array in zip(addresses, arrays.values(), strict=True):
            cu.cuMemcpyDtoHAsync(array.ctypes.data, address, array.nbytes, LEGACY)
        for address in (*addresses, workspace):
            cu.cuMemFreeAsync(address, LEGACY)
        cu.cuStreamSynchronize(LEGACY)
    return arrays


@pytest.mark.parametrize("arch", [80, 90])
@pytest.mark.parametrize("name", CASES)
def test_each_kernel_compiles(name, arch):
    pytest.importorskip("cuda.bindings")
    assert INSTRUCTIONS.keys() <= CASES.keys()
    binary = nvrtc.build(module_of(CASES[name]()).source, arch)
    assert INSTRUCTIONS.get(name, ".entry kernel") in binary.ptx


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_the_hardware_agrees(name, gpu):
    case = CASES[name]()
    case.assert_same(on_gpu(case, gpu), case.emulated(gpu.gpu))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [np.float16, BF16], ids=str)
def test_mma_rounds_as_the_hardware_does(dtype, gpu):
    if gpu.gpu.arch not in (80, 90):
        pytest.skip("the emulator models the sums of the A100 and the H100")
    rng = np.random.default_rng(0)
    shapes = (64, 16, 16), (64, 8, 16), (64, 16, 8)
    a, b, c = (rng.normal(size=shape) * 2.0 ** rng.integers(-6, 6, shape) for shape in shapes)
    case = product_case(a.astype(dtype), b.astype(dtype), c, c)
    case.assert_same(on_gpu(case, gpu), case.emulated(gpu.gpu))
