"""The operating system: one module for each, behind `base.System`."""

from __future__ import annotations

import functools
import sys
import sysconfig
from typing import TYPE_CHECKING

from ....core.errors import UnsupportedError

if TYPE_CHECKING:
    from .base import System


@functools.cache
def running() -> System:
    """The system that this process runs on."""
    name = sys.platform
    if sys.maxsize > 1 << 32 and sys.byteorder == "little" and sys.implementation.name == "cpython":
        if name == "linux":
            from .linux import Linux

            return Linux()
        if name == "darwin":
            from .macos import MacOs

            return MacOs()
        if name == "win32" and sysconfig.get_platform() == "win-amd64":
            from .windows import Windows

            return Windows()
    raise UnsupportedError(
        "gemmsmith needs 64-bit, little-endian CPython on Linux, macOS or x86-64 Windows, but this is "
        f"{sys.maxsize.bit_length() + 1}-bit {sys.implementation.name} on {name} ({sysconfig.get_platform()})"
    )
