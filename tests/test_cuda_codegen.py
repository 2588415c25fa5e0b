"""The generated CUDA: its barriers and waits are all needed, its facts are checked, and NVRTC takes it."""

import itertools
import mmap
import re

import numpy as np
import pytest
from fusing import strict
from gpu_kernels import module_of, run_edited, whole_numbers, without
from kernel_helpers import add, gemm
from loop_runner import elementwise_kernel
from numpy.lib.stride_tricks import as_strided
from numpy.testing import assert_array_equal

import plait
import plait.lang as pl
from plait import Spec, compiler, emulator
from plait.base.dtypes import SHORT_NAMES
from plait.cuda.backend import prepare
from plait.cuda.codegen import emit
from plait.cuda.ir import ThreadProgram
from plait.cuda.module import NARROW_INDICES, Module
from plait.cuda.target import SM80
from plait.driver import nvrtc
from plait.graph.ops import OPS, scalar_form


def emulated(function):
    return strict(function).on("cuda-emu")


def softmax(x):
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


# The emulator bites


def product_case(dtype):
    a, b = whole_numbers((64, 512), dtype), whole_numbers((512, 64), dtype, 1)
    return emulated(lambda a, b: a @ b).compile(a, b), [a, b], a @ b


def transposing_case():
    a = whole_numbers((256, 256), "f4")
    return emulated(lambda a, b: a + b.T).compile(a, a.copy()), [a, a], a + a.T


def long_row_case():
    x = whole_numbers((200, 4096), "f4")
    return emulated(lambda x: x - x.max(-1, keepdims=True)).compile(x), [x], x - 3


CASES = {
    "tensor cores": lambda: product_case("f2"),
    "multiply-adds": lambda: product_case("f4"),
    "transpose": transposing_case,
    "block reduction": long_row_case,
}


@pytest.mark.parametrize("case", CASES)
def test_without_any_one_of_its_barriers_a_kernel_fails(case):
    program, inputs, expected = CASES[case]()
    out = np.empty_like(expected)
    run_edited(program, str, *inputs, out)
    assert_array_equal(out, expected)
    count = module_of(program).source.count(" barrier();")
    assert count
    for number in range(count):
        with pytest.raises(plait.RaceError):
            run_edited(program, without(r" barrier\(\);", number), *inputs, out)


@pytest.mark.parametrize("dtype", ["f2", "f4"])
def test_with_a_looser_wait_or_no_commit_a_kernel_fails(dtype):
    program, inputs, expected = product_case(dtype)

    def loosened(source):
        return re.sub(r"wait_group<(\d+)>", lambda wait: f"wait_group<{int(wait[1]) + 1}>", source, count=1)

    for edit in (loosened, without(r"commit_group\(\);", 1), without(r"wait_group<\d+>\(\);", 0)):
        with pytest.raises(plait.RaceError):
            run_edited(program, edit, *inputs, np.empty_like(expected))


def test_a_pipelined_product_has_one_barrier_a_tick():
    a = Spec((None, None), "float16")
    source = gemm.on("cuda-emu").compile(a, a, bm=64, bn=64, bk=32).source("cuda")
    order = re.findall(r"wait_group<\d>|barrier|commit_group|copy_vector|mma_f16", source)
    filling = ["copy_vector", "copy_vector", "commit_group"]
    assert order == [*filling, "wait_group<1>", "barrier", *filling, "mma_f16"]


# Facts


def loads(function, *arrays):
    with emulator.counting() as counts:
        result = function(*arrays)
    return result, set(counts.bytes_by_width("global_load", "cp.async"))


def aligned(count, dtype, skip=0):
    memory = np.arange(count + 64).astype(dtype)
    first = -memory.ctypes.data % 16 // memory.itemsize + skip
    return memory[first : first + count]


def test_vectors_are_wide_only_where_the_addresses_allow_it():
    doubled = emulated(lambda x: x * 2)
    for skip, widths in ((0, {16}), (1, {4}), (4, {16})):
        x = aligned(1 << 16, "f4", skip)
        result, found = loads(doubled, x)
        assert_array_equal(result, x * 2)
        assert found == widths


@pytest.mark.parametrize(("dtype", "narrow"), [("f2", 2), ("f4", 4)])
def test_a_stride_that_is_no_multiple_takes_another_variant_for_its_array_alone(dtype, narrow):
    b = aligned(64 * 64, dtype).reshape(64, 64) % 3
    kernel = gemm.on("cuda-emu")
    for length, widths in ((64, {16}), (67, {narrow, 16})):
        a = (aligned(64 * length, dtype) % 5).reshape(64, length)[:, :64]
        result, found = loads(lambda a, b: kernel(a, b, bm=64, bn=64, bk=32), a, b)
        assert_array_equal(result, a @ b)
        assert found == widths


def test_indices_are_64_bits_wide_only_where_they_must_be():
    assert "typedef int index_t" in emulated(np.negative).compile(Spec((1 << 30,), "i1")).source("cuda")
    assert "typedef i64 index_t" in emulated(np.negative).compile(Spec((1 << 31,), "i1")).source("cuda")
    module = module_of(emulated(np.negative).compile(Spec((None,), "i1")))
    unmet = [module.configure([n], SM80).unmet & NARROW_INDICES for n in (1 << 29, 1 << 31)]
    assert unmet == [0, NARROW_INDICES]


