import itertools
import operator

import numpy as np
import pytest
import scipy.special
from tracing import DTYPES, FLOATS, agree, bfloat16, cases, compiled, evaluated, layouts, sample, trace

from plait.base.errors import ShapeError
from plait.graph.ir import Map
from plait.graph.ops import OPS

UFUNCS = [getattr(np, name) for name in OPS if isinstance(getattr(np, name, None), np.ufunc)]
SPECIAL = [-np.inf, -2.5, -1.0, -0.0, 0.0, 1e-3, 0.5, 1.0, 3.0, np.inf, np.nan]
both = pytest.mark.parametrize("how", [evaluated, compiled])


@pytest.mark.parametrize("ufunc", [*UFUNCS, np.divmod], ids=lambda u: u.__name__)
def test_ufuncs_promote_as_numpy_does(ufunc):
    partners = [np.dtype(name) for name in ("?", "i1", "u8", "f2", "f8")]
    results = [
        agree(ufunc, *[sample(3, dtype, seed) for seed, dtype in enumerate(dtypes)])
        for dtypes in itertools.product(DTYPES, *[partners] * (ufunc.nin - 1))
    ]
    assert any(results)


@both
def test_scipys_erf(how):
    assert agree(lambda x: scipy.special.erf(x), sample(5), how=how, ulps=3)


@pytest.mark.parametrize(
    "name",
    ["add", "sub", "mul", "truediv", "floordiv", "mod", "lshift", "and_", "xor", "lt", "ge", "eq"],
)
def test_operators_with_scalars(name):
    op = getattr(operator, name)
    scalars = [True, 3, -1, 300, 2**63, -(2**70), 0.1, 1e300, np.float32(2), np.int8(3), np.array(2.5)]
    for dtype, scalar in itertools.product(["?", "i1", "u1", "i8", "u8", "f2", bfloat16, "f4"], scalars):
        agree(lambda x, s=scalar: (op(x, s), op(s, x)), sample(3, dtype))


FORMULAS = cases("""
    -x, +x, abs(x)
    ~x
    divmod(x, 3)
    np.add(x, 1, dtype="f8")
    np.add(x, x, dtype="i2")
    np.multiply(x, x, dtype="i2", casting="unsafe")
    np.add(x, np.float64(1), casting="no")
    np.subtract.outer(x[0], x[1])
    x + [1, 2, 3, 4]
    x * np.arange(4, dtype="i1")
    np.where(x > 0, x, 0), np.where(x, 1, 2.5), np.where(True, x, 0.1)
    np.where(x > 0, x, 300), np.where(x > 0, -1, x)
    np.where(x[0, 0] > 0, x[0, 1], 1)
    np.where(x > 0, x)
    np.clip(x, 1, 3), x.clip(-1000, 1000), x.clip(max=2), np.clip(x, None, 2.5), np.clip(x, min=x[0])
    np.clip(x, 3, 1), np.clip(2, x, 5)
    x.clip()
    (y := x + x), np.negative(y, out=y), np.add(y, x[0], y), np.clip(y, 1, 3, out=y)
    np.add(x[0], 1, out=np.zeros_like(x.T, "f8").T), np.less(x, 1, out=x.astype("f2", order="F"))
    np.divide(x, 3, out=x.astype("i4"))
    np.multiply(x, 1.5, out=x.astype("i4"), casting="unsafe")
    np.add(x, x, out=x[0].copy())
    np.add(x[0, 0], 1, out=x[0, 0, ...].copy())
    np.add(x[0, 0], 1, out=x[0, 0])
    np.clip(x * 0, -(x[::-1] * 0), x * 0 + 1), np.clip(x * 0, 0, 1)
    x.astype("f2"), x.astype(bool), x.astype(bfloat16), np.astype(x, "i8"), x.astype(float)
    x.astype(x.dtype), x.astype(x.dtype, copy=False), x.astype(x.dtype, order="F", copy=False)
    x.astype("i4", casting="safe")
    x.copy(), np.copy(x), x.copy("F"), np.copy(x[0, 0]), x[0, 0].copy()
    x.round(), np.round(x[0, 0]), np.fix(x)
    np.round(x, 1), np.around(x * 7, -1), x.round(3), x[0, 0].round(1)
    x.real, x.imag, np.real(x), np.imag(x[0, 0]), x.conj()
    np.isclose(x, x[0]), np.isclose(x, 3, atol=2), np.isclose(x / 0, x / 0, equal_nan=True)
    np.nan_to_num(x), np.nan_to_num(x // 1 / (x // 3 * 0), nan=1, posinf=2)
    np.isposinf(x / 0), np.isneginf(x / 0)
    np.zeros_like(x), np.ones_like(x, "i1"), np.full_like(x, -2.5), np.full_like(x, x[0], shape=(2, 4))
    np.diff(x), np.diff(x, 2, 0), np.diff(x, 0)
    x[0, 0] + 1, x[0, 0, ...] + 1, x[0, 0] * x[1, 1]
    x + x[:2]
    x.shape, x.ndim, x.size, x.dtype, x.itemsize, x.nbytes, len(x), np.shape(x), np.ndim(x), np.size(x, 1)
    np.result_type(x, 1.0), np.iscomplexobj(x), np.can_cast(x.dtype, "f4"), x.device
    isinstance(x, np.ndarray), isinstance(x[0, 0], np.ndarray), np.isscalar(x[0, 0]), np.isscalar(x)
""")


