"""What to try on a kernel, worked out from its row of the table.

Each distinct type or epilogue costs a compilation, so options are covered in a few bundles, and the many
shapes and layouts share one.
"""

import itertools
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

from gemmsmith.core.kernel import Capability, Kernel, Types, needs
from gemmsmith.core.rules import Mode
from gemmsmith.verify.case import BYTES, CHOICES, EXTREMES, FLOATS, LAYOUTS, ONE_OFF_ONLY, Case, legal
from gemmsmith.verify.trial import Trial

# "smoke" is for slow simulators, "quick" for every change, and "full" for a user's own hardware.
Level = Literal["smoke", "quick", "full"]
Changes = dict[str, Any]

_ACTIVATIONS, _ROUNDINGS = CHOICES["activation"][1:], CHOICES["rounding"][1:]
_ZERO_POINTS = {"a_scale": "tensor", "a_zero": "tensor", "b_scale": "column", "b_zero": "column"}
_LONG_K = 4201  # past any kernel's K block
# Some kernels need these.
_SPECIAL_WEIGHTS: list[Changes] = [{"seven_bits": True}, {"b_format": "short_blocks"}]

# The longest epilogue that a CPU's float microkernel applies by itself.
IN_REGISTERS: Changes = {
    "residual": "out",
    "gate": "full",
    "bias": "row",
    "activation": "relu",
    "out": "float32",
}

# The ways to ask for each capability. The first is enough to show that it runs.
EXAMPLES: dict[Capability, list[Changes]] = {
    Capability.PLAIN_B: [{"entry": "matmul"}],
    Capability.PACKED_B: [{"entry": "layer"}, {"entry": "packed"}],
    Capability.BATCHES: [{"batch": batch} for batch in ("both", "b", "cross")],
    Capability.VIEWS: [
        {"view": view, "batch": batch, "a_layout": a_layout, "out_layout": out_layout}
        for batch in ("a", "both", None)
        for view, a_layout, out_layout in (
            ("a", "padded", "dense"),
            ("out", "dense", "padded"),
            ("both", "padded", "padded"),
        )
    ],
    Capability.INDIRECT: [{"entry": "conv", "window": "strided", "groups": 3}]
    + [{"entry": "conv", "window": window, "k": k} for window, k in (("large", 3), ("overpadded", 12))]
    + [
        {"entry": "conv", "window": window, "a_layout": layout}
        for layout in ("dense", "padded")
        for window in reversed(CHOICES["window"])
    ]
    + [{"entry": "conv", "window": "dilated", "m": 9, "k": 48}],  # channels in whole vectors
    Capability.ACCUMULATE: [
        {"accumulate": True},
        {"accumulate": True, "out_layout": "strided", "alpha": -0.5},
    ],
    Capability.ELEMENTWISE: [
        IN_REGISTERS,
        {"residual": "row", "gate": "out", "out": "float32", "batch": "both", "k": _LONG_K},
        {
            "residual": "matrix",
            "gate": "column",
            "batch": "a",
            "rounding": "nearest_even",
            "out_layout": "strided",
        },
    ],
    Capability.ROWS: [
        {"routing": "rows"},
        {"routing": "rows", "batch": "b", "a_layout": "transposed", "a_scale": "row", "a_zero": "row"},
    ],
    Capability.EXPERTS: [
        {"routing": "experts"},
        {"routing": "experts_apart", "m": 150, "bias": "full", "gate": "column", "residual": "out"},
        {"routing": "both", "k": _LONG_K, "a_scale": "row", "a_zero": "row", "out_layout": "padded"},
    ],
    Capability.BIAS: [{"bias": bias, "alpha": 1.5, "beta": -0.5} for bias in CHOICES["bias"][1:]]
    + [{"bias": "row", "beta": 0.0}],
    Capability.ACTIVATION: [{"activation": name, "values": "nan"} for name in ("relu", "clamp", "gelu")]
    + [{"activation": name, "parameters": True} for name in ("silu", "tanh")],
    Capability.ZERO_POINTS: [
        _ZERO_POINTS,
        {"b_scale": "tensor", "b_zero": "tensor", "out": "int32"},
        {"a_scale": "row", "a_zero": "row", "b_scale": "column", "batch": "a"},
        {"b_scale": "block", "b_zero": "block"},
    ],
    Capability.BLOCK_SCALES: [{"b_scale": "block", "block": block, "k": 150} for block in (32, 64, 96, 256)],
    Capability.FORMATS: [
        {"b_format": "Q6_K"},
        {"b_format": "short_blocks", "b_zero": "block", "k": 80},
        *(
            {"b_format": name, "values": values}
            for name in CHOICES["b_format"][1:]
            for values in ("random", "max_max")
        ),
    ],
    Capability.REQUANTIZE: [
        {"rounding": rounding, "out": out, "b_scale": "column", "bias": "row", **more}
        for more in (
            {},
            {"values": "ties", "k": 3},
            {"fixed_point": True, "bounds": True, "activation": "relu6"},
        )
        for rounding, out in zip(_ROUNDINGS, ("int8", "uint8", "int16") * 2, strict=True)
    ],
    Capability.QUANTIZE_ROWS: [{"quantize_input": "row"}],
    Capability.QUANTIZE_BLOCKS: [{"quantize_input": "block"}],
    Capability.WIDE_SUMS: [
        {"m": 2, "n": 3, "k": 33_101, "values": "min_max", "out": "int64", **_ZERO_POINTS},
        {"m": 1, "n": 3, "k": 140_001, "values": "min_min", "out": "int64"},
        {"m": 1, "n": 16, "k": 140_032, "values": "max_max", "out": "float32"},
        {"m": 1, "n": 2, "k": 561_501, "values": "min_max", "out": "int64", **_ZERO_POINTS},  # for 4 bits
    ],
}

