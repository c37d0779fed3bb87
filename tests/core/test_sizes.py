"""Symbolic sizes follow Python's integers, and a scope's answers hold wherever its guards do."""

import operator
import random

import numpy as np
import pytest

from gemmsmith.core.scope import Dimension, Scope, class_tops, size_class, top
from gemmsmith.core.sizes import ceil_div, largest, smallest, substitute, variable

OPERATIONS = [operator.add, operator.sub, operator.mul, smallest, largest]
DIVISIONS = [operator.floordiv, operator.mod, ceil_div]


def random_formula(random, depth=3):
    """A function of (x, y) that works on sizes and on positive ints alike."""
    if depth == 0:
        number = random.randint(-9, 9)
        return random.choice([lambda x, y: x, lambda x, y: y, lambda x, y: number])
    left, right = random_formula(random, depth - 1), random_formula(random, depth - 1)
    operation = random.choice(OPERATIONS + DIVISIONS)
    if operation in DIVISIONS:
        right = random.choice([lambda x, y: y, lambda x, y: x + 3, lambda x, y: 4])
    return lambda x, y: operation(left(x, y), right(x, y))


def test_formulas_give_what_integers_give():
    seeded = random.Random(0)
    for _ in range(300):
        formula = random_formula(seeded)
        size, values = formula(variable("x"), variable("y")), {name: seeded.randint(1, 50) for name in "xy"}
        assert substitute(size, values.get) == formula(**values)


def test_a_reshape_can_infer_an_axis():
    batch, length = variable("batch"), variable("length")
    assert batch * length * 384 // (batch * 12 * 32) == length
    assert batch * length != batch * batch
    assert (length + 1) - length == 1
    with pytest.raises(TypeError, match="known only when a plan runs"):
        assert batch < length


def test_bounds_and_answers_hold_wherever_the_guards_do():
    seeded, passes = (
        random.Random(1),
        {"zero": operator.eq, "nonzero": operator.ne, "nonnegative": operator.ge},
    )
    accepted = 0
    for _ in range(150):
        first, second = random_formula(seeded, 2), random_formula(seeded, 2)
        compare = seeded.choice([operator.eq, operator.lt, operator.ge])
        with Scope().active() as scope:
            (x, y), _ = scope.describe("a", np.empty((seeded.randint(5, 16), seeded.randint(5, 16))))
            answer, (low, high) = compare(first(x, y), second(x, y)), scope.bounds(first(x, y))
        for _ in range(20):
            other = np.empty((seeded.randint(1, 20), seeded.randint(1, 20)))

            def value_of(name: Dimension, other=other):
                return getattr(other, name.what)[name.axis]

            if all(passes[test](substitute(size, value_of), 0) for (test, _), size in scope.guards.items()):
                accepted += 1
                assert compare(first(*other.shape), second(*other.shape)) == answer
                assert low <= first(*other.shape) <= high
    assert accepted > 100


def test_an_equality_makes_a_size_exact():
    with Scope().active() as scope:
        (rows, depth), (stride, _) = scope.describe("a", np.empty((100, 300), np.float32))
        assert (top(rows), top(depth), f"{rows} by {depth}") == (128, 512, "100 by 300")
        assert depth == 300
        assert (top(depth), scope.resolve(stride)) == (300, 1200)


def test_the_classes():
    assert [size_class(size) for size in (0, 4, 5, 8, 9, 600)] == [
        (0, 0),
        (4, 4),
        (5, 8),
        (5, 8),
        (9, 16),
        (513, 1024),
    ]
    assert class_tops(20) == [1, 2, 3, 4, 8, 16, 20]
