"""Layers on torch's threads, with further operands."""

import numpy as np
import pytest
import torch  # noqa: F401 (it loads the OpenMP runtime)

import gemmsmith as gs
from gemmsmith import reference
from gemmsmith.operators.embedding import Embedded
from tests.support import assert_right


def test_experts_and_a_gate_that_are_held_as_bits(rng):
    w = rng.normal(size=(4, 64, 200)).astype("bfloat16")
    layer = Embedded(gs.Gemm(w), "bfloat16", "bfloat16")
    for tokens in (20, 30):
        x, gate = (rng.normal(size=shape).astype("bfloat16") for shape in ((tokens, 64), (tokens, 2, 200)))
        experts, out = rng.integers(0, 4, (tokens, 2)), gate.copy().view(np.uint16)
        layer.run_with(x.view(np.uint16), out, 2, experts=experts, gate=out)
        assert_right(out.view("bfloat16"), reference.experts(x, w, experts, gate=gate))
    with pytest.raises(IndexError, match="experts holds 4"):
        layer.run_with(x.view(np.uint16), out, 2, experts=np.full_like(experts, 4), gate=out)
