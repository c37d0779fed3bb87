"""From a call to its back end, its problem and its kernel."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

from ..core.arrays import Array, Spec, dense_strides
from ..core.backend import Backend, Purpose, is_host, table_of
from ..core.errors import UnsupportedError
from ..core.filters import FilterKernel, arrange
from ..core.kernel import Kernel
from ..core.problem import Problem, describe, mirror, with_symmetry
from ..core.rules import Mode, Side
from ..core.scope import Scope, current_scope
from ..core.selection import Explanation, find_kernel, select
from .call import Call, side_of
from .devices import find_backend
from .packed import Packed


class Choice(NamedTuple):
    problem: Problem
    kernel: Kernel
    explanation: Explanation
    threads: int


def choose(call: Call, backend: Backend) -> Choice:
    """Validate a call and select its kernel, without running or moving anything. It needs an active scope."""
    choice = _select(call, backend)
    if isinstance(call.b, Packed) and choice.problem.window:
        return choice._replace(problem=arrange(backend, choice.problem, choice.kernel, call.b))
    return choice


def _select(call: Call, backend: Backend) -> Choice:
    a, b, out, accumulate, options = call[:5]
    scope = current_scope()
    specs: dict[str, Spec] = {}

    def spec_of(name: str, array: Array) -> Spec:
        """As the back end will see it: on the host any array of its class, and on a device perhaps a copy."""
        spec = array.spec
        if is_host(backend):
            if name not in specs:
                shape, strides = scope.describe(name, array.handle)
                specs[name] = spec._replace(shape=shape, strides=strides)
            return specs[name]
        if array.on_host and name in call.arrays():
            return spec._replace(strides=dense_strides(spec.shape, spec.dtype.itemsize), swapped=False)
        return spec

    a_spec, window = spec_of("a", a.array), None
    if call.convolution:
        a_spec, window = call.convolution.over(a_spec, a.scaling)
    side = b._side if isinstance(b, Packed) else Side(spec_of("b", b.array), b.scaling)
    if options.bias:
        given = options.bias.array._replace(spec=spec_of("given_bias", options.bias.array))
        options = options._replace(bias=options.bias._replace(array=given))

    def pose(layout: Hashable) -> Problem:
        out_spec = out and spec_of("out", out)
        extras = {name: spec_of(name, array) for name, array in call.extras.items()}
        return describe(
            Side(a_spec, a.scaling), side, out_spec, accumulate, options, layout, window, spec_of, extras
        )

    table, threads = table_of(backend), backend.threads()
    problem = pose(b._storage.layout if isinstance(b, Packed) else None)
    if out is not None and out.on_host and not is_host(backend) and call.convolution is None:
        # The device gets a dense stand-in, but the caller's own `out` must not overlap itself either.
        describe(Side(a.spec, a.scaling), side_of(b), out.spec, accumulate, options)
    if is_host(backend) and options.kernel is None:
        problem = mirror(problem)
    if is_host(backend):
        problem = with_symmetry(problem)
    try:
        return Choice(problem, *select(table, problem, threads, options.kernel), threads)
    except UnsupportedError:
        forced = None if options.kernel is None else find_kernel(table, options.kernel)
        promoted = problem.mode in (Mode.FLOAT, Mode.INTEGER)
        fitting = [k for k in ([forced] if forced else backend.kernels()) if k.takes(problem)]
        if (
            not isinstance(b, Packed)
            or not fitting
            or not (forced or promoted)
            or isinstance(forced, FilterKernel)
        ):
            raise
    # A named kernel, or an `a` that promotes the weights to a wider type, can need a second layout.
    for storage in [*(held for key, held in list(b._variants.items()) if key == held.layout), None]:
        variant = storage or backend.pack(b._operand(), Purpose(options.fast_math is True, forced, problem))
        problem = pose(variant.layout)
        try:
            choice = Choice(problem, *select(table, problem, threads, options.kernel), threads)
        except UnsupportedError:
            if storage is None:
                raise
        else:
            break
    b._variants.setdefault(variant.layout, variant)
    return choice


def explanation_of(call: Call) -> Explanation:
    with Scope().active():
        return choose(call, backend_of(call)).explanation


def backend_of(call: Call) -> Backend:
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
