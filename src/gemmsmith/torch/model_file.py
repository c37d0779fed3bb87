"""An accelerated model in one safetensors file.

It is a file of `gs.save`, with a `gs.Packed` under the name of each packed weight. Its metadata has one more
entry, "model": a JSON object with a "version" and, under "tensors", each name's type, shape, strides and
device, its precision if it is packed, and which of the file's tensors holds its bytes if it is stored plain.
"""

import json
import math
import os
from collections import Counter
from collections.abc import Mapping
from functools import cache, partial
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor, nn

import gemmsmith as gs
from gemmsmith.operators.embedding import TensorFile, save_beside
from gemmsmith.torch.checkpoint import Contents, Place, Stored, blaming, places_of
from gemmsmith.torch.packed_module import PackedModule
from gemmsmith.torch.packed_weight import PackedWeight
from gemmsmith.torch.packing import Precision, Rows, host_bytes, pack_weight

_VERSION = 1


def save(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Write a model, with its packed weights as they are, to one file that appears whole or not at all."""
    places = places_of(model)
    for name, module in model.named_modules():
        if type(module).get_extra_state is not nn.Module.get_extra_state:
            raise TypeError(f"module {name!r} has extra state, which this file cannot hold; use torch.save")
        if isinstance(module, PackedModule):
            module.update()
    weights = {name: _packed_weight(place) for name, place in places.items()}
    plain_uses = Counter(id(place.tensor) for name, place in places.items() if weights[name] is None)
    records: dict[str, Any] = {}
    layers: dict[str, gs.Packed] = {}
    arrays: dict[str, NDArray[Any]] = {}
    first_names: dict[int, str] = {}
    for name, place in places.items():
        tensor, weight = place.tensor, weights[name]
        if tensor.is_meta or tensor.layout is not torch.strided or tensor.is_quantized:
            if place.store is vars(place.module):
                continue
            raise ValueError(
                f"the model's {name!r} is on the meta device or is not dense, so it cannot be saved"
            )
        first, strides = first_names.setdefault(id(tensor), name), _dense_strides(tensor)
        records[name] = {
            "dtype": str(tensor.dtype).removeprefix("torch."),
            "shape": list(tensor.shape),
            "strides": list(strides),
            "device": str(tensor.device),
            "first": first,
            "derived": place.is_derived,
        }
        if plain_uses[id(tensor)] and name == first:
            arrays[f"plain.{name}"] = _bytes_of(tensor, strides)
        if weight is not None:
            is_stale = weight.plain is not None and weight.problem
            layers[name] = pack_weight(tensor, weight.axes, weight.precision) if is_stale else weight.packed
            records[name]["precision"] = list(weight.precision)
            if weight.rows is not None and not is_stale and name == first:
                arrays[f"rows.{name}"], records[name]["rows"] = weight.rows.data, weight.rows.tensor_type
    save_beside(path, layers, arrays, {"model": json.dumps({"version": _VERSION, "tensors": records})})


def _dense_strides(tensor: Tensor) -> tuple[int, ...]:
    return torch.empty_like(torch.empty_strided(tensor.shape, tensor.stride(), device="meta")).stride()


def _bytes_of(tensor: Tensor, strides: tuple[int, ...]) -> NDArray[Any]:
    values = (
        tensor.unpack() if isinstance(tensor, PackedWeight) else tensor.detach().resolve_conj().resolve_neg()
    )
    if values.stride() != strides:
        values = values.new_empty_strided(values.shape, strides).copy_(values)
    return host_bytes(values)


def _packed_weight(place: Place) -> PackedWeight | None:
    """None unless every weight of the module can be saved packed."""
    module = place.module
    if not isinstance(module, PackedModule) or place.key not in module._states:
        return None
    is_current = all(
        state.owns(module._parameters) and not state.assigned for state in module._states.values()
    )
    return module._states[place.key].weight if is_current else None


def read_model_file(
    path: str | os.PathLike[str], places: Mapping[str, Place], quantize_input: str | None
) -> dict[str, Stored]:
    file = TensorFile(path)
    if "model" not in file.metadata:
        raise ValueError(
            f"{path} is a safetensors file, but not one that gemmsmith.torch.save wrote; for a GPTQ or AWQ "
            "checkpoint give its folder"
        )
    with blaming(path, "model"):
        about = json.loads(file.metadata["model"])
        version, records = about["version"], dict(about["tensors"])
    if version != _VERSION:
        raise ValueError(
            f"{path} has model version {version}, and this release reads version {_VERSION}; "
            "if the file is newer, upgrade gemmsmith"
        )
    layers = gs.load(path)

    @cache
    def tensor_of(name: str) -> Tensor:
        record = records[name]
        shape, strides, dtype = record["shape"], record["strides"], getattr(torch, record["dtype"])
        like = torch.empty_strided(shape, strides, dtype=dtype, device="meta")
        if like.untyped_storage().nbytes() != math.prod(shape) * like.element_size():
            raise ValueError(f"the strides {strides} are not those of a dense tensor")
        if f"plain.{name}" not in file.entries:
            return like
        if file.entries[f"plain.{name}"].shape != (like.nbytes,):
            raise ValueError(f"its bytes do not make {tuple(shape)} values of {dtype}")
        tensor = torch.empty_like(like, device="cpu")
        file.read_into(f"plain.{name}", host_bytes(tensor))
        is_here = record["device"].startswith("cuda") and record["device"] in gs.devices()
        return tensor.to(record["device"]) if is_here else tensor

    def read(name: str, place: Place) -> Contents:
        record = records[name]
        like = tensor_of(record["first"])
        if list(like.shape) != record["shape"]:
            raise ValueError(f"it is tied to {record['first']!r}, which has another shape")
        if "precision" not in record:
            if like.is_meta:
                raise ValueError("its bytes are missing")
            return Contents(like)
        rows = Rows(file.read(f"rows.{name}"), record["rows"]) if "rows" in record else None
        precision = Precision(*record["precision"])
        if quantize_input and precision.is_integer:
            precision = precision._replace(quantize_input=quantize_input)
        return Contents(like, layers[name], precision, rows)

    stored = {}
    for name, record in records.items():
        with blaming(path, name):
            # What the model computes for itself is taken only if the model has a place for it.
            is_attribute = name in places and places[name].store is vars(places[name].module)
            if not record["derived"] or (
                name in places and (not is_attribute or places[name].tensor.is_meta)
            ):
                stored[name] = Stored(tuple(record["shape"]), partial(read, name))
    return stored
