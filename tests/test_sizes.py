"""The simplifier of integer expressions against Python's own arithmetic."""

import operator
import random

import pytest

from plait.base.sizes import (
    Symbol,
    at_most,
    bounds,
    cdiv,
    dot,
    evaluate,
    exact_quotient,
    linear,
    maximum,
    minimum,
    substitute,
)

N, K, OFFSET = Symbol("n", 1), Symbol("k", 1), Symbol("offset", None)
ROW, COLUMN, LANE = Symbol("i", 0, N.size), Symbol("j", 0, K.size), Symbol("l", 0, 4)
n, k, i, j, lane = (symbol.size for symbol in (N, K, ROW, COLUMN, LANE))


def random_point(rng):
    values = {
        N: rng.randint(1, 9),
        K: rng.randint(1, 9),
        OFFSET: rng.randint(-20, 20),
        LANE: rng.randrange(4),
    }
    return values | {ROW: rng.randrange(values[N]), COLUMN: rng.randrange(values[K])}


def random_size(rng, depth):
    """A size, and the same computation on plain integers."""
    if depth == 0:
        if rng.random() < 0.3:
            constant = rng.choice([-3, -1, 1, 2, 4, 6, 8])
            return constant, lambda values: constant
        symbol = rng.choice([N, K, OFFSET, ROW, COLUMN, LANE])
        return symbol.size, lambda values: values[symbol]
    a, plain_a = random_size(rng, depth - 1)
    if rng.random() < 0.4:
        b = rng.choice([2, 3, 4, 8, 12, n, k, n * k, 4 * k, k + 2])
        apply = rng.choice([operator.floordiv, operator.mod])
        return apply(a, b), lambda values: apply(plain_a(values), evaluate(b, values))
    b, plain_b = random_size(rng, rng.randrange(depth))
    weight = rng.choice([2, 4, k])
    ours, theirs = rng.choice([
        (operator.add, operator.add),
        (operator.sub, operator.sub),
        (operator.mul, operator.mul),
        (minimum, min),
        (maximum, max),
        (lambda a, b: dot((a, b), (weight, 1)), None),
    ])  # fmt: skip
    if theirs is None:
        return ours(a, b), lambda values: plain_a(values) * evaluate(weight, values) + plain_b(values)
    return ours(a, b), lambda values: theirs(plain_a(values), plain_b(values))


@pytest.mark.parametrize("seed", range(4))
def test_simplifying_keeps_values_and_proves_only_what_is_true(seed):
    rng, proofs = random.Random(seed), 0
    for _ in range(600):
        (size, plain), (other, plain_other) = random_size(rng, rng.randint(1, 5)), random_size(rng, 2)
        proved, (low, high) = at_most(size, other), bounds(size)
        proofs += proved
        for _ in range(6):
            values = random_point(rng)
            partly = substitute(size, {ROW: values[ROW], LANE: values[LANE]})
            assert evaluate(size, values) == evaluate(partly, values) == plain(values), (size, values)
            assert low <= plain(values) <= high, (size, values)
            assert not proved or plain(values) <= plain_other(values), (size, other, values)
    assert proofs > 20


def test_indices_come_apart_and_together_without_divisions():
    flat = Symbol("m").size
    assert ((i * k + j) // k, (i * k + j) % k) == (i, j)
    assert dot([flat // k // n, flat // k % n, flat % k], [n * k, k, 1]) == flat
    assert (flat * 4 + lane) // 8 == flat // 2
    assert cdiv(n * k, k) == exact_quotient(n * k, k) == n
    assert exact_quotient(n * k + 1, k) is None
    assert linear(i * k + j, ROW) == (k, j)
    assert linear(i // 2, ROW) is None


def test_division_floors():
    assert [evaluate(OFFSET.size // 2, {OFFSET: value}) for value in (-7, 7)] == [-4, 3]
    assert [evaluate(OFFSET.size % 2, {OFFSET: value}) for value in (-7, 7)] == [1, 1]
    assert [evaluate(cdiv(OFFSET.size, 2), {OFFSET: value}) for value in (-7, 7)] == [-3, 4]
