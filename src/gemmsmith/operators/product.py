"""The one way through: arrays → problem → kernel → plan → run, with each decision cached under its key."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ..core.arrays import Array, Spec, as_array, dense_strides, export, host_array, note_written
from ..core.backend import Backend, HostPlan, Plan, Purpose, Storage
from ..core.dtypes import FLOAT64, FLOATS
from ..core.errors import UnsupportedError
from ..core.geometry import Window
from ..core.kernel import Kernel
from ..core.options import Options
from ..core.problem import Problem, describe, mirror
from ..core.quantized import Operand, as_operand, quantized_result
from ..core.rules import Mode, Side
from ..core.selection import Explanation, find_kernel, select
from ..core.terms import Terms, make_terms
from .devices import find_backend
from .packed import Packed
from .replay import HostKey, Replay, wrapping

_PLANS_KEPT = 256
_TERMS_KEPT = 8
_LARGEST_TERM_KEPT = 1 << 18  # elements; per-row parameters of a huge `a` should die with it

_Value = TypeVar("_Value")


def remember(cache: dict[Any, _Value], key: Hashable, value: _Value, limit: int = _PLANS_KEPT) -> _Value:
    """Add to a bounded cache. Starting afresh needs no lock, and costs a busy caller one replan per entry."""
    if len(cache) >= limit:
        cache.clear()
    cache[key] = value
    return value


class Call(NamedTuple):
    """The arguments of one call, read but not yet checked against each other."""

    a: Operand
    b: Operand | Packed
    out: Array | None
    accumulate: bool
    options: Options
    device: Any = None  # a name, or a back end that replaces the packed weights' own
    window: Window | None = None

    def arrays(self) -> dict[str, Array]:
        """The caller's own matrices, by argument."""
        given = {
            "a": self.a.array,
            "out": self.out,
            "b": None if isinstance(self.b, Packed) else self.b.array,
        }
        return {name: array for name, array in given.items() if array is not None}


class Choice(NamedTuple):
    backend: Backend
    problem: Problem
    kernel: Kernel
    explanation: Explanation
    threads: int
    revision: Hashable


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


def choose(call: Call) -> Choice:
    """Validate a call and select its kernel, without running or moving anything."""
    a, b, out, accumulate, options, _, window = call
    backend = _backend_of(call)

    def on_device(spec: Spec) -> Spec:
        if spec.device != "cpu" or backend.device == "cpu":
            return spec
        return spec._replace(strides=dense_strides(spec.shape, spec.dtype.itemsize), swapped=False)

    def pose(layout: Hashable) -> Problem:
        side = b._side if isinstance(b, Packed) else Side(on_device(b.spec), b.scaling)
        return describe(
            Side(on_device(a.spec), a.scaling),
            side,
            out and on_device(out.spec),
            accumulate,
            options,
            layout,
            window,
        )

    revision, threads = backend.revision(), backend.threads()
    problem = pose(b._storage.layout if isinstance(b, Packed) else None)
    if out is not None and out.spec != problem.result and window is None:
        # The device gets a dense stand-in, but the caller's own `out` must not overlap itself either.
        describe(Side(a.spec, a.scaling), _side_of(b), out.spec, accumulate, options)
    if backend.device == "cpu" and options.kernel is None:
        problem = mirror(problem)
    try:
        return Choice(backend, problem, *select(backend, problem, threads, options.kernel), threads, revision)
    except UnsupportedError:
        forced = None if options.kernel is None else find_kernel(backend, options.kernel)
        promoted = problem.mode in (Mode.FLOAT, Mode.INTEGER)
        fitting = [k for k in ([forced] if forced else backend.kernels()) if k.takes(problem)]
        if not isinstance(b, Packed) or not fitting or not (forced or promoted):
            raise
    # A named kernel, or an `a` that promotes the weights to a wider type, can need a second layout.
    for storage in [*b._variants.values(), None]:
        variant = storage or backend.pack(b._operand(), Purpose(options.fast_math, forced, problem))
        problem = pose(variant.layout)
        try:
            choice = Choice(
                backend, problem, *select(backend, problem, threads, options.kernel), threads, revision
            )
        except UnsupportedError:
            if storage is None:
                raise
        else:
            break
    b._variants.setdefault(variant.layout, variant)
    return choice


def _side_of(b: Operand | Packed) -> Side:
    return b._side if isinstance(b, Packed) else Side(b.spec, b.scaling)


