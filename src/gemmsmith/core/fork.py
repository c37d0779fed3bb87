"""Keeping `fork` from catching another thread inside a lock, which nobody would release in the child.

Three kinds of lock matter. Our own critical sections all take `lock`, which a fork waits for. A fork also
waits for the imports that our functions make on first use. And `cached_property` here takes no lock.
"""

from __future__ import annotations

import _imp
import os
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import TYPE_CHECKING

_PACKAGE = __name__.partition(".")[0]
_LONGEST_WAIT = 30.0  # seconds; the import may in turn be waiting for the forking thread

lock = threading.RLock()

if TYPE_CHECKING or sys.version_info >= (3, 12):
    from functools import cached_property as cached_property  # noqa: TID251
else:

    class cached_property:
        """That of Python 3.11 holds one lock for all instances while it computes."""

        def __init__(self, compute):
            self._compute, self.__doc__ = compute, compute.__doc__

        def __set_name__(self, owner, name):
            self._name = name

        def __get__(self, instance, owner=None):
            if instance is None:
                return self
            return vars(instance).setdefault(self._name, self._compute(instance))


def in_child(action: Callable[[], object]) -> None:
    """Run `action` in each child after a fork, on systems that have one."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=action)


def _is_importing_for_us(frame: FrameType | None) -> bool:
    importing = False
    while frame is not None:
        if importing and str(frame.f_globals.get("__name__")).partition(".")[0] == _PACKAGE:
            return True
        importing = importing or frame.f_code.co_name == "_find_and_load"
        frame = frame.f_back
    return False


def _hold() -> None:
    deadline = time.monotonic() + _LONGEST_WAIT
    while True:
        lock.acquire()
        _imp.acquire_lock()  # no import can begin now
        others = (frame for thread, frame in sys._current_frames().items() if thread != threading.get_ident())
        if not any(map(_is_importing_for_us, others)) or time.monotonic() > deadline:
            return
        _release()
        time.sleep(0.005)


def _release() -> None:
    _imp.release_lock()
    lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_hold, after_in_parent=_release, after_in_child=_release)
