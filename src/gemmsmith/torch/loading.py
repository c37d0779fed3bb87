"""Loading packed or quantised weights into a model, which never holds them as floats."""

import os
from pathlib import Path

from gemmsmith.core.options import check_quantize_input
from gemmsmith.operators.embedding import check_mappable
from gemmsmith.torch.checkpoint import install, places_of
from gemmsmith.torch.conversion import Model
from gemmsmith.torch.model_file import read_model_file
from gemmsmith.torch.quantized_folder import read_folder


def load(model: Model, path: str | os.PathLike[str], *, quantize_input: str | None = None) -> Model:
    """Fill `model`, which may be on the meta device, and return it accelerated and in evaluation mode.

    `path` is a file that `save` wrote, the folder of a 4-bit GPTQ or AWQ checkpoint, or a GGUF file.
    `quantize_input` is as for `accelerate`, in place of any saved. After an error `model` is as it was.
    """
    places = places_of(model)
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path is a {type(path).__name__}; give the name of a file or a folder")
    check_quantize_input(quantize_input)
    if Path(path).is_dir():
        stored = read_folder(Path(path), places, quantize_input)
    elif _is_gguf(path):
        from gemmsmith.torch.gguf_file import read_gguf

        stored = read_gguf(path, model, places, quantize_input)
    else:
        stored = read_model_file(path, places, quantize_input)
    install(model, path, places, stored)
    return model


def _is_gguf(path: str | os.PathLike[str]) -> bool:
    check_mappable(path)
    with open(path, "rb") as file:
        return file.read(4) == b"GGUF"
