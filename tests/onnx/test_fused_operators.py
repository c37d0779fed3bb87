"""The operators that ONNX Runtime's optimiser writes, held to ONNX Runtime."""

from functools import partial

import numpy as np
import pytest

from tests.onnx import building
from tests.onnx.building import MICROSOFT, Builder, by_onnxruntime, feed_for, kinds, open_natively

check = partial(building.check, judge=by_onnxruntime)
WIDTH = 32
MASKS = {
    "none": None,
    "lengths": [7, 3],
    "ends and starts": [7, 5, 2, 0],
    "keys": [[1] * 7, [1, 0, 1, 1, 0, 0, 0]],
    "nothing seen": [[1] * 7, [0] * 7],
    "queries and keys": np.tri(7, k=2)[None].repeat(2, 0),
}


def tokens(g, name="x"):
    return g.input(name, ["batch", "length", WIDTH])


def check_masked(g, build, mask, **sizes):
    """`build` takes the name of the mask."""
    given = {} if mask is None else {"mask": np.array(mask, np.int32)}
    model = g.model(*build(g.input("mask", given["mask"].shape, np.int32) if given else None))
    feed = feed_for(open_natively(model), batch=2, length=7, **sizes) | given
    return kinds(check(model, feed, tolerance=1e-3 if mask is MASKS["nothing seen"] else 1e-5), feed)


@pytest.mark.usual("lengths-0", "keys-1")
@pytest.mark.parametrize("unidirectional", [0, 1])
@pytest.mark.parametrize("mask", MASKS)
def test_attention(mask, unidirectional):
    if unidirectional and mask in ("ends and starts", "nothing seen"):
        mask = "none"  # ONNX Runtime lets a query with no earlier key see later ones
    g = Builder()
    operands = tokens(g), g.weight(WIDTH, 3 * WIDTH, scale=0.2), g.weight(3 * WIDTH)
    options = {"num_heads": 2, "unidirectional": unidirectional, "domain": MICROSOFT}
    steps = check_masked(g, lambda name: [g.Attention(*operands, name, **options)], MASKS[mask])
    assert (steps.count("product"), steps.count("attention"), steps.count("copy")) == (1, 1, 0)


def test_attention_with_a_bias_and_narrower_values():
    g = Builder()
    weights, bias = g.weight(WIDTH, 80, scale=0.2), g.input("bias", [1, 2, "length", "length"])
    options = {"num_heads": 2, "qkv_hidden_sizes": [32, 32, 16], "scale": 0.1, "domain": MICROSOFT}
    y = g.Attention(tokens(g), weights, g.weight(80), None, None, bias, **options)
    check(g.model(y), batch=[2], length=[7])


@pytest.mark.exhaustive
def test_attention_with_a_past():
    g = Builder()
    past = g.input("past", [2, "batch", 2, "earlier", WIDTH // 2])
    operands = tokens(g), g.weight(WIDTH, 3 * WIDTH, scale=0.2), g.weight(3 * WIDTH), None, past
    outputs = g.Attention(*operands, num_heads=2, unidirectional=1, outputs=2, domain=MICROSOFT)
    check(g.model(*outputs), batch=[2, 1], length=[3, 1], earlier=[5, 9])


@pytest.mark.usual("keys")
@pytest.mark.parametrize("mask", ["none", "lengths", "keys", "queries and keys"])
def test_multi_head_attention(mask):
    g = Builder()
    operands = *(tokens(g, name) for name in "qkv"), g.weight(3 * WIDTH)
    attend = partial(g.MultiHeadAttention, *operands, num_heads=2, domain=MICROSOFT)
    assert check_masked(g, lambda name: [attend(name)], MASKS[mask]).count("attention") == 1


@pytest.mark.exhaustive
def test_multi_head_attention_across_two_sequences():
    g = Builder()
    k, v = (g.input(name, ["batch", 2, "keys", WIDTH // 2]) for name in "kv")
    y = g.MultiHeadAttention(tokens(g), k, v, num_heads=2, domain=MICROSOFT)
    check(g.model(y), batch=[2, 1], length=[7, 1], keys=[4, 30])


@pytest.mark.usual("2")
@pytest.mark.parametrize("rows", [0, 1, 2])
def test_skip_layer_normalization(rows):
    g = Builder()
    operands = tokens(g), tokens(g, "skip"), *(g.weight(WIDTH) for _ in range(1 + rows))
    y, _, _, total = g.SkipLayerNormalization(*operands, epsilon=0.1, outputs=4, domain=MICROSOFT)
    assert kinds(check(g.model(y, total), batch=[2], length=[7]), batch=2, length=7) == ["reduction"]


@pytest.mark.usual("True-False")
@pytest.mark.parametrize(("segments", "positions"), [(True, False), (False, False), (True, True)])
def test_embed_layer_normalization(segments, positions):
    g = Builder()

    def indices(name, given=True):
        return g.input(name, ["batch", "length"], np.int32) if given else None

    tables = g.weight(9, WIDTH), g.weight(20, WIDTH), g.weight(2, WIDTH) if segments else None
    rest = g.weight(WIDTH), g.weight(WIDTH), indices("mask"), indices("positions", positions)
    outputs = g.EmbedLayerNormalization(
        indices("ids"), indices("segments", segments), *tables, *rest, outputs=3, domain=MICROSOFT
    )
    session = check(g.model(*outputs), batch=[2, 1], length=[7, 20])
    if not positions:
        with pytest.raises(IndexError, match="EmbedLayerNormalization"):
            session.run(None, feed_for(session, batch=1, length=21))


@pytest.mark.usual("BiasGelu-*", "FastGelu-True")
@pytest.mark.parametrize(
    ("op", "biased"),
    [("BiasGelu", True), ("FastGelu", True), ("FastGelu", False), ("Gelu", False), ("QuickGelu", False)],
)
def test_a_gelu_joins_its_product(op, biased):
    g = Builder()
    y = g.MatMul(tokens(g), g.weight(WIDTH, WIDTH, scale=0.2))
    model = g.model(g.node(op, y, *[g.weight(WIDTH)] * biased, domain=MICROSOFT))
    assert kinds(check(model, batch=[2], length=[7]), batch=2, length=7) == ["product"]


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "build",
    [
        lambda g, x: g.FusedMatMul(x, x, alpha=0.5, transB=1, domain=MICROSOFT),
        lambda g, x: g.FusedMatMul(x, x, transA=1, transBatchA=1, transBatchB=1, domain=MICROSOFT),
        lambda g, x: g.FusedGemm(g.Flatten(x), g.weight(144, 5), activation="Tanh", domain=MICROSOFT),
        lambda g, x: g.FusedConv(
            x,
            g.weight(4, 4, 1, 1),
            g.weight(4),
            x,
            activation="Clip",
            activation_params=[0.0, 2.0],
            domain=MICROSOFT,
        ),
    ],
)
def test_fused_products(build):
    g = Builder()
    check(g.model(build(g, g.input("x", ["batch", 4, 6, 6]))), batch=[2, 1])
