"""A convolution's input as a kernel's argument."""

from __future__ import annotations

from dataclasses import replace

from ..core.arrays import Spec
from ..core.dtypes import INT32
from ..core.geometry import Access, Window
from ..core.images import Images, window_corners
from ..core.problem import Problem
from .launch import VECTOR_BYTES, Descriptor, Integer, Patches, Pointer, extent

# The copy engine's limits for four axes.
_FARTHEST_CORNER, _FARTHEST_TAP, _LONGEST_STRIDE = 127, 255, 8


def copy_engine_takes(images: Images) -> bool:
    window, shape = images.window, images.spec.shape
    return (
        not images.shifted
        and images.has_runs(VECTOR_BYTES)
        and min(*shape, *images.strides) > 0
        and all(
            abs(place) <= _FARTHEST_CORNER for corner in window_corners(window, shape) for place in corner
        )
        and max(images.spans) <= _FARTHEST_TAP
        and max(window.stride) <= _LONGEST_STRIDE
    )


def as_pixels(problem: Problem) -> Problem:
    """Rows on two or three axes, as in a strided 1×1 convolution, are images to the copy engine."""
    axes, dtype = problem.a.access.rows.axes, problem.a.dtype
    if problem.window or problem.batches > 1 or problem.quantize_input or len(axes) not in (2, 3):
        return problem
    sizes, strides = zip(*[(1, 0), *axes][-3:], (problem.k, problem.a.access.step), strict=True)
    window = Window((1, 1), (1, 1), (1, 1), (0, 0), sizes[1:3])
    images = Images(Spec(sizes, strides, dtype), window, problem.k, shifted=False)
    if not (problem.a.contiguous and copy_engine_takes(images)):
        return problem
    a = problem.a._replace(access=Access(step=dtype.itemsize))
    return replace(problem, a=a, window=window, image=images.spec)


def image_descriptor(images: Images, buffer: str, pixels: int, channels: int) -> Descriptor:
    dtype = images.spec.dtype
    strides = (*(stride // dtype.itemsize for stride in images.strides), 1)
    return Descriptor(buffer, 0, dtype, images.spec.shape, strides, (1, 1, pixels, channels), images.window)


def patches(images: Images) -> Patches:
    size, taps_across = images.spec.dtype.itemsize, images.window.taps[1]
    lanes, wide = VECTOR_BYTES // size, extent(images.farthest).wide
    strides = (stride // size for stride in images.strides)
    # A few channels are found one by one, by divisions that are cheap only if they are compiled in.
    few = images.channels < lanes
    return Patches(
        channels=max(images.channels, 1) if few else extent(images.channels, lanes),
        taps_across=taps_across if few else Integer(taps_across),
        strides=tuple(Integer(stride, True, extent(stride, lanes).multiple) for stride in strides),
        fill=Pointer("a_zero", 0, INT32, aligned=False) if images.shifted else None,
        last=None,
        **{name: Integer(number, wide) for name, number in images.geometry.items()},
    )
