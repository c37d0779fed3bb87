"""Both ends of each size class, from many threads at once, so that calls share plans while they run."""

import random
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from gemmsmith.core.scope import class_tops
from gemmsmith.verify.case import Case, legal
from gemmsmith.verify.memory import Memory
from gemmsmith.verify.probes import Level
from gemmsmith.verify.table import Report

_CALLERS = 8
_LARGEST: dict[Level, int] = {"smoke": 8, "quick": 64, "full": 2048}
_LARGEST_IMAGE = 32
_FAMILIES: list[dict[str, Any]] = [
    {"entry": "matmul", "bias": "row"},
    {"entry": "layer", "a": "uint8", "b": "int8", "a_scale": "row", "a_zero": "row", "b_scale": "column"},
    {"entry": "matmul", "b_layout": "transposed", "batch": "both", "out_layout": "padded"},
    {"entry": "matmul", "a": "uint8", "b": "int8", "a_layout": "padded"},
    {"entry": "layer", "a": "bfloat16", "b": "bfloat16", "batch": "a", "activation": "gelu"},
    {"entry": "packed", "b": "int4", "b_scale": "block", "quantize_input": "block"},
    {"entry": "conv"},
]


def _cases(device: str, level: Level) -> Iterator[Case]:
    for family in _FAMILIES[: 2 if level == "smoke" else None]:
        largest = min(_LARGEST[level], _LARGEST_IMAGE) if family["entry"] == "conv" else _LARGEST[level]
        ends = sorted({top + step for top in class_tops(largest) for step in (0, 1)})
        base = Case(device, m=13, n=24, k=40).but(**family)
        yield from (legal(base.but(**{axis: size})) for axis in "mnk" for size in ends)


def check_size_classes(
    device: str = "cpu",
    level: Level = "quick",
    memory: Memory | None = None,
    announce: Callable[[Case], object] = lambda case: None,
) -> Report:
    report, cases = Report("size classes"), list(_cases(device, level))

    def check(case: Case) -> Report:
        own = Report("")
        own.attempt(case, memory, may_refuse=False)
        return own

    with ThreadPoolExecutor(_CALLERS) as pool:
        # Neighbours share a class, so they run together, and in either order.
        for start in range(0, len(cases), _CALLERS):
            group = cases[start : start + _CALLERS]
            announce(group[0])
            for own in pool.map(check, random.Random(start).sample(group, len(group))):
                report.ran += own.ran
                report.failures += own.failures
    return report
