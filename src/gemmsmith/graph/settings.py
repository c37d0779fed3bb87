"""How a model's weights are held and multiplied."""

from __future__ import annotations

from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

_INTEGER_WEIGHTS = ("int8", "int4", "uint4")
_WEIGHTS = (None, "bfloat16", *_INTEGER_WEIGHTS)


class Settings(NamedTuple):
    weights: str | None = None
    quantize_input: str | None = None
    fast_math: Any = False
    winograd: bool = True
    skip: tuple[str, ...] = ()  # patterns of the names of nodes or weights that stay as they are
    # The weights of a language model's output layer, where 4-bit errors cost the most. With None, that is any
    # layer whose result is an output.
    heads: tuple[str, ...] | None = None

    @staticmethod
    def read(
        weights: str | None = None,
        quantize_input: str | None = None,
        fast_math: Any = False,
        winograd: bool = True,
        skip: str | Iterable[str] = (),
    ) -> Settings:
        if weights not in _WEIGHTS:
            raise ValueError(f"weights is {weights!r}; use one of {', '.join(map(repr, _WEIGHTS))}")
        if quantize_input not in (None, "row", "block"):
            raise ValueError(f"quantize_input is {quantize_input!r}; use 'row', 'block' or None")
        if quantize_input and weights not in _INTEGER_WEIGHTS:
            raise ValueError(f"quantize_input needs weights to be one of {_INTEGER_WEIGHTS}, not {weights!r}")
        if fast_math not in (False, True, "split"):
            raise ValueError(f"fast_math is {fast_math!r}; use True, False or 'split'")
        patterns = (skip,) if isinstance(skip, str) else tuple(skip)
        if not all(isinstance(pattern, str) for pattern in patterns):
            raise TypeError(f"skip is {skip!r}; give patterns of names, such as '*classifier*'")
        return Settings(weights, quantize_input, fast_math, bool(winograd), patterns)

    def skips(self, names: Iterable[str]) -> bool:
        return any(fnmatchcase(name, pattern) for name in names for pattern in self.skip)