@pytest.mark.parametrize("fn", FORMULAS)
def test_formulas_in_every_dtype(fn):
    for dtype in DTYPES:
        agree(fn, sample((3, 4), dtype))


@pytest.mark.parametrize("fn", FORMULAS)
def test_formulas_compiled(fn):
    for dtype in ("f4", "i1"):
        agree(fn, sample((3, 4), dtype), how=compiled)


@pytest.mark.parametrize("decimals", [-400, -30, -2, 1, 5, 23, 40, 300, 400])
def test_round_has_numpys_bits(decimals):
    x = sample(50, "f8") * 10.0 ** np.clip(-decimals + 2, -300, 300)
    with np.errstate(over="ignore"):
        single = x.astype("f4")
    assert agree(lambda x, y: (x.round(decimals), y.round(decimals)), x, single)


@pytest.mark.parametrize("exponent", [2, 2.0, 0.5, -1, -1.0, 1, 0, 3, 4, -2, 2.5, -0.5, np.float32(0.5)])
def test_powers_of_special_values(exponent):
    def powers(x):
        return x**exponent, np.power(x, exponent), x[0] ** exponent, x[0, ...] ** exponent, exponent**x

    for dtype in FLOATS:
        assert agree(powers, np.array(SPECIAL, dtype), ulps=0 if exponent in (2, 0.5, -1, 1, 0) else 3)
    assert agree(powers, np.array(SPECIAL, "f4"), how=compiled, ulps=3)
    for dtype in ("?", "i1", "u1", "i8"):
        agree(lambda x: x**exponent, sample(5, dtype), ulps=3)
        agree(lambda x: x**exponent, sample(0, dtype))


@both
def test_a_0d_exponent_of_one_half_takes_the_root(how):
    assert agree(lambda x, e: x**e, np.array(SPECIAL)[[0, 3, 4, 9]], np.array(0.5), how=how)


@pytest.mark.parametrize("exponent", [3, 4, -2])
def test_multiplied_powers_stay_within_2_ulp(exponent):
    x = np.arange(0x3F800000, 0x40000000, 7, "u4").view("f4")
    assert not any(node.op == Map("power") for node in trace(lambda x: x**exponent, x).graph.nodes)
    (got,) = evaluated(lambda x: x**exponent)(x)
    exact = x.astype("f8") ** exponent
    assert (abs(got - exact) / np.spacing(exact.astype("f4"))).max() < 2


@both
def test_a_negative_integer_exponent_in_an_array_raises_at_the_call(how):
    def fn(x, e):
        return x**e

    power, x = how(fn), np.array([2, 3])
    np.testing.assert_array_equal(np.ravel(power(x, np.array([3, 0]))), [8, 1])
    with pytest.raises(ShapeError, match=r"(?s)negative integer powers.*return x\*\*e"):
        power(x, np.array([3, -1]))


def test_results_have_numpys_memory_order():
    for x in layouts():
        assert agree(lambda x: (-x, x.astype("f8"), x.copy(), np.copy(x), x.copy("A"), np.zeros_like(x)), x)
        assert agree(lambda x: (x.round(1), x + x[0], x * x[:, :1], np.add(x, 1, order="A"), x.imag), x)
        for y in layouts():
            assert agree(lambda x, y: (x + y, np.where(x > 0, y, x[0]), x[:, :1] * y[0]), x, y)


@both
def test_augmented_assignment_to_a_temporary(how):
    def fn(x):
        y = alias = x.T + 1
        y += np.ones((4, 3), "f8")
        y **= 2
        y -= y.min(0)
        z = (x * 2).reshape(-1)
        z /= 3
        before = total = y.max()
        total += 1
        return alias, y, z, before, total

    assert agree(fn, sample((3, 4)), how=how)


@pytest.mark.parametrize("other", [0.5, np.ones((2, 3), "i4"), 2**40])
def test_augmented_assignment_keeps_shape_and_dtype(other):
    assert not agree(lambda x: operator.iadd(x + 1, other), sample(3, "i4"))


def test_a_constant_is_read_when_it_is_used():
    def fn(x):
        weights = np.arange(3, dtype="f4")
        first = x + weights
        weights[1] = 5
        return first, x + weights, x * weights

    assert agree(fn, sample(3))
    assert len(trace(fn, sample(3)).graph.inputs) == 3
