import copy
import weakref

import pytest
import torch
from torch import nn

import gemmsmith as gs
from gemmsmith.torch import accelerate, calibration
from tests.torch.architectures import build
from tests.torch.support import relative_error, replaced


def correlated(rows):
    mixing = torch.randn(8, 64, generator=torch.Generator().manual_seed(3))
    return torch.randn(rows, 8) @ mixing + torch.randn(rows, 64) / 20


def mlp(layers=3):
    return nn.Sequential(*(part for _ in range(layers) for part in (nn.Linear(64, 64), nn.Tanh()))).eval()


@pytest.mark.parametrize("as_batch", [lambda x: x, lambda x: (x,), lambda x: [x], lambda x: {"input": x}])
def test_results_come_closer(as_batch):
    eager, x = mlp(), correlated(50)
    plain = accelerate(copy.deepcopy(eager), weights="uint4")
    batches = (as_batch(correlated(100)) for _ in range(3))
    calibrated = accelerate(copy.deepcopy(eager), weights="uint4", calibration=batches)
    assert relative_error(calibrated(x), eager(x)) < 0.7 * relative_error(plain(x), eager(x))


@pytest.mark.parametrize(
    "name", ["LlamaForCausalLM", "T5ForConditionalGeneration", "AlbertModel", "SwinModel"]
)
def test_each_layer_gets_what_it_sees_in_one_whole_pass(name, monkeypatch):
    monkeypatch.setattr(calibration, "_GROUP_BYTES", 0)
    eager, inputs = build(name)
    inputs.pop("attention_mask", None)
    fast, seen = accelerate(copy.deepcopy(eager), weights="int4", calibration=[inputs]), {}
    layers = {path: layer for path, layer in eager.named_modules() if isinstance(layer, nn.Linear)}
    for layer in layers.values():
        layer.register_forward_pre_hook(
            lambda layer, x: seen.setdefault(layer, []).append(x[0].flatten(0, -2))
        )
    with torch.no_grad():
        eager(**inputs)
    for path, layer in layers.items():
        if path != "lm_head":
            expected = gs.quantize(layer.weight.T, "int4", block=32, calibration=torch.cat(seen[layer]))
            assert (
                relative_error(fast.get_submodule(path).weight.T, torch.as_tensor(expected.dequantize()))
                < 0.03
            )


def test_neither_memory_nor_passes_grow_with_depth(monkeypatch):
    live, counts, runs = weakref.WeakSet(), [], []

    class Counted(calibration.Gram):
        def add(self, inputs):
            live.add(self)
            counts.append(len(live))
            super().add(inputs)

    class Noted(nn.Tanh):
        def forward(self, x):
            runs.append(self)
            return super().forward(x)

    monkeypatch.setattr(calibration, "_GROUP_BYTES", 2 * 4 * 64**2)
    monkeypatch.setattr(calibration, "Gram", Counted)
    model = nn.Sequential(*(nn.Sequential(nn.Linear(64, 64), Noted()) for _ in range(12))).eval()
    accelerate(model, weights="int4", calibration=[correlated(20)])
    assert len(counts) == 12 and max(counts) <= 3
    assert max(map(runs.count, runs)) <= 3


def test_padding_is_left_out():
    eager, inputs = build("BertForMaskedLM")
    other = inputs | {"input_ids": inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, 9)}
    first, second = (
        accelerate(copy.deepcopy(eager), weights="int4", calibration=each) for each in (inputs, other)
    )
    torch.testing.assert_close(first.state_dict(), second.state_dict())


@pytest.mark.parametrize(
    ("weights", "batches", "error", "cause"),
    [
        (None, [torch.ones(2, 64)], ValueError, "calibration needs weights"),
        ("int4", [], ValueError, "no batch"),
        ("int4", ["some text"], TypeError, r"calibration\[0\] is a str"),
        ("int4", [torch.ones(2, 64), torch.ones(2, 5)], ValueError, r"calibration\[1\]"),
        ("int4", [torch.full((2, 64), torch.nan)], ValueError, "calibration.*NaN"),
    ],
)
def test_bad_batches_leave_the_model_as_it_was(weights, batches, error, cause):
    model = mlp()
    with pytest.raises(error, match=cause):
        accelerate(model, weights=weights, calibration=batches)
    assert not replaced(model)
    assert not any(
        module._forward_pre_hooks or module._forward_hooks or "forward" in vars(module)
        for module in model.modules()
    )
