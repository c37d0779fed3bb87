"""The records that every device's benchmark returns, and the summaries derived from them."""

from dataclasses import asdict, dataclass, field, replace
from statistics import geometric_mean
from typing import Any

_NOISE = 1.05  # the factor by which a rate may pass its ceiling by chance


@dataclass(frozen=True)
class Measurement:
    """One contender on one shape."""

    contender: str
    seconds: float | None
    """The median time of a call, or None if it could not run."""
    right: bool
    problem: str | None = None
    """Why it could not run, or how far its answer is from the right one."""
    pack_seconds: float | None = None
    first_call_seconds: float | None = None
    kernel: str | None = None
    weight_bytes: int | None = None
    error: float | None = None
    """Of a whole model's outputs: the largest difference, or one minus the cosine if it is quantised."""
    resident_bytes: int | None = None


@dataclass(frozen=True)
class Comparison:
    """gemmsmith beside its peers on one shape."""

    shape: str
    operations: int
    """0 for a whole model."""
    ours: Measurement
    peers: tuple[Measurement, ...]
    ceiling_share: float | None = None
    ceiling: str | None = None
    """What `ceiling_share` is a share of: "peak" or "bandwidth"."""

    def rate(self, measurement: Measurement) -> float | None:
        """Operations per second."""
        return self.operations / measurement.seconds if measurement.seconds else None

    @property
    def ratio(self) -> float | None:
        """Our speed over that of the fastest peer with a right answer."""
        times = [peer.seconds for peer in self.peers if peer.right and peer.seconds]
        if not (times and self.ours.right and self.ours.seconds):
            return None
        return min(times) / self.ours.seconds


def with_ceiling(comparison: Comparison, shares: dict[str, float]) -> Comparison:
    """Name the nearest ceiling. One that is clearly passed does not bind, as for weights in a cache."""
    binding = {name: share for name, share in shares.items() if share <= _NOISE}
    if not binding:
        return comparison
    nearest = max(binding, key=binding.__getitem__)
    return replace(comparison, ceiling_share=binding[nearest], ceiling=nearest)


@dataclass(frozen=True)
class Target:
    """The least ratios to expect. They appear in the JSON alone, for scripts that watch for a loss."""

    geometric_mean: float
    worst: float | None = None
    worst_from_operations: int = 0
    """Smaller shapes count towards the mean only."""
    name: str = "target"


@dataclass(frozen=True)
class Outcome:
    """A target beside what was measured."""

    target: Target
    geometric_mean: float
    worst: float | None
    met: bool


@dataclass(frozen=True)
class Figure:
    """One absolute quantity, with the limit that the project sets for it, if any."""

    name: str
    value: float
    unit: str
    at_least: float | None = None
    at_most: float | None = None

    @property
    def met(self) -> bool | None:
        if self.at_least is not None:
            return self.value >= self.at_least
        return None if self.at_most is None else self.value <= self.at_most


@dataclass(frozen=True)
class Section:
    """One workload in one setting, such as "4 threads" or a card's name."""

    workload: str
    title: str
    setting: str
    comparisons: tuple[Comparison, ...] = ()
    targets: tuple[Target, ...] = ()
    figures: tuple[Figure, ...] = ()
    listed: int | None = None
    """If set, a table shows only so many comparisons, from the worst up."""

    @property
    def geometric_mean(self) -> float | None:
        ratios = [row.ratio for row in self.comparisons if row.ratio]
        return geometric_mean(ratios) if ratios else None

    def worst(self, from_operations: int = 0) -> Comparison | None:
        rows = [row for row in self.comparisons if row.ratio and row.operations >= from_operations]
        return min(rows, key=lambda row: row.ratio or 0.0, default=None)

    @property
    def right(self) -> bool:
        return all(row.ours.right for row in self.comparisons)

    @property
    def outcomes(self) -> list[Outcome]:
        mean = self.geometric_mean
        if mean is None:
            return []
        outcomes = []
        for target in self.targets:
            row = self.worst(target.worst_from_operations)
            worst = row.ratio if row else None
            no_shape_short = target.worst is None or worst is None or worst >= target.worst
            met = self.right and mean >= target.geometric_mean and no_shape_short
            outcomes.append(Outcome(target, mean, worst, met))
        return outcomes

    def to_json(self) -> dict[str, Any]:
        worst = self.worst()
        return {
            "workload": self.workload,
            "title": self.title,
            "setting": self.setting,
            "comparisons": [asdict(row) | {"ratio": row.ratio} for row in self.comparisons],
            "geometric_mean": self.geometric_mean,
            "worst": worst and {"shape": worst.shape, "ratio": worst.ratio},
            "targets": [asdict(outcome) for outcome in self.outcomes],
            "figures": [asdict(figure) | {"met": figure.met} for figure in self.figures],
        }


@dataclass(frozen=True)
class Report:
    hardware: str
    sections: tuple[Section, ...]
    versions: dict[str, str] = field(default_factory=dict)
    """Of each library that took part."""

    @property
    def right(self) -> bool:
        """Whether gemmsmith ran every shape and gave the right answer on each."""
        return all(section.right for section in self.sections)

    def to_json(self) -> dict[str, Any]:
        return {
            "hardware": self.hardware,
            "versions": self.versions,
            "right": self.right,
            "sections": [section.to_json() for section in self.sections],
        }
