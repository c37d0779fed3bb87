"""A GPU's kernel that does not build or start gives way to the next best."""

from __future__ import annotations

import math
import warnings
from collections.abc import Hashable
from typing import Any, Protocol

from .backend import Backend
from .errors import KernelError
from .kernel import Kernel
from .problem import Problem
from .scope import Scope
from .selection import select


class Failures:
    """The kernels that have failed on one device, each with the types that it was built for."""

    def __init__(self) -> None:
        self._failed: set[Hashable] = set()

    def __len__(self) -> int:
        return len(self._failed)

    def add(self, problem: Problem, kernel: Kernel) -> None:
        self._failed.add(_key(problem, kernel))

    def penalty(self, problem: Problem, kernel: Kernel) -> float:
        """To be added to the kernel's estimate."""
        return math.inf if self._failed and _key(problem, kernel) in self._failed else 0.0


def _key(problem: Problem, kernel: Kernel) -> Hashable:
    return kernel.name, problem.a.dtype, problem.b.dtype, problem.epilogue, problem.window is None


class Gpu(Backend, Protocol):
    failures: Failures


class FallingBack:
    """A `Plan` for a kernel that was not asked for by name. One that fails has written no result."""

    def __init__(self, backend: Gpu, problem: Problem, kernel: Kernel) -> None:
        self._backend, self._problem = backend, problem
        self._current = kernel, backend.plan(problem, kernel, 1)

    def __call__(self, *arguments: Any) -> None:
        backend, problem = self._backend, self._problem
        while True:
            kernel, plan = self._current
            try:
                plan(*arguments)
                return
            except KernelError as error:
                backend.failures.add(problem, kernel)
                with Scope().active():
                    other, _ = select(backend, problem, 1)
                if backend.estimate(problem, other, 1) == math.inf:
                    raise
                warnings.warn(
                    f"{kernel.name} gives way to {other.name}: {error}", RuntimeWarning, stacklevel=2
                )
                self._current = other, backend.plan(problem, other, 1)
