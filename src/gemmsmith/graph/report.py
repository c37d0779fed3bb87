"""A model's steps, as a table."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple


class StepReport(NamedTuple):
    kind: str  # such as "product", "attention" or "elementwise"
    kernel: str
    shape: tuple[int, ...]  # that it computes
    nodes: tuple[str, ...]  # the model's own nodes that it fuses
    seconds: float | None = None


class Report(tuple[StepReport, ...]):
    """The steps of one call, in order."""

    @property
    def seconds(self) -> float:
        return sum(step.seconds or 0.0 for step in self)

    def __repr__(self) -> str:
        timed = any(step.seconds is not None for step in self)
        rows = [("step", "kind", "kernel", "shape", *["µs", "share"] * timed, "nodes")]
        for number, (kind, kernel, shape, nodes, seconds) in enumerate(self):
            times = (
                [] if seconds is None else [f"{seconds * 1e6:,.1f}", f"{seconds / (self.seconds or 1):.1%}"]
            )
            rows.append((str(number), kind, kernel, "×".join(map(str, shape)), *times, _brief(nodes)))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        sides = ">" + "<" * 3 + ">>" * timed + "<"
        lines = ["  ".join(map("{:{}{}}".format, row, sides, widths)).rstrip() for row in rows]
        total = f"{len(self)} step{'s' * (len(self) != 1)} in {self.seconds * 1e3:,.3f} ms"
        return "\n".join(lines + [total] * timed)


def _brief(nodes: Iterable[str]) -> str:
    """All the names, but the folder that they share only once."""
    parts = [name.split("/") for name in nodes]
    shared = 0
    while len(parts) > 1 and all(
        len(each) > shared + 1 and each[shared] == parts[0][shared] for each in parts
    ):
        shared += 1
    names = ", ".join("/".join(each[shared:]) for each in parts)
    return f"{'/'.join(parts[0][:shared])}/{{{names}}}" if shared else names
