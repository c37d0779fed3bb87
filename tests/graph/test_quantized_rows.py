import numpy as np
import pytest

import gemmsmith as gs
from tests.onnx.building import Builder, open_natively
from tests.support import assert_same_bits


def session_for(w, **options):
    g = Builder()
    y = g.MatMul(g.Relu(g.input("x", ["batch", "rows", len(w)])), g.constant(w))
    return open_natively(g.model(y), **options)


def test_rows_are_quantised_by_the_step_that_makes_them_with_a_layer_s_bits(rng):
    w, x = rng.standard_normal((70, 33), np.float32), rng.standard_normal((2, 6, 70), np.float32)
    x[0, 0], x[0, 1, 3], x[0, 2, 5], x[0, 3] = 0, np.nan, np.inf, x[0, 3] * 1e-42
    session = session_for(w, weights="int8", quantize_input="row")
    assert [step.kind for step in session.explain({"x": x})] == ["reduction", "product"]
    expected = gs.Gemm(gs.quantize(w, "int8", per="column"), quantize_input="row")(np.maximum(x, 0))
    [result] = session.run(None, {"x": x})
    finite = np.isfinite(expected)
    assert (np.isfinite(result) == finite).all()
    assert_same_bits(result[finite], expected[finite])


@pytest.mark.parametrize(("weights", "how"), [("int4", "row"), ("int8", "block"), ("int8", None)])
def test_other_precisions_keep_float_rows(weights, how):
    g = Builder()
    y = g.Relu(g.MatMul(g.input("x", [3, 64]), g.weight(64, 16)))
    session = open_natively(g.model(g.Sin(y)), weights=weights, quantize_input=how)
    assert session.explain({"x": np.ones((3, 64), np.float32)})[0].kind == "product"
