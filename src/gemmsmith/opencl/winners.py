"""What the tuner found: the best kernel for each class of problem."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import pyopencl as cl

from ..core.problem import Problem
from ..core.tuning import TuningFile, size_class
from .config import Config

_VERSION = 1


class Winner(NamedTuple):
    config: Config
    shape: tuple[int, int, int]  # that it was measured on
    seconds: float

    def to_json(self) -> dict[str, Any]:
        return {"config": self.config.to_json(), "shape": list(self.shape), "seconds": self.seconds}

    @staticmethod
    def parse(stored: Any) -> Winner:
        m, n, k = stored["shape"]
        seconds = stored["seconds"]
        if not all(type(size) is int and 0 < size < 2**31 for size in (m, n, k)):
            raise ValueError(f"{stored['shape']} is not a shape")
        if type(seconds) is not float or not 0 < seconds < math.inf:
            raise ValueError(f"{seconds!r} is not a time")
        return Winner(Config(**stored["config"]), (m, n, k), seconds)


def tuning_file(device: cl.Device) -> TuningFile[Winner]:
    driver = f"{device.platform.name.strip()} {device.driver_version.strip()}"
    return TuningFile(device.name.strip(), driver, _VERSION, Winner.parse)


def weights_key(problem: Problem, packed: bool) -> str:
    """The start of `problem_key`, which problems share if they could use the same `b`."""
    _, n, k = size_class(problem.m, problem.n, problem.k)
    # Signs, and which 16-bit float it is, do not change the speed.
    a, b = (f"{'f' if dtype.is_float else 'i'}{dtype.bits}" for dtype in (problem.a.dtype, problem.b.dtype))
    rounded = " fast_math" if problem.fast_math else ""
    return f"{problem.mode.name.lower()} {a}*{b}{rounded} {'packed' if packed else 'plain'} k={k} n={n} "


def problem_key(problem: Problem) -> str:
    batches, m, _ = size_class(problem.batches, problem.m, 1)
    filters = " filters" if problem.window else ""
    return f"{weights_key(problem, problem.packed)}m={m} batches={batches}{filters}"
