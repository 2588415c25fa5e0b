#!/usr/bin/env python3
"""Fuse the formulas of published packages as they are, and compare them with NumPy.

    python benchmarks/compatibility.py [PART_OF_A_NAME ...] [--elements N] [--untimed] [--json FILE]

published.py says which functions these are, which are left out, and what they are given. Each runs on
plausible values, and then, without a new trace, on values among which are 0, -1, NaN and infinity. It is
wrong if anything differs from NumPy: the result's structure, types, shapes or dtypes, the arguments
afterwards, the place of a NaN or an infinity, or a value by more than TOLERANCE of its own size plus that
of a typical element. The largest such error is reported too. A function that falls back is compared and
timed like any other.

A time is the best of up to nine calls, in three turns with NumPy's. As in race.py, glibc is told to keep
freed memory, which spares NumPy the page faults of its temporaries; --default-malloc leaves it as it is.

The exit status is 1 if a function is wrong, or if Plait failed.
"""

from __future__ import annotations

import argparse
import copy
import json
import os
import statistics
import sys
import time
import warnings
from collections import Counter

import numpy as np
import published
from race import KEEP_MEMORY

import plait

TOLERANCE = 1e-9  # an arccos near 1, or a difference of near neighbours, magnifies a function's last bit
CLOSE = 1e-13
SECONDS = 0.1  # once a turn has taken this long, it makes no further call
LONG = 2  # seconds: such calls get one turn


def difference(got, want, errors, place="result"):
    """What tells the two apart, or None. `errors` gets the largest relative error of each array."""
    if type(got) is not type(want):
        return f"{place} is a {type(got).__name__}, not a {type(want).__name__}"
    if isinstance(want, dict):
        return difference(list(got.items()), list(want.items()), errors, place)
    if isinstance(want, tuple | list):
        if len(got) != len(want):
            return f"{place} has {len(got)} items, not {len(want)}"
        pairs = enumerate(zip(got, want, strict=True))
        return next(filter(None, (difference(a, b, errors, f"{place}[{i}]") for i, (a, b) in pairs)), None)
    if not isinstance(want, np.ndarray | np.generic):
        return None if got == want else f"{place} is {got!r}, not {want!r}"
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        return f"{place} is {got.dtype}{list(got.shape)}, not {want.dtype}{list(want.shape)}"
    close = got == want
    if want.dtype.kind == "f":
        sizes = np.abs(want[np.isfinite(want) & (want != 0)])
        error = np.abs(got - want) / (np.abs(want) + (np.median(sizes) if sizes.size else 0))
        error = np.where(close | (np.isnan(got) & np.isnan(want)), 0, np.nan_to_num(error, nan=np.inf))
        errors.append(float(error.max(initial=0)))
        close = error <= TOLERANCE
    if not np.all(close):
        at = np.argmin(close)
        return f"{place} differs in {np.sum(~close)} elements: {got.flat[at]} for {want.flat[at]}"
    return None


def compare(fused, function, given, errors):
    ours, theirs = copy.deepcopy(given), copy.deepcopy(given)
    got, want = fused(**ours), function(**theirs)
    return difference(got, want, errors) or difference(ours, theirs, errors, "arguments")


def best_times(functions, given, rounds):
    """Arrays that a function changes are put back before each call, off the clock."""
    working, best = copy.deepcopy(given), [np.inf] * len(functions)
    functions[-1](**working)
    arrays = [key for key, value in given.items() if isinstance(value, np.ndarray)]
    changed = [key for key in arrays if not np.array_equal(working[key], given[key])]
    for _ in range(rounds):
        for k, function in enumerate(functions):
            end = time.perf_counter() + SECONDS
            for _ in range(3):
                for key in changed:
                    working[key][...] = given[key]
                start = time.perf_counter()
                function(**working)
                best[k] = min(best[k], time.perf_counter() - start)
                if time.perf_counter() > end:
                    break
        if min(best) > LONG:
            break
    return best


