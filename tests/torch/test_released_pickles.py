"""Accelerated models that 0.1.0 pickled, each with an input and the output that it gave."""

import pickle
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from tests.torch.support import no_product_in_torch

STEM = Path(__file__).parents[1] / "data" / "accelerated_release_1"


@pytest.mark.parametrize(
    "load",
    [
        lambda: torch.load(STEM.with_suffix(".pt"), weights_only=False),
        lambda: pickle.loads(STEM.with_suffix(".pickle").read_bytes()),
    ],
)
def test_they_give_the_same_results_and_follow_changes(load):
    for model, x, expected in load().values():
        with torch.no_grad(), no_product_in_torch():
            assert_close(model(x), expected)
        for parameter in model.parameters():
            parameter.data.zero_()
        assert not model(x).any()
