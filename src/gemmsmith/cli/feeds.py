"""The arguments that say what to feed an ONNX model."""

import argparse
from typing import Any

import numpy as np

from gemmsmith.cli import terminal
from gemmsmith.cli.operands import read_operand


def add_feed_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--size",
        type=_sizes,
        action="extend",
        default=[],
        metavar="AXIS=N,…",
        help="of an ONNX model's open axes (default: a batch of 1, of 128 tokens or a 224² image)",
    )
    parser.add_argument(
        "--input",
        type=_named,
        action="append",
        default=[],
        metavar="NAME=FILE.npy",
        help="one of an ONNX model's inputs (default: random)",
    )


def read_inputs(arguments: argparse.Namespace) -> dict[str, Any]:
    return {name: np.array(read_operand(file)) for name, file in arguments.input}


def _named(text: str) -> tuple[str, str]:
    name, sign, value = text.partition("=")
    if not sign:
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form NAME=VALUE")
    return name.strip(), value.strip()


def _sizes(text: str) -> list[tuple[str, int]]:
    return [(name, terminal.count(size)) for name, size in map(_named, filter(str.strip, text.split(",")))]
