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
    cpu = facts["cpu"]
    table.add_row("version", facts["version"])
    table.add_row("CPU", f"{cpu['name']} ({cpu['architecture']})")
    table.add_row("instruction sets", ", ".join(cpu["instruction_sets"]))
    table.add_row(
        "caches", ", ".join(f"{name.upper()} {size >> 10:,} KiB" for name, size in cpu["caches"].items())
    )
    table.add_row("threads", str(facts["threads"]))
    table.add_row("devices", ", ".join(facts["devices"]))
    table.add_row(f"{arguments.device} kernels", ", ".join(facts["kernels"]))
    terminal.console().print(table)
    return 0
