"""What to try on a kernel that serves convolutions only."""

import itertools
from collections.abc import Iterator

from gemmsmith.core.kernel import Capability, Kernel, Types
from gemmsmith.core.rules import Mode
from gemmsmith.verify.case import (
    CHOICES,
    EXTREMES,
    LAYOUTS,
    OFFSET_ROUNDINGS,
    ROUNDINGS,
    WINDOWS,
    Case,
    legal,
)
from gemmsmith.verify.probes import Changes, Level

_ZERO_POINTS = {"a_scale": "tensor", "a_zero": "tensor", "b_scale": "column", "b_zero": "column"}
_WINOGRAD_WINDOWS = ("same", "unpadded", "overpadded")


def cases(kernel: Kernel, device: str, level: Level) -> Iterator[Case]:
    """Each group of them shares its compiled code."""
    grouped, lanes = Capability.BATCHES in kernel.capabilities, kernel.tile[1]
    shape: Changes = (
        _groups(lanes + 3, 1, 1) if grouped else {"k": lanes + 3, "n": lanes + 5, "winograd": True}
    )
    common = Case(device, kernel.name, "conv", m=9, bias="row").but(**_ZERO_POINTS, **shape)
    typed = [common.but(a=a, b=b) for types in kernel.types for a, b in _pairs(types, level)]
    geometries = _grouped(lanes, level) if grouped else _dense(lanes, level)
    variations = [*geometries, *_epilogues(kernel, level)]
    if kernel.types[0].mode is Mode.EXACT:
        variations += [{"values": values} for values in EXTREMES]
        variations.append({"values": "max_max", "rounding": "ruy"})
    every = [*typed, *(typed[0].but(**changes) for changes in variations)]
    for seed, case in enumerate(every):
        yield legal(case.but(seed=seed, edge=CHOICES["edge"][seed % 2]))


def _pairs(types: Types, level: Level) -> list[tuple[str, str]]:
    """Every type on each side; for a smoke test, one."""
    a, b = (
        [name for name in CHOICES[side] if name in {dtype.name for dtype in getattr(types, side)}]
        for side in "ab"
    )
    count = 1 if level == "smoke" else max(len(a), len(b))
    return [(a[index % len(a)], b[index % len(b)]) for index in range(count)]


def _groups(count: int, channels: int, filters: int) -> Changes:
    return {"groups": count, "k": channels, "n": count * filters}


def _grouped(lanes: int, level: Level) -> Iterator[Changes]:
    yield from ({"m": width, "a_layout": "padded", "values": "nan"} for width in (1, 12, 17))
    yield _groups(3, 1, 3) | {"window": "dilated"}
    if level == "smoke":
        return
    yield _groups(2 * lanes, 1, 1) | {"window": "strided"}
    yield _groups(2, 1, lanes + 1) | {"window": "line"}
    yield _groups(5, min(2, lanes // 2), lanes // 2) | {"window": "large"}
    if level == "full":
        yield from ({"window": window} for window in WINDOWS)
        sizes = itertools.product({1, max(lanes // 2 - 1, 1), lanes // 2}, repeat=2)
        yield from (_groups(count, *size) for size in sizes for count in (2, lanes))


def _dense(lanes: int, level: Level) -> Iterator[Changes]:
    yield from ({"window": window, "a_layout": "padded"} for window in _WINOGRAD_WINDOWS)
    if level == "smoke":
        return
    yield from ({"m": width, "k": 1 + 7 * width} for width in (1, 2, 3, 4, 11, 23))
    yield {"values": "nan", "m": 30}
    yield {"m": 70, "k": 130, "n": 8 * lanes + 1}
    if level == "full":
        yield from ({"m": 1 + n % 13, "n": n} for n in (1, lanes, 2 * lanes, 4 * lanes, 12 * lanes))
        yield {"k": 2100}


def _epilogues(kernel: Kernel, level: Level) -> Iterator[Changes]:
    yield {"bias": "full", "alpha": 1.5, "beta": -0.5, "accumulate": True, "activation": "silu"} | {
        "out_layout": "padded",
        "residual": "full",
        "gate": "out",
    }
    exact = kernel.types[0].mode is Mode.EXACT
    roundings = ROUNDINGS if exact and level != "smoke" else ROUNDINGS[:1]
    yield from ({"rounding": rounding, "activation": "relu6"} for rounding in roundings)
    if level == "full":
        yield from ({side: layout} for side in ("a_layout", "b_layout", "out_layout") for layout in LAYOUTS)
        yield from ({"activation": name} for name in CHOICES["activation"][1:])
        yield from ({"rounding": rounding} for rounding in OFFSET_ROUNDINGS)
        yield from ({"residual": spread, "gate": spread} for spread in CHOICES["gate"])
        yield from ({"bias": bias, "out_layout": "fresh"} for bias in CHOICES["bias"])
