"""Timing the likeliest kernels and cuts of K on one card, within a time budget."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..core.arrays import Array, host_array
from ..core.backend import Purpose
from ..core.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT4, INT8, DType
from ..core.kernel import needs, objections
from ..core.options import Options
from ..core.problem import describe
from ..core.quantized import BLOCK_UNIT, Operand, Scaling
from ..core.requantize import Requantize
from ..core.rules import Side
from ..core.terms import make_terms
from ..core.tuning import Shape, check_shapes, share_time
from . import cost
from .cards import named_card
from .device import CudaBackend, backend_for
from .plan import CudaPlan
from .table import CudaKernel
from .winners import Measured, problem_key


class _Kind(NamedTuple):
    a: DType
    b: DType
    options: Options = Options()
    block: int | None = None


_KINDS = {
    "float32": _Kind(FLOAT32, FLOAT32),
    "fast-math": _Kind(FLOAT32, FLOAT32, Options(fast_math=True)),
    "float16": _Kind(FLOAT16, FLOAT16),
    "bfloat16": _Kind(BFLOAT16, BFLOAT16),
    "int8": _Kind(INT8, INT8, Options(requantize=Requantize(1e4))),
    "int8-weights": _Kind(FLOAT16, INT8),
    "int4": _Kind(FLOAT16, INT4, block=BLOCK_UNIT),
}
_DEFAULT_KINDS = ["float16", "int8", "int4"]
_DEFAULT_SHAPES = [(m, n, 4096) for n in (4096, 11008) for m in (1, 16, 128, 2048)]
_HOPELESS = 2.0  # an option whose estimate is this many times the best one's is not tried
_TIMING_SECONDS = 0.004
_POOL_LENGTH = 100_003


def tune(
    device: str,
    shapes: list[Shape] | None,
    dtypes: list[str] | None,
    budget_seconds: float,
    progress: Callable[[float, str], None],
) -> list[dict[str, Any]]:
    """Tune each kind of product at each shape, packed weights first, keeping results as they come."""
    names, shapes = dtypes or _DEFAULT_KINDS, shapes or _DEFAULT_SHAPES
    if unknown := set(names) - set(_KINDS):
        raise ValueError(f"{unknown.pop()!r} is not tuned on CUDA; use any of {', '.join(_KINDS)}")
    check_shapes(shapes)
    backend = backend_for(named_card(device))
    # No GPU array holds 4-bit values, so those are always packed.
    tasks = [
        (name, shape, packed)
        for packed in (True, False)
        for name in names
        for shape in shapes
        if packed or _KINDS[name].b is not INT4
    ]
    start, results = time.monotonic(), []
    for turn in share_time(tasks, budget_seconds):
        progress((time.monotonic() - start) / budget_seconds, str(turn))
        rig = _Rig(backend, _KINDS[turn.name], turn.shape, turn.packed)
        timings = list(rig.search(turn.deadline))
        measured: Measured = {kernel: option for option, kernel in sorted(timings, reverse=True)}
        backend.tuning.keep(problem_key(rig.problem), measured)
        best, kernel = min(timings)
        found = {"kernel": kernel, **best._asdict(), "speedup": timings[0][0].seconds / best.seconds}
        results.append({**turn.heading(), **found, "tried": len(timings)})
    progress(1.0, "done")
    return results


def _random(shape: tuple[int, int], dtype: DType) -> Array:
    generator = np.random.default_rng(0)
    pool: NDArray[Any]
    if dtype.is_float:
        pool = generator.normal(0, 0.1, _POOL_LENGTH)
    else:
        pool = generator.integers(dtype.lowest, dtype.highest + 1, _POOL_LENGTH)
    return host_array(np.resize(pool.astype(dtype.numpy), shape))


class _Rig:
    """Enough copies of one problem's operands to defeat the cache."""

    def __init__(self, backend: CudaBackend, kind: _Kind, shape: Shape, packed: bool) -> None:
        from .timing import Stopwatch, copies_past_cache

        m, n, k = shape
        self._backend, self._stopwatch = backend, Stopwatch(backend.card)
        scaling = None
        if kind.block:
            scaling = Scaling.of(np.full((), 0.01, np.float32), np.zeros((), np.int32), kind.block)
        a, b = (backend.copy(_random(*side), None) for side in (((m, k), kind.a), ((k, n), kind.b)))

        def weights() -> Any:
            if packed:
                return backend.pack(Operand(b, scaling), Purpose(kind.options.fast_math))
            return Operand(backend.copy(b, None), scaling)

        copies = copies_past_cache(backend.card, k * (m * kind.a.bits + n * kind.b.bits) // 8)
        self._operands = [(backend.copy(a, None), weights()) for _ in range(copies)]
        layout = self._operands[0][1].layout if packed else None
        self.problem = describe(Side(a.spec, None), Side(b.spec, scaling), None, False, kind.options, layout)
        terms = make_terms(self.problem.epilogue, None, scaling, kind.options).arrays
        self._terms = {name: backend.copy(term, None) for name, term in terms.items()}
        self._out = backend.empty(self.problem.result, None)

    def search(self, deadline: float) -> Iterator[tuple[cost.Option, str]]:
        """Measurements and their kernels' names, starting with the model's own choice."""
        problem, backend = self.problem, self._backend
        able = [
            kernel for kernel in backend.kernels() if not any(objections(kernel, problem, needs(problem)))
        ]
        options = [
            (option, kernel) for kernel in able for option in cost.options(problem, kernel, backend.card)
        ]
        options.sort(key=lambda entry: entry[0])
        for option, kernel in options:
            yield option._replace(seconds=self._measure(kernel, option)), kernel.name
            if time.monotonic() > deadline or option.seconds > _HOPELESS * options[0][0].seconds:
                return

    def _measure(self, kernel: CudaKernel, option: cost.Option) -> float:
        plan = CudaPlan(self._backend.memory, self.problem, kernel, option.parts)
        calls = [functools.partial(plan, a, b, self._out, self._terms) for a, b in self._operands]
        return self._stopwatch.record(calls).seconds(_TIMING_SECONDS)
