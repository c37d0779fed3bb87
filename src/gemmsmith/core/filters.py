"""A convolution's filters are packed as one (KH·KW·C/groups, N) matrix. Other forms are made when needed."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any, Protocol

from numpy.typing import NDArray

from .arrays import host_array
from .backend import Backend, Purpose, Storage
from .kernel import Kernel
from .problem import Problem
from .quantized import Operand, Scaling


class Filters(Protocol):
    """What planning needs of a `Packed`."""

    _variants: dict[Hashable, Storage]

    def _operand(self) -> Operand: ...


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class FilterKernel(Kernel):
    """A kernel that does not read filters as a product reads its weights."""

    def arrangement(self, problem: Problem) -> Hashable:
        """All that `arrange` depends on, apart from the filters."""
        raise NotImplementedError

    def arrange(self, problem: Problem, filters: Operand) -> Storage:
        raise NotImplementedError


def arrange(backend: Backend, problem: Problem, kernel: Kernel, filters: Filters) -> Problem:
    """See that `filters` has the form that `kernel` reads; gives the problem whose `variant` that is."""
    variants, window = filters._variants, problem.window
    if isinstance(kernel, FilterKernel):
        problem = replace(problem, arrangement=kernel.arrangement(problem))
        if problem.variant not in variants:
            variants.setdefault(problem.variant, kernel.arrange(problem, filters._operand()))
    elif window and window.groups > 1:
        problem = replace(problem, arrangement=window.groups)
        if problem.variant not in variants:
            purpose = Purpose(problem.fast_math, kernel, problem)
            storage = backend.pack(_by_group(filters._operand(), window.groups), purpose)
            problem = replace(problem, layout=storage.layout)
            variants.setdefault(problem.variant, storage)
    return problem


def _by_group(filters: Operand, groups: int) -> Operand:
    """A batch of matrices, one for each group."""

    def split(matrix: NDArray[Any]) -> NDArray[Any]:
        return matrix.reshape(len(matrix), groups, matrix.shape[1] // groups).transpose(1, 0, 2)

    def by_column(values: NDArray[Any]) -> NDArray[Any]:
        return split(values.reshape(1, -1)) if values.size > 1 else values

    scaling = filters.scaling
    if scaling is not None:
        scaling = Scaling.of(by_column(scaling.scale), by_column(scaling.zero_point))
    return Operand(host_array(split(filters.array.numpy())), scaling)
