"""Print the worst error of each elementary function, in ULP, as a Markdown table.

    python benchmarks/accuracy.py [--samples N] [--stride N] [function ...]

Results are screened against NumPy in the next wider type, and the worst are measured again with mpmath.
The exit status is 1 if any error is over 2 ULP. tests/test_elementary.py uses the same inputs, fewer of them.
"""

from __future__ import annotations

import argparse
import math
import sys

import numpy as np
import scipy.special
from mpmath import mp, mpf

import plait

BOUND = 2.0
BATCH = 1 << 18
TRUTH = {
    "exp": mp.exp,
    "exp2": lambda x: mp.power(2, x),
    "expm1": mp.expm1,
    "log": mp.log,
    "log2": lambda x: mp.log(x, 2),
    "log10": mp.log10,
    "log1p": mp.log1p,
    "power": mp.power,
    "cbrt": lambda x: mp.sign(x) * mp.cbrt(abs(x)),
    "hypot": mp.hypot,
    "sin": mp.sin,
    "cos": mp.cos,
    "tan": mp.tan,
    "arcsin": mp.asin,
    "arccos": mp.acos,
    "arctan": mp.atan,
    "arctan2": mp.atan2,
    "sinh": mp.sinh,
    "cosh": mp.cosh,
    "tanh": mp.tanh,
    "arcsinh": mp.asinh,
    "arccosh": mp.acosh,
    "arctanh": mp.atanh,
    "logaddexp": lambda x, y: max(x, y) + mp.log1p(_bounded_exp(-abs(x - y))),
    "logaddexp2": lambda x, y: max(x, y) + mp.log1p(_bounded_exp(-abs(x - y) * mp.ln2)) / mp.ln2,
    "erf": mp.erf,
    "erfc": lambda x: mp.erfc(min(max(x, -40), 40)),
    "ndtr": lambda x: mp.ncdf(min(max(x, -50), 50)),
    "expit": lambda x: 1 / (1 + _bounded_exp(-x)),
    "log_expit": lambda x: min(x, 0) - mp.log1p(_bounded_exp(-abs(x))),
    "logit": lambda p: mp.log(p / (1 - p)),
    "exp10": lambda x: _bounded_exp(x * mp.ln10),
    "xlogy": lambda x, y: x * mp.log(y),
    "xlog1py": lambda x, y: x * mp.log1p(y),
    "entr": lambda x: -x * mp.log(x),
    "rel_entr": lambda x, y: x * mp.log(x / y),
    "sindg": lambda x: mp.sinpi(x / 180),
    "cosdg": lambda x: mp.cospi(x / 180),
}


def _bounded_exp(x):
    """mpmath would work out every digit of a huge exponent."""
    return mp.exp(min(max(x, -2000), 2000))


def ufunc(name):
    return getattr(np, name, None) or getattr(scipy.special, name)


def any_floats(dtype, count, rng):
    """Uniform bits: every octave alike, with denormals and NaNs."""
    return np.frombuffer(rng.bytes(count * np.dtype(dtype).itemsize), dtype)


def signs(count, rng):
    return rng.choice([-1.0, 1.0], count)


