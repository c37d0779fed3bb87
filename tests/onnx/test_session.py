from tests.onnx.building import Builder, by_onnxruntime, check, kinds


def test_a_layer_is_one_step():
    g = Builder()
    model = g.model(g.Relu(g.MatMul(g.input("x", ["rows", 8]), g.weight(8, 4))))
    assert kinds(check(model, rows=[1, 7]), rows=7) == ["product"]
    check(model, judge=by_onnxruntime, rows=[3])
