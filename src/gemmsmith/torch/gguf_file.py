"""The tensors of a GGUF file, under the names that a transformers model has for them."""

import os
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

import gemmsmith as gs
from gemmsmith.core.dtypes import BFLOAT16
from gemmsmith.torch.checkpoint import SIGNS_OF_DAMAGE, Contents, Place, Stored, axes_of, check_fit
from gemmsmith.torch.imported import float_contents, quantized_contents, tie
from gemmsmith.torch.packing import Rows

try:
    import gguf
except ImportError:
    raise ImportError("gemmsmith reads GGUF files through the gguf package; pip install gguf") from None

# Each architecture in GGUF, with transformers' model types that compute the same.
_FAMILIES = {
    "llama": ("llama", "mistral", "mixtral"),
    "qwen2": ("qwen2",),
    "qwen2moe": ("qwen2_moe",),
    "qwen3": ("qwen3",),
    "qwen3moe": ("qwen3_moe",),
}
_FLOATS: dict[str, Any] = {"F32": np.float32, "F16": np.float16, "BF16": BFLOAT16.numpy, "F64": np.float64}
_COMPUTED = ("rope_freqs.weight",)  # the model has these from its configuration
_TABLE, _HEAD = "token_embd.weight", "output.weight"


def read_gguf(
    path: str | os.PathLike[str], model: Any, places: Mapping[str, Place], quantize_input: str | None
) -> dict[str, Stored]:
    try:
        reader = gguf.GGUFReader(path)
        family = reader.fields["general.architecture"].contents()
        blocks = reader.fields[f"{family}.block_count"].contents()
    except SIGNS_OF_DAMAGE as error:
        raise ValueError(f"{path} is truncated or damaged{_first_cut_off(error)}: {error}") from None
    if family not in _FAMILIES:
        raise gs.UnsupportedError(f"{path} holds a {family} model; gemmsmith reads {', '.join(_FAMILIES)}")
    if reader.byte_order != "I":
        raise gs.UnsupportedError(f"{path} is in the other byte order")
    architecture = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == family)
    names, tensors = gguf.get_tensor_name_map(architecture, blocks), {t.name: t for t in reader.tensors}
    heads = {
        part: field.contents()
        for part, key in (("attn_q", "head_count"), ("attn_k", "head_count"), ("attn_k", "head_count_kv"))
        if (field := reader.fields.get(f"{family}.attention.{key}"))
    }

    stored: dict[str, Stored] = {}
    own_names: dict[str, str] = {}
    for name, place in places.items():
        sources = [names.get_name(part, (".weight", ".bias")) or "" for part in _parts(name)]
        if place.is_derived or "" in sources:
            continue
        own_names |= dict.fromkeys(sources, name)
        if all(source in tensors for source in sources):
            parts = [tensors[source] for source in sources]
            shape = [int(size) for size in reversed(parts[0].shape)]
            if len(parts) > 1:
                shape[-2] *= len(parts)
            elif len(shape) == 1 and place.tensor.shape[:-1] == (1,):  # a gate with one output
                shape.insert(0, 1)
            # llama.cpp interleaves the halves of each head, for its own form of rotary embedding.
            interleaved = heads.get(parts[0].name.split(".")[-2], 0) if family == "llama" else 0
            stored[name] = Stored(tuple(shape), partial(_read, path, parts, interleaved, quantize_input))
    if _HEAD in own_names and _HEAD not in tensors and own_names.get(_TABLE, "") in stored:
        tie(stored, own_names[_HEAD], own_names[_TABLE])
    unknown = [name for name in tensors if name not in own_names and name not in _COMPUTED]
    check_fit(path, places, stored, unknown)
    _check_configuration(path, getattr(model, "config", None), family, heads)
    return stored


def _first_cut_off(error: BaseException) -> str:
    """The reader's error does not say which tensor it was at, but its frame does."""
    trace, name = error.__traceback__, None
    while trace is not None:
        name, trace = trace.tb_frame.f_locals.get("tensor_name", name), trace.tb_next
    return f" at {name!r}" if name else ""


def _parts(name: str) -> list[str]:
    """transformers stacks the experts, and joins their gate and up projections. GGUF only stacks them."""
    owner, _, last = name.rpartition(".")
    if last == "gate_up_proj":
        return [f"{owner}.gate_proj.weight", f"{owner}.up_proj.weight"]
    return [f"{name}.weight" if last == "down_proj" else name]


def _check_configuration(path: object, config: Any, family: str, heads: Mapping[str, int]) -> None:
    """Tensors of the right shapes may still be for another model."""
    if getattr(config, "model_type", _FAMILIES[family][0]) not in _FAMILIES[family]:
        raise ValueError(f"{path} does not fit this model: it holds a {family}, not a {config.model_type}")
    if "attn_q" in heads and getattr(config, "num_attention_heads", heads["attn_q"]) != heads["attn_q"]:
        raise ValueError(
            f"{path} does not fit this model: its 'blk.0.attn_q.weight' has {heads['attn_q']} heads, and the "
            f"model has {config.num_attention_heads}"
        )


def _read(
    path: Any, parts: list[Any], interleaved: int, quantize_input: str | None, place: Place
) -> Contents:
    kind = parts[0].tensor_type.name
    if any(part.tensor_type.name != kind for part in parts):
        raise gs.UnsupportedError("its gate and up projections have different types")
    # Pages that were read through the reader's mapping would count as resident for as long as it lasts.
    pieces = [np.fromfile(path, np.uint8, part.n_bytes, offset=part.data_offset) for part in parts]
    shape = *place.tensor.shape[:-2], -1, parts[0].data.shape[-1] * parts[0].data.itemsize
    data: NDArray[Any] = np.concatenate([piece.reshape(shape) for piece in pieces], axis=-2)
    if interleaved:
        data = (
            data.reshape(interleaved, -1, 2, data.size // len(place.tensor))
            .swapaxes(1, 2)
            .reshape(data.shape)
        )
    if kind in _FLOATS:
        return float_contents(place, data.view(_FLOATS[kind]).reshape(place.tensor.shape))
    weights = gs.Quantized.from_gguf(Rows(data, kind))
    if axes_of(place) is None:
        return float_contents(place, weights.dequantize().swapaxes(-1, -2))
    is_table = parts[0].name == _TABLE
    rows = (
        Rows(np.asarray(np.memmap(path, np.uint8, "r", parts[0].data_offset, data.shape)), kind)
        if is_table
        else None
    )
    return quantized_contents(place, weights, quantize_input, rows)
