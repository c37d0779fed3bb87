"""Elementwise work and reductions along one axis, as data: a list of terms, each made from earlier ones."""

from __future__ import annotations

from typing import NamedTuple

from .dtypes import DType

REDUCTIONS = ("reduce_sum", "reduce_prod", "reduce_max", "reduce_min")
SCAN = "cumsum"


class Term(NamedTuple):
    """`op` is a reduction, the scan, "cast", a function of `cpu.rows.functions`, or one of these:

    load      an operand's element
    lookup    the same, as many bytes further on as its one argument says
    index     its first argument, which must lie in −limit … limit − 1 for a second argument `limit`;
              a negative one counts from the end
    position  the same, but it must not be negative

    A 16-bit float is computed in float32, and rounded only by a cast or a store.
    """

    op: str
    dtype: DType
    arguments: tuple[int, ...] = ()  # positions of earlier terms
    operand: int = -1


class Expression(NamedTuple):
    terms: tuple[Term, ...]
    stores: tuple[tuple[int, int], ...]  # (term, operand)

    @property
    def reduces(self) -> bool:
        return any(term.op in REDUCTIONS or term.op == SCAN for term in self.terms)
