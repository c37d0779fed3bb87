"""One launch: its operands, its numbers, and the source text that names them."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache
from importlib.resources import files
from typing import NamedTuple

import numpy as np

from ..core.dtypes import INT32, DType
from ..core.geometry import Access, Walk
from ..core.images import Images
from ..core.sizes import reciprocal
from .layout import Layout
from .profile import Profile


class Matrix(NamedTuple):
    """An operand of a step, as batches of lines that run along K. For a result the lines are its rows."""

    memory: str  # the name under which a call supplies the buffer
    dtype: DType
    access: Access
    layout: Layout | None = None  # None for a plain array
    patches: Images | None = None  # if set, the lines are its patches

    @property
    def image(self) -> bool:
        return self.layout is not None and self.layout.image


def patch_numbers(images: Images) -> dict[str, int]:
    """`farthest` is only there to be checked, like every number, against the largest that kernels take."""
    sizes = {"channels": images.channels, "taps_across": images.window.taps[1], "farthest": images.farthest}
    return images.geometry | sizes


def by_columns(access: Access, columns: int) -> Access:
    """The access of `b`, or of a term that belongs to its columns, with those as the lines."""
    return Access(access.batch, Walk(((columns, access.step),)), access.rows.stride)


@dataclass
class Step:
    """The text depends on types, layouts and the number of axes in each walk. Sizes are all in `numbers`."""

    entry: str
    parts: tuple[str | Callable[[], str], ...]  # files of kernels/, and generators of text
    defines: Mapping[str, int | str]
    operands: Mapping[str, Matrix]
    numbers: Mapping[str, int]
    groups: int
    items: int
    traffic: int  # bytes that it must move
    reals: Mapping[str, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        """A step that reads patches also gets their geometry, and the value of their padding."""
        for images in [matrix.patches for matrix in self.operands.values() if matrix.patches]:
            self.numbers = {**self.numbers, **patch_numbers(images)}
            if images.shifted:
                self.operands = {**self.operands, "fill": Matrix("a_zero", INT32, Access())}

    def arguments(self) -> tuple[struct.Struct, bytes]:
        """The kernel's last argument: the format of its first group and offsets, and the fixed remainder."""
        integers = np.array([*self.numbers.values(), *dict(self._geometry()).values()], np.int64)
        with np.errstate(over="ignore"):
            reals = np.array([*self.reals.values(), 0][: len(self.reals) + len(self.reals) % 2], np.float32)
        return struct.Struct(f"={1 + len(self.operands)}q"), integers.tobytes() + reals.tobytes()

    def source(self, profile: Profile) -> str:
        defines = {**_device_defines(profile), **dict(self._operand_defines()), "ITEMS": self.items}
        texts = [
            "\n".join(f"#define {name} {value}" for name, value in {**defines, **self.defines}.items()),
            _kernel_file("common"),
            self._job(),
            *map(self._offset_function, self.operands),
            *(_kernel_file("patches") for matrix in self.operands.values() if matrix.patches),
            *(_kernel_file(part) if isinstance(part, str) else part() for part in self.parts),
        ]
        return "\n".join(texts)

    def _geometry(self) -> Iterator[tuple[str, int]]:
        for name, matrix in self.operands.items():
            yield f"{name}_step", matrix.access.step
            if images := matrix.patches:
                yield from zip(("image_stride", "line_stride", "pixel_stride"), images.strides, strict=True)
                sizes = patch_numbers(images)
                for divisor in ("output_height", "output_width", "channels", "taps_across"):
                    yield f"per_{divisor}", reciprocal(sizes[divisor])
            for role, walk in _walks(matrix):
                for axis, (size, stride) in enumerate(walk):
                    yield f"{name}_{role}_stride{axis}", stride
                    if axis:
                        yield f"{name}_{role}_size{axis}", size

    def _operand_defines(self) -> Iterator[tuple[str, int | str]]:
        for name, (_, dtype, _, layout, patches) in self.operands.items():
            prefix = name.upper()
            yield f"{prefix}_TYPE", dtype.tag.upper()
            if patches:
                yield "PATCHES", 1
            if layout is not None:
                yield f"{prefix}_RESHAPED", 1
                yield f"{prefix}_SLAB", ", ".join(str(int(value)) for value in layout[:5])
                yield from (
                    (f"{prefix}_{key.upper()}", int(value)) for key, value in layout._asdict().items()
                )

    def _job(self) -> str:
        """`job_t`, which carries every argument but the images, and the macros that declare and fill it."""
        members = {"first_group": "uint"}
        members |= {f"{name}_start": "long" for name in self.operands}
        members |= dict.fromkeys(self.numbers, "int")
        members |= {name: "uint" if "_size" in name else "long" for name, _ in self._geometry()}
        members |= dict.fromkeys(self.reals, "float")
        buffers = [name for name, matrix in self.operands.items() if not matrix.image]
        parameters = [
            f"global uchar *restrict {name}"
            if name in buffers
            else f"{'write' if name == 'target' else 'read'}_only image2d_t {name}"
            for name in self.operands
        ]
        packed = (f"{'float' if kind == 'float' else 'long'} {name};" for name, kind in members.items())
        fields = [
            *(f"global uchar *{name};" for name in buffers),
            *(f"{c} {name};" for name, c in members.items()),
        ]
        return (
            f"typedef struct {{ {' '.join(packed)} }} numbers_t;\n"
            f"typedef struct {{ {' '.join(fields)} }} job_t;\n"
            f"#define PARAMETERS {', '.join(parameters)}, const numbers_t numbers\n"
            f"#define JOB {{ {', '.join([*buffers, *(f'numbers.{name}' for name in members)])} }}\n"
        )

    def _offset_function(self, name: str) -> str:
        """Where a line starts, or a panel if the operand is reshaped."""
        statements = [f"long offset = job->{name}_start;"]
        for role, walk in _walks(self.operands[name]):
            for axis in reversed(range(1, len(walk))):
                size, stride = (f"job->{name}_{role}_{what}{axis}" for what in ("size", "stride"))
                statements += [f"offset += {role} % {size} * {stride};", f"{role} /= {size};"]
            statements.append(f"offset += {role} * job->{name}_{role}_stride0;")
        return function(f"long {name}_offset(const job_t *job, uint batch, uint line)", statements, "offset")


def function(signature: str, statements: list[str], result: str) -> str:
    body = "".join(f"    {statement}\n" for statement in [*statements, f"return {result};"])
    return f"INLINE {signature} {{\n{body}}}\n"


def _walks(matrix: Matrix) -> Iterator[tuple[str, tuple[tuple[int, int], ...]]]:
    """A walk with no axis is given one, so that a single row or batch needs no program of its own."""
    for role, walk in (("batch", matrix.access.batch), ("line", matrix.access.rows)):
        yield role, walk.axes or ((1, 0),)


def _device_defines(profile: Profile) -> dict[str, int]:
    return {
        "PTX": int(profile.compute_capability >= (5, 0)),
        "ASYNC_COPIES": int(profile.tensor_cores),
        "FUSED_MULTIPLY_ADD": int(profile.fused_multiply_add),
        f"DOT_{str(profile.dot).upper()}": 1,
        "IMAGE_WIDTH": profile.image_size[0] if profile.image_size else 1,
    }


@cache
def _kernel_file(name: str) -> str:
    return f'#line 1 "{name}.cl"\n' + (files(__package__) / "kernels" / f"{name}.cl").read_text("utf-8")
