"""What Plait decorates travels as the plain function would, and its copies share their traces."""

import copy
import functools
import pickle
import sys
import types

import numpy as np
import pytest

import plait
from plait import compiler

cloudpickle = pytest.importorskip("cloudpickle")

SOURCE = """
import functools
import numpy as np
import plait
import plait.lang as pl
import settings_of_the_worker as settings

W, GAIN, BLOCK = np.arange(4.0), 2, 8

def helper(x):
    return x * W + settings.shift

@plait.fuse(strict=True)
def affine(x, scale=1):
    return helper(x) * GAIN * scale

@plait.fuse(strict=True)
def power(x, n=3):
    return x * power(x, n - 1) if n > 1 else x

def closure(factor):
    return plait.fuse(lambda x: x * factor, strict=True)

def logged(function):
    @functools.wraps(function)
    def wrapper(*args):
        return function(*args)
    return wrapper

@logged
@plait.fuse(strict=True)
def wrapped(x):
    return x + 1

class Layer:
    offset = 5

    def __init__(self, w):
        self.w = w
        self.bound = plait.fuse(self.plain, strict=True)

    def plain(self, x):
        return x - self.w

    @plait.fuse(strict=True)
    def forward(self, x):
        return x * self.w + Layer.offset

    @plait.fuse(strict=True)
    @classmethod
    def shifted(cls, x):
        return x + cls.offset

    @plait.fuse(strict=True)
    @staticmethod
    def negated(x):
        return -x

@plait.kernel("(n)->(n)", lambda n, block: pl.cdiv(n, block))
def scale(x, y, *, block=BLOCK):
    i = pl.program_id(0) * block
    pl.store(y, (i,), pl.load(x, (i,), (block,)) * GAIN + settings.shift)

tuned = plait.autotune([{"block": 4}, {"block": 8}])(scale)

@plait.fuse(strict=True)
def with_kernel(x):
    return scale(x + 1)

@plait.op(out=lambda x: x)
def both(x):
    return affine(scale(x))
"""
X = np.arange(4.0) + 1
CASES = {
    "affine": X * (X - 1) * 2,
    "affine.on('sim')": X * (X - 1) * 2,
    "power": X**3,
    "wrapped.__wrapped__": X + 1,
    "plait.fuse(helper, strict=True)": X * (X - 1),
    "plait.fuse(functools.partial(affine, scale=3), strict=True)": X * (X - 1) * 6,
    "Layer(W).forward": X * (X - 1) + 5,
    "Layer(W).forward.on('sim')": X * (X - 1) + 5,
    "Layer(W).bound": X * 0 + 1,
    "Layer.shifted": X + 5,
    "Layer(W).negated": -X,
    "scale": X * 2,
    "scale.on('sim')": X * 2,
    "tuned": X * 2,
    "with_kernel": X * 2 + 2,
    "both": X * (X - 1) * 4,
}


@pytest.fixture
def settings(monkeypatch):
    made = types.ModuleType("settings_of_the_worker")
    made.shift = 0
    monkeypatch.setitem(sys.modules, made.__name__, made)
    return made


@pytest.fixture
def script(monkeypatch, settings):
    """The definitions, in `__main__`."""
    made = types.ModuleType("__main__")
    monkeypatch.setitem(sys.modules, "__main__", made)
    exec(SOURCE, vars(made))
    return made


def traces(action):
    with plait.profile(quiet=True) as profile:
        action()
    return sum(event.kind == "trace" for event in profile.events)


def sent(value):
    return pickle.loads(cloudpickle.dumps(value))


@pytest.mark.parametrize("case", CASES)
def test_by_name(case, script):
    function = eval(case, vars(script))
    for protocol in (2, pickle.HIGHEST_PROTOCOL):
        data = pickle.dumps(function, protocol)
        assert np.array_equal(pickle.loads(data)(X), CASES[case])
    assert traces(lambda: pickle.loads(data)(X)) == 0
    assert pickle.dumps(function, protocol) == data


@pytest.mark.parametrize("case", [*CASES, "closure(3)"])
def test_by_value_in_a_process_that_lacks_the_definitions(case, script, monkeypatch):
    data, expected = cloudpickle.dumps(eval(case, vars(script))), CASES.get(case, X * 3)
    monkeypatch.setitem(sys.modules, "__main__", types.ModuleType("__main__"))
    vars(script).clear()
    assert np.array_equal(pickle.loads(data)(X), expected)
    results, compiles = [], compiler.counts["compiles"]
    assert traces(lambda: results.extend(pickle.loads(data)(X) for _ in range(3))) == 0
    assert np.array_equal(results, [expected] * 3) and compiler.counts["compiles"] == compiles
    assert np.array_equal(sent(pickle.loads(data))(X), expected)


