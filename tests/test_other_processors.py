"""The main kinds of kernel, compiled for AVX-512 and for NEON on any host. qemu runs the NEON code."""

import re
import types

import numpy as np
import pytest
from aarch64 import QEMU, compile_for_qemu, run_object
from fusing import strict

import plait
import plait.lang as pl
from plait.compiler import kernels
from plait.cpu import jit
from plait.cpu.target import AVX512, NEON
from plait.runtime import targets
from plait.runtime.interpreted import Interpreted


def softmax(x):
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def stencil(u):
    u = u.copy()
    u[1:-1, 1:-1] += 0.25 * (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2])
    return u


def scatter(rows, x):
    totals = np.zeros_like(x)
    np.add.at(totals, rows, x[::-1])
    return totals * 2


def causal(q, k, v):
    return softmax(np.where(np.tri(q.shape[1], k.shape[1], dtype=bool), q @ k.mT / 4, -np.inf)) @ v


def arrays(*shapes, dtype="f4"):
    random = np.random.default_rng(0)
    return [random.standard_normal(shape).astype(dtype) for shape in shapes]


ROWS = np.arange(37) ** 2 % 60 - 30
FUSED = {
    "elementary": (lambda x: np.tanh(x) * np.log(x * x + 1) + np.exp(x), arrays(1003, dtype="f8")),
    "halves": (lambda x, y: x * y + x, arrays(101, 101, dtype="f2")),
    "softmax": (softmax, arrays((300, 131))),
    "columns": (lambda x: (x - x.mean(0)) / x.std(0), arrays((300, 37))),
    "rows of three": (lambda x: x / np.sqrt((x * x).sum(1, keepdims=True)), arrays((1001, 3))),
    "one long row": (lambda x: np.stack([(x * x).sum(), x.argmax()]), arrays(100_003)),
    "transposing": (lambda x, y: x.T + y[::-1, ::-2], arrays((70, 45), (45, 140))),
    "stencil": (stencil, arrays((30, 45))),
    "gather": (lambda at, x: x[at] * x[0, at, None], [ROWS, *arrays((37, 45))]),
    "scatter": (scatter, [ROWS, *arrays((37, 45))]),
    "scans": (lambda x: x.cumsum(0) + np.maximum.accumulate(x, 1), arrays((37, 45))),
    "product": (lambda a, b, c: np.maximum(a @ b + c, 0), arrays((70, 45), (45, 83), 83)),
    "transposed product": (lambda a, b: a @ b.mT + 1, arrays((2, 33, 45), (2, 29, 45), dtype="f8")),
    "thin product": (lambda a, b: np.tanh(a @ b.T), arrays((3, 131), (200, 131))),
    "attention": (causal, arrays((2, 70, 16), (2, 90, 16), (2, 90, 24))),
}


@pytest.fixture
def pretend(monkeypatch, tmp_path):
    """Makes a target the host's, whose kernels qemu runs. The runtime's own code stays the real host's."""

    def load(image, exports):
        return Interpreted(lambda *arguments: run_object(image, tmp_path, *arguments))

    def install(target, compile_object):
        monkeypatch.setenv("PLAIT_CACHE_DIR", str(tmp_path))
        monkeypatch.setattr(targets, "host_target", lambda: target)
        monkeypatch.setattr(kernels, "jit", types.SimpleNamespace(compile_object=compile_object, load=load))
        kernels.clear_memory()

    yield install
    kernels.clear_memory()


@pytest.mark.parametrize("name", FUSED)
def test_avx512_code_compiles_with_its_own_registers(name, pretend):
    texts = []
    pretend(AVX512, lambda text, target: texts.append(jit.assembly(text, target)) or b"")
    function, arguments = FUSED[name]
    strict(function).compile(*arguments)
    assert re.search(r"%zmm\d", "".join(texts))


@pytest.mark.skipif(QEMU is None, reason="needs qemu-aarch64")
@pytest.mark.parametrize("name", FUSED)
def test_neon_code_gives_numpys_results(name, pretend):
    texts = []
    pretend(NEON, lambda text, target: texts.append(text) or compile_for_qemu(text))
    function, arguments = FUSED[name]
    found, expected = strict(function)(*arguments), function(*arguments)
    error = 1e-13 if arguments[-1].dtype == np.float64 else 1e-5
    np.testing.assert_allclose(found, expected, rtol=error, atol=error, strict=True)
    assert re.search(r"<\d+ x (float|double)>", "".join(texts))


@pytest.mark.skipif(QEMU is None, reason="needs qemu-aarch64")
def test_a_pipelined_kernel_on_neon(pretend):
    @plait.kernel("(m,k),(k,n)->(m,n)", grid=lambda m, n: (pl.cdiv(m, 32), pl.cdiv(n, 32)))
    def gemm(a, b, c):
        i, j = pl.program_id(0) * 32, pl.program_id(1) * 32

        @pl.for_loop(0, a.shape[1], 16, init_args=[pl.constant((32, 32), "float32", 0)], stages=3)
        def loop(k, total):
            return pl.dot(pl.load(a, (i, k), (32, 16)), pl.load(b, (k, j), (16, 32)), total)

        pl.store(c, (i, j), loop[0])

    texts = []
    pretend(NEON, lambda text, target: texts.append(text) or compile_for_qemu(text))
    a, b = (x.round() for x in arrays((70, 75), (75, 45)))
    np.testing.assert_array_equal(gemm(a, b), a @ b)
    assert "prefetch" in "".join(texts)
