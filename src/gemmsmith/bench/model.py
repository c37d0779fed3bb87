"""The weight matrices of a safetensors model, as shapes to measure."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gemmsmith.bench.shapes import Shape, StoredMatrix
from gemmsmith.operators.tensor_file import TensorFile

_FLOAT_TYPES = ("F16", "BF16", "F32")
_SMALLEST_SIDE = 8
# Tables that are looked up, never multiplied.
_EMBEDDING_NAMES = ("embed", "wte.", "wpe.")
# GPT-2's layers are stored as K×N.
_UNTRANSPOSED_NAMES = (".c_attn.", ".c_proj.", ".c_fc.")


def model_shapes(path: Path, rows: tuple[int, ...]) -> list[Shape]:
    """The first matrix of each size in the model, under each number of `rows`."""
    matrices: dict[tuple[int, int], StoredMatrix] = {}
    for name, entry in TensorFile(path).entries.items():
        is_matrix = entry.dtype in _FLOAT_TYPES and len(entry.shape) == 2
        if is_matrix and min(entry.shape) >= _SMALLEST_SIDE and not any(x in name for x in _EMBEDDING_NAMES):
            transposed = not any(part in name for part in _UNTRANSPOSED_NAMES)
            n, k = entry.shape if transposed else entry.shape[::-1]
            matrices.setdefault((n, k), StoredMatrix(path, name, transposed))
    if not matrices:
        raise ValueError(f"{path} holds no float weight matrices, embedding tables aside")
    return [Shape(m, n, k, stored=matrices[n, k]) for n, k in sorted(matrices) for m in rows]


def read_matrix(stored: StoredMatrix) -> NDArray[Any]:
    """The weights as K×N float32."""
    matrix = TensorFile(stored.path).read(stored.name).astype(np.float32)
    return matrix.T if stored.transposed else matrix
