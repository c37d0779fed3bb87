import copy
import inspect

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from gemmsmith.torch import accelerate


class Parent(nn.Module):
    def __init__(self):
        super().__init__()
        self.dense, self.other, self.act = nn.Linear(8, 8), nn.Linear(8, 8), nn.ReLU()


class Nested(Parent):
    def forward(self, x):
        return self.act(self.dense(x)) * self.other(x)


class Stepwise(Parent):
    def forward(self, x, scale=2):
        y = self.dense(x)
        y = self.act(y)
        return y * scale


class KeepsTheSum(Parent):
    def forward(self, x):
        y = self.dense(x)
        z = self.act(y)
        return y + z


class ReusesTheActivation(Parent):
    def forward(self, x):
        return self.act(self.act(self.dense(x)) - 1)


class ReusesTheLayer(Parent):
    def forward(self, x):
        return self.dense(self.act(self.dense(x)))


def elsewhere(module, x):
    return module.dense(x)


class PassesItself(Parent):
    def forward(self, x):
        return self.act(self.dense(x)) + elsewhere(self, x)


class CallsAMethod(Parent):
    def raw(self, x):
        return self.dense(x)

    def forward(self, x):
        return self.act(self.dense(x)) + self.raw(x)


class CallsItsBase(KeepsTheSum):
    def forward(self, x):
        return self.act(self.dense(x)) + super().forward(x)


def activations_run(model, x):
    """How many activations torch computes itself."""
    with torch.no_grad(), torch.profiler.profile() as profile:
        model(x)
    names = (
        "relu",
        "relu6",
        "hardtanh",
        "silu",
        "sigmoid",
        "tanh",
        "hardswish",
        "gelu",
        "leaky_relu",
        "elu",
        "softplus",
    )
    return sum(event.name.removeprefix("aten::").rstrip("_") in names for event in profile.events())


@pytest.mark.parametrize(
    ("parent", "fused"),
    [
        (Nested, True),
        (Stepwise, True),
        (CallsAMethod, True),
        (KeepsTheSum, False),
        (ReusesTheActivation, False),
        (ReusesTheLayer, False),
        (PassesItself, False),
        (CallsItsBase, False),
    ],
)
def test_only_what_forward_proves_safe_is_fused(parent, fused):
    eager, x = parent().eval(), torch.randn(5, 8)
    fast = accelerate(copy.deepcopy(eager))
    with torch.no_grad():
        assert_close(fast(x), eager(x))
    assert (activations_run(fast, x) == 0) is fused
    assert inspect.signature(fast.forward) == inspect.signature(eager.forward)


@pytest.mark.parametrize(
    "activation",
    [
        nn.ReLU(inplace=True),
        nn.ReLU6(),
        nn.SiLU(),
        nn.Sigmoid(),
        nn.Tanh(),
        nn.Hardswish(),
        nn.GELU(),
        nn.GELU("tanh"),
        nn.LeakyReLU(0.3),
        nn.ELU(0.7),
        nn.Hardtanh(-2, 3),
        nn.Softplus(),
        nn.Softplus(beta=2),
    ],
    ids=repr,
)
def test_activations(activation):
    eager, x = nn.Sequential(nn.Linear(8, 32), activation).eval(), 5 * torch.randn(9, 8)
    fast = accelerate(copy.deepcopy(eager))
    assert_close(fast(x), eager(x))
    assert activations_run(fast, x) == (getattr(activation, "beta", 1) != 1)


def test_parts_of_a_fused_sequence_give_their_own_results():
    eager, x = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8)).eval(), torch.randn(5, 8)
    fast = accelerate(copy.deepcopy(eager))
    assert_close((fast[0](x), fast[:1](x), fast[1](x)), (eager[0](x), eager[0](x), x.relu()))

    seen = []
    with fast[0].register_forward_hook(lambda module, inputs, output: seen.append(output)):
        fast(x)
    assert_close(seen, [eager[0](x)])

    fast[1] = eager[1] = nn.Tanh()
    assert_close(fast(x), eager(x))
