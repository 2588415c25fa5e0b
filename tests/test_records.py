"""Arrays of records, whose fields are fused as arrays of their own."""

import numpy as np
import pytest
from fusing import assert_same, falls_back, follows, strict


def table(align):
    kind = np.dtype([("flag", "?"), ("mass", "f8"), ("place", "f4", 3), ("name", "U3")], align=align)
    rows = np.zeros(4, kind)
    rows["flag"], rows["mass"], rows["place"] = [1, 0, 1, 1], [1, 2, 3, 4], np.arange(12).reshape(4, 3)
    return rows


@pytest.mark.parametrize("align", [True, False])
def test_captured_fields_never_go_stale(align):
    held = [table(align)]

    def moments(x):
        rows = held[0]
        total = (rows["mass"][:, None] * rows["place"])[rows["flag"]].sum(0) / len(rows)
        return x + total, rows.shape, rows.dtype.names, isinstance(rows, np.ndarray)

    follows(
        moments,
        lambda: held[0]["mass"].fill(7),
        lambda: held.insert(0, held[0][:2]),
        lambda: held.insert(0, held[0][["place", "mass", "flag"]].copy()),
    )


def test_fields_are_changed_and_returned_as_views():
    def step(rows):
        rows["mass"] += rows["place"][:, 0]
        rows["flag"] = rows["mass"] > 5
        return rows["mass"][1:], rows

    ours, theirs = table(True), table(True)
    view, same = strict(step)(ours)
    assert_same((view, same), step(theirs))
    assert same is ours
    assert np.shares_memory(view, ours)


@pytest.mark.parametrize(
    ("function", "problem"),
    [
        (lambda rows: rows[1:]["mass"] * 2, "as a whole"),
        (lambda rows: np.sort(rows, order="mass")["mass"], "as a whole"),
        (lambda rows: rows["name"] == "", "dtype <U3"),
    ],
)
def test_other_uses_fall_back(function, problem):
    rows = table(True)
    assert_same(falls_back(function, rows, match=problem)[-1], function(rows))


def test_a_missing_field_is_numpys_error():
    with pytest.raises(ValueError, match="no field of name charge"):
        strict(lambda rows: rows["charge"] * 2)(table(True))
