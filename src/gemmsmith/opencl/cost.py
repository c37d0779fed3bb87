"""Estimated times, by which a kernel is chosen and K is cut into parts."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

from ..core.passes import passes_for
from ..core.problem import Problem
from ..core.sizes import ceil_div
from .config import Config
from .profile import Kind, Profile
from .recipe import Recipe, Starts, fitted, group_count, multiplied_types, part_depth


class Costs(NamedTuple):
    """Times are in seconds, and work is in multiply-adds at the device's float32 rate."""

    launch: float
    latency: float  # of a read from memory
    cached_byte: float  # the work that it takes a unit to fetch one from the shared cache
    result: float  # the work of the output stage
    item: float  # the work of starting a work item
    tensor_speed: float  # of tensor cores on 32-bit words
    operand: Mapping[str, float]  # the work of bringing one value of `a` or `b` to a work item, by method


# Fitted to an H200. No mobile GPU was at hand: the other rows only rank the families.
_DESKTOP = Costs(
    launch=5e-6,
    latency=4e-7,
    cached_byte=6.7,
    result=45.0,
    item=22.0,
    tensor_speed=8.6,
    operand={
        "native": 5.3,
        "reshaped_rhs": 3.4,
        "reshaped": 2.2,
        "reshaped_local": 1.25,
        "gemv": 3.8,
        "mmul_ptx": 5.0,
    },
)
_WITHOUT_LOCAL_MEMORY = {
    "mmul_ptx": 12,
    "native": 4,
    "reshaped_rhs": 2,
    "reshaped": 1.5,
    "reshaped_local": 12,
    "gemv": 4,
}
_COSTS: dict[Kind, Costs] = {
    "desktop": _DESKTOP,
    "mobile": _DESKTOP._replace(launch=2e-5, cached_byte=2.0, operand=_WITHOUT_LOCAL_MEMORY),
    "cpu": _DESKTOP._replace(launch=2e-5, latency=0.0, cached_byte=0.5, operand=_WITHOUT_LOCAL_MEMORY),
}
_WIDENING_WORK, _GATHERING_WORK = 2.5, 12.0  # for each weight of a gemv_ptx, and each tap of a depthwise
_WIDENING_SECONDS = 8e-9  # for each weight of a work item
_UNIT_REGISTERS = 1 << 16
_PARTS = (2, 3, 4, 6, 8, 12, 16, 24, 32, 64, 128)
_SHORTEST_PART = 128


def estimate(problem: Problem, config: Config, profile: Profile) -> float:
    config = fitted(problem, config, profile)
    parts = best_parts(problem, config, profile)
    return _preparing(problem, config, profile, parts) + _summing(problem, config, profile, parts)


def best_parts(problem: Problem, config: Config, profile: Profile) -> int:
    """Into how many parts to cut K: enough to keep int32 sums exact, and more if units would stand idle."""
    fewest = passes_for(problem).fewest_parts
    if config.method == "depthwise":
        return fewest
    part_bytes = max(4 * problem.batches * problem.m * (problem.n + 3), 1)
    most = min(problem.k // _SHORTEST_PART, profile.largest_buffer // part_bytes)
    counts = [fewest, *(parts for parts in _PARTS if fewest < parts <= most)]
    return min(counts, key=lambda parts: _summing(problem, config, profile, parts))


def _streaming(nbytes: float, profile: Profile) -> float:
    return _COSTS[profile.kind].launch + nbytes / profile.bandwidth


def _preparing(problem: Problem, config: Config, profile: Profile, parts: int) -> float:
    recipe = Recipe(problem, config, profile, parts, Starts())
    if any(need.nbytes > profile.largest_buffer for need in recipe.scratch.values()):
        return math.inf
    before = recipe.steps[: recipe.steps.index(recipe.multiplication)]
    return sum(_streaming(step.traffic, profile) for step in before)


def _summing(problem: Problem, config: Config, profile: Profile, parts: int) -> float:
    """The multiply kernel, and the one that joins its parts. Its limits overlap, but not perfectly."""
    costs = _COSTS[profile.kind]
    a_size, b_size = (dtype.bits / 8 for dtype in multiplied_types(problem, config))
    depth = min(part_depth(problem.k, parts), problem.k)
    parts = ceil_div(problem.k, depth) if depth else 1
    groups = parts * group_count(problem, config)
    per_unit = ceil_div(groups, profile.units)
    trip = config.k0 * (int(4 / b_size) if config.staged else config.slices)
    if config.method == "gemv_ptx":
        trip = config.slices * int(16 / b_size)
    trips = ceil_div(depth, trip)
    results = problem.batches * problem.m * problem.n

    tile = config.tile_m * config.tile_n
    computing = per_unit * tile * trips * trip * _work(config, profile, b_size) / profile.rate
    tile_bytes = min(config.tile_m, problem.m) * a_size + min(config.tile_n, problem.n) * b_size
    # A unit can draw about twice its share of the cache's bandwidth.
    fetching = (
        max(groups / profile.units, per_unit / 2) * tile_bytes * depth * costs.cached_byte / profile.rate
    )
    reading = problem.batches * problem.k * (problem.m * a_size + problem.n * b_size) / profile.bandwidth
    resident = max(_UNIT_REGISTERS // (config.items * (3 * config.m0 * config.n0 // 2 + 40)), 1)
    waiting = ceil_div(per_unit, resident) * (2 + trips / config.stages) * costs.latency
    if config.method == "gemv_ptx":  # a work item reads nothing while it widens
        waiting += ceil_div(per_unit, resident) * config.n0 * depth / config.slices * _WIDENING_SECONDS
    finishing = per_unit * (tile * costs.result + config.items * costs.item) / profile.rate
    joining = _streaming(8 * parts * results, profile) if parts > 1 else 0.0
    return costs.launch + math.hypot(computing, max(fetching, reading), waiting) + finishing + joining


def _work(config: Config, profile: Profile, size: float) -> float:
    """Of one multiply-add, with its share of the operands' way to the work item."""
    costs = _COSTS[profile.kind]
    speed = 1.0
    if config.method == "gemv_ptx":
        return _WIDENING_WORK / config.m0
    if config.method == "depthwise":
        return _GATHERING_WORK
    if config.method == "mmul_ptx":
        speed = costs.tensor_speed * 4 / size
    elif config.arithmetic == "s8":
        speed = 2.2 if profile.dot else 0.4
    if config.method == "mmul_arm":
        return (1 + costs.operand["reshaped_rhs"] / config.m0) / (2 * speed)
    # A gemv's columns share their reads of `a` through the cache.
    operands = 1 / config.m0 + (0.5 if config.method == "gemv" else 1 / config.n0)
    return (1 + costs.operand[config.method] * operands) / speed
