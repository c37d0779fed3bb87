"""What the commands share: results on standard output, progress on standard error, and argument types."""

import argparse
import json
import math
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

_WIDTH_WITHOUT_TERMINAL = 160


def console() -> Console:
    width = shutil.get_terminal_size((_WIDTH_WITHOUT_TERMINAL, 0)).columns
    return Console(width=width, markup=False, highlight=False)


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


@contextmanager
def progress_bar() -> Iterator[Callable[[float, str], None]]:
    """Gives `progress(fraction_done, description)`, which draws a bar, or in a log a line for each tenth."""
    errors = Console(stderr=True, markup=False, highlight=False)
    columns = (
        BarColumn(),
        TaskProgressColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.description}", markup=False),
    )
    # No refreshing thread: it would take a core from whatever is being timed.
    bar = Progress(
        *columns, console=errors, auto_refresh=False, transient=True, disable=not errors.is_terminal
    )
    task = bar.add_task("", total=1.0)
    tenths_logged = -1

    def progress(fraction: float, description: str) -> None:
        nonlocal tenths_logged
        bar.update(task, completed=fraction, description=description, refresh=True)
        if not errors.is_terminal and int(fraction * 10) > tenths_logged:
            tenths_logged = int(fraction * 10)
            errors.print(f"{fraction:4.0%} {description}", soft_wrap=True)

    with bar if errors.is_terminal else nullcontext():
        yield progress


def words(text: str) -> list[str]:
    """An argument that lists names, in either case, with commas between."""
    return text.lower().replace(",", " ").split()


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def counts(text: str) -> list[int]:
    return [count(word) for word in words(text)]


def number(text: str) -> float:
    return float(text.replace("−", "-"))


def path(text: str) -> Path:
    """A shell leaves the `~` of `--output=~/d.npy` as it is."""
    return Path(os.path.expanduser(text))


def seconds(text: str) -> float:
    value = number(text)
    if not 0 < value < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds above 0")
    return value
