"""A convolution's input, which a GPU's kernels read as the matrix of its patches without ever making that."""

from __future__ import annotations

from typing import NamedTuple

from .arrays import Spec
from .geometry import Window
from .problem import Problem

_VECTOR_BYTES = 16


def window_corners(window: Window, shape: tuple[int, ...]) -> tuple[tuple[int, ...], ...]:
    """The first tap's first place, from the image's top left; and its last, from the bottom right."""
    axes = zip(window.before, window.output, window.stride, shape[1:3], strict=True)
    last = tuple((outputs - 1) * stride - before - (size - 1) for before, outputs, stride, size in axes)
    return tuple(-before for before in window.before), last


class Images(NamedTuple):
    """A row of the matrix is a pixel of the result, and a column is a channel of a tap."""

    spec: Spec  # NHWC, with neighbouring channels touching
    window: Window
    channels: int  # of one group
    shifted: bool  # there is padding, and it reads as a zero point

    @staticmethod
    def of(problem: Problem) -> Images | None:
        window, spec = problem.window, problem.image
        if window is None or spec is None:
            return None
        images = Images(spec, window, problem.k // (window.taps[0] * window.taps[1]), shifted=False)
        ends = zip(window_corners(window, spec.shape)[1], images.spans, strict=True)
        padded = any(window.before) or any(place + span > 0 for place, span in ends)
        return images._replace(shifted=padded and "a_zero" in problem.terms)

    @property
    def spans(self) -> tuple[int, ...]:
        """From the first tap to the last, down and across."""
        return tuple(
            (taps - 1) * step for taps, step in zip(self.window.taps, self.window.dilation, strict=True)
        )

    @property
    def strides(self) -> tuple[int, ...]:
        """In bytes, of an image, a line and a pixel. An axis of size one gets one that suits vectors."""
        sizes = zip(self.spec.shape[:3], self.spec.strides[:3], strict=True)
        return tuple(stride if size > 1 else _VECTOR_BYTES for size, stride in sizes)

    @property
    def geometry(self) -> dict[str, int]:
        """The numbers by which a kernel finds a pixel."""
        window = self.window
        pairs = {
            ("output_height", "output_width"): window.output,
            ("stride_down", "stride_across"): window.stride,
            ("dilation_down", "dilation_across"): window.dilation,
            ("top", "left"): window.before,
            ("height", "width"): self.spec.shape[1:3],
        }
        return {name: pair[axis] for names, pair in pairs.items() for axis, name in enumerate(names)}

    @property
    def farthest(self) -> int:
        """No coordinate that a kernel works out is larger."""
        axes = zip(self.window.output, self.window.stride, self.spans, strict=True)
        return max(*(outputs * stride + span for outputs, stride, span in axes), *self.geometry.values())

    def has_runs(self, nbytes: int) -> bool:
        """Whether each tap's channels are whole runs of `nbytes`, aligned to that or to a vector."""
        aligned = all(stride % min(nbytes, _VECTOR_BYTES) == 0 for stride in self.strides)
        return aligned and self.channels * self.spec.dtype.itemsize % nbytes == 0
