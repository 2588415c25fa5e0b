"""A small kernel for each primitive of `hardware.cuh`, with what it must give.

What is expected comes from NumPy, the PTX manual and CuTe, and never from the emulator.
"""

from dataclasses import dataclass, field
from fractions import Fraction

import numpy as np
from emulating import BF16, aligned, emulate, zeros


@dataclass
class Case:
    """Arrays are compared bit for bit. With `any_nan`, the manual does not say which NaN results."""

    body: str
    inputs: dict
    expected: dict
    blocks: int = 1
    threads: int = 32
    shared: int = 0
    cooperative: bool = False
    any_nan: bool = False
    initial: dict = field(default_factory=dict)  # of outputs that do not start at zero

    def arrays(self):
        outputs = {name: zeros(value.shape, value.dtype) for name, value in self.expected.items()}
        return outputs | {name: aligned(value) for name, value in (self.inputs | self.initial).items()}

    def emulated(self, gpu, seed=0):
        arrays, options = self.arrays(), {"cooperative": self.cooperative, "gpu": gpu, "seed": seed}
        grid = {"blocks": self.blocks, "threads": self.threads, "shared": self.shared}
        emulate(self.body, options=options, **grid, **arrays)
        return arrays

    def assert_same(self, found, expected):
        for name in self.expected:
            one, other = found[name], expected[name]
            if self.any_nan:
                one, other = (np.where(x != x, x.dtype.type(np.nan), x) for x in (one, other))
            bits = f"u{one.itemsize}"
            np.testing.assert_array_equal(one.view(bits), other.view(bits), err_msg=name, strict=True)


CASES = {}


def case(*parameters):
    def register(make):
        for each in parameters or [None]:
            name = make.__name__ if each is None else f"{make.__name__}-{each}"
            CASES[name] = make if each is None else lambda each=each: make(each)
        return make

    return register


def _random(shape, dtype):
    """Every bit pattern is as likely as another."""
    return np.frombuffer(np.random.default_rng(0).bytes(np.prod(shape) * np.dtype(dtype).itemsize), dtype)


# Memory


@case(1, 2, 4, 8, 16)
def load_and_store(width):
    body = f"""
        typedef Pack<u8, {width}> P;
        store((P*)s + t, load((P*)x + b * 96 + t));
        barrier();
        store((P*)y + b * 96 + t, load((P*)s + 95 - t));
    """
    x = _random(3 * 96 * width, np.uint8).reshape(3, 96, width)
    return Case(body, {"x": x}, {"y": x[:, ::-1]}, blocks=3, threads=96, shared=96 * width)


@case()
def scalars_of_each_kind():
    x = {"p": np.arange(32) % 3 == 0, "h": _random(32, np.float16), "g": _random(32, BF16)}
    x |= {"d": _random(32, np.float64), "c": _random(32, np.int8)}
    body = "\n".join(f"store({name}2 + t, load({name} + 31 - t));" for name in x)
    return Case(body, x, {f"{name}2": value[::-1] for name, value in x.items()})


@case("uint32", "uint64", "float32", "float64")
def atomic_add(dtype):
    body = """
        auto* total = reinterpret_cast<decltype(y)>(s);
        if (t < 4) store(total + t, decltype(load(y))(0));
        barrier();
        atomic_add(total + t % 4, load(x + b * 64 + t));
        barrier();
        if (t < 4) atomic_add(y + t, load(total + t));
    """
    x = _random(5 * 64, dtype) if "uint" in dtype else _random(5 * 64, np.int8).astype(dtype)
    return Case(body, {"x": x}, {"y": x.reshape(-1, 4).sum(0, dtype)}, blocks=5, threads=64, shared=32)


@case()
def atomic_add_of_subnormals():
    body = """
        store((f32*)s + t, load(in_global + t));
        atomic_add((f32*)s + t, load(x + t));
        store(in_shared + t, load((f32*)s + t));
        atomic_add(in_global + t, load(x + t));
    """
    least = 2.0**-126
    start = np.float32([least / 2, least, -1.5 * least, -least / 2, least])
    x = np.float32([least, least / 2, least, -least / 4, least])
    expected = {"in_shared": start + x, "in_global": np.float32([least, least, -0.0, -0.0, 2 * least])}
    return Case(body, {"x": x}, expected, threads=5, shared=20, initial={"in_global": start})


@case(8, 16, 32)
def compare_and_swap(bits):
    body = f"""
        for (u{bits} old = 0, found; (found = compare_and_swap(y + t % 7, old, u{bits}(old + t))) != old;) {{
            old = found;
        }}
    """
    totals = [3 * sum(range(k, 64, 7)) % 2**bits for k in range(7)]
    return Case(body, {}, {"y": np.array([*totals, 0], f"uint{bits}")}, blocks=3, threads=64)


