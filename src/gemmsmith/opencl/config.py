"""The parameters of a multiply kernel, and all that follows from them alone."""

from __future__ import annotations

from dataclasses import dataclass, fields
from typing import Any, Literal, get_args

from ..core.dtypes import DType
from .layout import ROWS, VECTOR_PANELS, WORD_PANELS, Layout
from .profile import Profile

Method = Literal[
    "native",
    "reshaped_rhs",
    "reshaped",
    "reshaped_local",
    "gemv",
    "gemv_ptx",
    "mmul_arm",
    "mmul_ptx",
    "depthwise",
]
# What is multiplied. f32 takes every float type and sums in float32; f16 and tf32 are for tensor cores.
Arithmetic = Literal["f32", "f16", "tf32", "s8"]

_SIZES = (1, 2, 4, 8, 16, 32, 64, 128)


@dataclass(frozen=True)
class Config:
    """A work item sums `m0` × `n0` results, `k0` values of K at a time.

    A work-group is `group_m` × `group_n` × `slices` work items. For the two methods that work from local
    memory, `k0` counts the 32-bit words of K in a stage. A gemv takes `n0` and `k0` from the layout of `b`.
    """

    method: Method
    arithmetic: Arithmetic
    m0: int
    n0: int
    k0: int
    group_m: int
    group_n: int
    v0: int = 1  # blocks of `a` side by side
    h0: int = 1  # blocks of `b` side by side
    interleave_a: bool = False
    interleave_b: bool = False
    transpose_a: bool = False  # a block of `a` runs along M, not K
    transpose_b: bool = False  # a block of `b` runs along K, not N
    image: bool = False  # `b` is read from an image
    slices: int = 1  # work items that share K
    stages: int = 1  # stages of local memory, or a gemv's reads in flight
    emulated: bool = False  # the matrix instruction is replaced by plain OpenCL C

    def __post_init__(self) -> None:
        for field in fields(self)[2:]:
            value = getattr(self, field.name)
            if type(value).__name__ != field.type:
                raise TypeError(f"{field.name} is {value!r}, which is not of type {field.type}")
        broken = [rule for rule, holds in self._rules().items() if not holds]
        if broken:
            raise ValueError(f"{self} needs {broken[0]}")

    def _rules(self) -> dict[str, bool]:
        sizes = (self.n0, self.k0, self.group_m, self.group_n, self.v0, self.h0, self.slices)
        method, narrowest = self.method, 4 if self.arithmetic == "s8" else 2
        rules = {
            "a known method and arithmetic": method in get_args(Method)
            and self.arithmetic in get_args(Arithmetic),
            "sizes that are powers of two, up to 128": all(size in _SIZES for size in sizes),
            "m0 and n0 up to 16, and k0 up to 32": 1 <= self.m0 <= 16 and self.n0 <= 16 and self.k0 <= 32,
            "1 to 8 stages": 1 <= self.stages <= 8,
            "tensor cores for f16 and tf32, and not for f32": self.arithmetic == "s8"
            or method.endswith("ptx") == (self.arithmetic != "f32"),
            "a matrix instruction to emulate": not self.emulated
            or method.startswith("mmul")
            or method == "gemv_ptx",
            "one slice, unless it is a gemv": method.startswith("gemv") or self.slices == 1,
        }
        if method == "gemv":
            rules["one row of work items"] = self.group_m == 1
        elif method == "gemv_ptx":
            warps = self.m0 in (1, 2, 4, 8) and (self.group_m, self.group_n, self.slices % 4) == (1, 8, 0)
            rules["whole warps, on 16-bit floats and within a panel"] = (
                warps and self.arithmetic == "f16" and self.n0 in (2, 4)
            )
        elif method == "depthwise":
            rules["one column for each work item"] = self.n0 == self.group_m == 1
        elif self.staged:
            rules["two stages or more, of 8 words or more"] = self.stages >= 2 and self.k0 >= 8
            rules["whole panels"] = self.tile_m % 32 == self.tile_n % 32 == 0
            if method == "mmul_ptx":
                whole = self.m0 % 2 == self.n0 % 4 == self.group_m % 8 == self.group_n % 4 == 0
                rules["whole warps and fragments"] = whole
            else:
                rules["whole vectors"] = (
                    self.m0 % 4 == self.n0 % 4 == self.group_m % 8 == self.group_n % 8 == 0
                )
        else:
            words = self.k0 // narrowest
            rules["whole words along K"] = words >= 1
            if method != "native":
                rules["whole vectors in a slab of b"] = self.n0 * self.h0 * words % 4 == 0
            if method == "reshaped":
                rules["whole vectors in a slab of a"] = (
                    self.m0 in _SIZES and self.m0 * self.v0 * words % 4 == 0
                )
            if method == "mmul_arm":
                rules["whole teams of 4 × 4"] = self.group_m % 4 == self.group_n % 4 == 0
        if self.image:
            run = self.k0 // narrowest if self.transpose_b else self.n0
            rules["whole texels"] = method in ("reshaped_rhs", "reshaped", "mmul_arm") and run % 4 == 0
        return rules

    @property
    def staged(self) -> bool:
        """Whether it works from local memory."""
        return self.method in ("reshaped_local", "mmul_ptx")

    @property
    def items(self) -> int:
        return self.group_m * self.group_n * self.slices

    @property
    def tile_m(self) -> int:
        return self.m0 * self.group_m

    @property
    def tile_n(self) -> int:
        return self.n0 * self.group_n

    @property
    def local_bytes(self) -> int:
        if self.method == "gemv":
            return 4 * self.slices * self.m0 * self.tile_n
        if self.method == "gemv_ptx":
            return 8 * self.slices * self.tile_n + 24 * self.items * self.emulated
        if not self.staged:
            return 8 * self.items if self.emulated else 0
        stages = 4 * self.stages * self.k0 * (self.tile_m + self.tile_n)
        if self.method == "reshaped_local":
            return stages
        fragments = 4 * self.items * (2 * self.m0 + self.n0) if self.emulated else 0
        return max(stages + fragments, 2 * self.items * (4 * self.n0 + 8))  # the latter for leaving sums

    def runs_on(self, profile: Profile) -> bool:
        instruction = dict.fromkeys(("mmul_ptx", "gemv_ptx"), profile.tensor_cores) | {
            "mmul_arm": profile.arm_matrix_multiply
        }
        return (
            instruction.get(self.method, True) != self.emulated
            and self.items <= profile.largest_group
            and self.local_bytes <= profile.local_bytes
            and (not self.image or profile.image_size is not None)
        )

    def a_layout(self, dtype: DType) -> Layout | None:
        """None where `a` is read as plain rows."""
        if self.method == "reshaped":
            return Layout(
                self.m0, self.k0 * dtype.bits // 32, self.v0, self.interleave_a, not self.transpose_a
            )
        return WORD_PANELS if self.method == "reshaped_local" else None

    def b_layout(self, dtype: DType) -> Layout:
        """What `b` is reshaped to for this kernel, if it needs to be."""
        if self.method in ("native", "gemv", "gemv_ptx", "mmul_ptx"):
            return VECTOR_PANELS
        if self.method == "depthwise":
            return ROWS
        if self.method == "reshaped_local":
            return WORD_PANELS
        words = self.k0 * dtype.bits // 32
        return Layout(self.n0, words, self.h0, self.interleave_b, self.transpose_b, self.image)

    def to_json(self) -> dict[str, Any]:
        values = ((field, getattr(self, field.name)) for field in fields(self))
        return {field.name: value for field, value in values if value != field.default}
