"""The configurations next to a given one, through which the tuner climbs."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from .config import Config
from .profile import Profile

_BLOCK = ("m0", "n0", "k0", "group_m", "group_n")
_RESHAPED_B = ("h0", "interleave_b", "transpose_b", "image")
_FREE = {
    "native": _BLOCK,
    "reshaped_rhs": (*_BLOCK, *_RESHAPED_B),
    "reshaped": (*_BLOCK, *_RESHAPED_B, "v0", "interleave_a", "transpose_a"),
    "reshaped_local": (*_BLOCK, "stages"),
    "gemv": ("slices", "group_n", "stages", "m0"),
    "gemv_ptx": ("slices", "n0", "stages", "m0"),
    "depthwise": ("m0", "group_n"),
    "mmul_arm": (*_BLOCK, *_RESHAPED_B),
    "mmul_ptx": (*_BLOCK, "stages"),
}
_MOST_SUMS = 128  # in one work item; no GPU has the registers for more
_MOST_UNROLLED = 2048  # multiply steps in one trip of the loop; more only takes long to compile


def neighbours(config: Config, profile: Profile) -> Iterator[Config]:
    """Every valid configuration that is one change away and runs on the device."""
    for changes in _moves(config):
        try:
            moved = replace(config, **changes)
        except ValueError:
            continue
        sums = moved.m0 * moved.n0
        if (
            moved.runs_on(profile)
            and sums <= _MOST_SUMS
            and (moved.staged or sums * moved.k0 <= _MOST_UNROLLED)
        ):
            yield moved


def _moves(config: Config) -> Iterator[dict[str, Any]]:
    for name in _FREE[config.method]:
        value = getattr(config, name)
        if isinstance(value, bool):
            yield {name: not value}
        elif name == "stages" and config.staged:
            yield from ({name: value + step} for step in (1, -1))
        else:
            yield from ({name: moved} for moved in (2 * value, value // 2))
    if "group_m" in _FREE[config.method]:
        # The same tile from fewer or more work items, and the same work items in another shape.
        for grown, shrunk in (("m0", "group_m"), ("n0", "group_n"), ("group_m", "group_n")):
            for first, second in ((grown, shrunk), (shrunk, grown)):
                yield {first: 2 * getattr(config, first), second: getattr(config, second) // 2}