def near_quarter_turns(dtype):
    """For every exponent, the floats that continued fractions put closest to a multiple of pi/2."""
    info, found = np.finfo(dtype), []
    digits = info.nmant + 1
    with mp.workprec(info.maxexp + 4 * digits):
        for shift in range(-info.nmant, info.maxexp - info.nmant):
            top = int(mp.ldexp(2 / mp.pi, shift + 3 * digits)) % (1 << 3 * digits)
            bottom, whole, before = 1 << 3 * digits, 1, 0
            while top and (following := bottom // top * whole + before) < 1 << digits:
                top, bottom, whole, before = bottom % top, top, following, whole
            found += [math.ldexp(whole, shift), math.ldexp(before, shift)]
    return np.array(found, dtype)


def edges(dtype):
    """Where a formula changes course, or a result overflows or underflows, with the floats on each side."""
    info, ln2 = np.finfo(dtype), math.log(2)
    octaves = np.array([info.maxexp + 1, info.maxexp, -info.minexp, *(info.nmant - info.minexp + np.r_[0:2])])
    points = [
        *[info.smallest_subnormal, info.smallest_normal, info.max, 1 / info.smallest_normal],
        *[*octaves, *octaves * ln2, *np.r_[1:140] * (ln2 / 2), *np.r_[1:9] * (math.pi / 4)],
        *[*2.0 ** np.r_[-64:65], *2.0 ** np.r_[-2.5:3], *2.0 ** np.r_[-2.5:3] - 1, 1.5, 3, 6],
    ]
    centres = np.abs(np.array(points, dtype)).view(f"i{info.bits // 8}")
    around = (centres[:, None] + np.arange(-2, 3, dtype=centres.dtype)).view(dtype).ravel()
    return np.concatenate([around, -around])


def hard_inputs(name, dtype):
    if ufunc(name).nin == 2:
        return [side.ravel() for side in np.meshgrid(edges(dtype)[::53], edges(dtype)[::47])]
    if name in ("sin", "cos", "tan"):
        return [np.concatenate([edges(dtype), near_quarter_turns(dtype)])]
    return [edges(dtype)]


@np.errstate(all="ignore")
def random_inputs(name, dtype, count, rng):
    """A mix of the whole range and of the places where errors are largest."""
    info, part = np.finfo(dtype), count // 8
    lowest = info.minexp - info.nmant
    first = np.concatenate(
        [
            any_floats(dtype, part, rng),
            rng.uniform(-1, 1, part),
            rng.uniform(0, 2, part),
            rng.uniform(-8, 8, part),
            rng.uniform(lowest - 2, info.maxexp + 2, part),
            signs(part, rng) * 2 ** rng.uniform(-info.nmant - 8, info.nmant + 8, part),
            signs(part, rng) * (1 + signs(part, rng) * 2 ** rng.uniform(-info.nmant, 0, part)),
            signs(part, rng) * 2 ** rng.uniform(lowest, info.maxexp, part),
        ]
    ).astype(dtype)
    if ufunc(name).nin == 1:
        return [first]
    count = len(first)
    if name == "power":  # exponents that spread the result over the whole range, and whole ones
        second = rng.uniform(lowest - 2, info.maxexp + 2, count) / np.log2(np.abs(first))
        second = np.where(rng.random(count) < 0.2, rng.uniform(-8, 8, count), second)
        second = np.where(first < 0, np.rint(second), second)
    elif name in ("xlogy", "xlog1py"):
        first, second = rng.permutation(first), first
    elif name.startswith("logaddexp"):  # gaps of every size that counts
        second = first + signs(count, rng) * 2 ** rng.uniform(-8, 10, count)
    else:  # operands of like size
        second = first * signs(count, rng) * 2 ** rng.normal(0, 3, count)
    return [first, np.where(rng.random(count) < 0.1, any_floats(dtype, count, rng), second).astype(dtype)]


def _long_erf(x):
    """SciPy has no long double erf. This series has no terms that cancel."""
    x = np.clip(x, -6.5, 6.5)
    total = np.ones_like(x)
    for odd in range(261, 1, -2):
        total = 1 + total * (2 * x * x) / odd
    return total * x * np.exp(-x * x) / np.sqrt(np.arctan(np.longdouble(1)))


def _long_erfc(x):
    """Laplace's continued fraction, where 1 - erf(x) would cancel. The square is split, to keep it exact."""
    a = np.minimum(np.abs(x), 50)
    fraction = a
    for k in range(300, 0, -1):
        fraction = a + k / 2 / fraction
    head = np.rint(a * 1024) / 1024
    gaussian = np.exp(-head * head) * np.exp((head - a) * (head + a))
    return _by_sign(x, np.where(a < 1, 1 - _long_erf(a), gaussian / fraction / np.sqrt(_long_pi())))


def _by_sign(x, tail):
    return np.where(x < 0, 2 - tail, tail)


def _long_pi():
    return 4 * np.arctan(np.longdouble(1))


def _long_ndtr(x):
    """The quotient by sqrt(2) rounds, so the Gaussian factor is worked out again from x."""
    a = np.minimum(np.abs(x), 60)
    z = a / np.sqrt(np.longdouble(2))
    (p, q), (r, s) = (((head := np.rint(v * 1024) / 1024) ** 2, (v - head) * (v + head)) for v in (z, a))
    return _by_sign(-x, _long_erfc(z) * np.exp((p - r / 2) + (q - s / 2))) / 2


def _long_sine(x, quarter_turns):
    turns = np.rint(x / 90)
    angle, quadrant = (x - 90 * turns) * (_long_pi() / 180), (turns + quarter_turns) % 4
    value = np.where(quadrant % 2 == 1, np.cos(angle), np.sin(angle)) * np.where(quadrant >= 2, -1, 1)
    return np.where(np.abs(x) > 1e14, 0, value)  # as SciPy has it


def _long_rel_entr(x, y):
    usual = x * np.where(np.abs(x - y) < y / 2, np.log1p((x - y) / y), np.log(x / y))
    return np.where((x > 0) & (y > 0), usual, scipy.special.rel_entr(x.astype("f8"), y.astype("f8")))


# What SciPy lacks in long double.
LONG = {
    "erf": _long_erf,
    "erfc": _long_erfc,
    "ndtr": _long_ndtr,
    "exp10": lambda x: 10**x,
    "xlogy": lambda x, y: np.where((x == 0) & (y == y), 0, x * np.log(y)),
    "xlog1py": lambda x, y: np.where((x == 0) & (y == y), 0, x * np.log1p(y)),
    "entr": lambda x: np.where(x == 0, 0, np.where(x < 0, -np.inf, -x * np.log(x))),
    "rel_entr": _long_rel_entr,
    "sindg": lambda x: _long_sine(x, 0),
    "cosdg": lambda x: _long_sine(x, 1),
}


def _measured_against(name, arguments, truth):
    """The number whose ULP is the unit. A sum of exponentials adds a term to its larger operand, which may
    cancel it, so there the term counts if it is larger than the result."""
    if not name.startswith("logaddexp"):
        return abs(truth)
    return (
        np.fmax(abs(truth), truth - np.maximum(*arguments))
        if np.ndim(truth)
        else max(abs(truth), truth - max(arguments))
    )


@np.errstate(all="ignore")
def screened_errors(name, inputs, results):
    """Errors against a wider type. A NaN or an infinity that should not be there is an infinite error."""
    info = np.finfo(results.dtype)
    wider = np.float64 if results.dtype == np.float32 else np.longdouble
    reference = LONG[name] if name in LONG and wider is np.longdouble else ufunc(name)
    truth = reference(*[x.astype(wider) for x in inputs])
    exponent = np.frexp(np.maximum(_measured_against(name, inputs, truth), info.smallest_normal))[1]
    errors = np.ldexp(np.abs(results - truth), info.nmant + 1 - exponent)
    agreed = (np.isinf(results) & (results == truth.astype(results.dtype))) | (
        np.isnan(results) & np.isnan(truth)
    )
    return np.where(agreed, 0, np.where(np.isnan(errors), np.inf, errors))


def true_error(name, arguments, result):
    """The distance of a finite result from the true value, in units in the last place of the true value."""
    info = np.finfo(result.dtype)
    with mp.workprec(160):
        truth = TRUTH[name](*[mpf(float(x)) for x in arguments])
        exponent = mp.frexp(max(_measured_against(name, arguments, truth), mpf(float(info.smallest_normal))))[
            1
        ]
        return float(mp.ldexp(abs(float(result) - truth), info.nmant + 1 - exponent))


def worst_error(name, inputs, results, confirm=8):
    """The largest error and its arguments. mpmath measures the `confirm` results that screened worst."""
    screened = screened_errors(name, inputs, results)
    found = []
    for i in np.argpartition(screened, -confirm)[-confirm:]:
        arguments = tuple(float(x[i]) for x in inputs)
        # mpmath has no NaN, infinity or signed zero to speak of.
        ordinary = all(math.isfinite(x) and x != 0 for x in arguments) and 0 < screened[i] < np.inf
        found.append((true_error(name, arguments, results[i]) if ordinary else float(screened[i]), arguments))
    return max(found)


def batches(name, dtype, samples, stride):
    yield hard_inputs(name, dtype)
    rng = np.random.default_rng(0)
    for _ in range(0, samples, BATCH):
        yield random_inputs(name, dtype, BATCH, rng)
    if dtype == np.float32 and ufunc(name).nin == 1:
        for start in range(0, 1 << 32, BATCH * stride):
            yield [np.arange(start, min(start + BATCH * stride, 1 << 32), stride, np.uint32).view(dtype)]


def measure(name, dtype, samples, stride):
    fused = plait.fuse(ufunc(name), strict=True)
    return max(worst_error(name, inputs, fused(*inputs)) for inputs in batches(name, dtype, samples, stride))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="function", default=list(TRUTH))
    parser.add_argument(
        "--samples", type=int, default=1 << 22, help="random inputs per function and precision"
    )
    parser.add_argument("--stride", type=int, default=127, help="try every Nth float32; 1 tries them all")
    options = parser.parse_args()
    if unknown := set(options.names) - set(TRUTH):
        parser.error(f"no such function: {', '.join(sorted(unknown))}")
    if options.stride < 1:
        parser.error("the stride must be at least 1")
    if np.finfo(np.longdouble).nmant <= 52:
        print("long double is float64 here, so the float64 column may miss the worst cases", file=sys.stderr)

    print("| Function | float32 | at | float64 | at |\n|---|---:|---|---:|---|")
    worst = 0.0
    for name in options.names:
        cells = [f"`{name}`"]
        for dtype in (np.float32, np.float64):
            error, arguments = measure(name, dtype, options.samples, options.stride)
            cells += [f"{math.ceil(error * 100) / 100:.2f}" if error < 1e9 else "wrong"]
            cells += [", ".join(str(dtype(x)) for x in arguments)]
            worst = max(worst, error)
        print(f"| {' | '.join(cells)} |", flush=True)
    return int(worst > BOUND)


if __name__ == "__main__":
    sys.exit(main())
