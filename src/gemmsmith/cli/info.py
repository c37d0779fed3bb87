"""Describe this machine as gemmsmith sees it: CPU, threads, devices and kernels."""

import argparse
from typing import Any

from rich.table import Table

import gemmsmith as gs
from gemmsmith.cli import terminal
from gemmsmith.cpu import describe


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", default="cpu", help="whose kernels to list (default: %(default)s)")


def execute(arguments: argparse.Namespace) -> int:
    facts: dict[str, Any] = {
        "version": gs.__version__,
        "cpu": describe(),
        "threads": gs.get_num_threads(),
        "devices": list(gs.devices()),
        "kernels": [kernel.name for kernel in gs.kernels(arguments.device)],
    }
    if arguments.json:
        terminal.print_json(facts)
        return 0
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True)
    table.add_column(overflow="fold")
    for name, value in facts.items():
        for label, fact in value.items() if isinstance(value, dict) else [(name, value)]:
            table.add_row(label.replace("_", " "), _readable(fact))
    terminal.console().print(table)
    return 0


def _readable(fact: Any) -> str:
    if isinstance(fact, list | tuple):
        return ", ".join(map(_readable, fact))
    return f"{fact:,}" if type(fact) is int else str(fact)
