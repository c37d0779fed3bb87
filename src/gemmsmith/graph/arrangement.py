"""What a run of reshapes and transpositions does, apart from how it was spelled.

Nothing here asks the scope, so sizes that only happen to divide each other count as unrelated.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ..core.sizes import Int, exact_quotient, same
from .ir import Shape, is_one


class Part(NamedTuple):
    """A source axis, or a factor of one that a reshape split off. `place` sorts parts into source order."""

    place: tuple[int, ...]
    size: Int


class Arrangement(NamedTuple):
    """The parts of the source that make up each axis, outermost first. An axis of size one has none."""

    axes: list[list[Part]]

    @staticmethod
    def of(shape: Shape) -> Arrangement:
        return Arrangement([[] if is_one(size) else [Part((axis,), size)] for axis, size in enumerate(shape)])

    @property
    def parts(self) -> list[Part]:
        return [part for axis in self.axes for part in axis]

    def transposed(self, order: Iterable[int]) -> Arrangement:
        return Arrangement([self.axes[axis] for axis in order])

    def reshaped(self, shape: Shape) -> Arrangement | None:
        """None if an axis would end in the middle of a part."""
        runs, axes = _runs(self.parts), []
        for size in reversed(shape):
            axes.append(list[Part]())
            while not is_one(size) and runs:
                run = runs.pop()
                if (rest := exact_quotient(size, run.size)) is not None:
                    axes[-1].insert(0, run)
                    size = rest
                elif (rest := exact_quotient(run.size, size)) is not None:
                    runs.append(Part((*run.place, 0), rest))
                    axes[-1].insert(0, Part((*run.place, 1), size))
                    size = 1
                else:
                    return None
            if not is_one(size):
                return None
        return None if runs else Arrangement(axes[::-1])

    def channel_axis(self, source: Shape) -> int | None:
        """The last axis that is made only from the source's last one."""
        inner, rest = set(), source[-1]
        for part in sorted(self.parts, key=_place, reverse=True):
            if (rest := exact_quotient(rest, part.size)) is None:
                break
            inner.add(part.place)
        made = [i for i, axis in enumerate(self.axes) if axis and inner.issuperset(map(_place, axis))]
        return made[-1] if made else None


def _place(part: Part) -> tuple[int, ...]:
    return part.place


def source_order(parts: Sequence[Part]) -> list[int]:
    """The indices of some parts, in the order that the source has them."""
    return sorted(range(len(parts)), key=lambda index: parts[index].place)


def _runs(parts: Sequence[Part]) -> list[Part]:
    """The parts, with neighbours joined where they are neighbours in the source too."""
    ranks = {index: rank for rank, index in enumerate(source_order(parts))}
    runs: list[Part] = []
    for index, part in enumerate(parts):
        if index and ranks[index] == ranks[index - 1] + 1:
            runs[-1] = runs[-1]._replace(size=runs[-1].size * part.size)
        else:
            runs.append(part)
    return runs


def matching_axes(old: Shape, new: Shape) -> list[tuple[range, range]]:
    """The shortest runs of axes that hold the same elements before and after a reshape, in order."""
    if any(same(size, 0) for size in old):
        return [(range(len(old)), range(len(new)))]
    pairs: list[tuple[range, range]] = []
    old_stop, new_stop = len(old), len(new)
    while old_stop and new_stop:
        first, second = old_stop - 1, new_stop - 1
        if is_one(old[first]) != is_one(new[second]):  # an axis of size one, which only one side has
            first, second = first + is_one(new[second]), second + is_one(old[first])
        while not same(have := math.prod(old[first:old_stop]), want := math.prod(new[second:new_stop])):
            if first and (not second or exact_quotient(want, have) is not None):
                first -= 1
            elif second:
                second -= 1
            else:
                break
        pairs.append((range(first, old_stop), range(second, new_stop)))
        old_stop, new_stop = first, second
    return [*[(range(old_stop), range(new_stop))] * bool(old_stop or new_stop), *reversed(pairs)]
