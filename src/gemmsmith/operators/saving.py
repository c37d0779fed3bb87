"""Layers in safetensors files.

A file has three entries in its metadata: "format" is "gemmsmith", "format_version" is "2" (or "1"), and
"layers" is a JSON list with, for each layer, its name (null in a file of one layer), its kind, its settings,
and which of the file's tensors holds each of its arrays.
"""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from typing import Any

from numpy.typing import NDArray

from .convolution import Conv2d
from .layers import Gemm
from .packed import Packed

Saveable = Gemm | Conv2d | Packed

_FORMAT = "gemmsmith"
_VERSION = 2  # it only adds settings to version 1, so one reader serves both
_KINDS: dict[str, type[Gemm] | type[Conv2d] | type[Packed]] = {
    "Gemm": Gemm,
    "Conv2d": Conv2d,
    "Packed": Packed,
}
# What a description of the wrong structure can raise on its way through `_restore`.
_SIGNS_OF_DAMAGE = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError)


def save(path: str | os.PathLike[str], layers: Saveable | Mapping[str, Saveable]) -> None:
    """Write a layer, or a dict of them, to one safetensors file, which appears whole or not at all."""
    save_beside(path, layers, {}, {})


def save_beside(
    path: str | os.PathLike[str],
    layers: Saveable | Mapping[str, Saveable],
    others: Mapping[str, NDArray[Any]],
    notes: Mapping[str, str],
) -> None:
    """As `save`, with more tensors and more metadata, which `load` passes over."""
    # Imported here so that `import gemmsmith` stays quick.
    from ..core.atomic_file import replacing
    from .tensor_file import write_tensors

    _check_path(path)
    records = []
    tensors: dict[str, NDArray[Any]] = {}
    stored: dict[tuple[Any, ...], str] = {}
    for index, (name, layer) in enumerate(_named(layers)):
        settings, arrays = layer._state()
        places = {}
        for role, array in arrays.items():
            # Layers that share packed weights give the same memory, which is written once.
            identity = array.ctypes.data, array.shape, array.strides, array.dtype
            places[role] = stored.setdefault(identity, f"{index}.{role}")
            tensors.setdefault(places[role], array)
        kind = next(kind for kind, cls in _KINDS.items() if isinstance(layer, cls))
        records.append({"name": name, "kind": kind, "settings": settings, "arrays": places})
    metadata = {"format": _FORMAT, "format_version": str(_VERSION), "layers": json.dumps(records)}
    with replacing(path) as draft, draft.open("wb") as file:
        write_tensors(file, {**tensors, **others}, {**metadata, **notes})


def load(path: str | os.PathLike[str]) -> Any:
    """Read what `save` wrote: a layer, or a dict of them. Nothing in the file is executed.

    Weights whose layout fits this CPU are mapped in place, and any others are packed anew.
    """
    from .tensor_file import TensorFile

    _check_path(path)
    file = TensorFile(path)
    if file.metadata.get("format") != _FORMAT:
        raise ValueError(f"{file.path} is a safetensors file, but not one that gs.save wrote")
    version = file.metadata.get("format_version")
    if version not in [str(known) for known in range(1, _VERSION + 1)]:
        raise ValueError(
            f"{file.path} has format version {version}, and this release reads up to version {_VERSION}; "
            "if the file is newer, upgrade gemmsmith"
        )
    layers = {}
    where = "its list of layers"
    try:
        for record in json.loads(file.metadata["layers"]):
            name = record["name"]
            where = "its layer" if name is None else f"layer {name!r}"
            if name in layers or not isinstance(name, str | None):
                raise ValueError("the name is repeated, or is not a string")
            arrays = {role: file.read(tensor) for role, tensor in record["arrays"].items()}
            layers[name] = _KINDS[record["kind"]]._restore(record["settings"], arrays)
        if None in layers and len(layers) > 1:
            raise ValueError("another layer has no name")
    except _SIGNS_OF_DAMAGE as error:
        cause = f"{error} is missing or unknown" if isinstance(error, KeyError) else error
        raise ValueError(f"{file.path} is damaged in {where}: {cause}") from None
    return layers.get(None, layers)


def _check_path(path: object) -> None:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path is a {type(path).__name__}; give a file's name as the first argument")


def _named(layers: Any) -> list[tuple[str | None, Saveable]]:
    if isinstance(layers, Saveable):
        return [(None, layers)]
    if not isinstance(layers, Mapping):
        raise TypeError(
            f"layers is a {type(layers).__name__}; give a Gemm, Conv2d or Packed, or a dict of them"
        )
    for name, layer in layers.items():
        if not isinstance(name, str):
            raise TypeError(f"layers has the key {name!r}; names must be strings")
        if not isinstance(layer, Saveable):
            raise TypeError(f"layers[{name!r}] is a {type(layer).__name__}; give a Gemm, Conv2d or Packed")
    return list(layers.items())
