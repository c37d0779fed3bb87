"""The core's `Backend` for one OpenCL device in one context."""

from __future__ import annotations

import threading
from collections.abc import Hashable, Sequence
from typing import cast
from weakref import WeakValueDictionary

import pyopencl as cl

from ..core.arrays import Array, Spec, dense_strides
from ..core.backend import Purpose
from ..core.dtypes import BYTES, FLOATS, NIBBLES
from ..core.errors import UnsupportedError
from ..core.fallback import Failures
from ..core.kernel import Kernel, needs, objections
from ..core.options import Options
from ..core.problem import Problem, describe
from ..core.quantized import Operand
from ..core.rules import Side
from ..core.tuning import TuningFile
from . import cost, memory, weights
from .config import Config
from .discovery import device_at, find_devices
from .layout import ROWS, VECTOR_PANELS, Layout
from .plan import Plan
from .profile import read_profile
from .recipe import b_layout
from .runtime import Runtime
from .table import Row, make_rows
from .winners import Winner, problem_key, tuning_file, weights_key

_MANY_ROWS = 4096  # weights are laid out for large products; a gemv reads any layout
_THIN = 4
_LOSER = 1.01  # what lost to a tuned kernel is estimated to be at least this much slower


class OpenClBackend:
    def __init__(self, context: cl.Context, device: cl.Device) -> None:
        known = find_devices()
        self.device = f"opencl:{known.index(device)}" if device in known else "opencl"
        self.profile = read_profile(device)
        self.runtime = Runtime(context, device, self.profile)
        self.tuning = _tuning_files.setdefault(device, tuning_file(device))
        self.failures = Failures()
        self._rows: tuple[int, list[Row]] = -1, []

    def kernels(self) -> Sequence[Row]:
        revision = self.tuning.revision
        if self._rows[0] != revision:
            self._rows = (
                revision,
                make_rows(self.profile, (won.config for won in self.tuning.entries().values())),
            )
        return self._rows[1]

    def threads(self) -> int:
        return 1

    def revision(self) -> Hashable:
        return self.tuning.revision + len(self.failures)

    def arithmetic(self, problem: Problem, able: Sequence[Kernel]) -> None:
        return None

    def estimate(self, problem: Problem, kernel: Kernel, threads: int) -> float:
        return self._seconds(problem, cast(Row, kernel).config) + self.failures.penalty(problem, kernel)

    def _seconds(self, problem: Problem, config: Config) -> float:
        modelled = cost.estimate(problem, config, self.profile)
        winner = self._winner(problem)
        if winner is None:
            return modelled
        m, n, k = winner.shape
        measured = winner.seconds * problem.m * problem.n * problem.k / (m * n * k)
        return measured if config == winner.config else max(modelled, measured * _LOSER)

    def _winner(self, problem: Problem) -> Winner | None:
        """The tuner's choice, unless these weights were packed in a layout that it would have to change."""
        winner = self.tuning.entries().get(problem_key(problem))
        if winner is None or not any(row.config == winner.config for row in self.able(problem)):
            return None
        read_as_stored = problem.b.dtype.is_float or problem.a.dtype in BYTES
        if problem.packed and read_as_stored and b_layout(problem, winner.config) != problem.layout:
            return None
        return winner

    def able(self, problem: Problem) -> list[Row]:
        needed = needs(problem)
        return [row for row in self.kernels() if row.automatic and not any(objections(row, problem, needed))]

    def pack(self, b: Operand, purpose: Purpose) -> weights.Weights:
        dtype = b.spec.dtype
        if dtype not in FLOATS | BYTES | NIBBLES:
            raise UnsupportedError(
                f"b is {dtype}, which {self.device} does not take; cast it to float32, or use device='cpu'"
            )
        return weights.pack(self.runtime, b, self.layout_for(b, purpose))

    def layout_for(self, b: Operand, purpose: Purpose) -> Layout:
        dtype = b.spec.dtype
        if dtype in NIBBLES or (b.scaling and b.scaling.block):
            return VECTOR_PANELS  # only a gemv reads these as they are
        batches, columns, _ = weights.extent_of(b.spec.shape)
        depthwise = purpose.kernel is not None and cast(Row, purpose.kernel).config.method == "depthwise"
        if depthwise or (batches > 1 and columns <= _THIN):
            return ROWS  # as a depthwise convolution has them; any panel would be mostly padding
        problem = _large_product(b.spec, purpose.fast_math)
        able = [row.config for row in self.able(problem)]
        prefix = weights_key(problem, packed=True)
        tuned = [won for key, won in self.tuning.entries().items() if key.startswith(prefix)]
        preferred = [won.config for won in sorted(tuned, key=lambda won: -won.shape[0])]
        if purpose.kernel is not None and not any(objections(purpose.kernel, problem, needs(problem))):
            preferred.insert(0, cast(Row, purpose.kernel).config)
            able.append(preferred[0])
        preferred += sorted(able, key=lambda config: cost.estimate(problem, config, self.profile))
        choices = (
            config
            for config in preferred
            if config in able and config.method not in ("native", "gemv", "depthwise")
        )
        return next((config.b_layout(dtype) for config in choices), VECTOR_PANELS)

    def plan(self, problem: Problem, kernel: Kernel, threads: int) -> Plan:
        return Plan(self.runtime, problem, cast(Row, kernel).config)

    def empty(self, spec: Spec, like: Array | None) -> Array:
        return memory.empty(self.runtime, spec, like)

    def copy(self, array: Array, like: Array | None) -> Array:
        return (memory.upload if array.on_host else memory.duplicate)(self.runtime, array, like)

    def overlaps(self, first: Array, second: Array) -> bool:
        return not first.on_host and memory.overlaps(first, second)


