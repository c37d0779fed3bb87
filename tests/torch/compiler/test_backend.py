import copy
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from gemmsmith.torch import accelerate
from tests.torch.support import compiled, no_product_in_torch, relative_error


def network():
    return nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32), nn.LayerNorm(32)).eval()


def test_it_is_found_by_name_and_makes_one_native_call(counts):
    model, x = network(), torch.randn(6, 32)
    fast = torch.compile(model, backend="gemmsmith", mode="reduce-overhead")
    assert_close(fast(x), model(x))
    with no_product_in_torch():
        fast(x)
    assert counts == {"graphs": 1, "plans": 1, "packings": 2, "calls": 2}


def test_new_shapes_are_neither_compiled_nor_planned_nor_packed(counts):
    model = network()
    fast = compiled(model)
    for rows in (5, 6, 7, 8):
        x = torch.randn(rows, 32)
        assert_close(fast(x), model(x))
    assert counts == {"graphs": 2, "plans": 2, "packings": 2, "calls": 4}  # Dynamo's first is for one shape


def test_what_we_lack_stays_in_torch_and_is_named_once(counts):
    first, second = nn.Linear(32, 32), nn.Linear(32, 32)

    def function(x):
        y = first(x)
        return second(y.sort(-1).values.erfinv().nan_to_num(0, 0, 0)) + y

    fast = compiled(function)
    with pytest.warns(match="no native step for this use of aten.erfinv, aten.sort;") as caught:
        for rows in (5, 6):
            x = torch.randn(rows, 32) / 4
            assert_close(fast(x), function(x), rtol=1e-3, atol=1e-3)
    assert sum("gemmsmith" in str(each.message) for each in caught) == 1 and counts["calls"] == 4


def test_graph_breaks_share_packed_weights(counts):
    layer = nn.Linear(32, 32)

    def function(x):
        x = layer(x)
        return layer(x) if x.sum() > 0 else -layer(x)

    fast, x = compiled(function), torch.randn(6, 32)
    for each in (x, -x):
        assert_close(fast(each), function(each))
    assert counts["graphs"] > 1 and counts["packings"] == 1


def test_gradients_come_from_torch(counts):
    model, x = network(), torch.randn(6, 32)
    twin, fast = copy.deepcopy(model), compiled(model, weights="int8")
    with torch.enable_grad():
        with pytest.warns(match="gradients"):
            fast(x).pow(3).sum().backward()
        twin(x).pow(3).sum().backward()
        assert_close([each.grad for each in model.parameters()], [each.grad for each in twin.parameters()])
        assert not counts
        model.requires_grad_(False)
        assert relative_error(fast(x), twin(x)) < 0.02 and counts["calls"] == 1


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"weight": "int8"}, "options has 'weight'"), ({"weights": "int3"}, "weights is 'int3'")],
)
def test_bad_options(options, cause):
    with pytest.raises(Exception, match=cause):
        compiled(lambda x: x + 1, **options)(torch.ones(1))


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "options",
    [
        {"weights": "bfloat16"},
        {"weights": "int8", "skip": "body.2"},
        {"weights": "int8", "quantize_input": "row", "skip": ["b*y"]},
        {"weights": "uint4", "quantize_input": "block"},
        {"weights": "int4"},
    ],
)
def test_options_mean_what_they_do_to_accelerate(options):
    class Body(nn.ModuleList):
        def forward(self, x):
            x = self[0](x)
            torch._dynamo.graph_break()
            return self[2](self[1](x))

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.lm_head = Body(network()[:3]), nn.Linear(32, 32)

        def forward(self, x):
            return self.lm_head(self.body(x))

    model, x = Model().eval(), torch.randn(6, 32)
    expected = accelerate(copy.deepcopy(model), **options)(x)
    assert relative_error(compiled(model, **options)(x), expected) < relative_error(model(x), expected) / 20


def test_results_alias_and_inputs_change_as_in_eager_mode():
    def function(x, cache, places):
        y = x * 2
        cache.index_copy_(0, places, y[:2])
        x.add_(1)
        return y, y[1:].T, x[0], y.clone(), cache.sum(0), y.T.contiguous().T

    inputs = torch.randn(3, 4), torch.zeros(5, 4), torch.tensor([3, 1])
    sides = []
    for each in (compiled(function), function):
        given = copy.deepcopy(inputs)
        results = each(*given)
        results[0].neg_()
        results[2].zero_()
        sides.append((given, results, [result.stride() for result in results]))
    assert_close(*sides)


@pytest.mark.exhaustive
def test_inputs_of_any_kind():
    def function(x, count):
        return (x * count)[:, count.__abs__() % 3 :].softmax(-1), x.shape[0] + count

    fast, x = compiled(function, dynamic=True), torch.randn(6, 10)
    for each in (x, x.T, x[1::2, 3:], x[:1].expand(4, -1), x[:0], x.half(), torch.from_numpy(x.numpy())):
        for count in (2, 7, 0, -5):
            with torch.inference_mode(), torch._dynamo.config.patch(cache_size_limit=64):
                assert_close(fast(each, count), function(each, count))


@pytest.mark.exhaustive
def test_sizes_that_depend_on_values():
    layer = nn.Linear(8, 4)

    def function(x):
        return layer(x[x[:, 0] > 0]).relu()

    fast = compiled(function, fullgraph=True)
    with pytest.warns(match="aten.index;"), torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        for x in (torch.randn(9, 8), torch.randn(9, 8), -torch.ones(9, 8)):
            assert_close(fast(x), function(x))
        with no_product_in_torch():
            fast(x)


@pytest.mark.exhaustive
def test_random_numbers_and_other_types_stay_in_torch():
    def function(x):
        return F.dropout(x + 1) * 2 + torch.rand_like(x), torch.fft.rfft(x * 2).abs() + 1

    x, results = torch.randn(4, 8), []
    with pytest.warns(match="fft"):
        for each in (compiled(function), function):
            torch.manual_seed(1)
            results.append(each(x))
    assert_close(*results)


@pytest.mark.exhaustive
def test_autocast():
    model, x = network(), torch.randn(6, 32)
    with torch.autocast("cpu"):
        assert_close(compiled(model)(x), model(x), rtol=0.05, atol=0.05)


@pytest.mark.parametrize("index", [-1, 5])
def test_an_index_out_of_range(index):
    table = nn.Embedding(5, 8)
    with pytest.raises(IndexError, match=f"index {index} is out of range"):
        compiled(table)(torch.tensor([0, index]))


@pytest.mark.exhaustive
def test_many_threads():
    model = network().requires_grad_(False)
    fast, inputs = compiled(model, dynamic=True), [torch.randn(rows, 32) for rows in range(2, 40)] * 4
    with torch.enable_grad(), warnings.catch_warnings(), ThreadPoolExecutor(4) as pool:
        fast(inputs[0])
        assert_close(list(pool.map(fast, inputs)), list(map(model, inputs)))
