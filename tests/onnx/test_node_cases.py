"""The cases of single operators that the installed `onnx` package defines."""

import collections
import warnings

import numpy as np
import onnx
import pytest

import gemmsmith as gs
from gemmsmith.onnx import InferenceSession
from tests.onnx.building import by_reference

pytestmark = pytest.mark.exhaustive  # making the cases takes longer than all the other tests here

RANDOM = ("Bernoulli", "Random")


def plain(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def assert_agrees(result, wanted, case):
    if isinstance(wanted, list):
        assert len(result) == len(wanted)
        for pair in zip(result, wanted, strict=True):
            assert_agrees(*pair, case)
        return
    result, wanted = np.asarray(plain(result)), np.asarray(plain(wanted))
    assert result.shape == wanted.shape
    if wanted.dtype.kind in "OU":
        assert result.tolist() == wanted.tolist()
        return
    assert result.dtype == wanted.dtype
    if wanted.dtype.kind in "biu":
        np.testing.assert_array_equal(result, wanted)
    else:  # the expected values of 16-bit types were rounded after every step
        rtol = max(case.rtol, {"float16": 2**-9, "bfloat16": 2**-6}.get(wanted.dtype.name, 0))
        np.testing.assert_allclose(result.astype(complex), wanted.astype(complex), rtol, case.atol)


def outcome(case):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            session = InferenceSession(case.model.SerializeToString())
            for inputs, outputs in case.data_sets:
                feed = {each.name: plain(x) for each, x in zip(case.model.graph.input, inputs, strict=True)}
                assert_agrees(session.run(None, feed), list(outputs), case)
        except gs.UnsupportedError:
            return "refused"
    return "fallback" if any("no native step" in str(each.message) for each in caught) else "native"


def reference_fails(case):
    """As where it lacks a library, or where an operator's own definition is less exact than its case."""
    inputs, outputs = case.data_sets[0]
    try:
        feed = {each.name: plain(x) for each, x in zip(case.model.graph.input, inputs, strict=True)}
        assert_agrees(by_reference(case.model)(feed), list(outputs), case)
    except Exception:
        return True
    return False


def test_none_is_wrong():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = collect_testcases(None)
    counts, wrong = collections.Counter(), []
    for case in cases:
        if any(node.op_type.startswith(RANDOM) for node in case.model.graph.node):
            continue
        try:
            counts[outcome(case)] += 1
        except Exception as error:
            if reference_fails(case):
                counts[f"the reference fails {case.name}"] += 1
            else:
                wrong.append(f"{case.name}: {' '.join(str(error).split())[:300]}")
    print(dict(counts))
    assert not wrong, "\n".join(wrong)
    assert counts["native"] > counts["fallback"] + counts["refused"]
