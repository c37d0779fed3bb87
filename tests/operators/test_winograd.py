"""`Conv2d(winograd=True)`."""

import pickle

import numpy as np
import pytest

import gemmsmith as gs
from gemmsmith import reference
from gemmsmith.cpu.runtime.program import Program
from tests.support import assert_right, assert_same_bits

KERNELS = [kernel.name for kernel in gs.kernels() if "winograd" in kernel.name]


def normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("channels", [3, 64, 2048])
def test_the_error_does_not_grow_with_the_channels(kernel, channels, rng):
    x, w = np.maximum(normal(rng, 1, 10, 10, channels), 0), normal(rng, 3, 3, channels, 16)
    exact = reference.conv2d(x, w).value
    error = np.abs(gs.Conv2d(w, winograd=True, kernel=kernel)(x) - exact).max()
    assert error < 3e-6 * np.abs(exact).max()


@pytest.mark.parametrize("kernel", KERNELS)
def test_the_same_bits_on_any_number_of_threads(kernel, threads, rng):
    x, layer = normal(rng, 2, 21, 26, 70), gs.Conv2d(normal(rng, 3, 3, 70, 100), winograd=True, kernel=kernel)
    threads(1)
    alone = layer(x)
    for count in (2, 5, 16):
        threads(count)
        assert_same_bits(layer(x), alone)


def test_changing_images_with_a_residual_in_place_and_a_gate(rng):
    w, options = normal(rng, 3, 3, 20, 24), {"padding": "same", "activation": "gelu", "winograd": True}
    layer = gs.Conv2d(w, kernel=KERNELS[0], **options)
    for shape in ((5, 17, 32), (8, 32, 17), (6, 25, 22), (1, 1, 1), (0, 4, 4)):
        x, out, gate = normal(rng, *shape, 20), normal(rng, *shape, 24), normal(rng, *shape, 1)
        expected = reference.conv2d(x, w, residual=out, gate=gate, **options)
        assert_right(layer(x, out=out, residual=out, gate=gate), expected)


def test_it_runs_only_if_allowed_and_faster_and_only_then_takes_memory(rng):
    x, w = normal(rng, 1, 32, 32, 64), normal(rng, 3, 3, 64, 64)
    for options in ({}, {"winograd": True, "stride": 2}, {"winograd": True, "dilation": 2}):
        assert "winograd" not in gs.Conv2d(w, **options).explain(x).chosen
    assert "winograd" not in gs.Conv2d(w[:, :, :1], winograd=True).explain(x[..., :1]).chosen
    with pytest.raises(gs.UnsupportedError, match="winograd=True"):
        gs.Conv2d(w, kernel=KERNELS[0])(x)

    layer = gs.Conv2d(w, winograd=True, kernel=KERNELS[0])
    assert layer.weights.nbytes < 1.1 * w.nbytes
    result = layer(x)
    assert layer.weights.nbytes > 5 * w.nbytes
    saved = pickle.dumps(layer)
    assert len(saved) < 1.1 * w.nbytes
    assert_same_bits(pickle.loads(saved)(x), result)


@pytest.mark.parametrize("kernel", KERNELS)
def test_a_small_image_on_many_threads_takes_three_steps_and_keeps_its_bits(
    kernel, threads, rng, monkeypatch
):
    x, w = (
        rng.standard_normal((1, 13, 10, 250), np.float32),
        rng.standard_normal((3, 3, 250, 203), np.float32),
    )
    layer, steps, add = gs.Conv2d(w, padding=1, winograd=True, kernel=kernel), [], Program.add
    threads(1)
    alone = layer(x)
    monkeypatch.setattr(Program, "add", lambda program, step: (steps.append(step), add(program, step)))
    threads(32)
    assert_same_bits(layer(x), alone)
    assert len(steps) == 3
