"""The one way through: arrays → problem → kernel → plan → run.

A call that has gone this way leaves a shortcut, which is its plan bound to whatever was constant.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, NamedTuple

from ..core.arrays import Array, export, note_written
from ..core.backend import Backend, BindablePlan, Value, is_host
from ..core.epilogue import Epilogue
from ..core.exact_plan import ExactPlan
from ..core.fallback import FallingBack
from ..core.kernel import Kernel
from ..core.plan_cache import PlanCache
from ..core.problem import Problem
from ..core.quantized import Operand, Quantized, Scaling, quantized_result
from ..core.scope import Scope
from ..core.terms import ELEMENTWISE, Terms, make_terms
from .call import Call, side_of
from .choice import backend_of, choose
from .keys import Classifier, Unrepeatable, exact_class, key_of
from .packed import Packed

_PLANS_KEPT = 512
_TERMS_KEPT = 8
_MOST_TERMS_BOUND = 1 << 13  # elements, since `matmul`'s shortcuts outlive the weights that they served
_LARGEST_TERM_KEPT = 1 << 18  # elements; per-row parameters of a huge `a` should die with it


class _Prepared(NamedTuple):
    plan: BindablePlan
    epilogue: Epilogue
    layout: Hashable  # of packed weights


# A plan holds no weights, so a model's layers of one shape share it.
_PLANS = PlanCache(2 * _PLANS_KEPT)


class Site:
    """A place that calls come from. At a `constant` one, a layer, `b` and the options never change."""

    def __init__(self, constant: bool) -> None:
        self.shortcuts = PlanCache(4 * _PLANS_KEPT if constant else _PLANS_KEPT)
        self.classify: Classifier = exact_class
        self._constant = constant
        self._terms = PlanCache(_TERMS_KEPT)

    def repeat(self, given: Mapping[str, Any], settings: Hashable) -> Any:
        """The result of a call that has a shortcut, or else None. `given` holds None for absent operands."""
        try:
            key, handles = key_of(given.values(), settings, self.classify)
            shortcuts = self.shortcuts.get(key, ())
        except (Unrepeatable, TypeError):  # or a setting that cannot be hashed, which `run` will name or read
            return None
        if given["out"] is not None:
            handles.append(given["out"])
        for shortcut in shortcuts:
            if (result := shortcut(*handles)) is not None:
                return result
        return None

    def run(self, call: Call, target: Any, given: Mapping[str, Any], settings: Hashable) -> Any:
        """Compute a call, whose `out` was read from `target`, and leave a shortcut for the next like it."""
        backend, out = backend_of(call), call.out
        if out is not None and out.on_host and not out.handle.flags.writeable:
            raise ValueError("out is read-only; pass a writeable array")
        like = next((array for array in call.arrays().values() if not array.on_host), None)
        if out is not None and out.on_host == is_host(backend):
            call = _separated(backend, call, out, like)
        for prepared in _plans_for(call, backend):
            terms = self._terms_for(call, backend, prepared.epilogue, like)
            operands = _operands(call, backend, prepared, terms, like)
            if (result := prepared.plan.run(operands)) is not None:
                break
        assert result is not None, "a plan declined the call that it was made for"
        if is_host(backend) or not any(array.on_host for array in call.arrays().values()):
            self._leave_shortcut(call, backend, prepared, terms, operands, given, settings)
        target = _delivered(call, result, prepared.epilogue, target)
        return target if terms.result is None else quantized_result(target, terms.result)

    def _terms_for(self, call: Call, backend: Backend, epilogue: Epilogue, like: Array | None) -> Terms:
        a, b, options = call.a.scaling, side_of(call.b).scaling, call.options
        # A bias on the device is a term as it stands, so the others need not travel again.
        bias = options.bias.array if options.bias and not options.bias.array.on_host else None
        key: Any = None
        if self._constant:
            key = (epilogue, a and a.token)
        elif options.bias is None or bias:
            key = (epilogue, a and a.token, b and b.token, options.requantize, options.activation, backend)
        terms: Terms | None = self._terms.get(key, (None,))[0]
        if terms is None:
            terms = make_terms(epilogue, a, b, options._replace(bias=None) if bias else options)
            terms = terms._replace(
                arrays={name: _moved(backend, term, like) for name, term in terms.arrays.items()}
            )
            of_a = sum(
                math.prod(term.spec.shape) for name, term in terms.arrays.items() if name.startswith("a_")
            )
            if key is not None and of_a <= _LARGEST_TERM_KEPT:
                self._terms.add(key, terms)
        return Terms({**terms.arrays, "bias": bias}, terms.result) if bias and epilogue.bias else terms

    def _leave_shortcut(
        self,
        call: Call,
        backend: Backend,
        prepared: _Prepared,
        terms: Terms,
        operands: dict[str, Value],
        given: Mapping[str, Any],
        settings: Hashable,
    ) -> None:
        """Bind the plan for later calls, unless their operands' values need work before it can run."""
        a, bias = given.get("a"), call.options.bias
        if call.copied or a is None or (type(a) is Quantized and type(a._scaling.token) is not tuple):
            return  # such scales are new at every call; see `passing_scales`
        if bias and not self._constant:
            # An integer bias on the host is searched for its largest value, which decides the sums' type.
            searched = bias.array.on_host and not bias.array.spec.dtype.is_float
            if searched or terms.arrays.get("bias", bias.array) is not bias.array:
                return
            operands["bias"] = operands.pop("given_bias")
        # A result that is left in integers has no use for a's scale.
        passed = {name: operands.pop(name, value) for name, value in given.items() if value is not None}
        on_host = [
            term.handle.size for name, term in terms.arrays.items() if name in operands and term.on_host
        ]
        if not self._constant and sum(on_host) > _MOST_TERMS_BOUND:
            return
        if is_host(backend):
            self.classify = backend.classifier()
        try:
            key, _ = key_of(given.values(), settings, self.classify)
            hash(key)
        except (Unrepeatable, TypeError):
            return
        shortcut = prepared.plan.bind(passed, operands)
        if shortcut is None:
            return
        if isinstance(given.get("b"), Packed):
            shortcut = _picking_layout(shortcut, list(passed).index("b"), prepared.layout)
        if ("out" in passed and settings != "out") or terms.result:
            shortcut = _wrapping(shortcut, "out" in passed, terms.result)
        self.shortcuts.add(key, shortcut)


