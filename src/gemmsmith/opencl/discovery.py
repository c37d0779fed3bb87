"""Finding the OpenCL devices of this machine."""

from __future__ import annotations

import re
from functools import cache
from typing import TYPE_CHECKING

from ..core.errors import UnsupportedError

if TYPE_CHECKING:
    import pyopencl as cl


@cache
def find_devices() -> tuple[cl.Device, ...]:
    """Every device that can compile OpenCL C, GPUs first. `opencl:N` is the Nth."""
    try:
        import pyopencl as cl
    except ImportError as error:
        raise UnsupportedError(
            f"device 'opencl' needs pyopencl ({error}); install it with: pip install 'gemmsmith[opencl]'"
        ) from None
    try:
        platforms = cl.get_platforms()
    except cl.Error:
        platforms = []
    found: list[cl.Device] = []
    for platform in platforms:
        try:
            found += [device for device in platform.get_devices() if device.compiler_available]
        except cl.Error:
            continue  # a driver whose hardware is absent must not hide the others
    if not found:
        raise UnsupportedError(
            "no OpenCL platform with a device was found; install your GPU's OpenCL driver (or PoCL, which "
            "runs on the CPU), and check that /etc/OpenCL/vendors or OCL_ICD_VENDORS holds its .icd file"
        )
    return tuple(sorted(found, key=lambda device: not device.type & cl.device_type.GPU))


def parse_index(name: str) -> int:
    match = re.fullmatch(r"opencl(?::([0-9]+))?", name.strip().lower())
    if match is None:
        raise ValueError(f"device is {name!r}; use 'opencl' or 'opencl:N', see gs.devices()")
    return int(match.group(1) or 0)


def device_at(index: int) -> cl.Device:
    found = find_devices()
    if index >= len(found):
        known = ", ".join(f"opencl:{number} ({device.name.strip()})" for number, device in enumerate(found))
        raise UnsupportedError(f"there is no device opencl:{index}; use {known}")
    return found[index]
