"""What a traced function learns by asking about its values, and the settings that it changes for a while."""

import abc
import collections.abc
import contextlib
import logging
import numbers
import typing
import warnings

import numpy as np
import pytest
import scipy.special
from fusing import X, assert_same, falls_back, follows, strict, traces  # noqa: F401
from ml_dtypes import bfloat16

import plait

KINDS = (
    *(getattr(collections.abc, name) for name in ("Iterable", "Sized", "Hashable", "Container", "Callable")),
    *(numbers.Real, typing.SupportsIndex, typing.SupportsFloat, typing.Sized, np.ndarray | np.floating),
)
NAMES = ("__len__", "__iter__", "__getitem__", "__array__", "__array_interface__", "flags", "shape", "layout")


def test_traced_values_answer_as_real_ones():
    def function(x, s, t):
        values = (x, x.sum(), x.argmax(), s, t, s * 2)
        return [
            (type(v), [isinstance(v, kind) for kind in KINDS], [hasattr(v, name) for name in NAMES])
            for v in values
        ], getattr(x, "layout", None)

    assert_same(strict(function)(X, 0.5, np.float32(2)), function(X, 0.5, np.float32(2)))


def test_metaclasses():
    class Plain:
        pass

    class Abstract(abc.ABC):  # noqa: B024
        pass

    follows(lambda x: (type(Plain) is type, type(Abstract) is type, type(Abstract) is abc.ABCMeta, x + 1))


@pytest.mark.parametrize("abstract", [collections.abc.Sequence, None])
@pytest.mark.parametrize(
    "ask",
    [
        lambda value, cls: isinstance(value, cls),
        lambda value, cls: isinstance(type(value)(), (int, cls | None)),
        lambda value, cls: issubclass(type(value), cls),
    ],
)
def test_a_class_is_registered_between_calls(ask, abstract):
    class Thing:
        pass

    thing, abstract = Thing(), abstract or abc.ABCMeta("Abstract", (), {})
    follows(lambda x: x * ask(thing, abstract), lambda: abstract.register(Thing))


def test_ndarray_is_registered_between_calls():
    abstract = abc.ABCMeta("Abstract", (), {})

    def function(x):
        match x:
            case abstract():
                return x + 1
        return x - 1

    follows(function, lambda: abstract.register(np.ndarray))


def test_protocols_with_attributes():
    @typing.runtime_checkable
    class Shaped(typing.Protocol):
        shape: tuple

    class Thing:
        pass

    thing = Thing()
    follows(
        lambda x: (x + 1, [isinstance(value, Shaped) for value in (x, 0.5, thing, Thing())]),
        lambda: setattr(thing, "shape", ()),
    )


@pytest.mark.parametrize("use", [bfloat16, lambda s: bfloat16(1 - s), lambda s: len(float.hex(s))])
def test_native_code_that_takes_only_a_real_float(use, traces):  # noqa: F811
    function = strict(lambda x, s: x * use(s))
    for s in (0.1, 3.14, 0.1):
        assert_same(function(X.astype(bfloat16), s), X.astype(bfloat16) * use(s))
    before = len(traces)
    function(X.astype(bfloat16), 3.14)
    assert len(traces) == before


@pytest.mark.parametrize("mode", ["warn", "raise"])
def test_tracing_raises_no_floating_point_warning(mode):
    function = strict(lambda x: (x + np.log(np.arange(3)), x.astype("f2").max(initial=-1e9)))
    with warnings.catch_warnings(action="error"), np.errstate(all=mode):
        logs, top = function(X)
    assert (logs[0, 0], top) == (-np.inf, 6)


def complain(kind, flag):
    raise FloatingPointError(kind)


@contextlib.contextmanager
def filtered(category):
    with warnings.catch_warnings():
        warnings.simplefilter("error", category)
        yield


@pytest.mark.parametrize(
    "setting",
    [
        lambda: np.errstate(invalid="raise"),
        lambda: np.errstate(invalid="call", call=complain),
        lambda: warnings.catch_warnings(action="error"),
        lambda: filtered(RuntimeWarning),
    ],
)
@pytest.mark.parametrize("value", [X, 2.0], ids=["array", "number"])
def test_a_function_that_asks_for_floating_point_errors_gets_them(setting, value):
    def function(x):
        try:
            with setting():
                return np.log(-x)
        except (FloatingPointError, RuntimeWarning):
            return x

    assert falls_back(function, value, match="floating-point")[-1] is value


def test_errors_of_other_warnings_do_not_hinder_fusing():
    def function(x):
        with filtered(DeprecationWarning):
            return x + 1

    follows(function)