@pytest.mark.parametrize("sign", [1, -1])
def test_a_kernel_reaches_past_31_bits(sign):
    memory = np.frombuffer(mmap.mmap(-1, 5 << 30, mmap.MAP_PRIVATE), np.int8)
    x = as_strided(memory, (5,), (1 << 30,))[::sign]
    x[:] = range(5)
    assert_array_equal(add.on("cuda-emu")(x, x), x * 2)
    assert_array_equal(emulated(lambda x: x + 1)(x), x + 1)


@pytest.mark.parametrize("count", [7, 4096])
def test_every_byte_but_zero_is_true(count):
    mask = np.resize(np.uint8([0, 255, 2, 1]), count).view(bool)
    total, inverse, numbers = emulated(lambda b: (b.sum(), ~b, b.astype("f4")))(mask)
    assert total == count - len(mask[::4])
    assert_array_equal(inverse.view("u1"), np.resize([1, 0, 0, 0], count))
    assert_array_equal(numbers, np.resize([0, 1, 1, 1], count))


# Text


def test_users_names_stay_harmless():
    scope = {"pl": pl}
    names = "thread, barrier, linux, load, int, π, __device__, index_t"
    text = (
        f"def kernel({names}, out):\n    pl.store(out, (0,), sum(pl.load(x, (0,), (4,)) for x in ({names})))"
    )
    exec(compile(text, 'a"*/\\\n#error.py', "exec"), scope)
    kernel = plait.kernel(",".join(["(4)"] * 8) + "->(4)")(scope["kernel"])
    x = np.arange(4.0)
    assert_array_equal(kernel.on("cuda-emu")(*[x] * 8), x * 8)
    assert kernel.on("cuda-sm80").compile(*[x] * 8).kernels[0].registers


def test_a_program_shows_its_source_and_its_resources():
    x = Spec((4096, 1024), "float32")
    first, second = (strict(softmax).on("cuda-sm90").compile(x) for _ in range(2))
    for stage, word in {
        "graph": "exp",
        "loops": "thread",
        "cuda": "__global__",
        "ptx": ".target sm_90",
    }.items():
        assert word in first.source(stage) and first.source(stage) == second.source(stage)
    with pytest.raises(ValueError, match="'cuda', 'ptx'"):
        first.source("llvm")
    (kernel,) = first.kernels
    assert 0 < kernel.registers <= 255 and kernel.spill_bytes == 0 <= kernel.shared_bytes
    assert not hasattr(strict(softmax).on("cpu").compile(x).kernels[0], "registers")


def test_a_module_on_disk_launches_as_it_did(tmp_path, monkeypatch):
    a = Spec((None, None), "float32")
    module = module_of(gemm.on("cuda-emu").compile(a, a))
    again = Module.from_bytes(module.to_bytes())
    for sizes in itertools.product([3, 8, 1 << 15], repeat=4):
        given = [*sizes, *sizes]
        assert again.configure(given, SM80) == module.configure(given, SM80)

    monkeypatch.setenv("PLAIT_CACHE_DIR", str(tmp_path))
    x, seen = whole_numbers((7, 300), "f4"), []
    for _ in range(2):
        compiler.clear_memory()
        before = compiler.counts.copy()
        assert_array_equal(emulated(lambda x: x.sum(1))(x), x.sum(1))
        seen.append(dict(compiler.counts - before))
    assert seen == [{"compiles": 1}, {"disk_hits": 1}]


@pytest.mark.parametrize("dtype", SHORT_NAMES, ids=SHORT_NAMES.get)
def test_nvrtc_takes_every_operation_and_cast_and_contracts_nothing(dtype):
    """The emulator's compiler has checked their values."""

    def everything(x, y):
        results = [x.cast(other) for other in SHORT_NAMES]
        for name, op in OPS.items():
            for arity in [op.ufunc.nin] if op.ufunc else []:
                try:
                    *inputs, output = op.ufunc.resolve_dtypes((*[dtype] * arity, None))
                except TypeError:
                    continue
                if set(inputs) == {dtype}:
                    results.append(scalar_form(name, (x, y)[:arity], output))
        return results

    program = ThreadProgram(elementwise_kernel(everything, [dtype] * 2, 1), 1, 1, writes_once=True)
    ptx = nvrtc.build(emit(prepare(program, SM80)).source, 80).ptx
    # Only an operation with no rounding mode may be fused by ptxas.
    assert "st.global" in ptx and not re.search(r"\b(mul|add|sub)\.f(32|64)", ptx)


# Limits


def test_too_much_shared_memory_is_refused_with_a_remedy():
    a = Spec((None, None), "float32")
    with pytest.raises(plait.ScheduleError, match=r"(?s)196,608 bytes of shared.*166,912.*fewer stages"):
        gemm.on("cuda-sm80").compile(a, a, bm=128, bn=128, bk=64)
    assert gemm.on("cuda-sm90").compile(a, a, bm=128, bn=128, bk=64).kernels[0].shared_bytes == 196_608


def test_a_threads_stack_frame_stays_small():
    """The driver reserves it for every thread that could be resident."""
    with plait.Fusion() as f:
        x = f.input((800,), "float32")
        for _ in range(4):
            x = x[::-1] + 1
        f.output(x)
    s, data = plait.Schedule(f), whole_numbers((800,), "f4")
    assert 0 < s.compile("cuda-sm80").kernels[0]._code.loaded.binary().local_bytes <= 4096
    assert_array_equal(s.compile("cuda-emu")(data), data + 4)
