"""Exports of many architectures run natively at changing sizes, and agree with ONNX Runtime."""

import numpy as np
import onnx
import pytest

from tests.onnx.building import by_onnxruntime, check, kinds, open_natively

families = pytest.importorskip("tests.onnx.families")
FAMILIES = families.FAMILIES

# What the exporter or the quantiser cannot write, or writes wrongly.
NOT_IN_OPSET_11 = {"deberta", "mpnet", "t5", "torch_encoder", "yolo"}
NOT_STATICALLY = {"deberta", "mpnet", "t5", "torch_encoder"}
QUANTIZED = ("dynamic", "QOperator", "QDQ")
CHAOTIC = "swinv2", "QOperator"  # so far from its float model that one level's difference grows large


def file_of(name, how, folder):
    family, path = FAMILIES[name], folder / "model.onnx"
    families.export(family, path, how if how in (11, 20, "dynamo") else 17)
    if how in QUANTIZED:
        return families.quantize(family, path, path, how)
    change = {"optimized": families.optimize, "float16": families.halve}.get(how)
    return change(path, path) if change else path


def attentions_in(path):
    """Or softmaxes, of which the segmenter and the detector have one for another purpose."""
    return sum(node.op_type.endswith(("Softmax", "Attention")) for node in onnx.load(path).graph.node)


def cases():
    for name in FAMILIES:
        yield from ((name, how) for how in (20, "dynamo", "optimized", "float16", "dynamic"))
        yield from [(name, 11)] * (name not in NOT_IN_OPSET_11)
        yield from [(name, "QOperator"), (name, "QDQ")] * (name not in NOT_STATICALLY)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.usual("roberta-20", "mobilenet_v3-11")
@pytest.mark.parametrize(("name", "how"), [case for case in cases() if case != CHAOTIC])
def test_a_family(name, how, tmp_path):
    path, feeds = file_of(name, how, tmp_path), families.feeds_of(FAMILIES[name])
    feeds = feeds[:1] if name == "torch_encoder" and how != "dynamo" else feeds  # its sizes get fixed
    tolerance = 0.1 if how in QUANTIZED else 0.02 if how == "float16" else 2e-5
    session = check(path, *feeds, judge=by_onnxruntime, tolerance=tolerance)
    if how not in QUANTIZED:
        assert kinds(session, feeds[0]).count("attention") == attentions_in(path) - (name in ("unet", "yolo"))


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("ignore")
def test_a_chaotic_file_is_as_near_its_float_model_as_in_onnx_runtime(tmp_path_factory):
    name, how = CHAOTIC
    exact, path = (file_of(name, each, tmp_path_factory.mktemp(name)) for each in (17, how))
    session = open_natively(path)
    for feed in families.feeds_of(FAMILIES[name]):
        wanted, theirs = (by_onnxruntime(each)(feed)[0] for each in (exact, path))
        assert np.linalg.norm(session.run(None, feed)[0] - wanted) < 1.1 * np.linalg.norm(theirs - wanted)