def test_settings_that_are_put_back():
    class Mine(Warning):
        pass

    def function(x):
        old = np.seterr(all="ignore")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", RuntimeWarning)
            warnings.filterwarnings("ignore", "empty", category=Mine)
            y = x / 0 + np.zeros(0).mean()
        np.seterr(**old)
        return y

    with warnings.catch_warnings(action="error"):
        before = np.geterr(), list(warnings.filters)
        follows(function)
        assert (np.geterr(), warnings.filters) == before


def test_the_error_state_is_read_at_each_call():
    with np.errstate(divide="warn"):
        follows(lambda x: x * len(np.geterr()["divide"]), lambda: np.seterr(divide="ignore"))


@pytest.mark.parametrize(
    ("change", "read", "match"),
    [
        (lambda: np.seterr(over="print"), np.geterr, "error state"),
        (lambda: np.set_printoptions(precision=2), np.get_printoptions, "set_printoptions"),
        (lambda: warnings.filterwarnings("ignore", "abc"), lambda: warnings.filters[0], "warning filters"),
    ],
)
def test_a_setting_that_stays_changed_is_changed_at_each_call(change, read, match):
    def function(x):
        change()
        return x + 1

    before, fused = read(), plait.fuse(function)
    with pytest.raises(plait.TraceError, match=match):
        strict(function)(X)
    assert read() == before
    for _ in range(2):
        with np.errstate(), np.printoptions(), warnings.catch_warnings(action="ignore"):
            before = read()
            fused(X)
            assert read() != before


def test_warnings_cannot_be_recorded():
    def function(x):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            return x / 0, len(caught)

    assert [count for _, count in falls_back(function, X, match="no warnings to record")] == [1, 1, 1]


@pytest.mark.parametrize(
    ("function", "match"),
    [
        (lambda x: scipy.special.lmbda(1, x[0, 0]), r"in scipy's `lmbda`.*\n  test_substitutes.py:.*lmbda"),
        (lambda x: logging.getLogger("a").error("b"), r"in logging's `getLogger`.*\n  test_substitutes.py"),
    ],
)
def test_a_refusal_within_a_library_names_the_users_call(function, match):
    with pytest.raises(plait.TraceError, match=match):
        strict(function)(X)


def test_refusals_name_what_the_user_wrote():
    torch = pytest.importorskip("torch")
    weights = torch.ones(3)
    with pytest.raises(plait.TraceError, match="Tensor is not a NumPy array"):
        strict(lambda x: x * weights)(X)
    with pytest.raises(plait.TraceError, match=r"`torch\.exp` takes tensors"):
        strict(lambda x: torch.exp(x))(weights)


def test_functions_with_one_code_keep_their_own_names(traces):  # noqa: F811
    def metric(name, k):
        def scaled(x):
            return x * k

        scaled.__name__ = name
        return scaled

    named, unnamed = strict(lambda x, f: {f.__name__: f(x)}), strict(lambda x, f: f(x))
    for name, k in (("a", 1.0), ("b", 2.0), ("c", 3.0), ("d", 3.0)):
        assert_same(named(X, metric(name, k)), {name: X * k})
    traces.clear()
    for name in "abc":
        assert_same(unnamed(X, metric(name, 2.0)), X * 2)
    assert len(traces) == 1


@pytest.mark.parametrize("label", ["__name__", "__qualname__", "__module__", "__doc__"])
def test_the_labels_of_functions_and_classes_are_followed(label):
    for thing in (lambda: None, type("Thing", (), {})):
        function = eval(f"lambda x: x * len(thing.{label} or '')", {"thing": thing})
        follows(function, lambda thing=thing: setattr(thing, label, "a" * 99))


def test_annotations_and_new_defaults_are_followed():
    def helper(x: "metres", *, y: "feet"):  # noqa: F821
        pass

    follows(lambda x: x * len(helper.__annotations__["x"]), lambda: helper.__annotations__.update(x="m"))
    follows(lambda x: x * bool(helper.__defaults__), lambda: setattr(helper, "__defaults__", (1,)))
    follows(
        lambda x: x * bool(getattr(helper, "__kwdefaults__", None)),
        lambda: setattr(helper, "__kwdefaults__", {"y": 1}),
    )


def test_renaming_a_function_is_a_store():
    def helper():
        pass

    def rename(x):
        helper.__name__ += "+"
        return x

    falls_back(rename, X, match="stores into the function")
    assert helper.__name__ == "helper+++"
