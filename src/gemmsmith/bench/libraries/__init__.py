"""How each library is asked for a product: one module each, imported only in that library's own process."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import numpy as np

from gemmsmith.bench.operands import Array, Weights

Call = Callable[[], Any]
Attention = tuple[Call, Callable[[Any], Array], str | None]
"""From `bind_attention`, which copies its operands: the call, a reader of its result, and the kernel."""

PEER_MODULES = {"numpy": ("numpy",), "torch": ("torch",), "onnxruntime": ("onnxruntime", "onnx")}
FIXED_THREAD_COUNT = ("numpy", "onnxruntime")
"""Libraries that size their pool once in a process."""


def installed_peers() -> tuple[str, ...]:
    return tuple(peer for peer, modules in PEER_MODULES.items() if all(map(find_spec, modules)))


class Runner(ABC):
    """Holds one set of weights in the form that a user of the library would start from."""

    def __init__(self, weights: Weights, threads: int) -> None:
        self.weights = weights
        self.recipe = weights.recipe

    @abstractmethod
    def pack(self) -> Any:
        """Do all that can be done before the input is known, on a new copy of the weights."""

    @abstractmethod
    def bind(self, packed: Any, a: Array) -> Call:
        """The library's public call, with nothing left to convert."""

    def to_numpy(self, result: Any) -> Array:
        """The result of a call; NHWC for a convolution."""
        return np.asarray(result)

    def kernel(self, packed: Any, a: Array) -> str | None:
        return None

    def weight_bytes(self, packed: Any) -> int:
        scales = self.weights.scales
        return self.weights.data.nbytes + (0 if scales is None else scales.nbytes)
