import numpy as np
import pytest

from gemmsmith.cpu.window.resizing import Resizing, add_resizing
from tests.cpu.window.steps import PLACES, result_of

NEAREST = {
    "floor": np.floor,
    "ceil": np.ceil,
    "round_prefer_floor": lambda position: np.ceil(position - 0.5),
    "round_prefer_ceil": lambda position: np.floor(position + 0.5),
}


def resized(x, size, resizing):
    def add(program, backend, x, out):
        add_resizing(program, backend, resizing, x, out, PLACES)

    return result_of(add, x, size)


def weights(inputs, outputs, resizing, scale):
    """The matrix that resizes one axis."""
    index, scale = np.arange(outputs), scale or outputs / inputs
    position = {
        "asymmetric": index / scale,
        "half_pixel": (index + 0.5) / scale - 0.5,
        "pytorch_half_pixel": ((index + 0.5) / scale - 0.5) * (outputs > 1),
        "align_corners": index * (inputs - 1) / max(outputs - 1, 1),
    }[resizing.coordinates]
    position = np.clip(NEAREST.get(resizing.mode, np.asarray)(position), 0, inputs - 1)
    return np.maximum(1 - np.abs(position[:, None] - np.arange(inputs)), 0)


@pytest.mark.parametrize(
    "resizing",
    [
        Resizing("linear"),
        Resizing("linear", "pytorch_half_pixel", scales=(1.75, 0.5)),
        Resizing("linear", "align_corners", multiplies=True),
        Resizing("floor", "asymmetric", multiplies=True),
        Resizing("ceil", "align_corners"),
        Resizing("round_prefer_floor", "asymmetric"),
        Resizing("round_prefer_ceil"),
    ],
    ids=lambda resizing: "-".join(resizing[:2]),
)
def test_against_the_definition(resizing, rng):
    for before, after in (((4, 8), (8, 4)), ((8, 4), (1, 7)), ((1, 2), (3, 16)), ((16, 16), (40, 24))):
        x = rng.normal(size=(2, *before, 83)).astype(np.float32)
        scales = resizing.scales or (None, None)
        down, across = (weights(before[axis], after[axis], resizing, scales[axis]) for axis in (0, 1))
        wanted = np.einsum("yi,xj,nijc->nyxc", down, across, x, optimize=True)
        np.testing.assert_allclose(resized(x, after, resizing), wanted, atol=1e-5)


def test_nothing_cannot_be_resized():
    with pytest.raises(ValueError, match="no pixels"):
        resized(np.zeros((1, 0, 3, 2), np.float32), (2, 2), Resizing("linear"))
