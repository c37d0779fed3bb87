"""Estimated times, by which a kernel is chosen and K is cut into parts."""

from __future__ import annotations

import math

from ..core.dtypes import INT64
from ..core.problem import Problem
from .config import Config
from .layout import divide_up
from .profile import Kind, Profile
from .recipe import Recipe, Starts, fitted, multiplied_types, part_depth, tile_count

_LAUNCH: dict[Kind, float] = {"desktop": 3e-6, "mobile": 2e-5, "cpu": 2e-5}
_LATENCY: dict[Kind, float] = {"desktop": 5e-7, "mobile": 4e-7, "cpu": 0.0}  # of a read from memory
_RESIDENT_REGISTERS = 1 << 16  # per unit
_LONGEST_EXACT_PART = 32768  # 255 · 255 times this is still an int32
_PARTS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 64, 128)
_SHORTEST_PART = 128


def estimate(problem: Problem, config: Config, profile: Profile) -> float:
    config = fitted(problem, config, profile)
    parts = best_parts(problem, config, profile)
    recipe = Recipe(problem, config, profile, parts, Starts())
    before = recipe.steps[: recipe.steps.index(recipe.multiplication)]
    preparing = sum(_streaming(step.traffic, profile) for step in before)
    return preparing + _summing(problem, config, profile, parts)


def best_parts(problem: Problem, config: Config, profile: Profile) -> int:
    """Into how many parts to cut K: enough to keep int32 sums exact, and more if units would stand idle."""
    fewest = max(divide_up(problem.k, _LONGEST_EXACT_PART), 1) if problem.epilogue.total is INT64 else 1
    counts = [fewest, *(parts for parts in _PARTS if fewest < parts <= problem.k // _SHORTEST_PART)]
    return min(counts, key=lambda parts: _summing(problem, config, profile, parts))


def _streaming(nbytes: float, profile: Profile) -> float:
    return _LAUNCH[profile.kind] + nbytes / (0.7 * profile.bandwidth)


def _summing(problem: Problem, config: Config, profile: Profile, parts: int) -> float:
    """The multiply kernel, and the one that joins its parts."""
    a_type, b_type = multiplied_types(problem, config)
    depth = min(part_depth(problem.k, parts), problem.k)
    parts = divide_up(problem.k, depth) if depth else 1
    per_unit = divide_up(parts * tile_count(problem, config.tile_m, config.tile_n), profile.units)
    trip = config.k0 * (32 // b_type.bits if config.staged else 1) * config.slices
    trips = divide_up(depth, trip)
    busy = per_unit * config.tile_m * config.tile_n * trips * trip / _rate(config, profile, b_type.bits)
    resident = max(_RESIDENT_REGISTERS // (config.items * (2 * config.m0 * config.n0 + 32)), 1)
    waiting = divide_up(per_unit, resident) * (2 + trips / config.stages) * _LATENCY[profile.kind]
    results = problem.batches * problem.m * problem.n
    read = problem.batches * problem.k * (problem.m * a_type.bits + problem.n * b_type.bits) / 8
    moving = (read + 4 * parts * results) / profile.bandwidth
    joining = _streaming(4 * parts * results, profile) if parts > 1 else 0.0
    return _LAUNCH[profile.kind] + math.hypot(busy, waiting, moving) + joining


def _rate(config: Config, profile: Profile, bits: int) -> float:
    """Multiply-adds per second of one unit."""
    peak = 1.0
    if config.method == "mmul_ptx":
        peak = 160 / bits
    elif config.arithmetic == "s8":
        peak = 2.0 if profile.dot else 0.4
    if config.method == "mmul_arm":
        peak *= 2
    rows, columns = (config.tile_m, config.tile_n) if config.staged else (config.m0, config.n0)
    reuse = rows * columns / (rows + columns)
    half_speed_at = {"mmul_ptx": 40, "reshaped_local": 12, "native": 8, "reshaped_rhs": 4, "reshaped": 3}
    if config.method == "gemv":
        return profile.rate * peak * config.m0 / (config.m0 + 4)
    slowdown = 8 if config.staged and profile.kind != "desktop" else 1
    return profile.rate * peak * reuse / (reuse + half_speed_at.get(config.method, 4)) / slowdown