def examine(name, function, elements, rounds):
    given, edges = (published.arguments(name, function, elements, kind) for kind in (False, True))
    fused, row = plait.fuse(function), {"name": name}
    start = time.perf_counter()
    try:
        summary = fused.explain(**given).partition("\n")[0]
        row |= {"status": "library" if "library call" in summary else "fused", "detail": summary}
    except plait.TraceError as error:
        row |= {"status": "fallback", "detail": f"{error.problem} ({error.line})"}
    row["compile"] = time.perf_counter() - start
    checked = fused if row["status"] == "fallback" else plait.fuse(function, strict=True)
    errors = [0.0]
    row["wrong"] = compare(checked, function, given, errors) or compare(checked, function, edges, errors)
    row["error"] = max(errors)
    if rounds:
        row["numpy"], row["plait"] = best_times((function, fused), given, rounds)
    return row


def show(row):
    timed = "numpy" in row
    times = f"{row['numpy'] * 1e3:8.2f} {row['plait'] * 1e3:8.2f} {speedup(row):6.2f}x" if timed else ""
    print(f"{row['name']:62} {row['status']:8} {times}  {row['detail']}", flush=True)
    if row["wrong"]:
        print(f"    WRONG: {row['wrong']}")


def speedup(row):
    return row["numpy"] / row["plait"]


def summarise(rows):
    print(
        f"\n{'':12} {'formulas':>8} {'compile':>12} {'no library':>12} {'wrong':>6} {'mean':>7} {'least':>7}"
    )
    packages = dict.fromkeys(row["name"].partition(".")[0] for row in rows)
    for package in (*packages, "all"):
        own = [row for row in rows if package in ("all", row["name"].partition(".")[0])]
        counts = Counter(row["status"] for row in own)
        shares = [
            f"{n:5} ({n / len(own):4.0%})" for n in (counts["fused"] + counts["library"], counts["fused"])
        ]
        ratios = [speedup(row) for row in own if "numpy" in row]
        speeds = f"{statistics.geometric_mean(ratios):6.2f}x {min(ratios):6.2f}x" if ratios else ""
        wrong = sum(bool(row["wrong"]) for row in own)
        print(f"{package:12} {len(own):8} {' '.join(shares)} {wrong:6} {speeds}")
    if errors := {row["name"]: row["error"] for row in rows if "error" in row}:
        worst, close = max(errors, key=errors.get), sum(error <= CLOSE for error in errors.values())
        print(f"\n{close} are within {CLOSE:g}. The largest error is {errors[worst]:.1g}, in {worst}.")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--elements", type=int, default=1_000_000)
    parser.add_argument("--untimed", action="store_true")
    parser.add_argument("--default-malloc", action="store_true")
    parser.add_argument("--json")
    options = parser.parse_args()
    if not options.default_malloc and not KEEP_MEMORY.items() <= os.environ.items():
        os.execve(sys.executable, [sys.executable, *sys.argv], os.environ | KEEP_MEMORY)

    warnings.simplefilter("ignore")
    reasons, left_out, rows = published.reasons(), {}, []
    print(f"{'':62} {'':8} {'' if options.untimed else 'NumPy ms Plait ms'}")
    for name, function in published.public_functions():
        if options.names and not any(part in name for part in options.names):
            continue
        if name in reasons:
            left_out.setdefault(reasons[name], []).append(name)
            continue
        try:
            rows.append(examine(name, function, options.elements, 0 if options.untimed else 3))
        except Exception as error:
            rows.append({"name": name, "status": "failed", "detail": "", "wrong": repr(error)})
        show(rows[-1])
    for reason, names in left_out.items():
        print(f"\nLeft out, because it {reason} ({len(names)}):\n  {' '.join(names)}")
    if not rows:
        parser.error("no formula has such a name")
    summarise(rows)
    if options.json:
        with open(options.json, "w") as file:
            json.dump(rows, file, indent=1)
    return int(any(row["wrong"] for row in rows))


if __name__ == "__main__":
    sys.exit(main())
