"""Shapes, views and aliasing."""

import inspect

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import mutually_broadcastable_shapes

import gemmsmith as gs
from gemmsmith.verify import Placed
from gemmsmith.verify.case import LAYOUTS

OPTIONS = {
    "bias": None,
    "alpha": 1.0,
    "beta": 1.0,
    "activation": None,
    "out_dtype": None,
    "requantize": None,
    "fast_math": False,
    "quantize_input": None,
    "kernel": None,
    "device": None,
}


def whole(*shape, seed=0):
    """Small whole numbers, whose products are exact in any order."""
    return np.array(np.random.default_rng([seed, *shape]).integers(-4, 5, shape), np.float32)


@pytest.mark.parametrize("operator", [gs.matmul, gs.explain, gs.Gemm, gs.Conv2d])
def test_options_are_real_keyword_parameters(operator):
    parameters = inspect.signature(operator).parameters.values()
    assert OPTIONS.items() <= {p.name: p.default for p in parameters if p.kind is p.KEYWORD_ONLY}.items()


@given(
    mutually_broadcastable_shapes(signature=np.matmul.signature, min_side=0, max_side=4, max_dims=4),
    st.tuples(*[st.sampled_from(LAYOUTS)] * 3),
)
def test_shapes_follow_numpy_in_any_layout(shapes, layouts):
    a, b = (
        Placed(whole(*shape), layout).array
        for shape, layout in zip(shapes.input_shapes, layouts, strict=False)
    )
    wanted = np.matmul(a, b)
    out = Placed(np.full(shapes.result_shape, np.nan, np.float32), layouts[2])
    gs.matmul(a, b, out=out.array)
    assert not out.changed_outside()
    # The second of two equal calls takes a shorter way.
    layer = gs.Gemm(b)
    for result in (gs.matmul(a, b), gs.matmul(a, b), layer(a), layer(a), out.array):
        assert np.shape(result) == shapes.result_shape
        np.testing.assert_array_equal(result, wanted)


@pytest.mark.parametrize(
    ("a_shape", "b_shape", "out_shape"),
    [
        ((2, 5, 7), (7, 3), (10, 3)),
        ((10, 7), (7, 3), (2, 5, 3)),
        ((4, 2, 5, 7), (7, 3), (4, 10, 3)),
        ((4, 10, 7), (7, 3), (4, 2, 5, 3)),
        ((4, 10, 7), (4, 7, 3), (4, 2, 5, 3)),
        ((4, 2, 5, 7), (4, 1, 7, 3), (4, 10, 3)),
        ((2, 5, 7), (2, 7, 3), (10, 3)),
    ],
)
@pytest.mark.parametrize("a_layout", ["dense", "padded"])
@pytest.mark.parametrize("out_layout", ["dense", "padded"])
def test_out_may_split_or_merge_the_rows(a_shape, b_shape, out_shape, a_layout, out_layout):
    a, b = Placed(whole(*a_shape), a_layout).array, whole(*b_shape)
    bias = whole(*a_shape[:-1], 1)
    out = Placed(np.ones(out_shape, np.float32), out_layout)
    assert gs.matmul(a, b, bias=bias, out=out.array, accumulate=True) is out.array
    np.testing.assert_array_equal(out.array, (a @ b + bias).reshape(out_shape) + 1)
    assert not out.changed_outside()


@pytest.mark.parametrize("size", [3, 150])
@pytest.mark.parametrize("accumulate", [False, True])
@pytest.mark.parametrize(
    "pick",
    [
        lambda a, b, bias: a,
        lambda a, b, bias: b,
        lambda a, b, bias: bias,
        lambda a, b, bias: a.T,
        lambda a, b, bias: bias[::-1],
        lambda a, b, bias: a.base[1 : len(a) + 1],
    ],
    ids=["a", "b", "bias", "a transposed", "bias reversed", "across a and b"],
)
def test_an_out_that_overlaps_an_input_gets_what_a_fresh_one_would(size, accumulate, pick):
    a, b, bias = np.split(whole(3 * size, size), 3)
    out = pick(a, b, bias)
    wanted = a @ b + bias + out * accumulate
    gs.matmul(a, b, bias=bias, out=out, accumulate=accumulate)
    np.testing.assert_array_equal(out, wanted)


def test_one_array_as_everything():
    a = whole(70, 70)
    wanted = a @ a + 2 * a
    np.testing.assert_array_equal(gs.matmul(a, a, bias=a, out=a, accumulate=True), wanted)


def test_a_layer_may_write_over_its_input_after_a_call_that_did_not():
    a, b = whole(70, 70), whole(70, 70, seed=1)
    layer = gs.Gemm(b)
    wanted = layer(a, out=np.empty_like(a))
    np.testing.assert_array_equal(layer(a, out=a), wanted)


def test_an_out_whose_rows_interleave_without_overlapping():
    out = np.lib.stride_tricks.as_strided(np.zeros(8, np.float32), (2, 3), (12, 8))
    np.testing.assert_array_equal(gs.matmul(whole(2, 4), whole(4, 3), out=out), whole(2, 4) @ whole(4, 3))


def test_results_are_fresh_and_writeable():
    a = whole(3, 3)
    first, second, third = (gs.matmul(a, a) for _ in range(3))
    assert third.flags.writeable and third.flags.c_contiguous
    assert not np.shares_memory(first, second) and not np.shares_memory(second, third)


def test_parameters_of_one_call_do_not_reach_the_next():
    a, b = np.array([[3, 4]], np.int8), np.array([[5], [6]], np.int8)
    layer = gs.Gemm(gs.Quantized(b, 1.0))
    for scale, zero_point, size in [(1, 0, 1), (2, 1, 10), (4, 2, 2**30), (1, 0, 1)] * 2:
        real = scale * (39 - 11 * zero_point)
        assert layer(gs.Quantized(a, scale, zero_point)) == real
        assert gs.matmul(gs.Quantized(a, scale, zero_point), b, alpha=scale) == scale * real
        assert gs.matmul(a, b, bias=np.int64(size * 4), out_dtype="int64") == 39 + size * 4
        assert gs.matmul(a, b, activation=gs.Activation("clamp", 0, scale)) == scale
        assert (
            gs.matmul(a, b, requantize=gs.Requantize(scale, zero_point)).data
            == round(39 / scale) + zero_point
        )


def test_the_operator_takes_packed_weights():
    a, b = whole(5, 7), whole(7, 3)
    np.testing.assert_array_equal(a @ gs.pack(b), a @ b)


def test_a_sparse_matrix_is_named():
    class csr_array:
        nnz = 0
        toarray = todense = None

    with pytest.raises(TypeError, match=r"b is a sparse matrix \(csr_array\).*toarray"):
        gs.matmul(whole(3, 3), csr_array())


@pytest.mark.parametrize(
    ("a_shape", "b_shape"), [((70, 40), (9, 40, 1)), ((70, 40), (9, 40, 3)), ((9, 70, 40), (40, 5))]
)
def test_a_shared_operand_makes_one_product_of_a_batch(a_shape, b_shape):
    a, b = whole(*a_shape), np.broadcast_to(whole(*b_shape), (9, *b_shape[-2:]))
    bias = whole(9, 1, b_shape[-1])
    assert " of " not in str(gs.explain(a, b)).partition(" on ")[0]
    np.testing.assert_array_equal(gs.matmul(a, b), a @ b)
    np.testing.assert_array_equal(gs.matmul(a, b, bias=bias), a @ b + bias)
