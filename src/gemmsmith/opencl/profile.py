"""What the table and the estimates know of a device. It is plain data, so selection needs no hardware."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import pyopencl as cl

Kind = Literal["desktop", "mobile", "cpu"]
Dot = Literal["ptx", "arm", "khr"]

_MOBILE_VENDORS = ("arm", "qualcomm", "imagination", "broadcom", "vivante")
# Float32 multiply-adds per compute unit and cycle. OpenCL does not say, and vendors count units differently.
_LANES = {"nvidia": 128, "amd": 64, "advanced micro": 64, "intel": 8, "apple": 128, "qualcomm": 128}


@dataclass(frozen=True)
class Profile:
    kind: Kind
    units: int
    rate: float  # float32 multiply-adds per second, of one unit
    bandwidth: float  # bytes per second; a guess from the kind and the rate
    largest_group: int = 256
    local_bytes: int = 1 << 15
    largest_buffer: int = 1 << 30
    image_size: tuple[int, int] | None = None  # the width that we use and the greatest height, in texels
    fused_multiply_add: bool = True
    dot: Dot | None = None  # its instruction for four 8-bit products
    compute_capability: tuple[int, int] = (0, 0)  # NVIDIA's
    arm_matrix_multiply: bool = False
    language: str = "CL1.2"  # of OpenCL C
    pass_items: int = 256  # in a work-group of any kernel but a product's
    largest_grid: int = 1 << 30  # work items in one launch

    @property
    def tensor_cores(self) -> bool:
        """Whether it has the forms of mma.sync, ldmatrix and cp.async that we use."""
        return self.compute_capability >= (8, 0)

    def image_holds(self, nbytes: int) -> bool:
        return self.image_size is not None and nbytes <= 16 * self.image_size[0] * self.image_size[1]


def read_profile(device: cl.Device) -> Profile:
    vendor, extensions = device.vendor.lower(), device.extensions.split()
    kind: Kind = "desktop"
    if device.type & cl.device_type.CPU:
        kind = "cpu"
    elif vendor.startswith(_MOBILE_VENDORS) or device.local_mem_type != cl.device_local_mem_type.LOCAL:
        kind = "mobile"
    lanes = 8 if kind == "cpu" else next((n for name, n in _LANES.items() if name in vendor), 32)
    # Some mobile drivers report a clock of a few MHz.
    rate = lanes * max(device.max_clock_frequency, 500) * 1e6
    capability = (0, 0)
    if "cl_nv_device_attribute_query" in extensions:
        capability = (device.compute_capability_major_nv, device.compute_capability_minor_nv)
    dots: dict[Dot, bool] = {
        "ptx": capability >= (6, 1),
        "arm": "cl_arm_integer_dot_product_int8" in extensions,
        "khr": "cl_khr_integer_dot_product" in extensions,
    }
    dot = next((name for name, present in dots.items() if present), None)
    image_size = None
    if device.image_support:
        image_size = (min(1 << (device.image2d_max_width.bit_length() - 1), 4096), device.image2d_max_height)
    return Profile(
        kind=kind,
        units=device.max_compute_units,
        rate=rate,
        bandwidth=device.max_compute_units * rate / {"desktop": 8, "mobile": 16, "cpu": 4}[kind],
        largest_group=min(device.max_work_group_size, device.max_work_item_sizes[0]),
        local_bytes=device.local_mem_size,
        largest_buffer=device.max_mem_alloc_size,
        image_size=image_size,
        fused_multiply_add=bool(device.single_fp_config & cl.device_fp_config.FMA),
        dot=dot,
        # The Khronos dot product's feature macros exist only from OpenCL C 3.0 on.
        language="CL3.0"
        if dot == "khr" and not device.version.startswith(("OpenCL 1", "OpenCL 2"))
        else "CL1.2",
        compute_capability=capability,
        arm_matrix_multiply="cl_arm_matrix_multiply" in extensions,
    )
