"""The `fast_math` option: True lets kernels round float32 operands, and "split" lets them cut each in two."""

from __future__ import annotations

from typing import Any, Literal

FastMath = bool | Literal["split"]


def read_fast_math(value: Any) -> FastMath:
    return "split" if isinstance(value, str) and value.strip().lower() == "split" else bool(value)


def looser(first: FastMath, second: FastMath) -> FastMath:
    return True if True in (first, second) else first or second
