import numpy as np
import pytest

import gemmsmith as gs
from gemmsmith import reference
from gemmsmith.core.options import Options
from gemmsmith.core.problem import describe
from gemmsmith.core.rules import Side
from gemmsmith.cpu.window.convolution import add_convolution
from gemmsmith.operators.window import Convolution
from tests.cpu.window.steps import PLACES, result_of
from tests.support import assert_right


@pytest.mark.parametrize(
    ("taps", "groups", "winograd", "method"),
    [
        (1, 1, True, "f32"),
        (3, 1, False, "f32"),
        (3, 2, False, "f32"),
        (3, 64, True, "depthwise"),
        (3, 1, True, "winograd"),
    ],
)
def test_a_program_gets_the_best_method(taps, groups, winograd, method, rng):
    x = rng.normal(size=(1, 24, 24, 64)).astype(np.float32)
    w = rng.normal(size=(taps, taps, 64 // groups, 64)).astype(np.float32)

    def add(program, backend, x, out):
        packed = gs.pack(w.reshape(-1, 64))
        a, window = Convolution.read((taps, taps), 1, "same", 1, groups, winograd).over(x, None)
        problem = describe(Side(a, None), packed._side, out, False, Options(), packed._storage.layout, window)
        assert method in add_convolution(program, backend, problem, {**PLACES, "a": PLACES["x"]}, packed).name

    expected = reference.conv2d(x, w, padding="same", groups=groups, winograd=method == "winograd")
    assert_right(result_of(add, x, (24, 24)), expected)
