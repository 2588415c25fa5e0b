"""`plait.welford` is accurate on hard data under every kind of schedule."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import plait

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

NOISE = np.random.default_rng(0).standard_normal(20_011)


def with_values(places, values):
    data = NOISE.copy()
    data[places] = values
    return data


DATA = {
    "noise": NOISE,
    "large offset": NOISE + 1e6,
    "huge": NOISE * 1e15 + 1e18,
    "tiny": NOISE * 1e-15,
    "constant": np.full(1001, 0.1),
    "ramp": np.arange(20_011.0),
    "first is an outlier": with_values(0, 1e6),
    "every chain starts with an outlier": with_values(slice(None, None, 16), 300),
    "first is infinite": with_values(0, np.inf),
    "infinite": with_values(77, -np.inf),
    "both infinities": with_values([3, 900], [np.inf, -np.inf]),
    "nan": with_values(5, np.nan),
    "one": NOISE[:1],
    "empty": NOISE[:0],
}
SCHEDULES = {
    "serial": lambda stage: None,
    "rfactor": lambda stage: stage.split(0, 16).rfactor([1]),
    "vector": lambda stage: stage.split(0, 8).parallelize(1, "vector"),
    "vector rfactor": lambda stage: stage.split(0, 8).split(0, 16).parallelize(2, "vector").rfactor([1]),
    "blocks": lambda stage: stage.split(0, 100).parallelize(0, "block.x"),
    "blocks rfactor": lambda stage: stage.split(0, 7, inner=False).parallelize(0, "block.x").rfactor([1]),
}


def compiled(shape, dtype, axis, schedule=lambda stage: None, keepdims=False):
    with plait.Fusion() as f:
        results = plait.welford(f.input(shape, dtype), axis, keepdims)
        f.output(*results)
    s = plait.Schedule(f)
    schedule(s[results[0]])
    s.inline_most()
    return s.compile()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_hard_data(schedule, dtype):
    program, eps = compiled((None,), dtype, 0, SCHEDULES[schedule]), np.finfo(dtype).eps
    for name, data in DATA.items():
        data = data.astype(dtype)
        mean, m2, count = program(data)
        wide = data.astype(np.longdouble)
        centre = wide.sum() / len(wide)
        squares = np.square(wide - centre).sum()
        spread = float(np.nan_to_num(np.sqrt(squares / len(wide))))
        # A serial chain of n roundings drifts by about the root of n.
        assert_allclose(mean, float(centre), rtol=4 * eps, atol=128 * eps * spread, err_msg=name)
        assert_allclose(m2, float(squares), rtol=128 * eps, atol=len(data) * eps**2 / 100, err_msg=name)
        assert count == len(data)


@pytest.mark.parametrize("dtype", [bool, "int8", "uint32", "int64", "float16", ml_dtypes.bfloat16, "float32"])
@pytest.mark.parametrize(("axis", "keepdims"), [(None, False), (-1, True), ((0, 2), False), ((), False)])
def test_dtypes_and_shapes_are_those_outside_a_trace(dtype, axis, keepdims):
    data = (np.abs(NOISE[:210]) * 30).astype("int8").astype(dtype).reshape(5, 6, 7)
    got = compiled(data.shape, dtype, axis, keepdims=keepdims)(data)
    for ours, theirs in zip(got, plait.welford(data, axis, keepdims), strict=True):
        assert_allclose(ours, np.asarray(theirs), rtol=1e-6, strict=True)


def test_outside_a_trace():
    data = NOISE[:600].reshape(20, 30)
    mean, m2, count = plait.welford(data, 0)
    assert_allclose(mean, data.mean(0), rtol=1e-14)
    assert_allclose(m2 / count, data.var(0), rtol=1e-14)
    assert_array_equal(count, np.full(30, 20), strict=True)


def test_in_a_fused_function():
    data = (NOISE[:20_000].reshape(100, 200) + 1e4).astype(np.float32)
    for axis in (0, 1):
        got = plait.fuse(lambda x, axis: plait.welford(x, axis), strict=True)(data, axis)
        for ours, theirs in zip(got, plait.welford(data, axis), strict=True):
            assert_allclose(ours, theirs, rtol=1e-6, strict=True)


def test_chains_of_chains_do_not_compound_an_outlier():
    data = np.random.default_rng(0).standard_normal(20_011).astype(np.float32)
    data[0] = 1e6
    with plait.Fusion() as f:
        _, m2, _ = plait.welford(f.input(data.shape, "float32"), 0)
        f.output(m2)
    s = plait.Schedule(f)
    s[m2].split(0, 32).split(0, 32).rfactor([2])
    s[m2].rfactor([1])
    np.testing.assert_allclose(s.compile()(data), data.var(dtype=np.float64) * data.size, rtol=1e-5)
