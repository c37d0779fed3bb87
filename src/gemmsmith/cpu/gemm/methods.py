"""Methods: the ways in which a kernel's operands can reach it. Planning asks a row, never its name."""

from __future__ import annotations

from typing import NamedTuple


class Method(NamedTuple):
    name: str
    stages_a: bool = False  # always; and narrow weights are widened into scratch first
    b_in_place: bool = False  # B is the caller's own array, with contiguous rows
    streams_b: bool = False  # for few rows: B is read once, so it is prefetched rather than kept in cache
    along_k: bool = False  # vectors run along K, and are reduced at the end
    shallow: bool = False  # for a short K: see `shallow.py`

    @property
    def sweeps(self) -> bool:
        """Whether it takes a few whole rows of B at a time, adding into sums that stay in cache."""
        return self.b_in_place and self.streams_b

    @property
    def streams_panels(self) -> bool:
        """Whether it reads each panel, or each column, of B once from end to end."""
        return self.streams_b and not self.b_in_place

    def __str__(self) -> str:
        return self.name


METHODS = {
    method.name: method
    for method in (
        Method("hybrid"),
        Method("interleaved", stages_a=True),
        Method("shallow", shallow=True),
        Method("gemv", streams_b=True),
        Method("direct", b_in_place=True),
        Method("gemv_direct", b_in_place=True, streams_b=True),
        Method("dot", streams_b=True, along_k=True),
    )
}
