import numpy as np
import onnx
import pytest

from gemmsmith.onnx import InferenceSession
from gemmsmith.onnx.skimming import skim
from tests.onnx.building import Builder, assert_close, check, encoder, feed_for
from tests.support import linux_only, run_python

STATUS = """
    from gemmsmith.onnx import InferenceSession
    def mebibytes(field):
        return int(open("/proc/self/status").read().split(field + ":")[1].split()[0]) / 1024
"""


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int4"])
def test_large_tensors_are_read_from_their_place_in_the_file(dtype, tmp_path, rng):
    g, values = Builder(21), rng.integers(-8, 8, (600, 301)).astype(dtype)
    onnx.save(
        g.model(g.constant(values[:1]), g.constant(values), g.constant(values.T)), path := tmp_path / "m"
    )
    assert len(skim(path)) < 2000
    assert_close(InferenceSession(path).run(None, {}), [values[:1], values, values.T], 0)
    path.write_bytes(path.read_bytes()[:-20_000])
    with pytest.raises(ValueError, match="damaged"):
        InferenceSession(path)


def test_a_table_that_is_also_multiplied_keeps_its_values():
    g = Builder()
    table = g.weight(50, 32)
    rows = g.Gather(table, g.input("ids", ["n"], np.int64))
    model = g.model(rows, g.MatMul(rows, g.Transpose(table)))
    session = check(model, tolerance=0.02, options={"weights": "int8"}, n=[5])
    for count in (7, 0, 1):  # no tokens is another reading
        feed = feed_for(session, n=count)
        assert_close(session.run([rows], feed), InferenceSession(model).run([rows], feed), 0)


@linux_only
@pytest.mark.exhaustive
def test_weights_are_never_all_held_twice(tmp_path):
    for layers in (1, 32):
        onnx.save(encoder(layers, width=512), tmp_path / str(layers))
    growth = run_python(f"""{STATUS}
    InferenceSession({str(tmp_path / "1")!r})
    before = mebibytes("VmRSS")
    session = InferenceSession({str(tmp_path / "32")!r})
    print(mebibytes("VmHWM") - before)
    """)
    assert float(growth) < 1.25 * 128


@linux_only
@pytest.mark.exhaustive
def test_memory_is_flat_over_a_thousand_shapes(tmp_path):
    onnx.save(encoder(2), path := tmp_path / "model.onnx")
    growth = run_python(f"""{STATUS}
    session, ones = InferenceSession({str(path)!r}), np.ones((8, 128), np.int64)
    session.warm_up(dict(ids=ones, mask=ones))
    before = mebibytes("RssAnon")
    for batch, length in np.ndindex(8, 128):
        session.run(None, dict.fromkeys(("ids", "mask"), ones[: batch + 1, : length + 1].copy()))
    print(mebibytes("RssAnon") - before)
    """)
    assert float(growth) < 2


def test_a_large_tensor_may_say_that_it_lies_in_the_file(tmp_path):
    """As any does that was once external, and was loaded and saved again."""
    g = Builder()
    model = g.model(g.Add(g.input("x", [1 << 15]), g.constant(np.arange(1 << 15, dtype=np.float32))))
    model.graph.initializer[0].data_location = onnx.TensorProto.DEFAULT
    model.graph.initializer[0].external_data.add(key="location", value="gone.bin")
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    [result] = InferenceSession(tmp_path / "model.onnx").run(None, {"x": np.ones(1 << 15, np.float32)})
    np.testing.assert_array_equal(result, 1 + np.arange(1 << 15))