# The fields that ask for a capability, and so are left alone for a kernel without it.
_FIELDS = {
    Capability.BATCHES: ("batch",),
    Capability.VIEWS: ("view",),
    Capability.ACCUMULATE: ("accumulate",),
    Capability.ELEMENTWISE: ("residual", "gate"),
    Capability.ROWS: ("routing",),
    Capability.BIAS: ("bias",),
    Capability.ACTIVATION: ("activation",),
    Capability.ZERO_POINTS: ("a_zero", "b_zero"),
    Capability.REQUANTIZE: ("rounding",),
}

# The options under which a pair of types may land in each mode.
_WAYS: dict[Mode, list[Changes]] = {
    Mode.FLOAT: [{}],
    Mode.INTEGER: [{}],
    Mode.COMPLEX: [{}],
    Mode.EXACT: [{}, {"b_scale": "column", "quantize_input": "row"}],
    Mode.WEIGHTS: [{"b_scale": "block"}, {"b_scale": "column"}],
    Mode.BLOCKS: [
        {"b_scale": "block", "quantize_input": "block", "a_scale": "row"},
        {"b_scale": "column", "quantize_input": "block"},
        {"b_scale": "block", "quantize_input": "row"},
    ],
}


def pairings(kernel: Kernel, types: Types, device: str) -> dict[Case, set[str]]:
    """A plain case for each way to reach one row of a kernel's types, with the declarations it exercises."""
    names_a, names_b = ({dtype.name for dtype in side} for side in (types.a, types.b))
    pairs = [(a, b) for a in CHOICES["a"] if a in names_a for b in CHOICES["b"] if b in names_b]
    found = {}
    for (a, b), way in itertools.product(
        sorted(pairs, key=lambda pair: pair[0] != pair[1]), _WAYS[types.mode]
    ):
        case = legal(Case(device, kernel.name, a=a, b=b, fast_math=types.fast_math, **way))
        try:
            problem = Trial(case.but(m=1, n=1, k=1)).problem()
        except TypeError:
            continue  # the contract has no such product
        if types.cover(problem) and set(needs(problem)) <= kernel.capabilities | {Capability.PLAIN_B}:
            product = f"a {types.mode.value} product{' under fast_math' if types.fast_math else ''}"
            parts = [f"{a} a", f"{b} b", f"{problem.sums} sums"]
            if a in BYTES and b in BYTES:
                parts.append(f"{a} × {b}")
            if case.b_scale:
                parts.append(f"{b} b scaled by {case.b_scale}, quantize_input={case.quantize_input}")
            found[case] = {f"{part} in {product}" for part in parts}
    return found


def footings(kernel: Kernel, typed: Case, accepts: Callable[[Case], bool]) -> list[Case]:
    """`typed` in a shape that the kernel accepts, for plain and packed `b`, as given and transposed."""
    rows, columns, depth = kernel.tile
    ragged = (rows + 1, columns + 3, max(depth, 32) + 5)
    shapes = [
        ragged,
        (2, *ragged[1:]),
        (1, *ragged[1:]),
        (rows + 1, 1, ragged[2]),
        (rows, columns, 128),
        (1, columns, 128),
    ]
    entries = {"matmul": Capability.PLAIN_B, "layer": Capability.PACKED_B}
    found: list[Case] = []
    for entry, turned in itertools.product(entries, (False, True)):
        if entries[entry] in kernel.capabilities and legal(typed.but(entry=entry)).entry == entry:
            layouts = [
                ("dense", "transposed" if turned else "dense"),
                ("pitched", "pitched_transposed" if turned else "pitched"),
            ]
            candidates = (
                base.but(entry=entry, m=m, n=n, k=k, a_layout=plain, b_layout=b_layout, out_layout=plain)
                for base in dict.fromkeys((typed, *(legal(typed.but(**form)) for form in _SPECIAL_WEIGHTS)))
                for m, n, k in shapes
                for plain, b_layout in layouts
            )
            found += itertools.islice(filter(accepts, candidates), 1)
    return found


