"""Write src/plait/elementary/coefficients.py: every polynomial, split constant and table of that package.

    python tools/fit_coefficients.py

All arithmetic is mpmath's, so the file comes out the same on every machine. A polynomial is the weighted
minimax fit on a grid (Remez exchange). Its coefficients are then rounded one at a time from the lowest
up, and those not yet rounded absorb each rounding error by least squares.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import groupby, pairwise
from pathlib import Path

from mpmath import mp, mpf

OUTPUT = Path(__file__).parents[1] / "src/plait/elementary/coefficients.py"
WORKING_BITS = 320
GRID_POINTS = 400


@dataclass(frozen=True)
class Precision:
    name: str
    digits: int  # of the significand, with the leading one
    bias: int
    exponent_bits: int
    octaves_per_row: int  # of the table of 2/pi
    first_row: int  # as an exponent field divided by octaves_per_row


PRECISIONS = (Precision("FLOAT32", 24, 127, 8, 8, 17), Precision("FLOAT64", 53, 1023, 11, 32, 32))


@dataclass(frozen=True)
class Fit:
    """A polynomial P for `target`. `weight * (P - target)` is the relative error of the final result."""

    meaning: str
    terms: tuple[int, int]  # in float32 and in float64
    interval: tuple[mpf, mpf]
    target: Callable[[mpf], mpf]
    weight: Callable[[mpf], mpf]


def of_root(function: Callable[[mpf], mpf]) -> Callable[[mpf], mpf]:
    return lambda z: function(mp.sqrt(z))


def odd_fit(meaning: str, terms: tuple[int, int], end: mpf, function: Callable[[mpf], mpf]) -> Fit:
    """function(x) = x + x**3 P(x**2) up to x = end."""
    target = of_root(lambda x: (function(x) - x) / x**3)
    return Fit(meaning, terms, (mpf(0), end**2), target, of_root(lambda x: x**3 / function(x)))


def log_rows() -> list[tuple[mpf, mpf, mpf]]:
    """16 intervals of significands, evenly spaced in their bits from 47/64, each with a c near its inverse.

    c is so short that m c - 1 is exact.
    """
    ends = [mpf(47 + 2 * i) / 64 for i in range(9)] + [mpf(33 + 2 * i) / 32 for i in range(8)]
    rows = []
    for start, end in pairwise(ends):
        for steps in (64, 32, 16):
            c = 1 if start < 1 < end else mp.nint(2 * steps / (start + end)) / steps
            if max(1 - start * c, end * c - 1) * steps <= (1 if end < 1 else 2):
                break
        rows.append((start, end, c))
    return rows


def log_table(digits: int, short: int) -> list[mpf]:
    """The first part of log(c) has no lower bits than that of log(2), so that their sum is exact."""
    table = []
    for _, _, c in log_rows():
        high = mp.ldexp(mp.nint(mp.ldexp(mp.log(c), short)), -short)
        table += [c, high, rounded(mp.log(c) - high, digits)]
    return table


def fits() -> dict[str, Fit]:
    zero, one, root2 = mpf(0), mpf(1), mp.sqrt(2)
    # The quotient of a range reduction comes from a rounded constant, so remainders overshoot a little.
    half_ln2, eighth_turn = mp.ln2 / 2 * mpf("1.001"), mp.pi / 4 * mpf("1.01")
    mantissas, ratio = (1 / root2 - 1, root2 - 1), (root2 - 1) / (root2 + 1)
    rests = [m * c - 1 for *ends, c in log_rows() for m in ends]
    return {
        "exp": Fit(
            "exp(r) = 1 + r + r**2 P(r)",
            (5, 10),
            (-half_ln2, half_ln2),
            lambda r: (mp.expm1(r) - r) / r**2,
            lambda r: r**2 / abs(mp.expm1(r)),
        ),
        "exp_short": Fit(
            "exp(r) = 1 + r + r**2 P(r), for a sixteenth of an octave",
            (2, 5),
            (-half_ln2 / 16, half_ln2 / 16),
            lambda r: (mp.expm1(r) - r) / r**2,
            lambda r: r**2,
        ),
        "exp2": Fit(
            "2**r = 1 + r P(r)",
            (6, 11),
            (-one / 2, one / 2),
            lambda r: (2**r - 1) / r,
            lambda r: abs(r) / 2**r,
        ),
        "log": Fit(
            "log(1 + f) = f + f**2 P(f)",
            (9, 0),
            mantissas,
            lambda f: (mp.log1p(f) - f) / f**2,
            lambda f: f**2 / abs(mp.log1p(f)),
        ),
        "log_ratio": Fit(
            "log((1 + s) / (1 - s)) = 2 s + s**3 P(s**2)",
            (0, 7),
            (zero, ratio**2),
            of_root(lambda s: 2 * (mp.atanh(s) - s) / s**3),
            of_root(lambda s: s**3 / (2 * mp.atanh(s))),
        ),
        "log_precise": Fit(
            "log(1 + r) = r - r**2 / 2 + r**3 P(r)",
            (4, 9),
            (min(rests), max(rests)),
            lambda r: (mp.log1p(r) - r + r**2 / 2) / r**3,
            lambda r: r**2 * 2**10,
        ),
        "cbrt": Fit(
            "(1 - e)**(-2/3) = P(e), to half the precision",
            (4, 7),
            (-mpf("0.115"), mpf("0.115")),
            lambda e: 1 / mp.cbrt(1 - e) ** 2,
            lambda e: mp.cbrt(1 - e) ** 2,
        ),
        "sin": odd_fit("sin(r) = r + r**3 P(r**2)", (3, 6), eighth_turn, mp.sin),
        "cos": Fit(
            "cos(r) = 1 + r**2 P(r**2)",
            (4, 7),
            (zero, eighth_turn**2),
            of_root(lambda r: (mp.cos(r) - 1) / r**2),
            of_root(lambda r: r**2 / mp.cos(r)),
        ),
        "tan": Fit(
            "tan(r) = r + r**3 / P(r**2)",
            (4, 8),
            (zero, eighth_turn**2),
            of_root(lambda r: r**3 / (mp.tan(r) - r)),
            of_root(lambda r: (mp.tan(r) - r) ** 2 / (r**3 * mp.tan(r))),
        ),
        "arcsin": odd_fit("arcsin(x) = x + x**3 P(x**2)", (5, 12), one / 2, mp.asin),
        # The margin is one with which arctan(1) comes out as the float nearest pi/4, in both precisions.
        "arctan": odd_fit("arctan(x) = x + x**3 P(x**2)", (9, 20), mpf("1.01"), mp.atan),
        "tanh": Fit(
            "tanh(x) = x - x**3 / P(x**2)",
            (0, 8),
            (zero, one),
            of_root(lambda x: x**3 / (x - mp.tanh(x))),
            of_root(lambda x: (x - mp.tanh(x)) ** 2 / (x**3 * mp.tanh(x))),
        ),
        "tanh_exp": Fit(
            "exp(2 r) = 1 + r P(r)",
            (0, 10),
            (-half_ln2 / 2, half_ln2 / 2),
            lambda r: mp.expm1(2 * r) / r,
            lambda r: abs(r) / mp.exp(2 * r) * mp.sech(1) ** 2 / (2 * mp.tanh(1)),
        ),
        "erf": Fit(
            "erf(x) = x + x P(x**2)",
            (7, 12),
            (zero, one),
            of_root(lambda x: mp.erf(x) / x - 1),
            of_root(lambda x: x / mp.erf(x)),
        ),
    }


def erf_tail(end: int) -> Fit:
    return Fit(
        f"erf(1 + u) = 1 - P(u)**4, up to 1 + u = {end}",
        (9, 22),
        (mpf(0), mpf(end - 1)),
        lambda u: mp.root(mp.erfc(1 + u), 4),
        lambda u: 4 * mp.root(mp.erfc(1 + u), 4) ** 3 / mp.erf(1 + u),
    )


def gaussian_tail(name: str, stretch: mpf, centre: mpf, base: str, end: float) -> Fit:
    """erfc(stretch a) for a up to `end`. `centre` and `base` are as in error_function.py."""

    @cache
    def divisor(s: mpf) -> tuple[mpf, mpf]:
        a = centre * (1 + s) / (1 - s)
        return a, mp.exp(-((stretch * a) ** 2)) / mp.erfc(stretch * a)

    return Fit(
        f"erfc(x = {name}) = exp(-x**2) / (1 + a ({base} + P(s))), s = (a - {centre}) / (a + {centre})",
        (10, 25),
        (mpf(-1), (end - centre) / (end + centre)),
        lambda s: (divisor(s)[1] - 1) / divisor(s)[0] - mpf(base),
        lambda s: mp.fdiv(*divisor(s)),
    )


def fits_by_precision(which: int) -> dict[str, Fit]:
    """Those that end where the function has rounded to a constant."""
    return {
        "erf_tail": erf_tail((4, 6)[which]),
        "erfc": gaussian_tail("a", mpf(1), mpf("2.5"), "1.5", (10.25, 27.5)[which]),
        "ndtr": gaussian_tail("a / sqrt(2)", mp.sqrt(0.5), mpf("3.5"), "1.0625", (14.5, 39)[which]),
    }


def rounded(value: mpf, digits: int, rounding: str = "n") -> mpf:
    return mp.fadd(value, 0, prec=digits, rounding=rounding)


def remez(rows: Sequence[Sequence[mpf]], goals: Sequence[mpf]) -> list[mpf]:
    """The coefficients c that make the largest |row . c - goal| least."""
    terms = len(rows[0])
    nodes = [(2 * i + 1) * len(rows) // (2 * terms + 3) for i in range(terms + 1)]
    for _ in range(50):
        system = [[*rows[node], (-1) ** i] for i, node in enumerate(nodes)]
        *coefficients, level = mp.lu_solve(system, [goals[node] for node in nodes])
        errors = [mp.fdot(row, coefficients) - goal for row, goal in zip(rows, goals, strict=True)]
        sizes = [abs(error) for error in errors]
        if max(sizes) < abs(level) * mpf("1.001"):
            return coefficients
        # The next nodes are peaks of alternating sign, none below the level, with the highest among them.
        high = [i for i, size in enumerate(sizes) if size > abs(level) * mpf("0.999999")]
        positive = [error > 0 for error in errors]
        nodes = [max(run, key=sizes.__getitem__) for _, run in groupby(high, positive.__getitem__)]
        while len(nodes) > terms + 1:
            nodes.pop(0 if sizes[nodes[0]] < sizes[nodes[-1]] else -1)
    raise ArithmeticError("the Remez exchange did not converge")


def polynomial(fit: Fit, terms: int, digits: int) -> tuple[list[mpf], mpf]:
    """The rounded coefficients, lowest first, and their largest weighted error."""
    start, end = fit.interval
    grid = [
        start + (end - start) * mp.sinpi((i + 0.5) / mpf(2 * GRID_POINTS)) ** 2 for i in range(GRID_POINTS)
    ]
    weights = [fit.weight(x) for x in grid]
    rows = [[weight * x**i for i in range(terms)] for x, weight in zip(grid, weights, strict=True)]
    goals = [weight * fit.target(x) for x, weight in zip(grid, weights, strict=True)]
    coefficients = remez(rows, goals)

    columns = list(zip(*rows, strict=True))
    gram = mp.matrix([[mp.fdot(a, b) for a in columns] for b in columns])
    for i in range(terms):
        lost = coefficients[i] - rounded(coefficients[i], digits)
        coefficients[i] = rounded(coefficients[i], digits)
        if i + 1 < terms:
            for j, share in enumerate(mp.lu_solve(gram[i + 1 :, i + 1 :], gram[i + 1 :, i]), i + 1):
                coefficients[j] += share * lost
    error = max(abs(mp.fdot(row, coefficients) - goal) for row, goal in zip(rows, goals, strict=True))
    return coefficients, error


def split(value: mpf, widths: Iterable[int], rounding: str = "n") -> list[mpf]:
    """Floats of these widths whose sum is close to `value`."""
    parts: list[mpf] = []
    for width in widths:
        parts.append(rounded(value - mp.fsum(parts), width, rounding))
    return parts


def quarter_turns(precision: Precision) -> list[list[mpf]]:
    """A row holds 2**s * 2/pi modulo 4 in four fixed-point pieces. 2**s is the ULP of its least float."""
    rows = []
    with mp.workprec(precision.bias + WORKING_BITS):
        step = precision.octaves_per_row
        for field in range(precision.first_row * step, 2**precision.exponent_bits, step):
            rest = mp.ldexp(2 / mp.pi, field - precision.bias - (precision.digits - 1))
            rest -= 4 * mp.nint(rest / 4)
            row = []
            for piece in range(1, 5):
                place = piece * precision.digits - 2
                row.append(mp.ldexp(mp.nint(mp.ldexp(rest, place)), -place))
                rest -= row[-1]
            rows.append(row)
    return rows


def entry(name: str, comment: str, values: Sequence[mpf], per_line: int = 3) -> list[str]:
    texts = [f"{float(value)!r}," for value in values]
    lines = [" ".join(texts[i : i + per_line]) for i in range(0, len(texts), per_line)]
    return [f"    # {comment}", f'    "{name}": (', *(f"        {line}" for line in lines), "    ),"]


def section(which: int) -> list[str]:
    precision = PRECISIONS[which]
    digits = precision.digits
    lines = ["", f"{precision.name}: dict[str, tuple[float, ...]] = {{"]
    for name, fit in {**fits(), **fits_by_precision(which)}.items():
        if fit.terms[which]:
            coefficients, error = polynomial(fit, fit.terms[which], digits)
            lines += entry(name, f"{fit.meaning}; error {float(error * 2**digits):.3f}", coefficients)
    short = digits - precision.exponent_bits
    for name, comment, parts in [
        ("ln2", "log(2); the first part times an exponent is exact", split(mp.ln2, (short, digits))),
        ("ln2_full", "log(2)", split(mp.ln2, (digits, digits))),
        ("ln10", "log(10)", split(mp.ln10, (digits, digits))),
        ("degree", "pi/180", split(mp.pi / 180, (digits, digits))),
        ("log10_2", "log10(2)", split(mp.log10(2), (digits, digits))),
        ("log2_e", "log2(e)", split(1 / mp.ln2, (digits, digits))),
        ("log10_e", "log10(e)", split(1 / mp.ln10, (digits, digits))),
        (
            "exp_table",
            "2**(i/16), in two parts",
            [p for i in range(16) for p in split(mp.root(2**i, 16), (digits, digits))],
        ),
        ("log_table", "rows of c, and log(c) in two parts", log_table(digits, short)),
        ("half_pi", "pi/2, in positive parts", split(mp.pi / 2, (digits,) * 3, "d")),
        ("half_pi_short", "pi/2, with a first part of two bits", split(mp.pi / 2, (2, digits))),
    ]:
        lines += entry(name, comment, parts)
    table = [piece for row in quarter_turns(precision) for piece in row]
    lines += entry("quarter_turns", "2**s * 2/pi modulo 4, in rows of four pieces", table, 4)
    return [*lines, "}"]


def source() -> str:
    header = [
        '"""Written by tools/fit_coefficients.py. Change that, not this.',
        "",
        "Polynomials list their lowest coefficient first. An error is what the polynomial adds to the",
        "relative error of the result, in units of 2**-24 or 2**-53.",
        '"""',
        "",
        "# fmt: off",
    ]
    with mp.workprec(WORKING_BITS):
        return "\n".join([*header, *section(0), *section(1), ""])


if __name__ == "__main__":
    OUTPUT.write_text(source())
