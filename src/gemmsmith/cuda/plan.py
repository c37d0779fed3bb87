"""Running one problem with one kernel, on whatever arrays each call brings."""

from __future__ import annotations

from collections.abc import Hashable, Mapping

from ..core.arrays import Array
from ..core.backend import Storage
from ..core.dtypes import UINT8, DType
from ..core.problem import Problem
from ..core.quantized import Operand
from .gpu import Runner
from .launch import VECTOR_BYTES
from .libraries import address_of
from .memory import Memory
from .schedule import schedule
from .steps import SCRATCH
from .table import CudaKernel
from .tiles import Cut
from .weights import Layout, PackedWeights


class CudaPlan:
    def __init__(self, memory: Memory, problem: Problem, kernel: CudaKernel, cut: Cut) -> None:
        self._memory, self._problem, self._kernel, self._cut = memory, problem, kernel, cut
        # Alignment belongs to an address, not to the problem, so each pattern of it has its own code.
        self._programs: dict[frozenset[str], tuple[Runner, int]] = {}
        self._blocks: tuple[Hashable, dict[str, Array]] = None, {}

    def __call__(self, a: Array, b: Operand | Storage, out: Array, terms: Mapping[str, Array]) -> None:
        memory = self._memory
        library = memory.library(a.kind)
        stream = library.stream()
        addresses = {"a": address_of(a), "out": address_of(out)}
        if isinstance(b, PackedWeights):
            addresses.update(b.addresses)
        else:
            assert isinstance(b, Operand)
            addresses["b"] = address_of(b.array)
            if self._problem.block:
                terms = {**terms, **self._block_parameters(b, a)}
        for name, term in terms.items():
            addresses[name] = address_of(term)
        misaligned = frozenset([name for name, address in addresses.items() if address % VECTOR_BYTES])
        if misaligned:
            self._check_elements(addresses)
        run, scratch_bytes = self._programs.get(misaligned) or self._build(misaligned)
        if scratch_bytes:
            # The library reuses it only for later work on this stream, so it need not outlive the call.
            scratch = Array(library.empty((scratch_bytes,), UINT8), a.spec, a.kind)
            addresses[SCRATCH] = address_of(scratch)
        if terms and memory.gpu.is_capturing(stream):
            memory.keep_uploads(terms.values())
        run(addresses, stream)

    def _build(self, misaligned: frozenset[str]) -> tuple[Runner, int]:
        gpu = self._memory.gpu
        steps = schedule(self._problem, self._kernel, gpu.card, self._cut, misaligned)
        self._programs[misaligned] = program = gpu.load(steps.launches), steps.scratch_bytes
        return program

    def _check_elements(self, addresses: Mapping[str, int]) -> None:
        problem = self._problem
        for name, placed in {"a": problem.a, "b": problem.b, "out": problem.out, **problem.terms}.items():
            require_aligned(name, addresses[name], placed.dtype)

    def _block_parameters(self, b: Operand, like: Array) -> dict[str, Array]:
        """Those of a `b` that is not packed; they travel again only when `b` changes."""
        assert b.scaling is not None
        token, arrays = self._blocks
        if token != b.scaling.token:
            arrays = self._memory.upload_all(Layout.of(b)[0].block_parameters(b.scaling, b.spec.shape), like)
            self._blocks = b.scaling.token, arrays
        return arrays


def require_aligned(name: str, address: int, dtype: DType) -> None:
    if address % dtype.itemsize:
        raise ValueError(f"{name} starts at an address that a GPU cannot read as {dtype}; pass {name}.copy()")
