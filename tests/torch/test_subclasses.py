import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from gemmsmith.torch import accelerate
from tests.torch.support import replaced

SWITCH = []


def spelled_out(self, x):
    product = torch.matmul(x, self.weight.t())
    return product if self.bias is None else self.bias + product


@pytest.mark.parametrize(
    ("members", "taken"),
    [
        ({}, True),
        ({"forward": spelled_out}, True),
        ({"forward": lambda self, x: F.linear(x, self.weight, bias=self.bias)}, True),
        ({"forward": lambda self, x: x @ self.weight.T}, False),
        ({"forward": lambda self, x: F.linear(x, self.weight.T, self.bias)}, False),
        ({"forward": lambda self, x: F.linear(x + 1, self.weight, self.bias)}, False),
        ({"forward": lambda self, x: F.linear(x, self.weight, self.bias).relu()}, False),
        ({"forward": lambda self, x: x if SWITCH else F.linear(x, self.weight, self.bias)}, False),
        ({"forward": lambda self, x, raw=False: x if raw else F.linear(x, self.weight, self.bias)}, False),
        ({"__call__": lambda self, x: -self.forward(x)}, False),
    ],
)
def test_only_a_product_plus_a_bias_is_vouched_for(members, taken):
    model = nn.Sequential(type("Custom", (nn.Linear,), members)(8, 8), nn.ReLU()).eval()
    x = torch.randn(3, 8)
    expected = model(x)
    assert bool(replaced(accelerate(model))) is taken
    assert_close(model(x), expected)


def test_a_class_that_is_patched_later(monkeypatch):
    model, x = accelerate(nn.Sequential(nn.Linear(8, 8), nn.ReLU()).eval()), torch.randn(3, 8)
    model(x)
    monkeypatch.setattr(nn.ReLU, "forward", lambda self, x: x + 1)
    assert_close(model(x), model[0](x) + 1)
    monkeypatch.setattr(nn.Linear, "forward", lambda self, x: 2 * x)
    assert_close(model(x), 2 * x + 1)


def test_a_convolution_whose_class_is_patched_later(monkeypatch):
    model, x = accelerate(nn.Sequential(nn.Conv1d(2, 2, 1)).eval()), torch.randn(1, 2, 8)
    model(x)
    monkeypatch.setattr(nn.Conv1d, "_conv_forward", lambda self, x, weight, bias: 2 * x)
    assert_close(model(x), 2 * x)