def _plans_for(call: Call, backend: Backend) -> Iterator[_Prepared]:
    """Those in the cache that may serve, then a new one."""
    a, b, out, accumulate, options = call[:5]
    packed = isinstance(b, Packed) and b._form
    settings: Any = (
        packed,
        accumulate,
        options.form(),
        call.convolution,
        backend,
        backend.revision(),
        *call.extras,
    )
    operands = a, None if packed else b, options.bias and options.bias.array, out, *call.extras.values()
    key, _ = key_of(operands, settings, backend.classifier() if is_host(backend) else exact_class)
    for prepared in _PLANS.get(key, ()):
        # Other weights of this form may have been given a second layout that these lack.
        if not isinstance(b, Packed) or prepared.layout in b._variants:
            yield prepared
    _PLANS.add(key, prepared := _prepare(call, backend))
    yield prepared


def _prepare(call: Call, backend: Backend) -> _Prepared:
    with Scope().active():
        problem, kernel, _, threads = choose(call, backend)
        if is_host(backend):
            plan = backend.plan(problem, kernel, threads)
        else:
            plan = ExactPlan(backend, problem, _gpu_plan(call, backend, problem, kernel))
    return _Prepared(plan, problem.epilogue, problem.variant)


def _gpu_plan(call: Call, backend: Any, problem: Problem, kernel: Kernel) -> Any:
    if problem.empty:
        return None
    return backend.plan(problem, kernel, 1) if call.options.kernel else FallingBack(backend, problem, kernel)


