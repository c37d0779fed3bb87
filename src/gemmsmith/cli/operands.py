"""Operands and activations as they are written on the command line."""

import argparse
import difflib
import re
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
from numpy.typing import NDArray

import gemmsmith as gs
from gemmsmith.cli import terminal
from gemmsmith.core.dtypes import BFLOAT16
from gemmsmith.operators.tensor_file import TensorFile, check_mappable

_TENSOR = re.compile(r"(.*\.safetensors)(?::(.*))?", re.IGNORECASE | re.DOTALL)
_NAMES_SHOWN = 4


def read_operand(text: str) -> NDArray[Any]:
    """Map `file.npy` or `file.safetensors:tensor` into memory."""
    if (match := _TENSOR.fullmatch(text)) and not text.lower().endswith(".npy"):
        return _read_tensor(terminal.path(match[1]), match[2])
    if text == "-":
        raise ValueError(
            "- would be standard input, which cannot be mapped into memory; save it to a file first"
        )
    check_mappable(path := terminal.path(text))
    try:
        array = np.lib.format.open_memmap(path, mode="r")
    except (ValueError, OverflowError, SyntaxError, TokenError) as error:
        raise ValueError(f"{text} {_npy_fault(str(error))}") from None
    except OSError as error:
        if error.filename:
            raise
        raise ValueError(f"{text} cannot be mapped into memory, and may be truncated ({error})") from None
    # This is all that `np.save` records of bfloat16.
    return array.view(BFLOAT16.numpy) if array.dtype == np.dtype("V2") else array


def _npy_fault(message: str) -> str:
    if "Python objects" in message:
        return "holds pickled Python objects, which are never loaded; save a numeric array"
    if "magic string is not correct" in message:
        return "is not a .npy file (pickles, .npz archives and text are not read); write it with numpy.save"
    return f"is truncated or damaged ({message})"


def _read_tensor(path: Path, name: str | None) -> NDArray[Any]:
    file = TensorFile(path)
    names = list(file.entries)
    if not name and len(names) == 1:
        name = names[0]
    if name is not None and name in file.entries:
        return file.read(name)
    if name and (close := difflib.get_close_matches(name, names, _NAMES_SHOWN)):
        raise ValueError(f"{path} has no tensor {name!r}; the nearest names are {', '.join(close)}")
    some = ", ".join(names[:_NAMES_SHOWN]) + (", …" if len(names) > _NAMES_SHOWN else "")
    fault = f"has no tensor {name!r}" if name else f"needs a tensor's name, as in {path.name}:NAME"
    raise ValueError(f"{path} {fault}; it holds {len(names)} tensors: {some}")


def read_activation(text: str | None) -> gs.Activation | None:
    """Read `gelu`, `clamp(0, 6)` or `clamp:0,6`."""
    if text is None:
        return None
    name, *parameters = re.sub(r"[(),:=]", " ", text).split() or [""]
    try:
        numbers = [terminal.number(parameter) for parameter in parameters]
    except ValueError:
        raise ValueError(
            f"activation is {text!r}; write a name, or one with numbers like clamp:0,6"
        ) from None
    return gs.Activation(name, *numbers)


def add_fast_math(parser: argparse.ArgumentParser) -> None:
    either = parser.add_mutually_exclusive_group()
    either.add_argument("--fast-math", action="store_true", help="float32 may be rounded to bfloat16 or TF32")
    either.add_argument(
        "--split",
        action="store_const",
        const="split",
        dest="fast_math",
        default=False,
        help="float32 may be split into two bfloat16 pieces",
    )
