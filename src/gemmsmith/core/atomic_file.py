"""Writing a file so that readers see all of it or none of it."""

import errno
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO
from uuid import uuid4

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, None)  # NumPy reports a short write without a number
_REPLACED = ".gemmsmith-replaced"


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Gives a new file to write, which takes the place of `path` if the block ends without an error."""
    # Ask before resolving: the link to an unnamed pipe, such as /dev/stdout, resolves to no file.
    if os.path.exists(path) and not os.path.isfile(path):
        raise OSError(errno.EINVAL, "not a regular file, so it cannot be replaced", os.fspath(path))
    target = Path(path).resolve()
    draft = target.with_name(f".{uuid4().hex}.partial")
    try:
        draft.touch(exist_ok=False)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    try:
        mode = (target if target.exists() else draft).stat().st_mode
        yield draft
        with draft.open("r+b") as written:  # Windows flushes only what is open for writing
            os.fsync(written.fileno())
        draft.chmod(mode)
        _replace(draft, target)
    except OSError as error:
        no_room = error.filename is None and error.errno in _NO_ROOM
        if not no_room and error.filename not in (str(draft), str(target)):
            raise
        raise OSError(
            error.errno, error.strerror or f"could not be written ({error})", os.fspath(path)
        ) from None
    finally:
        draft.unlink(missing_ok=True)


def open_replaceable(path: str | os.PathLike[str]) -> BinaryIO:
    """Open a file for reading in such a way that `replacing` still works while it is open or mapped."""
    if sys.platform != "win32":
        return open(path, "rb")
    import _winapi
    import msvcrt

    with open(path, "rb"):  # for its errors, which name the file
        share_all = 7
        handle = _winapi.CreateFile(
            os.fspath(path), _winapi.GENERIC_READ, share_all, 0, _winapi.OPEN_EXISTING, 0, 0
        )
    return open(msvcrt.open_osfhandle(handle, os.O_RDONLY), "rb")


def _replace(draft: Path, target: Path) -> None:
    try:
        draft.replace(target)
    except PermissionError:
        if sys.platform != "win32" or not os.access(target, os.W_OK):
            raise
        # Windows will not replace a mapped file, but lets it be moved aside.
        aside = target.rename(draft.with_suffix(_REPLACED))
        try:
            draft.rename(target)
        except BaseException:
            aside.rename(target)
            raise
    if sys.platform == "win32":
        for old in target.parent.glob(f".*{_REPLACED}"):
            with suppress(OSError):  # still mapped, so it is left to a later write
                old.unlink()
