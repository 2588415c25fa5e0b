"""Statements, sizes, lazy choices and scratch memory in the CPU back end."""

import itertools
import re

import numpy as np
import pytest
from guard_pages import guarded
from loop_runner import CompiledKernel, elementwise_kernel, run_elementwise, run_kernel

from plait.base.dtypes import BOOL, F16, F32, F64, I32, I64
from plait.base.sizes import Symbol, cdiv, maximum, minimum
from plait.cpu import jit
from plait.cpu.codegen import emit
from plait.cpu.target import AVX2, AVX512, NEON, TARGETS, host_target
from plait.loops.expr import Buffer, Function, Var, const, fma, holds, index, load, prim, select
from plait.loops.ir import Allocate, For, If, Kernel, Let, Store

N, M = Symbol("n", None), Symbol("m", None)
i, j, k = Symbol("i"), Symbol("j"), Symbol("k")
SOURCE, OUT = Buffer("source", I64, "input"), Buffer("out", I64, "output")


def run(body, outputs, *sizes, source=(), workers=3):
    compiled = CompiledKernel(Kernel((SOURCE, OUT), (N, M)[: len(sizes)], tuple(body)))
    out = guarded(np.zeros(outputs, I64))
    compiled(guarded(np.array(source, I64)), out, sizes=sizes, workers=workers)
    return out.tolist(), compiled


def put(place, value, buffer=OUT):
    return Store(buffer, index(place), value)


def get(place, buffer=OUT):
    return load(buffer, index(place))


