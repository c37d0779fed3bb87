"""What the shared generators need to know of an instruction set."""

from __future__ import annotations

from dataclasses import dataclass

from ...core.dtypes import DType
from ..ir import Value


@dataclass(frozen=True)
class Isa:
    name: str
    architecture: str  # as in LLVM's triples; empty for any
    features: tuple[str, ...]  # LLVM's names; the CPU must have them all
    vector_bytes: int
    registers: int
    masked_bits: tuple[int, ...] = ()  # sizes of element that have masked loads and stores
    converts_half: bool = False  # between float16 and float32, in hardware
    attributes: str = ""  # LLVM's, for every function

    def lanes(self, dtype: DType) -> int:
        return self.vector_bytes // dtype.itemsize

    def nibbles_as_floats(self, words: Value, position: int, signed: bool) -> Value | None:
        """A quicker way, if there is one, to read the stored nibble at bit `position` of each word."""
        return None

    def enter_default_float_mode(self) -> Value | None:
        """Round to nearest, keep subnormals and mask traps; gives what `restore_float_mode` needs."""
        return None

    def restore_float_mode(self, saved: Value) -> None:
        raise NotImplementedError

    def pause(self) -> None:
        """Tell the core that this is a spin loop."""
