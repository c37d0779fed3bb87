"""Whatever is done to a compiled model's weights, it gives what the eager model gives."""

import copy
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune
from torch.testing import assert_close

import gemmsmith as gs
from gemmsmith.graph.settings import Settings
from gemmsmith.torch import accelerate
from gemmsmith.torch.compiler.weights import store_for
from tests.torch.support import compiled, no_product_in_torch, relative_error


def network():
    layers = (
        nn.Conv2d(4, 8, 3),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(32, 32),
        nn.Linear(32, 32),
    )
    return nn.Sequential(*layers).eval()


def swap_data(model):
    model[4].weight.data, model[5].weight.data = model[5].weight.data, model[4].weight.data


def through_numpy(model):
    model[0].weight.detach().numpy()[0] = 1


def seen_first_by_another_graph(model):
    model[4].weight.data.mul_(2)
    compiled(model[4].forward)(torch.ones(1, 32))


def train(model):
    with torch.enable_grad():
        model.train()(torch.randn(2, 4, 4, 4)).sum().backward()
    torch.optim.SGD(model.eval().parameters(), 0.1).step()


CHANGES = {
    "in place": lambda model: model[4].weight.mul_(2),
    "through data": lambda model: model[0].weight.data[1:].neg_(),
    "a bias": lambda model: model[5].bias.data.add_(1),
    "a buffer": lambda model: model[1].running_var.mul_(3),
    "a new buffer": lambda model: setattr(model[1], "running_mean", torch.ones(8)),
    "a new parameter": lambda model: setattr(model[4], "weight", nn.Parameter(torch.eye(32))),
    "new data": lambda model: setattr(model[4].weight, "data", torch.eye(32)),
    "swapped data": swap_data,
    "through numpy": through_numpy,
    "a state dict": lambda model: model.load_state_dict(network().state_dict()),
    "seen first by another graph": seen_first_by_another_graph,
    "training": train,
    "pruning": lambda model: prune.l1_unstructured(model[4], "weight", 0.5),
    "channels last": lambda model: model.to(memory_format=torch.channels_last),
}


def test_changes_are_noticed():
    model, x = network(), torch.randn(2, 4, 4, 4)
    fast = compiled(model)
    for name in ("in place", "through data", "a buffer", "a new parameter", "swapped data"):
        fast(x), fast(x)
        CHANGES[name](model)
        assert_close(fast(x), model(x))


@pytest.mark.exhaustive
@pytest.mark.parametrize("accelerated", [False, True])
@pytest.mark.parametrize("name", CHANGES)
def test_each_change(name, accelerated):
    if accelerated and name == "training":
        pytest.skip("an accelerated model cannot be trained")
    eager, x = network(), torch.randn(2, 4, 4, 4)
    model = accelerate(copy.deepcopy(eager)) if accelerated else copy.deepcopy(eager)
    fast = compiled(model)
    before = fast(x)
    for each in (model, eager):
        torch.manual_seed(1)
        CHANGES[name](each)
    for _ in range(3):
        assert_close(fast(x), eager(x))
    assert name == "channels last" or not torch.allclose(before, eager(x))


def test_only_what_changed_is_packed_again(counts):
    model, x = network(), torch.randn(2, 4, 4, 4)
    fast = compiled(model)
    fast(x)
    counts.clear()
    model(x), model.state_dict(), model[4].weight.data_ptr()
    fast(x)
    assert counts == {"calls": 1}
    model[4].weight.add_(1)
    fast(x)
    assert counts["packings"] == 1


def test_models_of_one_class_share_a_graph_and_are_freed(counts):
    models, x = [network(), network()], torch.randn(2, 4, 4, 4)
    for index in (0, 1, 0, 1):
        assert_close(compiled(models[index])(x), models[index](x))
    assert (counts["graphs"], counts["plans"]) == (1, 2)
    packed = [weakref.ref(each) for each in store_for(Settings())._packed.values()]
    del models
    gc.collect()
    assert sum(each() is None for each in packed) >= 6


@pytest.mark.exhaustive
def test_a_weight_that_keeps_changing_is_not_packed_until_it_rests(counts):
    layer, x = nn.Linear(32, 32), torch.randn(6, 32)
    fast = compiled(layer)
    with pytest.warns(match="changes at every call"):
        for _ in range(40):
            layer.weight.add_(0.01)
            assert_close(fast(x), layer(x))
    assert counts.pop("packings") == 5
    for _ in range(150):
        assert_close(fast(x), layer(x))
    assert counts["packings"] == 1


@pytest.mark.exhaustive
def test_a_weight_that_numpy_can_write():
    layer, x = nn.Linear(32, 32), torch.randn(6, 32)
    fast = compiled(layer)
    fast(x)
    values = layer.weight.detach().numpy()
    with pytest.warns(match="shares its memory with a NumPy array"):
        for _ in range(2):
            values *= 2
            assert_close(fast(x), layer(x))


@pytest.mark.exhaustive
@pytest.mark.parametrize("dynamic", [None, True])
def test_a_filter_that_is_no_parameter(dynamic):
    fast, x = compiled(F.conv2d, dynamic), torch.randn(1, 3, 8, 8)
    for w in (*torch.randn(3, 4, 3, 3, 3), torch.randn(5, 3, 2, 2)):
        expected = F.conv2d(x, w)
        assert_close(fast(x, w), expected)
    with no_product_in_torch():
        fast(x, w)


def test_an_accelerated_model_keeps_its_packed_weights(counts):
    eager, x = network(), torch.randn(2, 4, 4, 4)
    model = accelerate(copy.deepcopy(eager))
    counts.clear()
    assert relative_error(compiled(model, fullgraph=True)(x), eager(x)) < 1e-5
    assert (counts["calls"], counts["packings"]) == (1, 0) and model[4].weight.plain is None


@pytest.mark.exhaustive
def test_compiled_code_may_read_an_accelerated_weight():
    eager, x = nn.Linear(8, 8).eval(), torch.randn(3, 4)
    fast = compiled(lambda layer: F.linear(x + 1, layer.weight[:, :4]))
    for _ in range(4):
        assert_close(fast(accelerate(copy.deepcopy(eager))), F.linear(x + 1, eager.weight[:, :4]))


@pytest.mark.exhaustive
def test_compiled_code_may_call_gemmsmith():
    x, w = torch.randn(3, 8), torch.randn(8, 8)
    layer = gs.Gemm(w)
    assert_close(compiled(lambda x: gs.matmul(layer(x + 1), w) * 2)(x), (x + 1) @ w @ w * 2)
