"""The `gemmsmith` command.

Each subcommand is a module of this package, listed in `_COMMANDS`, with two functions::

    def configure(parser: argparse.ArgumentParser) -> None    # adds its arguments; `--json` is there already
    def execute(arguments: argparse.Namespace) -> int         # returns the exit status

Its docstring is its help. For bad input it raises `ValueError`, `TypeError`, `OSError` or `UnsupportedError`,
which become one line on standard error and exit status 2. `terminal` has JSON output and a progress bar.
"""

import argparse
import re
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Any, NoReturn

import gemmsmith as gs
from gemmsmith.cli.streams import forgiving_streams

_COMMANDS = ("info", "run", "explain", "bench", "tune", "verify")
_BAD_INPUT = 2
_INTERRUPTED = 130


class _Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        # Before Python 3.14, argparse takes -1e-3 for an option.
        self._negative_number_matcher = re.compile(r"-(\.?\d|inf|nan)", re.IGNORECASE)

    def error(self, message: str) -> NoReturn:
        self.exit(_BAD_INPUT, f"{self.prog}: {message}\n")


def _parser(commands: Sequence[str]) -> argparse.ArgumentParser:
    parser = _Parser(prog="gemmsmith", description=gs.__doc__)
    parser.add_argument("--version", action="version", version=f"gemmsmith {gs.__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name in commands:
        module = import_module(f"{__name__}.{name}")
        assert module.__doc__
        command = subparsers.add_parser(name, help=module.__doc__.splitlines()[0], description=module.__doc__)
        command.add_argument("--json", action="store_true", help="print the result as JSON")
        module.configure(command)
        command.set_defaults(execute=module.execute)
    return parser


def _message(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    return " ".join(str(error).split()) or type(error).__name__


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line, and return its exit status."""
    with forgiving_streams():
        return _execute(sys.argv[1:] if argv is None else list(argv))


def _execute(words: list[str]) -> int:
    # One command should not pay for the imports of the others.
    commands = words[:1] if words and words[0] in _COMMANDS else _COMMANDS
    arguments = _parser(commands).parse_args(words)
    try:
        status = int(arguments.execute(arguments))
        sys.stdout.flush()
        return status
    except (ValueError, TypeError, OSError, MemoryError, gs.UnsupportedError) as error:
        print(f"gemmsmith {arguments.command}: {_message(error)}", file=sys.stderr)
        return _BAD_INPUT
    except KeyboardInterrupt:
        return _INTERRUPTED
