"""The one way through: arrays → problem → kernel → plan → run, with each decision cached under its key."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar, cast

from ..core.arrays import Array, export, note_written, tensor_maker
from ..core.backend import Backend, HostPlan, Plan, Storage
from ..core.problem import Problem
from ..core.quantized import Operand, Scaling, quantized_result
from ..core.rules import Mode
from ..core.terms import Terms, make_terms
from .call import Call, form_of, side_of
from .choice import choose
from .host_replay import HostReplay, read_host_call
from .packed import Packed
from .replay import Replay, replay_key

_PLANS_KEPT = 256
_TERMS_KEPT = 8
_MOST_TERMS_REPLAYED = 1 << 13  # elements, since `matmul`'s shortcuts outlive the weights that they served
_LARGEST_TERM_KEPT = 1 << 18  # elements; per-row parameters of a huge `a` should die with it

_Value = TypeVar("_Value")


def remember(cache: dict[Any, _Value], key: Hashable, value: _Value, limit: int = _PLANS_KEPT) -> _Value:
    """Add to a bounded cache. Starting afresh needs no lock, and costs a busy caller one replan per entry."""
    if len(cache) >= limit:
        cache.clear()
    cache[key] = value
    return value


class _Prepared(NamedTuple):
    backend: Backend
    revision: Hashable
    problem: Problem
    plan: Plan | None  # None if the result is empty
    resident: bool  # nothing has to travel to the device

    def serves(self, b: Operand | Packed) -> bool:
        """Other weights of the same form may lack a second layout that these were given."""
        has_layout = not isinstance(b, Packed) or self.problem.layout in b._variants
        return has_layout and self.revision == self.backend.revision()


_SHARED: dict[Hashable, _Prepared] = {}


class Site:
    """A place that calls come from, such as one layer, with the plans and terms that it has needed."""

    def __init__(self) -> None:
        self._prepared: dict[Hashable, _Prepared] = {}
        self._terms: dict[Hashable, Terms] = {}
        self.shortcuts: dict[Hashable, Callable[..., Any]] = {}

    def repeat(
        self, a: Any, b: Any, bias: Any, out: Any, options: Hashable, weights: Packed | None = None
    ) -> tuple[Hashable, Any]:
        """The key of a call, and its result if a shortcut served. A layer gives `weights` instead of `b`."""
        key, arrays = read_host_call(a, b, bias, out, options, weights)
        if arrays is None:
            key = replay_key(a, b, bias, out, options)
        try:
            shortcut = self.shortcuts.get(key)
        except TypeError:  # an option that cannot be hashed, which the long way will name or read
            return None, None
        if shortcut is None:
            return key, None
        return key, shortcut(a, weights or b, bias, out) if arrays is None else shortcut(arrays, out)

    def run(
        self, call: Call, form: Hashable, target: Any, shortcut_key: Hashable = None, bare: bool = False
    ) -> Any:
        """Compute a call, and leave a shortcut for the next with the same key.

        `form` is `form_of(call)`, or None if `b` and the options never change here. The shortcut is a
        `Replay`, a `HostReplay` or, if `bare`, a function from the operands' ndarrays to a new result.
        """
        (array, scaling), b, out, accumulate, _, device, window = call
        key = (array.spec, scaling and scaling.form, out and out.spec, accumulate, form, device, window)
        prepared = self._prepared.get(key)
        if prepared is None or not prepared.serves(b):
            prepared = remember(self._prepared, key, _prepare(call, key if form else (key, form_of(call))))
        backend, _, problem, plan, resident = prepared
        if out is not None and out.on_host and not out.handle.flags.writeable:
            raise ValueError("out is read-only; pass a writeable array")
        like = None if backend.device == "cpu" else _first_on_device(call)
        if out is not None and out.on_host == (backend.device == "cpu"):
            separated = _separated(backend, call, out, like)
            if separated is not None:
                return self.run(separated, form and form_of(separated), target)
        terms = self._terms_for(call, prepared, like, form is None)
        weights: Operand | Storage = b._variants[problem.layout] if isinstance(b, Packed) else b
        if out is None and array.kind == "torch" and backend.device == "cpu":
            result = Array(tensor_maker(problem.result.shape, problem.result.dtype)(), problem.result)
        elif out is None:
            result = backend.empty(problem.result, like)
        elif resident or not out.on_host:
            result = out
        else:
            result = backend.copy(out, like) if accumulate else backend.empty(problem.result, like)
        if plan is not None:
            if not resident and isinstance(weights, Operand):
                weights = weights._replace(array=_moved(backend, weights.array, like))
            plan(array if resident else _moved(backend, array, like), weights, result, terms.arrays)
            if shortcut_key is not None:
                shortcut = _shortcut(call, prepared, terms, result, form is None, bare)
                if shortcut is not None:
                    remember(self.shortcuts, shortcut_key, _with_scaling(shortcut, terms.result))
        if out is None:
            target = export(
                result if resident or not array.on_host else _fetched(result, problem), array.kind
            )
        elif result is not out:
            out.numpy()[...] = _fetched(result, problem).numpy()
        if out is not None:
            note_written(target)
        return target if terms.result is None else quantized_result(target, terms.result)

    def _terms_for(self, call: Call, prepared: _Prepared, like: Array | None, constant: bool) -> Terms:
        a, b, options = call.a.scaling, side_of(call.b).scaling, call.options
        epilogue = prepared.problem.epilogue
        # A bias on the device is a term as it stands, so the others need not travel again.
        bias = options.bias.array if options.bias and not options.bias.array.on_host else None
        key: Any = None
        if constant:
            key = (epilogue, a and a.token)
        elif options.bias is None or bias:
            key = (
                epilogue,
                a and a.token,
                b and b.token,
                options.requantize,
                options.activation,
                prepared.backend,
            )
        terms = self._terms.get(key)
        if terms is None:
            terms = make_terms(epilogue, a, b, options._replace(bias=None) if bias else options)
            if prepared.backend.device != "cpu":
                moved = {name: _moved(prepared.backend, term, like) for name, term in terms.arrays.items()}
                terms = terms._replace(arrays=moved)
            sizes = (
                math.prod(term.spec.shape) for name, term in terms.arrays.items() if name.startswith("a_")
            )
            if key is not None and sum(sizes) <= _LARGEST_TERM_KEPT:
                remember(self._terms, key, terms, _TERMS_KEPT)
        return Terms({**terms.arrays, "bias": bias}, terms.result) if bias and epilogue.bias else terms


def _prepare(call: Call, key: Hashable) -> _Prepared:
    """A plan holds no weights, so a model's layers of one shape share it."""
    shared = _SHARED.get(key)
    if shared is not None and shared.serves(call.b):
        return shared
    backend, problem, kernel, _, threads, revision = choose(call)
    resident = backend.device == "cpu" or not any(array.on_host for array in call.arrays().values())
    plan = None if problem.empty else backend.plan(problem, kernel, threads)
    return remember(_SHARED, key, _Prepared(backend, revision, problem, plan, resident))


