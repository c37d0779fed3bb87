"""The tensors of a 4-bit GPTQ or AWQ checkpoint."""

import json
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import nn

import gemmsmith as gs
from gemmsmith.operators.embedding import TensorFile
from gemmsmith.torch.checkpoint import Contents, Place, Stored, check_fit
from gemmsmith.torch.imported import float_contents, quantized_contents, tie

_PARTS = ("qweight", "qzeros", "scales", "g_idx")


class _Tensors(dict[str, TensorFile]):
    """The file that holds each tensor."""

    def __init__(self, folder: Path) -> None:
        index = folder / "model.safetensors.index.json"
        names = set(_read_json(index).get("weight_map", {}).values())
        paths = [folder / name for name in names] or list(folder.glob("*.safetensors"))
        if not paths:
            raise ValueError(f"{folder} holds no .safetensors file")
        for file in map(TensorFile, sorted(paths)):
            for name in file.entries:
                if self.setdefault(name, file) is not file:
                    raise ValueError(f"both {self[name].path} and {file.path} hold {name!r}; remove one")

    def shape(self, name: str) -> tuple[int, ...]:
        return self[name].entries[name].shape

    def read(self, name: str) -> NDArray[Any]:
        values = np.empty_like(self[name].read(name))
        self[name].read_into(name, values)
        return values


def read_folder(folder: Path, places: Mapping[str, Place], quantize_input: str | None) -> dict[str, Stored]:
    is_awq, importer = _read_method(folder)
    tensors = _Tensors(folder)
    stored, used = {}, set()

    def read_quantized(parts: list[str], place: Place) -> Contents:
        return quantized_contents(place, importer(*map(tensors.read, parts)), quantize_input)

    def read_floats(name: str, place: Place) -> Contents:
        return float_contents(place, tensors.read(name))

    for name, place in places.items():
        stem = name.removesuffix("weight")
        if name in tensors and not place.is_derived:
            stored[name] = Stored(tensors.shape(name), partial(read_floats, name))
            used.add(name)
        elif f"{stem}qweight" in tensors and len(shape := tensors.shape(f"{stem}qweight")) == 2:
            parts = [stem + part for part in _PARTS if part != "g_idx" or stem + part in tensors]
            shape = (shape[0], 8 * shape[1]) if is_awq else (8 * shape[0], shape[1])
            is_transposed = isinstance(place.module, nn.Linear)  # unlike GPT-2's Conv1D
            stored[name] = Stored(shape[::-1] if is_transposed else shape, partial(read_quantized, parts))
            used.update(parts)
    owners = {id(places[name].tensor): name for name in stored}
    for name, place in places.items():
        if name not in stored and id(place.tensor) in owners:
            tie(stored, name, owners[id(place.tensor)])
    check_fit(
        folder,
        places,
        stored,
        [name for name in tensors if name not in used and not _is_spare(name, tensors)],
    )
    return stored


def _is_spare(name: str, tensors: _Tensors) -> bool:
    """Older checkpoints hold rotary frequencies, and a bias of zeros for each layer that has none."""
    return name.endswith(".inv_freq") or (name.endswith(".bias") and not tensors.read(name).any())


def _read_method(folder: Path) -> tuple[bool, Callable[..., gs.Quantized]]:
    """Whether it is AWQ, and what reads a layer's tensors."""
    settings = (
        _read_json(folder / "config.json").get("quantization_config")
        or _read_json(folder / "quantize_config.json")
        or _read_json(folder / "quant_config.json")
    )
    if not settings:
        raise ValueError(
            f"{folder} is not a GPTQ or AWQ checkpoint: it has no quantization_config in config.json. For "
            "float weights, load the model in the usual way and call accelerate"
        )
    method = str(settings.get("quant_method", "awq" if "w_bit" in settings else "gptq")).lower()
    bits = settings.get("bits", settings.get("w_bit"))
    layout = settings.get("version") if method == "awq" else settings.get("checkpoint_format")
    layout = str(layout or settings.get("format") or ("gemm" if method == "awq" else method)).lower()
    if bits != 4 or (method, layout) not in (("gptq", "gptq"), ("gptq", "gptq_v2"), ("awq", "gemm")):
        raise gs.UnsupportedError(
            f"{folder} is {bits}-bit {method} in the layout {layout!r}; gemmsmith reads 4-bit GPTQ, and "
            "4-bit AWQ in the layout 'gemm'"
        )
    if method == "awq":
        return True, gs.Quantized.from_awq
    return False, partial(gs.Quantized.from_gptq, version=2 if layout == "gptq_v2" else 1)


def _read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes()) if path.exists() else {}
    except ValueError as error:
        raise ValueError(f"{path} is not JSON: {error}") from None
