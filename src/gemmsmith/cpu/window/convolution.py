"""Adding a convolution to a program."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from ...core.filters import Filters, arrange
from ...core.kernel import Kernel
from ...core.problem import Problem
from ...core.scope import top
from ...core.selection import select
from ..gemm.kernel import CpuKernel
from ..planning.route import route
from ..planning.steps import add_product
from ..runtime.program import Program
from ..weights import Panels
from .rows import Arranged, WindowKernel
from .transposing import channels_last


def add_convolution(
    program: Program,
    backend: Any,
    problem: Problem,
    places: Mapping[str, Any],
    filters: Filters,
    a_zero: int = 0,
) -> Kernel:
    """Append a convolution that is not empty, by the best kernel for it, which it gives.

    The image must be in native byte order.
    `places` has "a", "out" and the terms. The program keeps the filters, as that kernel reads them.
    """
    kernel, _ = select(backend.table, problem, program.threads.count)
    problem = arrange(backend, problem, kernel, filters)
    storage = filters._variants[problem.variant]
    with channels_last(program, backend.vector_isa, problem, places, kernel) as (problem, places):
        if isinstance(kernel, WindowKernel):
            assert isinstance(storage, Arranged)
            places = {**places, "b": program.constant(storage.data)}
            kernel.add(program, problem, places)
            return kernel
        assert isinstance(kernel, CpuKernel) and isinstance(storage, Panels)
        arrays = {"b": storage.data, "column_sums": storage.column_sums, "parameters": storage.parameters}
        if problem.window:
            arrays["padding"] = np.full(top(route(problem, kernel).run), a_zero, problem.a.dtype.carrier)
        constants = {name: program.constant(array) for name, array in arrays.items() if array is not None}
        return add_product(program, backend, problem, {**places, **constants}, kernel)
