"""Where each GGUF type keeps the codes and fields of `formats.py` in its blocks of bytes.

Loading a model spends its time here, so NumPy gets long loops over whole words or runs of bytes.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
Parts = dict[str, NDArray[Any]]  # "codes", a byte each, and the fields; block after block

_EACH_BYTE = 0x0101010101010101


class Source(NamedTuple):
    number: int  # of the type, in a file
    values: int  # in a block
    size: int  # of a block, in bytes
    decode: Callable[[Bytes], Parts]  # takes a row for each block

    def __reduce__(self) -> str:
        """By its name here, since a lambda does not pickle."""
        return next(name for name, each in globals().items() if each is self)


def _take(blocks: Bytes, start: int, size: int, dtype: str = "u1") -> NDArray[Any]:
    """A dense copy of some bytes of every block."""
    return blocks[:, start : start + size].view(f"V{size}").copy().view(dtype)


def _half(blocks: Bytes, start: int) -> NDArray[Any]:
    return blocks[:, start : start + 2].view("<f2")


def _split(packed: Bytes, bits: int, run: int) -> Bytes:
    """A byte for each value, where a run of bytes has one run of values in its lowest bits, then the next."""
    words, mask = packed.reshape(-1).view(np.uint64), np.uint64(_EACH_BYTE * ((1 << bits) - 1))
    runs = np.empty((packed.size // run, 8 // bits), f"V{run}")
    for plane in range(8 // bits):
        runs[:, plane] = ((words >> np.uint64(plane * bits)) & mask).view(runs.dtype)
    return runs.view(np.uint8)


def _gather_high_bits(values: Bytes, bits: int) -> NDArray[Any]:
    """From a byte each to the words of `WeightFormat.high`, by folding neighbouring words into one."""
    words: NDArray[Any] = values.reshape(-1)
    while bits < 8:
        pairs = words.view(np.uint64)
        words, bits = (pairs | (pairs >> np.uint64(32 - bits))).astype(np.uint32), 2 * bits
    return words


def spread_high_bits(words: NDArray[Any], bits: int) -> Bytes:
    """From (…, entries, N) words of `WeightFormat.high` to a byte for each of (…, K, N)."""
    shifts = (np.arange(0, 8, bits)[:, None] + np.arange(0, 32, 8)).reshape(-1, 1).astype(np.uint32)
    values: Bytes = (words[..., None, :] >> shifts).astype(np.uint8) & ((1 << bits) - 1)
    return values.reshape(*words.shape[:-2], words.shape[-2] * len(shifts), words.shape[-1])


def _nibbles(blocks: Bytes, start: int, size: int = 16, run: int = 16) -> Bytes:
    return _split(_take(blocks, start, size), 4, run)


def _five_bits(blocks: Bytes, start: int) -> Parts:
    fifth = np.unpackbits(_take(blocks, start, 4).reshape(-1), bitorder="little")
    return {"high": _gather_high_bits(fifth, 1), "codes": _nibbles(blocks, start + 4)}


def _scale_and_offset(blocks: Bytes) -> Parts:
    return {"scale": _half(blocks, 0), "offset": _half(blocks, 2)}


def _k_fields(blocks: Bytes) -> Parts:
    """Sixteen 6-bit steps in three words. The third has the low bits of the last four of each kind."""
    scales, offsets, late = _take(blocks, 4, 12, "<u4").T
    fields = {"scale": _half(blocks, 0), "offset": -_half(blocks, 2)}
    for name, early, low in (("scale_steps", scales, late), ("offset_steps", offsets, late >> 4)):
        words = np.stack([early & 0x3F3F3F3F, (low & 0x0F0F0F0F) | ((early >> 2) & 0x30303030)], axis=-1)
        fields[name] = words.view(np.uint8)
    return fields


def _q5_k(blocks: Bytes) -> Parts:
    high = _gather_high_bits(_split(_take(blocks, 16, 32), 1, 32), 1)
    return {**_k_fields(blocks), "high": high, "codes": _nibbles(blocks, 48, 128, 32)}


def _q6_k(blocks: Bytes) -> Parts:
    return {
        "codes": _nibbles(blocks, 0, 128, 64),
        "high": _gather_high_bits(_split(_take(blocks, 128, 64), 2, 32), 2),
        "scale_steps": _take(blocks, 192, 16, "i1"),
        "scale": _half(blocks, 208),
    }


def _iq4_xs(blocks: Bytes) -> Parts:
    step = np.arange(8, dtype=np.uint32)
    low, high = _take(blocks, 4, 4, "<u4") >> 4 * step & 15, _take(blocks, 2, 2, "<u2") >> 2 * step & 3
    steps = (low | high << 4).astype(np.int8) - 32
    return {"scale": _half(blocks, 0), "scale_steps": steps, "codes": _nibbles(blocks, 8, 128)}


Q4_0 = Source(2, 32, 18, lambda b: {"scale": _half(b, 0), "codes": _split(_take(b, 2, 16) ^ 0x88, 4, 16)})
Q4_1 = Source(3, 32, 20, lambda b: {**_scale_and_offset(b), "codes": _nibbles(b, 4)})
Q5_0 = Source(6, 32, 22, lambda b: {"scale": _half(b, 0), **_five_bits(b, 2)})
Q5_1 = Source(7, 32, 24, lambda b: {**_scale_and_offset(b), **_five_bits(b, 4)})
Q8_0 = Source(8, 32, 34, lambda b: {"scale": _half(b, 0), "codes": _take(b, 2, 32)})
Q4_K = Source(12, 256, 144, lambda b: {**_k_fields(b), "codes": _nibbles(b, 16, 128, 32)})
Q5_K = Source(13, 256, 176, _q5_k)
Q6_K = Source(14, 256, 210, _q6_k)
IQ4_NL = Source(20, 32, 18, lambda b: {"scale": _half(b, 0), "codes": _nibbles(b, 2)})
IQ4_XS = Source(23, 256, 136, _iq4_xs)
MXFP4 = Source(39, 32, 17, lambda b: {"scale": b[:, 0], "codes": _nibbles(b, 1)})