def _large_product(b: Spec, fast_math: bool) -> Problem:
    """Many rows of `b`'s own type against a plain `b`, so that every layout costs the same to make."""

    def side(shape: tuple[int, ...]) -> Side:
        return Side(Spec(shape, dense_strides(shape, b.dtype.itemsize), b.dtype), None)

    rows = (_MANY_ROWS, weights.extent_of(b.shape).k)
    return describe(side(rows), side(b.shape), None, False, Options(fast_math=fast_math))


_tuning_files: dict[cl.Device, TuningFile[Winner]] = {}
_own: dict[cl.Device, OpenClBackend] = {}
# A caller's context is let go once no layer or plan uses it.
_by_place: WeakValueDictionary[tuple[cl.Context, cl.Device], OpenClBackend] = WeakValueDictionary()
_lock = threading.Lock()


def backend_for(index: int | None, arrays: Sequence[Array]) -> OpenClBackend:
    named = None if index is None and arrays else device_at(index or 0)
    with _lock:
        if named is not None and not arrays:
            if named not in _own:
                _own[named] = _backend_at(cl.Context([named]), named)
            return _own[named]
        return _backend_at(*_place_of(arrays, named))


def _backend_at(context: cl.Context, device: cl.Device) -> OpenClBackend:
    backend = _by_place.get((context, device))
    if backend is None:
        backend = _by_place[context, device] = OpenClBackend(context, device)
    return backend


def _place_of(arrays: Sequence[Array], named: cl.Device | None) -> tuple[cl.Context, cl.Device]:
    context = arrays[0].handle.context
    if any(array.handle.context != context for array in arrays):
        raise ValueError(
            "the arrays belong to different OpenCL contexts; create them all on queues of one context"
        )
    devices = [array.handle.queue.device for array in arrays if array.handle.queue is not None]
    device = devices[0] if devices else next((d for d in context.devices if d == named), context.devices[0])
    if any(other != device for other in devices):
        raise ValueError("the arrays' queues are on different devices; use .with_queue() to choose one")
    if named is not None and named != device:
        raise ValueError(
            f"device names {named.name.strip()}, but the arrays are on {device.name.strip()}; "
            "leave device= out"
        )
    return context, device
