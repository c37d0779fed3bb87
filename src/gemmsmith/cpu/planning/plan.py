"""A problem and a kernel, ready to run on any arrays of that description."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...core.arrays import Array, Kind, tensor_maker
from ...core.backend import Storage
from ...core.geometry import Access, Walk
from ...core.problem import Problem
from ...core.quantized import Operand
from ...core.sizes import ceil_div
from ...core.terms import TERM_NAMES
from ..compiler import jit
from ..gemm.layout import Layout
from ..host.memory import result_maker
from ..weights import Panels, parameter_records
from .code import units_for
from .cost import CLOCK
from .encoding import job_fields
from .launch import Launch, Team, launcher
from .route import Route
from .schedule import Schedule


def job_for(schedule: Schedule, team: Team, shortfall: int = 0) -> Launch:
    """Compile what is needed and encode the job. The last batch's K is less by `shortfall`."""
    blocking, split = schedule.blocking, schedule.split(team.threads)
    problem = blocking.problem
    fields = job_fields(blocking, split) | {"shortfall": shortfall}
    for unit in units_for(problem, blocking.kernel, blocking.route):
        fields |= jit.load(unit) if unit else {}
    accesses = {"a": problem.a.access, "b": problem.b.access, "out": problem.out.access}
    if isinstance(problem.layout, Layout):
        matrix = ceil_div(problem.n, problem.layout.width) * problem.layout.panel_bytes(problem.k)
        accesses["b"] = Access(
            Walk.over((size, stride * matrix) for size, stride in problem.b.access.batch.axes)
        )
    terms = {name: term.access for name, term in problem.terms.items()}
    return launcher(team, split.threads, split.cycles / CLOCK, fields, accesses, terms)


class CpuPlan:
    """Hands a call's arrays to a job."""

    def __init__(self, problem: Problem, chosen: Route, launch: Launch) -> None:
        self._problem, self._weights, self._run = problem, chosen.weights, chosen.run
        self._launch: Launch = (lambda a, b, *rest: launch(b, a, *rest)) if problem.mirrored else launch
        self._term_names = TERM_NAMES[
            : max((TERM_NAMES.index(name) + 1 for name in problem.terms), default=0)
        ]

    def __call__(self, a: Array, b: Operand | Storage, out: Array, terms: Mapping[str, Array]) -> None:
        matrix, *rest = self._constants(b, terms)
        self._launch(a.handle, matrix, out.handle, *rest)

    def bind(self, b: Storage | None, terms: Mapping[str, Array], kind: Kind) -> Callable[..., Any]:
        launch, new_result = self._launch, self._result_maker(kind)
        matrix, *rest = self._constants(b, terms)

        def with_packed_b(a: NDArray[Any]) -> NDArray[Any]:
            out = new_result()
            launch(a, matrix, out, *rest)
            return out

        def with_plain_b(a: NDArray[Any], b: NDArray[Any]) -> NDArray[Any]:
            out = new_result()
            launch(a, b, out)
            return out

        return with_plain_b if b is None else with_packed_b

    def bind_terms(self, terms: Mapping[str, Array], kind: Kind) -> Callable[..., Any]:
        launch, new_result, packed = self._launch, self._result_maker(kind), self._problem.packed
        _, _, padding, _, _, *named = self._constants(None, terms)
        own_bias, *others = named or [None]

        def run(a: NDArray[Any], b: Any, out: NDArray[Any] | None, bias: NDArray[Any] | None) -> NDArray[Any]:
            out, bias = new_result() if out is None else out, own_bias if bias is None else bias
            if packed:
                launch(a, b.data, out, None, padding, b.column_sums, b.parameters, bias, *others)
            else:
                launch(a, b, out, None, padding, None, None, bias, *others)
            return out

        return run

    def _result_maker(self, kind: Kind) -> Callable[[], NDArray[Any]]:
        shape, dtype = self._problem.result.shape, self._problem.result.dtype
        return tensor_maker(shape, dtype) if kind == "torch" else result_maker(shape, dtype.numpy)

    def _constants(
        self, b: Operand | Storage | None, terms: Mapping[str, Array]
    ) -> list[NDArray[Any] | None]:
        """The operands other than `a` and `out`, in the order of `job.OPERANDS`."""
        problem, matrix, padding, column_sums, parameters = self._problem, None, None, None, None
        if isinstance(b, Panels):
            matrix, column_sums, parameters = b.data, b.column_sums, b.parameters
        elif isinstance(b, Operand):
            matrix = b.array.handle
            if self._weights.record_bytes and b.scaling:
                parameters = parameter_records(self._weights, b.scaling, b.spec.shape)
        if problem.window:
            zero_point = terms["a_zero"].handle.item() if "a_zero" in terms else 0
            padding = np.full(self._run, zero_point, problem.a.dtype.carrier)
        named = [terms[name].handle if name in terms else None for name in self._term_names]
        return [matrix, None, padding, column_sums, parameters, *named]