def _shortcut(
    call: Call, prepared: _Prepared, terms: Terms, result: Array, constant: bool, bare: bool
) -> Callable[..., Any] | None:
    """None for a call that has work to do on its arguments' values before the plan can run."""
    backend, _, problem, plan, resident = prepared
    a, b, bias = call.a.array, call.b, call.options.bias and call.options.bias.array
    assert plan is not None
    if not a.on_host:
        return Replay(backend, problem, plan, terms, a, b, bias, result) if resident else None
    if backend.device != "cpu" or not problem.result.shape:
        return None
    on_host = cast(HostPlan, plan)
    if bare:
        storage = b._variants[problem.layout] if isinstance(b, Packed) else None
        return on_host.bind(storage, terms.arrays, a.kind)
    if not problem.packed and problem.mode is not Mode.EXACT and (problem.block or problem.b_shifted):
        return None  # these parameters are packed at each call, as `b` is
    if bias and not constant:
        if not bias.spec.dtype.is_float or terms.arrays.get("bias", bias) is not bias:
            return None
        terms = terms._replace(arrays={name: term for name, term in terms.arrays.items() if name != "bias"})
    if not constant and sum(term.handle.size for term in terms.arrays.values()) > _MOST_TERMS_REPLAYED:
        return None
    return HostReplay(problem, on_host, terms, a.kind)


def _with_scaling(shortcut: Callable[..., Any], scaling: Scaling | None) -> Callable[..., Any]:
    """Shortcuts give bare arrays, which a requantising call has to wrap."""
    if scaling is None:
        return shortcut

    def wrapping(*arguments: Any) -> Any:
        result = shortcut(*arguments)
        return None if result is None else quantized_result(result, scaling)

    return wrapping


def _first_on_device(call: Call) -> Array | None:
    return next((array for array in call.arrays().values() if not array.on_host), None)


def _moved(backend: Backend, array: Array, like: Array | None) -> Array:
    return backend.copy(array, like) if array.on_host and backend.device != "cpu" else array


def _separated(backend: Backend, call: Call, out: Array, like: Array | None) -> Call | None:
    """The call with a copy of one input that `out` overlaps; None if there is no such input."""

    def clashes(array: Array) -> bool:
        return array.on_host == out.on_host and backend.overlaps(array, out)

    a, b, bias = call.a, call.b, call.options.bias
    if clashes(a.array):
        return call._replace(a=a._replace(array=backend.copy(a.array, like)._replace(kind=a.array.kind)))
    if isinstance(b, Operand) and clashes(b.array):
        return call._replace(b=b._replace(array=backend.copy(b.array, like)))
    if bias is not None and clashes(bias.array):
        bias = bias._replace(array=backend.copy(bias.array, like))
        return call._replace(options=call.options._replace(bias=bias))
    return None


def _fetched(result: Array, problem: Problem) -> Array:
    """A host copy of a dense result, which a device may hold as the bits of its type."""
    fetched = result.to_host()
    return fetched._replace(spec=fetched.spec._replace(dtype=problem.out.dtype))
