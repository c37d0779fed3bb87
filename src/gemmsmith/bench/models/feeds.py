"""Plausible inputs for any ONNX model, from their names, types and shapes."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gemmsmith.onnx.file import ModelFile
from gemmsmith.onnx.metadata import NodeArg

Feed = dict[str, NDArray[Any]]
_TOKENS = 128
_IMAGE = 1, 3, 224, 224
_SMALLEST_VOCABULARY = 30


def inputs_of(path: Path) -> list[NodeArg]:
    return ModelFile(path).inputs


def random_feed(
    inputs: Sequence[NodeArg], sizes: Mapping[str, int], seed: int = 0, given: Feed | None = None
) -> Feed:
    """`sizes` has open axes by name. Others make a batch of one, of 128 tokens or of a 224² image."""
    rng, feed, sizes = np.random.default_rng(seed), dict(given or {}), dict(sizes)
    names = {size for each in inputs for size in each.shape if isinstance(size, str)}
    for name in sizes.keys() - names:
        raise ValueError(f"no axis is called {name!r}; the model's open axes are {sorted(names)}")
    for each in sorted(inputs, key=lambda each: each.name not in feed):
        if each.name in feed:
            sizes |= {a: n for a, n in zip(each.shape, feed[each.name].shape, strict=False) if a in names}
            continue
        if each.dtype is None or each.dtype.hasobject or not each.ranked:
            raise ValueError(f"input {each.name!r} has no shape or no numeric type; give it with --input")
        is_image = len(each.shape) == 4 and each.dtype.kind not in "bi" and "past" not in each.name
        guesses = _IMAGE if is_image else (1, *[_TOKENS] * len(each.shape))
        shape = [
            size if isinstance(size, int) else sizes.setdefault(size, guess) if size else guess
            for size, guess in zip(each.shape, guesses, strict=False)
        ]
        feed[each.name] = np.asarray(
            _values(each.name.lower(), each.dtype, shape, rng), each.dtype, order="C"
        )
    return feed


def _values(name: str, dtype: np.dtype[Any], shape: list[int], rng: np.random.Generator) -> Any:
    if "mask" in name or dtype.kind == "b":
        return np.ones(shape)
    if dtype.kind not in "iu":
        return rng.standard_normal(shape)
    if "position" in name and shape:
        return np.broadcast_to(np.arange(shape[-1]), shape)
    if "type" in name or "segment" in name:
        return np.zeros(shape)
    return rng.integers(0, 256 if dtype == np.uint8 else _SMALLEST_VOCABULARY, shape)
