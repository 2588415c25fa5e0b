"""Random kernels give the same bits compiled as they do eagerly, and touch nothing outside their arrays."""

import os
import random

import numpy as np
import pytest
from random_kernels import Writer
from targets import COMPILED, TARGETS

import plait
import plait.lang as pl

EXAMPLES = int(os.environ.get("PLAIT_TEST_EXAMPLES", "120")) // 10


@pytest.mark.parametrize("seed", range(EXAMPLES))
def test_random_kernel(seed):
    writer, scope = Writer(seed), {"np": np, "pl": pl, "plait": plait}
    print(writer.text)
    exec(writer.text, scope)
    for targets in ([name for name in TARGETS if name != "eager"], [COMPILED]):
        arrays = writer.arrays()
        expected = scope["kernel"].on("eager")(*arrays())
        for target in targets:
            for found, wanted in zip(scope["kernel"].on(target)(*arrays()), expected, strict=True):
                np.testing.assert_array_equal(found, wanted, err_msg=target)


def index_expression(r, depth):
    if not depth:
        return r.choice(["m", "n", "p", "i", "i", "g", f"({r.randint(-9, 9)} + 0 * p)"])
    a, b, k = index_expression(r, depth - 1), index_expression(r, r.randrange(depth)), r.randint(1, 8)
    divisor = r.choice([k, k, -k, "g", "(n + 1)", f"(m * {k} + 2)", "(-g)"])
    forms = [f"{a} + {b}", f"{a} - {b}", f"{a} * {k} + {b}", f"{a} * {b}", f"{a} >> {k % 3}"]
    forms += [f"{a} // {divisor}", f"{a} % {divisor}", f"pl.cdiv({a}, {divisor})"] * 2
    return f"({r.choice([*forms, f'np.minimum({a}, {b})', f'np.maximum({a}, {b})'])})"


@pytest.mark.parametrize("seed", range(EXAMPLES // 2))
def test_index_arithmetic_is_pythons(seed):
    """Compiling simplifies it as polynomials, with what it knows of each symbol's range."""
    r = random.Random(seed)
    texts = [index_expression(r, r.randint(2, 4)) for _ in range(20)]
    compute = eval(f"lambda m, n, p, g, i: [{', '.join(texts)}]", {"np": np, "pl": pl})

    @plait.kernel("(m,n)->(g,m,20)", grid=lambda g: g)
    def run(x, y):
        p, g = pl.program_id(0), pl.num_programs(0)

        @pl.for_loop(x.shape[0])
        def _(i):
            for k, value in enumerate(compute(*x.shape, p, g, i)):
                pl.store(y, (p, i, k), value)

    for g, m, n in ((1, 1, 0), (3, 7, 2), (4, 5, 19)):
        expected = [[compute(m, n, p, g, i) for i in range(m)] for p in range(g)]
        wrong = (run(np.zeros((m, n)), np.zeros((g, m, 20), "int64")) != expected).any((0, 1))
        assert [text for text, bad in zip(texts, wrong, strict=True) if bad] == []
