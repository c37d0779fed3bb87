"""The tuner's measurements, and the problems that each stands for."""

from __future__ import annotations

import math
from typing import Any

from ..core.problem import Problem
from ..core.tuning import TuningFile, size_class
from .cost import Option
from .gpu import Gpu
from .tiles import Cut

Measured = dict[str, Option]  # by kernel name

_VERSION = 1
_MOST_PARTS = 1024


def tuning_file(gpu: Gpu) -> TuningFile[Measured]:
    return TuningFile(f"CUDA {gpu.card.name}", gpu.driver_version, _VERSION, _parse)


def problem_key(problem: Problem) -> str:
    """N and K must match, since they decide how evenly tiles fill the card; M need only be near."""
    rows, _, _ = size_class(problem.m, problem.n, problem.k)
    b = "packed" if problem.packed else "plain" if problem.b.contiguous else "transposed"
    b += " filters" * (problem.window is not None)
    types = f"{problem.mode.name} {problem.a.dtype.bits}×{problem.b.dtype.bits} bits"
    return f"{types}{' fast' * problem.fast_math}, {b}, {problem.batches} of {rows}×{problem.n}×{problem.k}"


def _parse(stored: Any) -> Measured:
    """Each kernel has its seconds and then the fields of a `Cut`, of which 0.1.0 wrote only the first."""
    measured = {name: Option(float(seconds), Cut(*cut)) for name, (seconds, *cut) in stored.items()}
    for name, (seconds, cut) in measured.items():
        if not (
            0 < seconds < math.inf
            and all(type(size) is int for size in cut)
            and 1 <= cut.parts <= _MOST_PARTS
        ):
            raise ValueError(f"{name} has {seconds} seconds and {cut}")
    return measured
