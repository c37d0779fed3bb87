"""Standard output and error that survive a narrow encoding, and a reader that stops early as `head` does."""

import errno
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any, TextIO, cast

_PLAIN = dict(
    zip(
        "×·→…−–≥≤µμ²³±′",
        ["x", "*", "->", "...", "-", "-", ">=", "<=", "u", "u", "^2", "^3", "+-", "'"],
        strict=True,
    )
)
_READER_GONE = errno.EINVAL if sys.platform == "win32" else errno.EPIPE


class _Forgiving:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        encoding = self._stream.encoding or "utf-8"
        plain = {ord(sign): spelt for sign, spelt in _PLAIN.items() if not sign.encode(encoding, "ignore")}
        with self._while_read():
            self._stream.write(text.translate(plain).encode(encoding, "backslashreplace").decode(encoding))
        return len(text)

    def flush(self) -> None:
        with self._while_read():
            self._stream.flush()

    @contextmanager
    def _while_read(self) -> Iterator[None]:
        """Without a reader the command still finishes, so that its files and its exit status are right."""
        try:
            yield
        except OSError as error:
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())
            if error.errno not in (errno.EPIPE, _READER_GONE):
                raise OSError(error.errno, error.strerror, self._stream.name) from None


@contextmanager
def forgiving_streams() -> Iterator[None]:
    with open(os.devnull, "w") as nowhere:
        out, errors = (cast(TextIO, _Forgiving(stream or nowhere)) for stream in (sys.stdout, sys.stderr))
        with redirect_stdout(out), redirect_stderr(errors):
            try:
                yield
            finally:
                out.flush()
