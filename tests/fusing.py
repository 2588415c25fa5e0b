"""What the tests of calling and capture share."""

import warnings

import numpy as np
import pytest

import plait
import plait.entry

X = np.arange(1.0, 7.0).reshape(2, 3)


def strict(function):
    return plait.fuse(function, strict=True)


def assert_same(actual, expected):
    """The same structure, types, dtypes and values."""
    assert type(actual) is type(expected)
    if isinstance(expected, np.ndarray | np.generic):
        np.testing.assert_array_equal(actual, expected, strict=True)
    elif isinstance(expected, dict):
        assert_same(list(actual.items()), list(expected.items()))
    elif isinstance(expected, tuple | list):
        for a, b in zip(actual, expected, strict=True):
            assert_same(a, b)
    else:
        assert actual == expected


def follows(function, *changes, args=(X,)):
    """After each change, which must alter the plain result, the fused function gives the new one."""
    fused = strict(function)
    before = function(*args)
    assert_same(fused(*args), before)
    for change in changes:
        change()
        after = function(*args)
        assert repr(after) != repr(before)
        assert_same(fused(*args), after)
        before = after


def falls_back(function, *args, match, calls=3):
    """The results of some calls that together warn once. Under `strict`, nothing runs."""
    with pytest.raises(plait.TraceError, match=match):
        strict(function)(*args)
    fused = plait.fuse(function)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        results = [fused(*args) for _ in range(calls)]
    assert [warning.category for warning in caught] == [plait.FallbackWarning]
    return results


@pytest.fixture
def traces(monkeypatch):
    """A list that grows by one with each trace."""
    started = []
    tracer = plait.entry.Tracer
    monkeypatch.setattr(plait.entry, "Tracer", lambda: started.append(None) or tracer())
    return started
