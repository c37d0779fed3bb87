"""The `fast_math` option: True lets kernels round float32 operands, and "split" lets them cut each in two."""

from __future__ import annotations

from typing import Any, Literal

FastMath = bool | Literal["split"]

_WORDS: dict[str, FastMath] = {"split": "split", "": False, "1": True, "true": True, "yes": True}


def read_fast_math(value: Any) -> FastMath:
    """Text is not simply true, or a misspelt "split" would quietly cost far more precision."""
    if not isinstance(value, str):
        return bool(value)
    if (word := value.strip().lower()) not in _WORDS:
        raise ValueError(f"fast_math is {value!r}; use True, False or 'split'")
    return _WORDS[word]


def looser(first: FastMath, second: FastMath) -> FastMath:
    return True if True in (first, second) else first or second
