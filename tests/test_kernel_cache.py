"""Kernels are compiled once, generalised over sizes, and found again on disk."""

import numpy as np
import pytest
from fusing import strict
from numpy.testing import assert_array_equal

import plait
from plait import compiler

DATA = np.random.default_rng(0).standard_normal(1 << 20, np.float32)


@pytest.fixture
def counts(tmp_path, monkeypatch):
    """The compiler's counters, from empty caches."""
    monkeypatch.setenv("PLAIT_CACHE_DIR", str(tmp_path))
    compiler.clear_memory()
    compiler.counts.clear()
    return compiler.counts


def normalise(x, axis=-1):
    return (x - x.mean(axis, keepdims=True)) / np.sqrt(x.var(axis, keepdims=True) + 1e-5)


def shaped(*shape):
    return DATA[: np.prod(shape)].reshape(shape)


FAMILIES = {
    "rows": (normalise, lambda k: (shaped(70 + k, 600),)),
    "row lengths": (normalise, lambda k: (shaped(70, 600 + 7 * k),)),
    "columns": (lambda x: normalise(x, 0), lambda k: (shaped(3000 + 11 * k, 200 + k),)),
    "groups": (
        lambda x, w: normalise(x.reshape(len(x), 8, -1)).reshape(x.shape) * w[:, None],
        lambda k: (shaped(9 + k % 3, 32, 200 + k), shaped(32)),
    ),
    "offsets": (lambda x, k: np.exp(x[k : k + 500]).sum(), lambda k: (shaped(1000), k)),
    "integers": (lambda x, k: x * (k + 2) + 1, lambda k: (shaped(1000), k)),
    "strides": (lambda x: x.sum(), lambda k: (DATA[:: k + 5][:3000],)),
    "pieces": (lambda x, y: np.concatenate([x, y * 2]), lambda k: (shaped(100 + k), shaped(300 - 2 * k))),
}


@pytest.mark.parametrize("name", FAMILIES)
def test_after_a_few_sizes_nothing_compiles_and_no_bit_changes(name, counts):
    function, arguments = FAMILIES[name]
    fused = strict(function)
    results = [fused(*arguments(k)) for k in range(20)]
    assert counts["compiles"] <= 5
    for k in (7, 19):
        before = counts["compiles"]
        alone = strict(function).compile(*arguments(k))
        assert counts["compiles"] == before + 1
        assert_array_equal(alone(*arguments(k)), results[k], strict=True)


@pytest.mark.parametrize(
    "make", [lambda x: np.concatenate([x[0], x[1:].ravel() * 2]), lambda x: (x.T * 2).ravel()]
)
def test_a_general_kernel_for_positive_steps_does_not_serve_negative_ones(make, counts):
    def pick(x, step):
        return make(x)[400::step][:90] + 1

    fused, x = strict(pick), shaped(3, 300)
    for step in (2, 3, 4, -2, -3):
        assert_array_equal(fused(x, step), pick(x, step))


def test_short_rows_of_large_arrays_keep_their_length(counts):
    fused = strict(lambda x: np.repeat(x[:, 0], x.shape[1]))
    for rows in range(20_000, 20_005):
        for length in (3, 4, 5):
            assert_array_equal(fused(x := shaped(rows, length)), x[:, 0].repeat(length))
    assert counts["compiles"] == 3 * 3  # for each length two kernels of their own, and a general one


def test_a_general_kernel_has_no_division_for_packed_arrays(counts, monkeypatch):
    kernels = []
    lower = compiler.kernels.fusion_loops
    monkeypatch.setattr(compiler.kernels, "fusion_loops", lambda *a: kernels.append(lower(*a)) or kernels[-1])
    fused = strict(lambda x: (x.reshape(-1, x.shape[-1]) + 1).reshape(x.shape) * x)
    for shape in [(5, 6, 70), (7, 11, 90), (13, 3, 101)]:
        fused(shaped(*shape))
    assert len(kernels[-1].sizes) == 3
    assert " % " not in compiler.generated.format_kernel(kernels[-1])


def test_repeated_statements_share_kernels(counts):
    def relax(x, times):
        for _ in range(times):
            x = normalise(normalise(x, 0), 1)
        return x

    assert len(strict(relax).compile(shaped(300, 300), 40).kernels) >= 80
    assert counts["compiles"] <= 10


def test_the_disk_cache_serves_specialised_and_general_kernels(counts):
    def run():
        fused = strict(normalise)
        return [fused(shaped(rows, 100)) for rows in range(10, 15)]

    first = run()
    assert counts == {"compiles": 3}
    compiler.clear_memory()
    for again, expected in zip(run(), first, strict=True):
        assert_array_equal(again, expected)
    assert counts == {"compiles": 3, "disk_hits": 3}


def test_a_hit_on_disk_skips_scheduling(counts, monkeypatch):
    expected = strict(normalise)(shaped(10, 100))
    compiler.clear_memory()
    monkeypatch.delattr(compiler.kernels, "choose_schedule")
    assert_array_equal(strict(normalise)(shaped(10, 100)), expected)


def test_constants_that_compare_equal_are_not_confused(counts):
    x = np.ones(3, np.float32)
    for constant in (0.0, -0.0, np.nan, -np.nan, 0.0, 1e-45):
        sign = np.float32(constant)
        assert_array_equal(strict(lambda x, s=sign: np.copysign(x, float(s)))(x), np.copysign(x, sign))


def test_text_does_not_depend_on_earlier_calls(counts):
    spec = plait.Spec((17, 100), "float32")
    stages = ("graph", "loops", "llvm", "asm")
    before = [strict(normalise).compile(spec).source(stage) for stage in stages]
    for rows in range(10, 20):
        strict(normalise)(shaped(rows, 100))
    assert [strict(normalise).compile(spec).source(stage) for stage in stages] == before
