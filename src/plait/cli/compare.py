"""Whether two calls had the same outcome, within what Plait may round differently."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from plait.base.dtypes import BF16, F16, F32, F64, FLOATS

_TOLERANCE = {"float16": 4e-3, "bfloat16": 3e-2, "float32": 1e-5, "float64": 1e-10}  # of the largest value
_LEEWAY = 4  # times NumPy's own error


class Verdict(NamedTuple):
    problem: str | None
    error: float = 0.0


def widened(value: Any) -> Any:
    return value.astype(F64) if _is_numpy(value) and value.dtype in (F16, BF16, F32) else value


def compare(found: Mapping[str, Any], expected: Mapping[str, Any], exact: Callable[[], Any]) -> Verdict:
    """`exact` gives the outcome in float64, or None. It is asked only if the two disagree.

    NumPy adds up a column one term at a time, and a result that is nearer the truth than that is not wrong.
    """
    ours, theirs = dict(_named(found)), dict(_named(expected))
    if ours.keys() != theirs.keys():
        return Verdict(f"only one of the two has {sorted(ours.keys() ^ theirs.keys())[0]}")
    worst = 0.0
    for name, wanted in theirs.items():
        got = ours[name]
        if _kind(got) != _kind(wanted):
            return Verdict(f"{name} is {_kind(got)}, but NumPy's is {_kind(wanted)}")
        if not (_is_numpy(wanted) or isinstance(wanted, int | float | complex | str | bytes)):
            continue
        got, wanted = np.asarray(got), np.asarray(wanted)
        if wanted.dtype not in FLOATS and wanted.dtype.kind not in "fc":
            if count := np.count_nonzero(got != wanted):
                return Verdict(f"{name} differs in {count:,} of {wanted.size:,} elements")
            continue
        tolerance = _TOLERANCE.get(wanted.real.dtype.name, _TOLERANCE["float64"])
        if (error := _error(got, wanted)) > tolerance:
            truth = dict(_named(exact() or {})).get(name)
            if truth is not None and np.shape(truth) == wanted.shape:
                truth = np.asarray(truth).astype(wanted.dtype)
                numpys = _error(wanted, truth)
                allowed = max(tolerance, _LEEWAY * numpys if np.isfinite(numpys) else 0)
                if (nearer := _error(got, truth)) <= allowed:
                    worst = max(worst, nearer)
                    continue
            how = f"by {error:.1e} of the largest value" if np.isfinite(error) else "in a NaN or an infinity"
            return Verdict(f"{name} differs {how}")
        worst = max(worst, error)
    return Verdict(None, worst)


def _error(got: Any, wanted: Any) -> float:
    got, wanted = widened(got), widened(wanted)
    finite = np.isfinite(wanted)
    if (
        not np.array_equal(got[~finite], wanted[~finite], equal_nan=True)
        or not np.isfinite(got[finite]).all()
    ):
        return np.inf
    difference = np.abs(got[finite] - wanted[finite]).max(initial=0)
    return float(difference / (np.abs(wanted[finite]).max(initial=0) or 1))


def _is_numpy(value: Any) -> bool:
    return isinstance(value, np.ndarray | np.generic)


def _kind(value: Any) -> str:
    return f"{value.dtype}{list(value.shape)}" if _is_numpy(value) else f"a {type(value).__name__}"


def _named(outcome: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in outcome.items():
        yield name, value
        if isinstance(value, dict | tuple | list):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            yield from _named({f"{name}[{key!r}]": item for key, item in items})
        elif dataclasses.is_dataclass(value):
            yield from _named({f"{name}.{f.name}": getattr(value, f.name) for f in dataclasses.fields(value)})
