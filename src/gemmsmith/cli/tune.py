"""Search for the best kernel settings on a GPU, and keep them for later runs."""

import argparse
from typing import Any

from rich import box
from rich.table import Table

import gemmsmith as gs
from gemmsmith.bench.shapes import SUITES, parse_shape
from gemmsmith.cli import terminal
from gemmsmith.tuning import GPU_KINDS, tuner


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("shapes", nargs="*", metavar="SUITE|MxNxK", help="(default: a spread of shapes)")
    parser.add_argument("--device", help="opencl[:N] or cuda[:N] (default: the first GPU)")
    parser.add_argument(
        "--dtypes", type=terminal.words, action="extend", metavar="DTYPE,…", help="such as float16,int8"
    )
    parser.add_argument(
        "--budget",
        "--seconds",
        type=terminal.seconds,
        default=60.0,
        metavar="SECONDS",
        help="time for the whole search (default: %(default)g)",
    )


def execute(arguments: argparse.Namespace) -> int:
    shapes = [shape for word in arguments.shapes for shape in SUITES.get(word.lower()) or [parse_shape(word)]]
    device = arguments.device or _first_gpu()
    kind = device.partition(":")[0]
    if kind not in GPU_KINDS:
        raise ValueError(
            f"--device is {device!r}; only opencl and cuda devices are tuned, the CPU needs none"
        )
    sizes = [(shape.m, shape.n, shape.k) for shape in shapes]
    with terminal.progress_bar() as progress:
        results = tuner.tune(device, sizes or None, arguments.dtypes, arguments.budget, progress)
    if arguments.json:
        terminal.print_json(results)
    elif results:
        terminal.console().print(_table(results))
    else:
        print(f"Nothing was measured within {arguments.budget:g} s; give a larger --budget")
    return 0


def _first_gpu() -> str:
    for device in gs.devices():
        if device.partition(":")[0] in GPU_KINDS:
            return device
    raise gs.UnsupportedError(
        "no OpenCL or CUDA device was found, and the CPU needs no tuning; "
        "--device opencl or --device cuda says what is missing"
    )


def _table(results: list[dict[str, Any]]) -> Table:
    columns = list(dict.fromkeys(name for result in results for name in result))
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for name in columns:
        table.add_column(name.replace("_", " "), overflow="fold")
    for result in results:
        table.add_row(*(_cell(result.get(name, "")) for name in columns))
    return table


def _cell(value: Any) -> str:
    if isinstance(value, list | tuple):
        return "×".join(map(str, value))
    return f"{value:.3g}" if isinstance(value, float) else str(value)