def _operands(
    call: Call, backend: Backend, prepared: _Prepared, terms: Terms, like: Array | None
) -> dict[str, Value]:
    """By name, and on the back end's device."""
    b, out, bias = call.b, call.out, call.options.bias
    operands: dict[str, Value] = {
        "a": _moved(backend, call.a.array, like),
        "b": b._variants[prepared.layout]
        if isinstance(b, Packed)
        else Operand(_moved(backend, b.array, like), b.scaling),
        **terms.arrays,
        **{name: _moved(backend, array, like) for name, array in call.extras.items()},
    }
    if bias:
        operands["given_bias"] = bias.array
    # A host `out` whose values do not matter is not sent: the result is copied into it afterwards.
    if out is not None and (is_host(backend) or not out.on_host or call.accumulate):
        operands["out"] = _moved(backend, out, like)
    return operands


def _delivered(call: Call, result: Array, epilogue: Epilogue, target: Any) -> Any:
    """What the caller gets: its own `out`, or a result of the kind of `a`, where `a` lives."""
    home = call.out or call.a.array
    if home.on_host and not result.on_host:
        fetched = result.to_host()  # a device may hold a type as its bits
        result = fetched._replace(spec=fetched.spec._replace(dtype=epilogue.result))
        if call.out is not None:
            call.out.numpy()[...] = result.numpy()
    if call.out is None:
        return export(result, home.kind)
    note_written(target)
    return target


def _picking_layout(shortcut: Callable[..., Any], index: int, layout: Hashable) -> Callable[..., Any]:
    def picking(*handles: Any) -> Any:
        storage = handles[index].get(layout)
        return storage and shortcut(*handles[:index], storage, *handles[index + 1 :])

    return picking


def _wrapping(shortcut: Callable[..., Any], writes: bool, scaling: Scaling | None) -> Callable[..., Any]:
    """If it `writes`, the caller's own `out` follows the handles."""

    def wrapping(*handles: Any) -> Any:
        result = shortcut(*handles[:-1]) if writes else shortcut(*handles)
        if result is None:
            return None
        if writes:
            note_written(result := handles[-1])
        return result if scaling is None else quantized_result(result, scaling)

    wrapping.__wrapped__ = shortcut  # type: ignore[attr-defined]
    return wrapping


def _moved(backend: Backend, array: Array, like: Array | None) -> Array:
    return backend.copy(array, like) if array.on_host and not is_host(backend) else array


def _separated(backend: Backend, call: Call, out: Array, like: Array | None) -> Call:
    """The call with a copy of each input that `out` overlaps."""

    def clashes(array: Array) -> bool:
        return array.on_host == out.on_host and backend.overlaps(array, out)

    a, b, bias = call.a, call.b, call.options.bias
    if clashes(a.array):
        call = call._replace(
            a=a._replace(array=backend.copy(a.array, like)._replace(kind=a.array.kind)), copied=True
        )
    if isinstance(b, Operand) and clashes(b.array):
        call = call._replace(b=b._replace(array=backend.copy(b.array, like)), copied=True)
    if bias is not None and clashes(bias.array):
        bias = bias._replace(array=backend.copy(bias.array, like))
        call = call._replace(options=call.options._replace(bias=bias), copied=True)
    for name, array in call.extras.items():
        if clashes(array) and not (name in ELEMENTWISE and _is_same(array, out)):
            call = call._replace(extras={**call.extras, name: backend.copy(array, like)}, copied=True)
    return call


def _is_same(first: Array, second: Array) -> bool:
    """Whether each element of one lies just where the other's does."""
    if first.spec != second.spec or not first.on_host:
        return first.handle is second.handle
    return bool(first.handle.ctypes.data == second.handle.ctypes.data)