# Synchronisation


@case()
def grid_barrier():
    body = """
        store(s + t, b);
        int value = b * 64 + t;
        for (int round = 0; round < 3; ++round) {
            store(y + b * 64 + t, value);
            grid_barrier(workspace);
            value += load(y + (b + 1) % 7 * 64 + 63 - t) + load(s + 63 - t);
            grid_barrier(workspace);
        }
        store(y + b * 64 + t, value);
    """
    y = np.arange(7 * 64, dtype=np.int32).reshape(7, 64)
    for _ in range(3):
        y = y + np.roll(y, -1, 0)[:, ::-1] + np.arange(7, dtype=np.int32)[:, None]
    workspace = {"workspace": np.zeros(256, np.uint8)}
    return Case(body, workspace, {"y": y}, blocks=7, threads=64, shared=256, cooperative=True)


@case()
def shuffle_xor():
    body = "for (int mask = 0; mask < 32; ++mask) store(y + mask * 64 + t, shuffle_xor(load(x + t), mask));"
    x = _random(64, np.uint32)
    return Case(body, {"x": x}, {"y": x[np.arange(32)[:, None] ^ np.arange(64)]}, threads=64)


@case(4, 8, 16)
def copy_async(width):
    body = f"""
        typedef Pack<u8, {width}> P;
        for (int group = 0; group < 2; ++group) {{
            copy_async<{width}>((P*)s + group * 32 + t, (P*)x + group * 32 + t, t % {width + 1});
            commit_group();
        }}
        commit_group();
        wait_group<2>();
        store((P*)y + t, load((P*)s + t));
        wait_group<0>();
        barrier();
        store((P*)y + 32 + (t ^ 1), load((P*)s + 32 + (t ^ 1)));
    """
    x = _random(64 * width, np.uint8).reshape(2, 32, width)
    y = x * (np.arange(width) < np.arange(32)[:, None] % (width + 1))
    return Case(body, {"x": x}, {"y": y}, shared=64 * width)


# Tensor cores. The layouts are those of NVIDIA's CuTe, as (shape, stride) of threads and then of values:
# include/cute/atom/mma_traits_sm80.hpp and copy_traits_sm75.hpp of github.com/NVIDIA/cutlass.

# SM80_16x8x16_F32F16F16F32_TN, to column-major places in (M, K), (N, K) and (M, N).
CUTE_A = ((4, 8), (32, 1)), ((2, 2, 2), (16, 8, 128))
CUTE_B = ((4, 8), (16, 1)), ((2, 2), (8, 64))
CUTE_C = ((4, 8), (32, 1)), ((2, 2), (16, 8))
# SM75_U32x4_LDSM_N and SM75_U16x8_LDSM_T, to bits.
CUTE_ROWS = ((32,), (128,)), ((128,), (1,))
CUTE_LOADED = {
    "load_matrices": (((32,), (32,)), ((32, 4), (1, 1024))),
    "load_matrices_transposed": (((4, 8), (256, 16)), ((16, 2, 4), (1, 128, 1024))),
}


def places(layout):
    """Indexed by thread and value. In CuTe the first coordinate runs fastest."""
    threads, values = (
        np.dot(stride, np.unravel_index(np.arange(np.prod(shape)), shape, order="F"))
        for shape, stride in layout
    )
    return threads[:, None] + values


@case(*CUTE_LOADED)
def ldmatrix(function):
    body = f"""
        typedef Pack<u32, 4> P;
        store((P*)s + t * 5 % 64, load((P*)x + t));
        barrier();
        store((P*)y + t, {function}((P*)s + t * 5 % 64));
    """
    x = _random(64 * 16, np.uint8).reshape(2, 32, 16)
    bits = np.empty((2, 4096), np.uint8)
    bits[:, places(CUTE_ROWS)] = np.unpackbits(x, axis=2, bitorder="little")
    y = np.packbits(bits[:, places(CUTE_LOADED[function])], axis=2, bitorder="little")
    return Case(body, {"x": x}, {"y": y}, threads=64, shared=1024)


def product_case(a, b, c, expected, **more):
    """One product for each block. `b` is given as (N, K)."""

    def fragments(matrices, layout):
        return np.ascontiguousarray(matrices.transpose(0, 2, 1).reshape(len(matrices), -1)[:, places(layout)])

    body = f"""
        const int i = b * 32 + t;
        Pack<f32, 4>* const c = (Pack<f32, 4>*)y + i;
        const auto left = load((Pack<u32, 4>*)x + i);
        store(c, mma_{"bf16" if a.dtype == BF16 else "f16"}(left, load((Pack<u32, 2>*)w + i), load(c)));
    """
    inputs = {"x": fragments(a, CUTE_A), "w": fragments(b, CUTE_B)}
    y, start = (fragments(np.float32(each), CUTE_C) for each in (expected, c))
    return Case(body, inputs, {"y": y}, blocks=len(a), initial={"y": start}, **more)


