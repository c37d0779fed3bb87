"""Fit the constants of `cpu/planning/constants.py` to timings that `selection.py --save` kept at one thread.

Give it files from several machines, since one set of constants serves all. Every third shape is held out.
"""

import argparse
import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gemmsmith.core.arrays import Spec, dense_strides
from gemmsmith.core.dtypes import BY_NAME
from gemmsmith.core.options import Options
from gemmsmith.core.problem import describe
from gemmsmith.core.rules import Side
from gemmsmith.cpu.planning.blocking import Blocking
from gemmsmith.cpu.planning.constants import COSTS, Costs
from gemmsmith.cpu.planning.cost import Cost
from gemmsmith.cpu.planning.table import CpuTable

SOFTNESS = 0.04  # estimates this near, as a logarithm, count as a toss-up, which makes the loss smooth
INERTIA = 2e-3  # the loss that changing a constant by a factor of e must save
STEPS = (1.5, 1.2, 1.08)


class Race(NamedTuple):
    """The candidates for one shape."""

    blockings: list[Blocking]
    losses: NDArray[np.float64]  # the logarithm of each one's time over the best

    def estimates(self, costs: Costs) -> NDArray[np.float64]:
        problem = self.blockings[0].problem
        return np.log([Cost(each, costs).of_region(problem.m, problem.n, 1) for each in self.blockings])


def read_races(path: Path) -> Iterator[Race]:
    cpu, dtype, timings = pickle.loads(path.read_bytes())
    kind = BY_NAME[dtype]
    kernels = {kernel.name: kernel for kernel in CpuTable(cpu).kernels()}
    for (m, n, k), seconds in timings.items():
        a, b = (
            Side(Spec(shape, dense_strides(shape, kind.itemsize), kind), None) for shape in ((m, k), (k, n))
        )
        problem = describe(a, b, None, False, Options(), kernels[next(iter(seconds))].layout)
        times = np.log(list(seconds.values()))
        yield Race([Blocking(cpu, problem, kernels[name]) for name in seconds], times - times.min())


def expected_loss(races: list[Race], costs: Costs) -> float:
    total = 0.0
    for race in races:
        estimates = race.estimates(costs)
        chances = np.exp((estimates.min() - estimates) / SOFTNESS)
        total += (chances * race.losses).sum() / chances.sum()
    return total / len(races) + INERTIA * (np.log(np.divide(costs, COSTS)) ** 2).sum()


def fit(races: list[Race]) -> Costs:
    """One constant at a time, in ever smaller steps."""
    costs, least = COSTS, expected_loss(races, COSTS)
    for step in STEPS:
        for name in Costs._fields:
            for factor in (step, 1 / step):
                while True:
                    trial = costs._replace(**{name: getattr(costs, name) * factor})
                    if (loss := expected_loss(races, trial)) >= least:
                        break
                    costs, least = trial, loss
    return costs


def score(races: list[Race], costs: Costs) -> str:
    losses = np.exp([race.losses[race.estimates(costs).argmin()] for race in races])
    return f"{np.mean(losses <= 1.05):.0%} within 5%, mean loss {losses.mean() - 1:.1%}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("timings", type=Path, nargs="+")
    files = {path: list(read_races(path)) for path in parser.parse_args().timings}
    costs = fit([race for races in files.values() for index, race in enumerate(races) if index % 3])
    for path, races in files.items():
        print(f"{path.name}, held out: {score(races[::3], COSTS)}; fitted: {score(races[::3], costs)}")
    for name, before, after in zip(Costs._fields, COSTS, costs, strict=True):
        if after != before:
            print(f"{name}: float = {after:.3g}  # was {before:g}")


if __name__ == "__main__":
    main()
