"""Writing a file so that readers see all of it or none of it."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from uuid import uuid4


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Gives a new file to write, which takes the place of `path` if the block ends without an error."""
    target = Path(path).resolve()
    if target.exists() and not target.is_file():
        raise OSError(errno.EINVAL, "not a regular file, so it cannot be replaced", os.fspath(path))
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
        draft.replace(target)
    except OSError as error:
        if error.filename not in (None, str(draft)):
            raise
        raise OSError(
            error.errno, error.strerror or f"could not be written ({error})", os.fspath(path)
        ) from None
    finally:
        draft.unlink(missing_ok=True)