@case("float16", "bfloat16")
def mma(dtype):
    rng = np.random.default_rng(0)
    a, b, c = (rng.integers(-100, 100, (3, *shape)) for shape in ((16, 16), (8, 16), (16, 8)))
    return product_case(a.astype(dtype), b.astype(dtype), c, c + a @ b.transpose(0, 2, 1))


@case("float16", "bfloat16")
def mma_of_extreme_values(dtype):
    tiny, large = (2.0**-24, 65504) if dtype == "float16" else (2.0**-133, 2.0**127)
    a, b, c = np.zeros((1, 16, 16)), np.zeros((1, 8, 16)), np.zeros((1, 16, 8))
    a[0, :6, 9] = np.inf, -np.inf, np.nan, tiny, -large, 1
    b[0, :, 9] = 0, 1, -1, 0.5, 1, 1, 1, 1
    c[0, :, 4:7] = np.inf, -np.inf, np.nan
    with np.errstate(invalid="ignore"):
        expected = c + (a[:, :, None] * b[:, None]).sum(-1)
    return product_case(a.astype(dtype), b.astype(dtype), c, expected, any_nan=True)


# Numbers


def _each(expression, x, y, **more):
    body = f"for (int i = b * 64 + t; i < {y.size}; i += 256) store(y + i, {expression});"
    return Case(body, x, {"y": y}, blocks=4, threads=64, **more)


def _canonical(x):
    bits = np.dtype(f"u{x.itemsize}")
    return np.where(x != x, bits.type(np.iinfo(bits).max >> 1), x.view(bits)).view(x.dtype)


@case()
def widen():
    x = np.arange(1 << 16).astype(np.uint16).view(np.float16)
    return _each("widen(load(x + i))", {"x": x}, _canonical(x.astype(np.float32)))


@case("f16-float32", "f16-float64", "bf16-float32")
def round_to(pair):
    name, wide = pair.split("-")
    narrow = BF16 if name == "bf16" else np.float16
    with np.errstate(all="ignore"):
        # Each number of the narrow type, each tie between two, and their neighbours in the wide type.
        exact = np.arange(1 << 16).astype(np.uint16).view(narrow).astype(np.float64)
        overflow = [65520, -65520, 2.0**128 - 2.0**119, 1e300]
        x = np.concatenate([exact, (exact[:-1] + exact[1:]) / 2, overflow]).astype(wide)
        x = np.concatenate([x, np.nextafter(x, np.inf), np.nextafter(x, -np.inf)])
        y = _canonical(x.astype(narrow))
    return _each(f"round_to_{name}(load(x + i))", {"x": x}, y, any_nan=wide == "float64")


@case("float32", "float64")
def mathematics(dtype):
    special = np.array([0, -0.0, 0.5, -0.5, 1.5, 2.5, np.inf, -np.inf, np.finfo(dtype).smallest_subnormal])
    moderate = np.random.default_rng(0).normal(0, 50, 500)
    x = np.concatenate([special, moderate], dtype=dtype), _random(515, dtype)
    x, w = np.concatenate(x), np.roll(np.concatenate(x), 4)
    calls = {name: "v" for name in ("sqrt", "floor", "ceil", "trunc", "rint")}
    calls |= {"fmod": "v, load(w + i)"}
    suffix = "f" * (dtype == "float32")
    lines = [f"store({name}_ + i, {name}{suffix}({operands}));" for name, operands in calls.items()]
    with np.errstate(all="ignore"):
        operands = {"fmod": (x, w)}
        expected = {f"{name}_": getattr(np, name)(*operands.get(name, (x,))) for name in calls}
    body = "\n".join(["const int i = b * 64 + t;", "const auto v = load(x + i);", *lines])
    return Case(body, {"x": x, "w": w}, expected, blocks=16, threads=64, any_nan=True)


@case("float32", "float64")
def only_fma_is_fused(dtype):
    x, w = np.random.default_rng(0).uniform(1, 2, (2, 32)).astype(dtype)
    errors = [
        Fraction(float(p)) * Fraction(float(q)) - Fraction(float(p * q)) for p, q in zip(x, w, strict=True)
    ]
    body = """
        const auto p = load(x + t), q = load(w + t), rounded = load(product + t);
        store(fused + t, fma(p, q, -rounded));
        store(apart + t, p * q - rounded);
    """
    expected = {"fused": np.array([float(error) for error in errors], dtype), "apart": np.zeros(32, dtype)}
    return Case(body, {"x": x, "w": w, "product": x * w}, expected)
