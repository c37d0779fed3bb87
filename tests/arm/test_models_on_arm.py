import pytest

from tests.arm import checks, models
from tests.onnx.building import assert_close, by_onnxruntime, encoder, feed_for, open_natively
from tests.onnx.test_quantized_files import convolutional, quantized

CPU = models.GRAVITON_3 if models.GRAVITON_3 in models.RUNNABLE else models.THIS_MACHINE


@pytest.mark.exhaustive
@pytest.mark.parametrize("how", ["float32", "dynamic", "QDQ"])
@pytest.mark.parametrize("build", [encoder, convolutional])
@pytest.mark.parametrize("model", [CPU], ids=lambda model: model.name)
def test_a_model(on_arm, build, how, tmp_path):
    path = tmp_path / "model.onnx"
    path.write_bytes(build().SerializeToString())
    if how != "float32":
        quantized(build(), path, how)
    feeds = [feed_for(open_natively(path), batch=batch, length=7 * batch) for batch in (2, 1)]
    for feed, results in zip(feeds, on_arm(checks.run_model, path, feeds), strict=True):
        assert_close(results, by_onnxruntime(path)(feed), 1e-5 if how == "float32" else 0.03)
