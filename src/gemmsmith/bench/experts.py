"""The routings of a mixture of experts, and a check of a sample of any contender's answer."""

from collections.abc import Iterator
from itertools import cycle

import numpy as np

from gemmsmith.bench import operands
from gemmsmith.bench.operands import Array, Weights
from gemmsmith.bench.shapes import Shape

_ROUTINGS = 16
"""They are taken in turn, so that a call does not find its weights in cache."""


def routings(weights: Weights, rows: int) -> Iterator[Array]:
    """Distinct experts for each row. A dense recipe gives each expert an equal run of the choices."""
    assert weights.mixture
    experts, chosen, skewed = weights.mixture
    if weights.recipe.dense:
        return cycle([np.arange(experts).repeat(rows * chosen // experts).reshape(rows, chosen)])
    generator = np.random.default_rng(0)
    scores = generator.gumbel(size=(_ROUTINGS, rows, experts)) - skewed * np.log(np.arange(1, experts + 1))
    return cycle([generator.permutation(experts)[np.argsort(-each)[:, :chosen]] for each in scores])


def find_error(result: Array, a: Array, weights: Weights, shape: Shape) -> str | None:
    """For the first routing."""
    routing = next(routings(weights, shape.m))
    if result.size != routing.size * shape.n:
        return f"the result has shape {result.shape}"
    result = result.reshape(*routing.shape, shape.n)
    for expert in routing[0, 0], routing[-1, -1]:
        rows, choices = np.nonzero(routing == expert)
        product = Shape(len(rows), shape.n, shape.k)
        if error := operands.find_error(result[rows, choices], a[rows], weights.of_expert(expert), product):
            return error
    return None