def test_a_definition_comes_back_as_itself(script):
    for each in (script.affine, script.affine.on("sim"), script.scale, script.scale.on("sim"), script.both):
        assert pickle.loads(pickle.dumps(each)) is each is copy.deepcopy(each) is copy.copy(each)


def test_a_copy_keeps_its_name_and_settings(script):
    made = sent(script.affine.on("sim"))
    assert (made.__name__, made._strict, made._target) == ("affine", True, "sim")
    assert "kernel" in made.explain(X) and np.array_equal(made.on("eager")(X, scale=0), X * 0)
    assert sent(script.tuned)._tuner.configurations == ({"block": 4}, {"block": 8})
    with plait.Stream("cpu") as stream:
        assert np.array_equal(sent(script.affine)(stream.put(X)).result().numpy(), CASES["affine"])


@pytest.mark.parametrize("name", ["affine", "scale", "with_kernel"])
def test_copies_that_differ_never_get_each_others_results(name, script, settings):
    def check(made):
        assert np.array_equal(made(X), made.on("eager")(X))
        return made(X).tobytes()

    function = getattr(script, name)
    copies = [sent(function)]
    results = {check(copies[0])}
    script.GAIN, script.W = 7, X * 3
    copies.append(sent(function))
    results.add(check(copies[1]))
    settings.shift = 9
    results.add(check(sent(function)))
    copies.append(sent(function))
    check(copies[2])
    copies[2].__wrapped__.__globals__["GAIN"] = -1
    results |= {check(made) for made in copies}
    assert len(results) == 5


def test_copies_with_other_code_cells_or_arrays_have_their_own_results(script):
    assert [sent(script.closure(factor))(X)[0] for factor in (2.0, 3.0, 4, X * 5, 2.0)] == [2, 3, 4, 5, 2]
    assert sent(script.affine)(X)[1] == 4
    exec("def helper(x):\n    return x * W - 1", vars(script))
    assert sent(script.affine)(X)[1] == 2
    made, w = sent((script.affine, script.W))
    w[1] = 10  # It is still the very array that the function reads.
    assert made(X)[1] == 38
    layer = sent(script.Layer(X))
    layer.w = X * 3
    assert np.array_equal(layer.bound(X), -2 * X)


def test_a_copy_that_falls_back_has_its_own_state_and_warns_once():
    def counting():
        calls = []
        return plait.fuse(lambda x: calls.append(1) or x * len(calls))

    first, second = sent(counting()), sent(counting())
    with pytest.warns(plait.FallbackWarning, match="<lambda> runs as plain NumPy") as caught:
        assert [made(X)[0] for made in (first, first, second)] == [1, 2, 1]
    assert len(caught) == 1


def test_what_has_no_name_fails_under_pickle_as_a_function_does():
    with pytest.raises((pickle.PicklingError, AttributeError), match="lambda"):
        pickle.dumps(plait.fuse(lambda x: x))


def test_programs_say_why_they_do_not_pickle(script):
    with plait.Fusion() as fusion:
        fusion.output(fusion.input((4,), "float64") + 1)
    for program in (script.affine.compile(X), script.scale.compile(X), plait.Schedule(fusion).compile()):
        with pytest.raises(TypeError, match="cannot be pickled, since it is machine code"):
            cloudpickle.dumps(program)
        assert copy.deepcopy(program) is program


@pytest.mark.parametrize(
    "case", ["affine", "affine.on('sim')", "closure(3)", "Layer(W).forward", "tuned", "both"]
)
def test_dasks_token_is_the_same_before_and_after_a_call(case, script):
    tokenize = functools.partial(pytest.importorskip("dask.base").tokenize, ensure_deterministic=True)
    function = eval(case, vars(script))
    tokenize(function)  # The first round trip changes a class of __main__, fused or not.
    token = tokenize(function)
    function(X)
    assert tokenize(function) == token
    assert tokenize(eval(case, vars(script))) == token
    assert token not in (
        tokenize(script.closure(4)),
        tokenize(script.affine.on("eager")),
        tokenize(script.scale),
    )
    script.GAIN = script.W = 0
    assert (tokenize(function) != token) == (case not in ("closure(3)", "Layer(W).forward"))
