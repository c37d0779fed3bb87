"""What the tuners share: a budget of time, and one versioned JSON file for each device and driver."""

from __future__ import annotations

import hashlib
import json
import re
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

from .atomic_file import replacing
from .folders import cache_folder, make_private

_LARGEST_FILE = 1 << 24  # bytes; far more than any search writes

_Entry = TypeVar("_Entry")
Shape = tuple[int, int, int]


class Turn(NamedTuple):
    """One kind of product at one shape, and when its search should end."""

    name: str
    shape: Shape
    packed: bool
    deadline: float

    def __str__(self) -> str:
        return f"{self.name} {'×'.join(map(str, self.shape))}, {'packed' if self.packed else 'plain'}"

    def heading(self) -> dict[str, Any]:
        return {"dtype": self.name, "shape": list(self.shape), "packed": self.packed}


def size_class(m: int, n: int, k: int) -> tuple[int, int, int]:
    """The nearest powers of two. A result stands for all the shapes of its class."""

    def nearest(size: int) -> int:
        return 1 << (max(size * size, 1).bit_length() // 2)

    return nearest(m), nearest(n), nearest(k)


def check_shapes(shapes: list[Shape]) -> None:
    if min(map(min, shapes)) < 1:
        raise ValueError(f"shapes is {shapes}; every size must be at least 1")


def share_time(tasks: list[tuple[str, Shape, bool]], seconds: float) -> Iterator[Turn]:
    """Each (name, shape, packed) in turn, with an equal share of the time that is left, until none is."""
    end = time.monotonic() + seconds
    for index, task in enumerate(tasks):
        now = time.monotonic()
        if now >= end:
            return
        yield Turn(*task, now + (end - now) / (len(tasks) - index))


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
