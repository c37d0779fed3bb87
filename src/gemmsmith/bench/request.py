"""What a benchmark run is asked to measure."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gemmsmith.bench.shapes import SUITES, Shape

Progress = Callable[[float, str], None]
"""Receives the fraction of the work that is done, and a description of the current step."""


@dataclass(frozen=True)
class Request:
    """An empty tuple, or None, leaves the choice to the device and the workload."""

    device: str = "cpu"
    workloads: tuple[str, ...] = ()
    suites: tuple[str, ...] = ()
    shapes: tuple[Shape, ...] = ()
    threads: tuple[int, ...] = ()
    peers: tuple[str, ...] | None = None
    seconds: float = 0.15
    """Timing for one contender on one shape, all rounds together."""
    rounds: int = 5
    rotate: bool | None = None
    """Whether to cycle through copies of the weights, so that none is read from a cache."""
    kernel: str | None = None
    models: tuple[str | Path, ...] = ()
    """Whole models: those of the suite by name, and ONNX files."""
    sizes: dict[str, int] = field(default_factory=dict)
    """Of the files' open axes."""
    inputs: dict[str, Any] = field(default_factory=dict)
    """Arrays for the files' inputs; the rest are random."""

    def suites_or(self, *default: str) -> tuple[str, ...]:
        """The suites asked for, or `default` if neither suites nor shapes were."""
        return self.suites if self.suites or self.shapes else default

    def shapes_or(self, *default: str) -> list[Shape]:
        """Every shape asked for, or those of the `default` suites if none was."""
        return [shape for suite in self.suites_or(*default) for shape in SUITES[suite]] + list(self.shapes)
