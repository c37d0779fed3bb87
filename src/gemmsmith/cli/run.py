"""Multiply two matrices from files: D = activation(alpha·A·B + beta·bias)."""

import argparse
import re
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
from numpy.lib.format import MAGIC_PREFIX
from numpy.typing import NDArray

import gemmsmith as gs
from gemmsmith.cli import terminal
from gemmsmith.cli.operands import add_fast_math, read_activation, read_operand
from gemmsmith.core.atomic_file import replacing

# Types that a .npy file can name.
_RESULT_TYPES = ("float16", "float32", "float64", "int32", "int64")
_OTHER_FORMATS = re.compile(
    r"\.(safetensors(:.*)?|npz|[ct]sv|txt|json|pth?|ckpt|onnx|gguf|mat|mtx|h5|hdf5?|nc|zarr|pkl|pickle|parquet"
    r"|arrow|feather|xlsx?|png|jpe?g|tiff?|tar|gz|bz2|xz|zst|zip)$",
    re.IGNORECASE,
)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("a", metavar="A", help="M×K, or a batch of them: file.npy or file.safetensors:tensor")
    parser.add_argument("b", metavar="B", help="K×N, or a batch of them, in the same forms")
    parser.add_argument(
        "-o", "--output", type=terminal.path, required=True, metavar="D.npy", help="where to write D"
    )
    parser.add_argument("--transpose-a", action="store_true", help="A is stored as K×M")
    parser.add_argument("--transpose-b", action="store_true", help="B is stored as N×K, as PyTorch stores it")
    parser.add_argument("--bias", metavar="FILE", help="anything that broadcasts to D, in the same forms")
    parser.add_argument("--alpha", type=terminal.number, default=1.0, help="scales the product")
    parser.add_argument("--beta", type=terminal.number, default=1.0, help="scales the bias")
    parser.add_argument("--activation", help="such as relu, gelu, leaky_relu:0.2 or clamp:0,6")
    parser.add_argument("--out-dtype", choices=_RESULT_TYPES, help="the type of D")
    add_fast_math(parser)
    parser.add_argument("--kernel", help="run this kernel instead of the selected one")
    parser.add_argument("--device", help="cpu (the default), opencl[:N] or cuda[:N]")


def execute(arguments: argparse.Namespace) -> int:
    _check_output(arguments.output)
    # The operands are unmapped by the time that the output takes its place, which may be one of theirs.
    with replacing(arguments.output) as draft:
        summary, product = _multiply(arguments, draft)
    if arguments.json:
        terminal.print_json({"output": str(arguments.output), **summary})
    else:
        print(f"{arguments.output}: {product}, by {summary['kernel']} in {summary['seconds'] * 1e3:,.1f} ms")
    return 0


def _multiply(arguments: argparse.Namespace, output: Path) -> tuple[dict[str, Any], str]:
    """Writes D, and gives the facts about it and a description of the product."""
    a = _oriented(read_operand(arguments.a), arguments.transpose_a)
    b = _oriented(read_operand(arguments.b), arguments.transpose_b)
    if min(a.ndim, b.ndim) >= 2 and b.shape[-2] != a.shape[-1] == b.shape[-1]:
        change = "leave out" if arguments.transpose_b else "add"
        raise ValueError(f"K differs: A is {_describe(a)} and B is {_describe(b)}; {change} --transpose-b")
    options: dict[str, Any] = {
        "bias": None if arguments.bias is None else read_operand(arguments.bias),
        "alpha": arguments.alpha,
        "beta": arguments.beta,
        "activation": read_activation(arguments.activation),
        "out_dtype": arguments.out_dtype or ("float32" if a.dtype.name == "bfloat16" else None),
        "fast_math": arguments.fast_math,
        "kernel": arguments.kernel,
        "device": arguments.device,
    }
    kernel = gs.explain(a, b, **options).chosen
    start = perf_counter()
    result = np.asarray(gs.matmul(a, b, **options))
    seconds = perf_counter() - start
    with output.open("wb") as file:
        np.save(file, result)
    summary = {"shape": result.shape, "dtype": result.dtype.name, "kernel": kernel, "seconds": seconds}
    return summary, f"{_describe(a)} · {_describe(b)} → {_describe(result)}"


def _check_output(path: Path) -> None:
    """Refuse to put a .npy file under another format's name, or in the place of another format's file."""
    if str(path) == "-":
        raise ValueError("-o - would be standard output, but D is written to a file; name one, such as d.npy")
    target = path.resolve()
    foreign = bool(_OTHER_FORMATS.search(path.name) or _OTHER_FORMATS.search(target.name))
    if not foreign and target.suffix.lower() != ".npy" and target.is_file():
        with target.open("rb") as file:
            foreign = file.read(len(MAGIC_PREFIX)) not in (b"", MAGIC_PREFIX)
    if foreign:
        raise ValueError(
            f"-o {path} names another kind of file, but D is written as .npy; end the name in .npy"
        )


def _oriented(array: NDArray[Any], transpose: bool) -> NDArray[Any]:
    return array.swapaxes(-1, -2) if transpose and array.ndim >= 2 else array


def _describe(array: NDArray[Any]) -> str:
    return f"{'×'.join(map(str, array.shape)) or 'scalar'} {array.dtype.name}"
