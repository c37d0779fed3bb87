"""The passes that a GPU makes around a product. Each back end has its own kernels and layouts for them."""

from __future__ import annotations

from typing import NamedTuple

from .dtypes import INT64, DType
from .kernel import Requirement
from .problem import Problem
from .rules import Mode
from .sizes import ceil_div

LONGEST_EXACT_PART = 1 << 15  # this many products of any two bytes fit int32


class Passes(NamedTuple):
    """Exact sums are corrected for zero points afterwards. Any other product subtracts them beforehand."""

    quantize_a: str | None  # round `a` to int8, with a scale for each "row" or "block"
    a_scale: bool  # those scales become the term `a_scale`
    subtract_a_zero: bool  # as `a` is copied, and so the term `a_zero` leaves the epilogue
    subtract_b_zero: bool  # as `b` is decoded, and so the term `b_zero` does
    row_sums: bool  # of `a`, for `b_zero` to multiply
    column_sums: bool  # of `b`, for `a_zero` to multiply; packing has made them if `b` is packed
    fewest_parts: int  # of split-K, so that no int32 sum overflows


def passes_for(problem: Problem) -> Passes:
    exact, a_zero, b_zero = problem.mode is Mode.EXACT, "a_zero" in problem.terms, "b_zero" in problem.terms
    wide = exact and problem.epilogue.total is INT64
    return Passes(
        quantize_a=problem.quantize_input,
        a_scale=exact and problem.quantize_input is not None,
        subtract_a_zero=a_zero and not exact,
        subtract_b_zero=b_zero and not exact,
        row_sums=b_zero and exact,
        column_sums=a_zero and exact,
        fewest_parts=max(ceil_div(problem.k, LONGEST_EXACT_PART), 1) if wide else 1,
    )


WHOLE_K = Requirement(
    f"K up to {LONGEST_EXACT_PART:,}, if sums may pass int32",
    lambda problem: passes_for(problem).fewest_parts == 1,
)


def packs_column_sums(dtype: DType, block: int | None) -> bool:
    """Whether weights may meet an exact product, whose `a` may have a zero point."""
    return not dtype.is_float and block is None