def _backend_of(call: Call) -> Backend:
    b, bias, device = call.b, call.options.bias, call.device
    arrays = call.arrays() | ({"bias": bias.array} if bias else {})
    if not isinstance(b, Packed):
        return find_backend(device, arrays)
    if hasattr(device, "plan"):
        replacement: Backend = device
        return replacement
    family = b.device.partition(":")[0]
    if not b._is_on(device):
        raise ValueError(
            f"device is {device!r} but b was packed on {b.device}; use gs.pack(b, device={device!r})"
        )
    for name, array in arrays.items():
        if not array.on_host and (
            not array.spec.device.startswith(family) or find_backend(None, {name: array}) is not b._backend
        ):
            raise ValueError(
                f"{name} is on {array.spec.device} but the weights are on {b.device}, or in another context; "
                f"pack them where {name} lives"
            )
    return b._backend


class Site:
    """A place that calls come from, such as one layer, with the plans and terms that it has needed."""

    def __init__(self) -> None:
        self._prepared: dict[Hashable, _Prepared] = {}
        self._terms: dict[Hashable, Terms] = {}
        # Keyed by the caller, for plain ndarrays without `out`, and by `replay_key`.
        self.shortcuts: dict[Hashable, Callable[..., Any]] = {}

    def run(self, call: Call, form: Hashable, target: Any, shortcut_key: Hashable = None) -> Any:
        """Compute a call. `form` is `form_of(call)`, or None if `b` and the options never change here."""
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
        if out is None:
            result = backend.empty(problem.result, like)
        elif resident or not out.on_host:
            result = out
        else:
            result = backend.copy(out, like) if accumulate else backend.empty(problem.result, like)
        if plan is not None:
            if not resident and isinstance(weights, Operand):
                weights = weights._replace(array=_moved(backend, weights.array, like))
            plan(array if resident else _moved(backend, array, like), weights, result, terms.arrays)
            if shortcut_key is not None and problem.result.shape and isinstance(plan, HostPlan):
                bound = plan.bind(None if isinstance(weights, Operand) else weights, terms.arrays)
                kind = array.kind if isinstance(shortcut_key, HostKey) else "numpy"
                remember(self.shortcuts, shortcut_key, wrapping(bound, problem.result, kind, terms.result))
            elif shortcut_key is not None and resident and not array.on_host:
                bias = call.options.bias and call.options.bias.array
                replay = Replay(backend, problem, plan, terms, array, b, bias, result)
                remember(self.shortcuts, shortcut_key, replay.__call__)
        if out is None:
            target = export(
                result if resident or not array.on_host else _fetched(result, problem), array.kind
            )
        elif result is not out:
            out.numpy()[...] = _fetched(result, problem).numpy()
        if out is not None:
            note_written(out, target)
        return target if terms.result is None else quantized_result(target, terms.result)

    def _terms_for(self, call: Call, prepared: _Prepared, like: Array | None, constant: bool) -> Terms:
        a, b, options = call.a.scaling, _side_of(call.b).scaling, call.options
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


def form_of(call: Call) -> tuple[Any, ...]:
    """The `form` for a site whose weights and options change from call to call."""
    b = call.b
    return b._form if isinstance(b, Packed) else (b.spec, b.scaling and b.scaling.form), call.options.form()


def read_input(a: Any, argument: str, b: Side) -> Operand:
    """A list has no type of its own, so it takes float32 against weights that are multiplied in that."""
    operand = as_operand(a, argument)
    if isinstance(a, list | tuple):
        dtype = b.spec.dtype
        if dtype in FLOATS or b.scaling or (dtype.bits <= 8 and operand.spec.dtype is FLOAT64):
            return Operand(host_array(operand.array.numpy().astype(np.float32)))
    return operand


def read_out(out: Any) -> Array | None:
    if out is None:
        return None
    array = as_array(out, "out")
    if array.kind == "numpy" and not isinstance(out, np.ndarray) and array.handle.flags.owndata:
        raise TypeError(f"out is a {type(out).__name__}; pass an array that can be written in place")
    return array


def _prepare(call: Call, key: Hashable) -> _Prepared:
    """A plan holds no weights, so a model's layers of one shape share it."""
    shared = _SHARED.get(key)
    if shared is not None and shared.serves(call.b):
        return shared
    backend, problem, kernel, _, threads, revision = choose(call)
    resident = backend.device == "cpu" or not any(array.on_host for array in call.arrays().values())
    plan = None if problem.empty else backend.plan(problem, kernel, threads)
    return remember(_SHARED, key, _Prepared(backend, revision, problem, plan, resident))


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
