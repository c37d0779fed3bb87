"""Device names, and the back ends behind them, which load only when asked for.

Each back end's package has two functions, and imports its heavy dependencies only inside them:

    devices() -> list[str]              the full names that work here; empty if its library is missing
    backend(index, arrays) -> Backend   for "family:index", or for where the device arrays `arrays` live
                                        if index is None; the same object every time for the same place
"""

from __future__ import annotations

import importlib
import re
from collections.abc import Mapping
from typing import Any

from ..core.arrays import Array
from ..core.backend import Backend, table_of
from ..core.kernel import Kernel

_FAMILIES = ("cpu", "opencl", "cuda")
_NAME = re.compile(rf"({'|'.join(_FAMILIES)})(?::([0-9]+))?")


def _package(family: str) -> Any:
    return importlib.import_module(f"..{family}", __package__)


def devices() -> list[str]:
    """The strings that `device=` accepts on this machine."""
    return [name for family in _FAMILIES for name in _package(family).devices()]


def kernels(device: Any = "cpu") -> list[Kernel]:
    """The kernels that can run on `device`; each has a `name`."""
    return list(table_of(find_backend(device, {})).kernels())


def canonical_name(device: Any) -> str:
    match = _NAME.fullmatch(str(device).strip().lower())
    if match is None:
        raise ValueError(
            f"device {device!r} is unknown; use 'cpu', 'opencl[:N]' or 'cuda[:N]', see gs.devices()"
        )
    family, index = match.groups()
    return family if index is None or (family, int(index)) == ("cpu", 0) else f"{family}:{int(index)}"


def find_backend(device: Any, arrays: Mapping[str, Array]) -> Backend:
    """The back end for `device`, or else for where the arrays, keyed by their argument's name, live."""
    residents = {name: array for name, array in arrays.items() if not array.on_host}
    if device is None:
        places = {
            name: array.spec.device for name, array in arrays.items() if name != "bias" or name in residents
        }
        if len(set(places.values())) > 1:
            where = ", ".join(f"{name} is on {place}" for name, place in places.items())
            raise ValueError(f"{where}; move them to one device, or pass device= to let host arrays travel")
        device = next(iter(places.values()), "cpu")
    family, _, index = canonical_name(device).partition(":")
    for name, array in residents.items():
        if not array.spec.device.startswith(family):
            raise ValueError(
                f"{name} is on {array.spec.device} but the product runs on {device}; move it there"
            )
    found: Backend = _package(family).backend(int(index) if index else None, list(residents.values()))
    return found
