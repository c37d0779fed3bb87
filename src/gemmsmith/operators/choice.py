"""From a call to its back end, its problem and its kernel."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

from ..core.arrays import Spec, dense_strides
from ..core.backend import Backend, Purpose
from ..core.errors import UnsupportedError
from ..core.kernel import Kernel
from ..core.problem import Problem, describe, mirror
from ..core.rules import Mode, Side
from ..core.selection import Explanation, find_kernel, select
from .call import Call, side_of
from .devices import find_backend
from .packed import Packed


class Choice(NamedTuple):
    backend: Backend
    problem: Problem
    kernel: Kernel
    explanation: Explanation
    threads: int
    revision: Hashable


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
        describe(Side(a.spec, a.scaling), side_of(b), out.spec, accumulate, options)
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
