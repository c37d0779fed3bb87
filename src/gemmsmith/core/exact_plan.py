"""A `Plan` for one exact problem on a device's own arrays, as a `BindablePlan`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from .arrays import Array
from .backend import Backend, Plan, Value
from .problem import Problem
from .quantized import Operand
from .terms import ELEMENTWISE

_NOT_TERMS = ("a", "b", "out", "given_bias")


class ExactPlan:
    def __init__(self, backend: Backend, problem: Problem, plan: Plan | None) -> None:
        """`plan` is None if the result is empty."""
        self._backend, self._problem, self._plan = backend, problem, plan

    def run(self, operands: Mapping[str, Any]) -> Array:
        a, out = operands["a"], operands.get("out")
        result: Array = out or self._backend.empty(self._problem.result, a)
        if self._plan is not None:
            terms = {name: term for name, term in operands.items() if name not in _NOT_TERMS}
            self._plan(a, operands["b"], result, terms)
        return result

    def bind(self, given: Mapping[str, Value], constants: Mapping[str, Value]) -> Callable[..., Any] | None:
        backend, revision, writes = self._backend, self._backend.revision(), "out" in given
        b = given.get("b")
        scaling, plain_b = (b.scaling, True) if isinstance(b, Operand) else (None, False)
        if scaling and scaling.block:
            return None  # it would keep large parameters alive after the weights
        # Only descriptions are kept, and none of the caller's arrays.
        arrays = [value.array if isinstance(value, Operand) else value for value in given.values()]
        forms = [
            (name, array[1:] if isinstance(array, Array) else None)
            for name, array in zip(given, arrays, strict=True)
        ]
        inputs = [name for name, form in forms if form and name != "out"] if writes else []

        def run(*handles: Any) -> Any:
            if backend.revision() != revision:
                return None
            operands: dict[str, Any] = dict(constants)
            for (name, form), handle in zip(forms, handles, strict=True):
                operands[name] = Array(handle, *form) if form else handle
            for name in inputs:
                in_place = name in ELEMENTWISE and operands[name].handle is operands["out"].handle
                if not in_place and backend.overlaps(operands[name], operands["out"]):
                    return None
            if plain_b:
                operands["b"] = Operand(operands["b"], scaling)
            result = self.run(operands)
            return writes or result.handle

        return run