def test_sizes_floor_and_never_trap():
    n, m = N.size, M.size
    sizes = [n // m, n % m, n // 4, n % 4, n // 7, n % 7, cdiv(n, 3), minimum(n, m), maximum(n, m) * 3 - 2]
    _, compiled = run([put(place, index(size)) for place, size in enumerate(sizes)], len(sizes), 0, 0)
    for n, m in itertools.product([-(2**31) - 1, -8, -7, -1, 0, 7, 2**31 + 1], [0, 1, 2, 2**33]):
        out = np.empty(len(sizes), I64)
        compiled(out[:0], out, sizes=(n, m))
        d = m or 1
        assert out.tolist() == [
            n // d,
            n % d,
            n // 4,
            n % 4,
            n // 7,
            n % 7,
            -(-n // 3),
            min(n, m),
            max(n, m) * 3 - 2,
        ]


@pytest.mark.parametrize("target_bytes", ["32", "64"])
@pytest.mark.parametrize("lanes", [1, 3, 16, 64, 128])
def test_affine_masks(lanes, target_bytes, monkeypatch):
    monkeypatch.setenv("PLAIT_VECTOR_BYTES", target_bytes)
    strides, out = (-1, 1, -3, 2**30, M.size), Buffer("out", BOOL, "output")
    body = [
        Store(out, index(row * lanes, 1, lanes), holds(N.size, s, lanes)) for row, s in enumerate(strides)
    ]
    compiled, result = CompiledKernel(Kernel((out,), (N, M), tuple(body))), np.empty((5, lanes), BOOL)
    for base in [-(2**35), -(2**32) + 1, *range(-130, 400), 2**32, 2**40]:
        compiled(result, sizes=(base, -2))
        np.testing.assert_array_equal(result, base + np.outer((*strides[:-1], -2), np.arange(lanes)) >= 0)


def test_a_load_is_repeated_after_a_store_and_a_let_is_not():
    first, kept = get(0), Var(I64, 1, (), "kept")
    doubled = first * 2
    body = [
        put(0, const(1, I64)),
        Let(kept, doubled),
        For(i, 3, "serial", (put(0, doubled),)),
        put(1, doubled),
        If(holds(N.size), (put(0, const(5, I64)),)),
        put(2, doubled),
        put(3, kept),
    ]
    assert run(body, 4, 0)[0] == [5, 16, 10, 2]
    assert run(body, 4, -1)[0] == [8, 16, 16, 2]


def test_names_and_nodes_are_reused_in_other_scopes():
    scratch, var = Buffer("scratch", I64, "local", 1), Var(I64, 1, (), "v")
    shared, following = index(i.size) + get(0, scratch), var + 1

    def fill(start, value):
        loop = For(i, 2, "serial", (put(start + i.size, shared),))
        return Allocate((scratch,), (put(0, const(value, I64), scratch), loop))

    body = [If(holds(N.size), (fill(0, 10),), (fill(0, 20),)), fill(2, 30)]
    body += [Let(var, index(1)), put(4, following), Let(var, index(7)), put(5, following)]
    assert run(body, 6, 0)[0] == [10, 11, 30, 31, 2, 8]
    assert run(body, 6, -1)[0] == [20, 21, 30, 31, 2, 8]


def test_what_can_trap_stays_under_its_guard():
    first = get(0, SOURCE)
    body = [
        For(i, 2, "serial", (For(j, N.size, "serial", (put(0, first),)),)),
        For(i, 2, "serial", (If(holds(N.size - 1), (put(0, first + index(7) / index(N.size)),)),)),
    ]
    assert run(body, 1, 0)[0] == [0]
    assert run(body, 1, 2, source=[5])[0] == [8]


@pytest.mark.parametrize("workers", [1, 4, 50])
@pytest.mark.parametrize(("n", "m"), [(3, 5), (1, 1), (0, 4), (4, 0), (-2, -3)])
def test_nested_block_loops_are_one_launch(n, m, workers):
    place = (i.size * M.size + j.size) * 2 + k.size
    nest = For(k, 2, "block.z", (put(place, get(place) + index(i.size * 100 + j.size * 10 + k.size)),))
    expected = [a * 100 + b * 10 + c for a in range(n) for b in range(m) for c in range(2)]
    body = [For(i, N.size, "block.x", (For(j, M.size, "block.y", (nest,)),))]
    result, compiled = run(body, len(expected), n, m, workers=workers)
    assert result == expected
    assert [count for count, _ in compiled.launches] == [len(expected)]


def test_a_block_loop_that_depends_on_an_outer_one_is_serial():
    inner = For(j, i.size, "block.y", (put(i.size, get(i.size) + index(j.size)),))
    result, compiled = run([For(i, 5, "block.x", (inner,))], 5)
    assert result == [0, 0, 1, 3, 6]
    assert [count for count, _ in compiled.launches] == [5]


def test_a_block_loop_sees_all_that_is_bound_around_it():
    shared, at = Buffer("shared", I64, "global", 4), index(0, 1, 4)
    numbers, flags, flag = Var(I64, 4, (), "numbers"), Var(BOOL, 4, (), "flags"), Var(BOOL, 1, (), "flag")
    value = select(flags & flag, numbers, load(shared, at)) + index(j.size)
    launch = For(j, 2, "block.x", (Store(OUT, index(i.size * 8 + j.size * 4, 1, 4), value),))
    step = (
        Let(flag, index(i.size) > 0),
        Let(flags, at < 2),
        Let(numbers, at * 100),
        Allocate((shared,), (Store(shared, at, index(10 * i.size)), If(holds(N.size), (launch,)))),
    )
    result, _ = run([For(i, 2, "serial", step)], 16, 0)
    assert result == [0, 0, 0, 0, 1, 1, 1, 1, 0, 100, 10, 10, 1, 101, 11, 11]


def test_cost_grows_with_the_work_of_an_iteration():
    body = [For(i, 2, "block.x", (For(j, N.size, "serial", (put(i.size, get(i.size) + 1),)),))]
    for n in (10, 1000):
        ((_, cost),) = run(body, 2, n)[1].launches
        assert 3 * n <= cost <= 10 * n


def test_each_worker_has_its_own_workspace():
    shared, row = Buffer("shared", I64, "global", N.size), Buffer("row", I64, "local", N.size)
    work = (
        For(j, N.size, "serial", (put(j.size, get(j.size, shared) * index(i.size), row),)),
        For(j, N.size, "serial", (put(i.size, get(i.size) + get(j.size, row)),)),
    )
    fill = For(j, N.size, "serial", (put(j.size, index(j.size), shared),))
    result, compiled = run(
        [Allocate((shared,), (fill, For(i, 6, "block.x", (Allocate((row,), work),))))], 6, 1001
    )
    assert result == [500500 * row for row in range(6)]
    alone, each = (
        compiled.workspace_bytes([1001], 0),
        np.diff([compiled.workspace_bytes([1001], w) for w in (1, 2)]),
    )
    assert alone == 8064 and each % 64 == 0 and 8064 < each < 2 * 8064


def test_the_stack_holds_small_buffers_only_and_not_too_many():
    def workspace(*sizes):
        body = (put(0, const(1, I64)),)
        for size in sizes:
            body = (Allocate((Buffer("scratch", I64, "local", size),), body),)
        return run(body, 1)[1].workspace_bytes()

    assert workspace(16, 1024) == 0
    assert workspace(100_000) == 800_000
    assert workspace(*[1024] * 100) >= 90 * 8192


@pytest.mark.parametrize("lanes", [1, 5, 32])
def test_choices(lanes):
    cold = Function("cold", (F32, BOOL), lambda a, odd: select(odd, a * 10, -a), cold=True)
    warm = Function("warm", (F32,), lambda a: select(a > 90, cold(a, a > 95), a + 1, lazy=True))
    x = np.arange(100, dtype=F32)

    def build(a):
        long = (a * a + a) * 2 - a
        inner = select(a < 70, long, ((a + 1) * 2 + 3) * 4, lazy=True)
        flipped = select(a > 3, a, cold(a, const(False, BOOL)), lazy=True)
        return warm(a), select(a < 40, warm(long), inner, lazy=True), flipped

    def reference(a):
        return np.where(a > 95, a * 10, np.where(a > 90, -a, a + 1))

    long = (x * x + x) * 2 - x
    mixed = np.where(x < 40, reference(long), np.where(x < 70, long, x * 8 + 20))
    np.testing.assert_array_equal(
        run_elementwise(build, x, lanes=lanes), [reference(x), mixed, np.where(x > 3, x, -x)]
    )


def test_long_chains_and_shared_nodes_give_linear_text():
    def chain(steps):
        def build(a):
            first = a
            for step in range(steps):
                a = select(first > step, ((a + 1) * 3 + a) ^ 5, ((a - 1) * 5 + a) ^ 9, lazy=True)
            return a

        return build

    lines = [emit(elementwise_kernel(chain(steps), [I32], 8), AVX2).count("\n") for steps in (500, 1000)]
    assert lines[1] < 2 * lines[0]
    first = expected = np.arange(40, dtype=I32)
    for step in range(30):
        expected = np.where(first > step, (expected * 4 + 3) ^ 5, (expected * 6 - 5) ^ 9)
    np.testing.assert_array_equal(run_elementwise(chain(30), first), expected)


def test_equal_instructions_are_written_once_and_equal_kernels_alike():
    def text():
        return emit(elementwise_kernel(lambda a: (a * a) / (a * a), [F32], 8), AVX2)

    assert text().count("fmul") == 1
    assert text() == text()


@pytest.mark.parametrize("vector_bytes", ["32", "64"])
@pytest.mark.parametrize("lanes", [1, 2, 5, 40])
@pytest.mark.parametrize("dtype", [F32, F64], ids=str)
def test_scaling_rounds_once_into_the_denormals(dtype, lanes, vector_bytes, monkeypatch):
    monkeypatch.setenv("PLAIT_VECTOR_BYTES", vector_bytes)
    info = np.finfo(dtype)
    n = np.arange(info.minexp - info.nmant - 4, info.maxexp + 4)
    x = np.random.default_rng(0).uniform(-2, 2, n.size).astype(dtype)
    with np.errstate(over="ignore"):
        expected = np.ldexp(x, n)
    actual = run_elementwise(lambda a, b: prim("scale", a, b), x, n.astype(dtype), lanes=lanes)
    np.testing.assert_array_equal(actual, expected)


def dot_kernel(lanes):
    x, scale, out = Buffer("x", F16, "input"), Buffer("scale", F32, "input"), Buffer("out", F32, "output")
    total, at = Buffer("total", F32, "local", lanes), index(0, 1, lanes)
    step = Store(
        total, at, fma(load(x, index(i.size * lanes, 1, lanes)).cast(F32), get(0, scale), load(total, at))
    )
    body = (
        Store(total, at, const(0, F32)),
        For(i, N.size, "serial", (step,)),
        Store(out, at, load(total, at)),
    )
    return Kernel((x, scale, out), (N,), (Allocate((total,), body),))


@pytest.mark.parametrize(
    ("target", "instruction"),
    [(AVX2, r"vfmadd\w+\s+%ymm"), (AVX512, r"vfmadd\w+\s+%zmm"), (NEON, r"fmla\s+v\d+\.4s")],
    ids=["avx2", "avx512", "neon"],
)
def test_accumulators_stay_in_full_width_registers(target, instruction):
    text = jit.assembly(emit(dot_kernel(target.vector_bytes), target), target)
    assert len(re.findall(instruction, text)) == 4
    assert not re.search(r"\(%r[sb]p\)|\[sp", text)


@pytest.mark.parametrize("vector_bytes", [16, 32, 64])
def test_a_forced_width_runs_here(vector_bytes, monkeypatch):
    monkeypatch.setenv("PLAIT_VECTOR_BYTES", str(vector_bytes))
    target, out = host_target(), np.empty(16, F32)
    assert target.vector_bytes == vector_bytes and target.name in TARGETS
    text = jit.assembly(emit(dot_kernel(16), target), target)
    assert not any(name in text for name, size in (("ymm", 32), ("zmm", 64)) if size > vector_bytes)
    run_kernel(dot_kernel(16), np.ones(48, F16), np.array([2], F32), out, sizes=[3])
    assert out.tolist() == [6] * 16


def test_an_unknown_width_is_refused(monkeypatch):
    monkeypatch.setenv("PLAIT_VECTOR_BYTES", "24")
    with pytest.raises(ValueError, match="16, 32 or 64"):
        host_target()
