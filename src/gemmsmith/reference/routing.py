"""Experts, as every row times every expert, of which the chosen products are kept."""

from dataclasses import replace
from typing import Any

import numpy as np

from gemmsmith.reference.expected import Expected
from gemmsmith.reference.formula import matmul
from gemmsmith.reference.operand import Parts


def experts(a: Any, b: Any, chosen: Any, **options: Any) -> Expected:
    """What `gemmsmith.Gemm(b, …)(a, experts=chosen)` must return; `options` are `reference.matmul`'s."""
    chosen = np.asarray(chosen)
    leading, rows = chosen.shape, np.arange(chosen.size)

    a_data, b_data = (side.data if hasattr(side, "zero_point") else side for side in (a, b))
    rank, shape = np.ndim(a_data), np.shape(b_data)

    def flattened(values: Any) -> Any:
        """With a row for each choice."""
        width = np.shape(values)[-1:] or (1,)
        return np.broadcast_to(values, (*leading, *width)).reshape(chosen.size, *width)

    def of_a(values: Any) -> Any:
        return flattened(values[:, None] if np.ndim(values) == rank == 2 else values)

    for name in ("previous", "residual", "gate"):
        if options.get(name) is not None:
            options[name] = np.broadcast_to(flattened(options[name]), (shape[0], chosen.size, shape[-1]))
    if hasattr(a, "zero_point"):
        scale, zero_point = (
            np.reshape(p, ()) if np.size(p) == 1 else of_a(p) for p in (a.scale, a.zero_point)
        )
        left = Parts(of_a(a.data), scale, zero_point)
    else:
        left = of_a(a)
    everything = matmul(left, b, **options)

    def kept(values: Any) -> Any:
        spread = np.broadcast_to(values, everything.value.shape)
        return spread[chosen.ravel(), rows].reshape(*leading, spread.shape[-1])

    return replace(
        everything,
        **{name: kept(getattr(everything, name)) for name in ("value", "low", "high", "undefined")},
    )
