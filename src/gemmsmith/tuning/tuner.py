"""Searching for a GPU's fastest kernels in a time budget. Only a candidate with a right answer is timed."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from statistics import median
from typing import Any

import numpy as np

from ..core.arrays import Array, host_array
from ..core.backend import Purpose
from ..core.errors import KernelError
from ..core.options import read_options
from ..core.problem import Problem, describe
from ..core.quantized import Operand, as_operand
from ..core.rules import Side
from ..core.terms import make_terms
from ..core.tuning import Rig, Shape
from . import rig_for
from .samples import KINDS, Sample

_TIMING = 0.005  # seconds for one measurement
_GAIN = 0.98  # a smaller difference may be noise


def tune(
    device: str,
    shapes: list[Shape] | None,
    dtypes: list[str] | None,
    budget_seconds: float,
    progress: Callable[[float, str], None],
) -> list[dict[str, Any]]:
    """Tune each shape and kind of product, with packed and with plain weights, and say what was found.

    Results are written to the tuning file as they come. The candidate that is under way when the time runs
    out is finished.
    """
    if unknown := set(dtypes or ()) - set(KINDS):
        raise ValueError(f"{unknown.pop()!r} is not a kind of product; use any of {', '.join(KINDS)}")
    if shapes and min(map(min, shapes)) < 1:
        raise ValueError(f"shapes is {shapes}; every size must be at least 1")
    rig = rig_for(device)
    # The most rows come first, since they decide how weights are laid out.
    tasks = [
        (name, shape, packed)
        for packed in (True, False)
        for name in dtypes or rig.default_kinds
        for shape in sorted(set(shapes or rig.default_shapes), reverse=True)
        if packed or rig.holds(KINDS[name].b)
    ]
    start, results = time.monotonic(), []
    for index, (name, shape, packed) in enumerate(tasks):
        left = start + budget_seconds - time.monotonic()
        if left <= 0:
            break
        deadline = time.monotonic() + left / (len(tasks) - index)
        kind, (m, n, k) = KINDS[name], shape
        rig.check_size(max(m * k * kind.a.itemsize, k * n * kind.b.itemsize, m * n * kind.a.itemsize))
        search = _Search(Trial(rig, Sample(kind, m, n, k), packed))
        heading = f"{name} {m}×{n}×{k}, {'packed' if packed else 'plain'}"
        for kernel in search.run(deadline):
            progress(min((time.monotonic() - start) / budget_seconds, 1.0), f"{heading}: {kernel}")
        if search.best is not None:
            results.append({"dtype": name, "shape": list(shape), "packed": packed, **search.summary()})
    progress(1.0, "done")
    return results


class Trial:
    """One sample on the device, ready to be run by any candidate."""

    def __init__(self, rig: Rig, sample: Sample, packed: bool) -> None:
        self.rig, self._sample, self._packed = rig, sample, packed
        a, b = as_operand(sample.input(sample.a), "a"), as_operand(sample.weights(sample.b), "b")
        self._a, self._b = (side._replace(array=self._copy(side.array)) for side in (a, b))
        defaults = dict.fromkeys(
            ("bias", "activation", "out_dtype", "requantize", "quantize_input", "kernel")
        )
        self._options = read_options(**{**defaults, "alpha": 1.0, "beta": 1.0, **sample.options})
        self._copies = rig.copies_past_cache(sample.nbytes)
        self._inputs = [self._copy(self._a.array) for _ in range(self._copies)]
        self._weights: dict[Hashable, list[Any]] = {}
        self.problem = self._pose(self._weights_for(Purpose(self._options.fast_math is True))[0])
        terms = make_terms(self.problem.epilogue, a.scaling, b.scaling, self._options)
        self._terms = {name: self._copy(term) for name, term in terms.arrays.items()}
        result = self.problem.result
        self._spoiled = self._copy(host_array(np.full(result.shape, 113, result.dtype.numpy)))

    def _copy(self, array: Array) -> Array:
        return self.rig.backend.copy(array, None)

    def _pose(self, b: Any) -> Problem:
        left, right = (Side(side.spec, side.scaling) for side in (self._a, self._b))
        return describe(left, right, None, False, self._options, b.layout if self._packed else None)

    def _weights_for(self, purpose: Purpose) -> list[Any]:
        """Copies of `b`, which are kept while candidates read the same layout."""

        def make() -> Any:
            if self._packed:
                return self.rig.backend.pack(self._b, purpose)
            return Operand(self._copy(self._b.array), self._b.scaling)

        first = make()
        layout = first.layout if self._packed else None
        if layout not in self._weights:
            self._weights = {layout: [first, *(make() for _ in range(self._copies - 1))]}
        return self._weights[layout]

    def prepare(self, candidate: Any) -> tuple[list[Callable[[], None]], str | None]:
        """A call for each copy of the operands, and what is wrong with the answer."""
        weights = self._weights_for(Purpose(self._options.fast_math is True, self.rig.kernel(candidate)))
        plan = self.rig.plan(self._pose(weights[0]), candidate)
        out = self._copy(self._spoiled)  # so that an earlier candidate's answer cannot pass
        calls = [partial(plan, a, b, out, self._terms) for a, b in zip(self._inputs, weights, strict=True)]
        calls[0]()
        return [*calls], self._sample.mismatch(out.numpy())


class _Search:
    def __init__(self, trial: Trial) -> None:
        self._trial, self._rig = trial, trial.rig
        self._times: dict[Any, float] = {}  # infinite for a candidate that is wrong or does not run
        self._wrong = 0
        self.best: Any = None

    def run(self, deadline: float) -> Iterator[str]:
        """Gives each candidate's name before trying it."""
        rig, problem = self._rig, self._trial.problem
        for candidate in rig.candidates(problem, self._times):
            if self._times and time.monotonic() > deadline:
                return
            yield rig.kernel(candidate).name
            seconds = self._times[candidate] = self._measure(candidate)
            if seconds < self._best_seconds * _GAIN:
                self.best = candidate
                rig.keep(problem, candidate, seconds)

    @property
    def _best_seconds(self) -> float:
        return math.inf if self.best is None else self._times[self.best]

    def _measure(self, candidate: Any) -> float:
        try:
            calls, mismatch = self._trial.prepare(candidate)
        except KernelError:
            return math.inf
        if mismatch:
            self._wrong += 1
            return math.inf
        timer = self._rig.record(calls)
        first = timer(_TIMING)
        return first if first > self._best_seconds else median([first, timer(_TIMING), timer(_TIMING)])

    def summary(self) -> dict[str, Any]:
        return {
            **self._rig.describe(self.best),
            "seconds": self._best_seconds,
            "speedup": next(filter(math.isfinite, self._times.values())) / self._best_seconds,
            "tried": len(self._times),
            "wrong": self._wrong,
        }
