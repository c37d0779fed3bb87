"""The disk cache of compiled code. Any trouble with it means compiling again, never failing."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from .folders import cache_folder, make_private

if TYPE_CHECKING:
    from importlib.resources.abc import Traversable

MOST_BYTES = 64 << 20
_DIGEST_BYTES = 32
_room: dict[Path, int] = {}  # bytes that this process may add to each folder before it looks again


class Entry:
    """One object file, behind a digest of its key and its contents, which exposes damage and misfiling."""

    def __init__(self, family: str, generator: bytes, description: str) -> None:
        self._key = hashlib.sha256(generator + description.encode()).digest()
        folder = cache_folder(family)
        self._path = folder / f"{self._key.hex()[:40]}.o" if folder and make_private(folder) else None

    def read(self) -> bytes | None:
        try:
            stored = self._path.read_bytes() if self._path else b""
        except OSError:
            return None
        code = stored[_DIGEST_BYTES:]
        return code if stored[:_DIGEST_BYTES] == self._digest(code) else None

    def write(self, code: bytes) -> None:
        if self._path is None:
            return
        draft = self._path.with_suffix(f".{os.urandom(8).hex()}.draft")
        try:
            with open(draft, "xb", opener=functools.partial(os.open, mode=0o600)) as file:
                file.write(self._digest(code) + code)
            draft.replace(self._path)
            _make_room(self._path.parent, _DIGEST_BYTES + len(code))
        except OSError:
            with contextlib.suppress(OSError):
                draft.unlink()

    def _digest(self, code: bytes) -> bytes:
        return hashlib.sha256(self._key + code).digest()


def _make_room(folder: Path, added: int) -> None:
    """Listing a full folder takes longer than compiling, so each look clears room for many entries."""
    _room[folder] = _room.get(folder, 0) - added
    if _room[folder] < 0:
        _room[folder] = MOST_BYTES // 32
        _trim(folder, MOST_BYTES - _room[folder])


def _trim(folder: Path, size: int) -> None:
    """Drop the oldest files, which old versions and killed writers leave behind."""
    files = [
        (entry.stat(), entry.path) for entry in os.scandir(folder) if entry.name.endswith((".o", ".draft"))
    ]
    excess = sum(status.st_size for status, _ in files) - size
    for status, path in sorted(files, key=lambda file: file[0].st_mtime):
        if excess <= 0:
            break
        os.unlink(path)
        excess -= status.st_size


def generator_version(tools: str) -> bytes:
    """A digest of the tools' versions and of all the package's source, any of which may shape some code."""
    return hashlib.sha256(tools.encode() + _source_digest()).digest()


@functools.cache
def _source_digest() -> bytes:
    from importlib.resources import files

    sources = list(_sources(files(__name__.partition(".")[0])))
    # A frozen application may show no files. Then no other process can be known to have the same source.
    return hashlib.sha256(b"\0".join(sources)).digest() if sources else os.urandom(_DIGEST_BYTES)


def _sources(folder: Traversable) -> Iterator[bytes]:
    for child in sorted(folder.iterdir(), key=lambda child: child.name):
        if child.name.endswith((".py", ".pyc")) and child.is_file():
            yield child.read_bytes()
        elif child.name != "__pycache__" and child.is_dir():
            yield from _sources(child)
