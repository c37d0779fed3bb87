import copy
import logging
import pickle

import pytest
import torch
from torch import nn

from gemmsmith.torch import accelerate
from tests.torch.architectures import ARCHITECTURES, build
from tests.torch.support import no_product_in_torch, relative_error, replaced


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_outputs_are_eager_s(name):
    eager, inputs = build(name)
    fast = accelerate(copy.deepcopy(eager))
    assert replaced(fast)
    with torch.no_grad():
        expected = eager(**inputs)[0]
        for _ in range(2):
            assert relative_error(fast(**inputs)[0], expected) < 2e-5


def test_falcon_s_subclass_of_linear_is_taken():
    eager, _ = build("FalconForCausalLM")
    fast = accelerate(copy.deepcopy(eager))
    assert replaced(fast) == [name for name, module in eager.named_modules() if isinstance(module, nn.Linear)]
    layer = pickle.loads(pickle.dumps(fast)).transformer.h[0].mlp.dense_h_to_4h
    assert isinstance(layer, type(eager.transformer.h[0].mlp.dense_h_to_4h))
    with no_product_in_torch():
        layer(torch.ones(32))


def test_an_owner_that_multiplies_by_a_weight_does_not_keep_unpacking_it():
    model, inputs = build("WavLMModel")
    accelerate(model)
    weight, seen = model.encoder.layers[0].attention.q_proj.weight, []
    with torch.no_grad():
        for _ in range(6):
            model(**inputs)
            seen.append(weight._unpackings)
    assert seen[2] == seen[-1] and weight.plain is not None


def test_the_warning_gives_the_share_left_and_why(caplog):
    class Scaled(nn.Linear):
        def forward(self, x):
            return super().forward(x) * self.scale

    layers = nn.Embedding(99, 8), nn.Linear(8, 8), Scaled(8, 8), nn.Bilinear(4, 4, 8), nn.Linear(8, 32)
    with caplog.at_level(logging.WARNING, "gemmsmith.torch"):
        accelerate(nn.Sequential(*layers).eval(), skip="4")
    (message,) = caplog.messages
    for part in ("left 37.5% of", "25.0% in 3.weight: Bilinear", "12.5% in 2.weight: this Scaled"):
        assert part in message
