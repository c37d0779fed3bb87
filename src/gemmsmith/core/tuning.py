"""What the tuner needs of a GPU, and one versioned JSON file for each device and driver."""

from __future__ import annotations

import hashlib
import json
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

from .atomic_file import replacing
from .backend import Backend, Plan
from .dtypes import DType
from .folders import cache_folder, make_private
from .kernel import Kernel
from .problem import Problem
from .sizes import ceil_div

_LARGEST_FILE = 1 << 24  # bytes; far more than any search writes

_Entry = TypeVar("_Entry")
Shape = tuple[int, int, int]
Timer = Callable[[float], float]
"""Runs some calls for about so many seconds, and gives the seconds that one takes."""
_MOST_COPIES = 64


class Rig(Protocol):
    """A GPU under measurement. A candidate is whatever its back end needs to make a plan."""

    backend: Backend
    name: str
    versions: dict[str, str]
    default_kinds: Sequence[str]
    default_shapes: Sequence[Shape]

    def holds(self, dtype: DType) -> bool:
        """Whether a caller's arrays on this device can have the type."""

    def check_size(self, nbytes: int) -> None:
        """Raise if no array can be so large."""

    def copies_past_cache(self, nbytes: int) -> int: ...

    def record(self, calls: Sequence[Callable[[], object]]) -> Timer:
        """A timer that takes the calls in turn, by the device's clock, leaving the host's time out."""

    def bandwidth(self) -> float:
        """Bytes read and written in a second by a large copy."""

    def candidates(self, problem: Problem, times: Mapping[Any, float]) -> Iterator[Any]:
        """From selection's own choice on. `times` gains each one's seconds before the next is asked for."""

    def kernel(self, candidate: Any) -> Kernel: ...
    def plan(self, problem: Problem, candidate: Any) -> Plan: ...

    def keep(self, problem: Problem, candidate: Any, seconds: float) -> None:
        """Write the best so far to the tuning file."""

    def describe(self, candidate: Any) -> dict[str, Any]: ...


def copies_past(cache_bytes: int, nbytes: int) -> int:
    """How many sets of operands to cycle through, so that none is in the cache at its next use."""
    return max(min(ceil_div(3 * cache_bytes, max(nbytes, 1)), _MOST_COPIES), 1)


def size_class(m: int, n: int, k: int) -> tuple[int, int, int]:
    """The nearest powers of two. A result stands for all the shapes of its class."""

    def nearest(size: int) -> int:
        return 1 << (max(size * size, 1).bit_length() // 2)

    return nearest(m), nearest(n), nearest(k)


class TuningFile(Generic[_Entry]):
    """Entries under string keys, which a back end gives their meaning.

    `version` is that of the back end's entries. `parse` makes one from its JSON, and raises ValueError,
    TypeError or KeyError if it is not valid.
    """

    def __init__(self, device: str, driver: str, version: int, parse: Callable[[Any], _Entry]) -> None:
        self._header = {"version": version, "device": device, "driver": driver}
        self._parse = parse
        self._entries: Mapping[str, _Entry] | None = None
        self.revision = 0  # grows whenever `entries` changes

    @property
    def path(self) -> Path:
        device, driver = (str(self._header[field]) for field in ("device", "driver"))
        digest = hashlib.sha256(f"{device}\n{driver}".encode()).hexdigest()[:12]
        readable = "-".join(re.findall("[a-z0-9]+", device.lower()))[:64]
        if (folder := cache_folder("tuning")) is None:
            raise FileNotFoundError(
                "there is no home folder to keep tuning results in; set GEMMSMITH_CACHE_DIR"
            )
        return folder / f"{readable}-{digest}.json"

    def entries(self) -> Mapping[str, _Entry]:
        """The results, read once. A damaged file gives a warning and counts as empty."""
        if self._entries is None:
            try:
                self._entries = self.read()
            except ValueError as error:
                self._entries = {}
                warnings.warn(f"{error}; using the defaults", RuntimeWarning, stacklevel=2)
        return self._entries

    def read(self) -> dict[str, _Entry]:
        """What the file holds now. Raises ValueError if it is damaged, or of another version or device."""
        return {key: self._parse(stored) for key, stored in self._load().items()}

    def keep(self, key: str, stored: Any) -> None:
        """Add or replace one entry, given as JSON data. A damaged file is started afresh."""
        try:
            everything = self._load()
        except ValueError:
            everything = {}
        everything[key] = stored
        entries = {name: self._parse(entry) for name, entry in everything.items()}
        make_private(self.path.parent)
        with replacing(self.path) as draft:
            draft.write_text(json.dumps({**self._header, "entries": everything}, indent=1, sort_keys=True))
        self._entries = entries
        self.revision += 1

    def _load(self) -> dict[str, Any]:
        """The entries as JSON data, each known to be valid."""
        try:
            with self.path.open("rb") as file:
                content = json.loads(file.read(_LARGEST_FILE))
            for field, wanted in self._header.items():
                if content[field] != wanted:
                    raise ValueError(f"its {field} is {content[field]!r}, not {wanted!r}")
            everything = dict(content["entries"].items())
            for stored in everything.values():
                self._parse(stored)
        except (FileNotFoundError, NotADirectoryError):
            return {}
        except (
            OSError,
            ValueError,
            TypeError,
            LookupError,
            AttributeError,
            ArithmeticError,
            RecursionError,
        ) as error:
            raise ValueError(
                f"the tuning file {self.path} cannot be used ({type(error).__name__}: {error}); "
                "delete it, or run `gemmsmith tune` again"
            ) from None
        return everything