def probe(kernel: Kernel, bases: Sequence[Case], changes: Changes, turn: int = 0) -> Iterator[Case]:
    """Cases that ask one question, of which the first that meets the kernel's requirements is to be run.

    They are `changes` made to each base, starting at the one whose turn it is; then with fewer of the sizes.
    """
    for capability, names in _FIELDS.items():
        if capability not in kernel.capabilities:
            changes = {name: value for name, value in changes.items() if name not in names}
    tried = set()
    for kept in ("", "m", "n", "k", "mk"):
        for index in range(len(bases)):
            base = bases[(turn + index) % len(bases)]
            wanted = {name: value for name, value in changes.items() if name not in tuple(kept)}
            if base.b_scale == "block":
                wanted.pop("b_scale", None)
            case = legal(base.but(seed=turn, edge=CHOICES["edge"][turn // len(bases) % 3 == 2]).but(**wanted))
            if case not in tried:
                tried.add(case)
                yield case


def bundles(kernel: Kernel) -> list[Changes]:
    """Many options at once. Kernels for different types take different activations and roundings."""
    pick = zlib.crc32(
        repr([(row.mode.name, sorted(map(str, row.b | row.sums))) for row in kernel.types]).encode()
    )
    planes_in, planes_out = EXAMPLES[Capability.VIEWS][:2]
    return [
        planes_in
        | {"b_scale": "column", "b_zero": "column", "out": "int32", "accumulate": True, "bias": "column"},
        planes_out
        | _ZERO_POINTS
        | {"batch": "both", "bias": "full", "alpha": 1.5, "beta": -0.5}
        | {"residual": "out", "gate": "matrix"}
        | {"activation": _ACTIVATIONS[pick % len(_ACTIVATIONS)]},
        _ZERO_POINTS
        | {"rounding": _ROUNDINGS[pick % len(_ROUNDINGS)], "bias": "row", "activation": "relu", "batch": "a"},
    ]


def geometries(kernel: Kernel, level: Level) -> Iterator[Changes]:
    """Shapes, layouts and values, which need little or no compiling."""
    rows, columns, depth = kernel.tile
    every = {"smoke": (2, 2, 2), "quick": (9, 4, 5), "full": (18, 66, 66)}[level]
    ms = _around(rows, min(rows + 2, every[0]), level)
    ns = _around(columns, min(columns + 2, every[1]), level)
    ks = sorted({0, *_around(depth, every[2], level), *_around(32, 0, level)})
    for shift in range(2 if level == "full" else 1):
        for index in range(max(len(ms), len(ns), len(ks))):
            m, n, k = ms[index % len(ms)], ns[(index + shift) % len(ns)], ks[-(index + 3 * shift) % len(ks)]
            yield {"m": m, "n": n, "k": k}
    if level == "smoke":
        return
    yield from ({"m": m, "n": 2 * columns + 1} for m in ms)
    yield from ({"n": n, "m": rows} for n in ns)
    yield {"k": _LONG_K, "values": "whole"}
    yield {"m": max(3 * rows, 70) + 1, "n": max(5 * columns, 270) + 1, "k": 130}
    yield {"values": "nan"}
    yield {"symmetric": True, "m": max(3 * rows, 130) + 1, "k": 300, "a_layout": "transposed", "bias": None}
    yield {"out_layout": "fresh"}
    yield from ({"batch": batch} for batch in ("vector_a", "vector_b"))
    if Capability.EXPERTS in kernel.capabilities:
        yield from ({"routing": routing, "m": 3 * rows} for routing in CHOICES["routing"][1:])
    for capability in (Capability.BATCHES, Capability.VIEWS, Capability.INDIRECT):
        if capability in kernel.capabilities:
            yield from EXAMPLES[capability][: None if level == "full" else 8]
    if level == "full":
        sides = ("a_layout", "b_layout", "out_layout")
        yield from ({side: layout} for side in sides for layout in LAYOUTS)
        yield from ({side: "broadcast"} for side in sides[:2])
        yield from ({"m": m, "n": n, "k": k} for m, n, k in ((1100, 35, 70), (7, 4200, 40), (130, 150, 1100)))
        yield {"k": _LONG_K, "values": "whole", "accumulate": True, "activation": "relu"}


def stresses(typed: Case) -> Iterator[Changes]:
    """For 8 and 4 bits, the operands whose products are largest, where narrow intermediates saturate."""
    if typed.b not in FLOATS + ONE_OFF_ONLY and typed.a in FLOATS + BYTES:
        yield from ({"values": values, "k": 128} for values in EXTREMES)


def _around(tile: int, every_below: int, level: Level) -> list[int]:
    near = (
        {tile - 1, tile + 1}
        if level == "smoke"
        else {tile // 2 + 1, *(count * tile + step for count in (1, 2) for step in (-1, 0, 1))}
    )
    return sorted({*range(1, every_below), *near} - {0})
