"""NVIDIA GPUs, through Triton. Nothing heavy is imported until one is asked for."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from ..core.arrays import Array
from .cards import choose_card, usable_cards

if TYPE_CHECKING:
    from ..core.backend import Backend


def devices() -> list[str]:
    return [card.device for card in usable_cards()]


def backend(index: int | None, arrays: Sequence[Array]) -> Backend:
    card = choose_card(index, arrays)
    from .device import backend_for

    return backend_for(card)
