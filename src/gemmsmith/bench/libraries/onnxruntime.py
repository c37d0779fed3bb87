"""ONNX Runtime, with the weights as initialisers, so that it packs them once."""

from functools import cache, partial
from typing import Any

import numpy as np
import onnxruntime
from onnx import NodeProto, helper, numpy_helper

from gemmsmith.bench.libraries import Call, Runner
from gemmsmith.bench.operands import BLOCK, UINT8_ZERO_POINT, Array, Weights

_OPSETS = (helper.make_opsetid("", 20), helper.make_opsetid("com.microsoft", 1))
_IR_VERSION = 10
_ERRORS_ONLY = 3
_QLINEAR_INPUTS = ("one", "middle", "b", "one", "b_zero_point", "result_scale", "middle")


@cache
def _start_pool(threads: int) -> None:
    """One pool for all sessions: each rotated copy of the weights would otherwise spin threads of its own."""
    onnxruntime.set_default_logger_severity(_ERRORS_ONLY)
    onnxruntime.set_global_thread_pool_sizes(threads, 1)


class _Chain:
    """A graph in which each node takes the result of the one before."""

    def __init__(self, constants: dict[str, Any]) -> None:
        self._constants = constants
        self._nodes: list[NodeProto] = []
        self._last = "a"

    def then(self, operator: str, *constants: str, **attributes: Any) -> None:
        output = f"step{len(self._nodes)}"
        self._nodes.append(helper.make_node(operator, [self._last, *constants], [output], **attributes))
        self._last = output

    def serialize(self, dtype: str, shape: list[int | str]) -> bytes:
        element = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        model = helper.make_model(
            helper.make_graph(
                self._nodes,
                "product",
                [helper.make_tensor_value_info("a", element, shape)],
                [helper.make_empty_tensor_value_info(self._last)],
            ),
            opset_imports=_OPSETS,
            ir_version=_IR_VERSION,
        )
        for name in {name for node in self._nodes for name in node.input[1:] if name}:
            model.graph.initializer.append(numpy_helper.from_array(np.asarray(self._constants[name]), name))
        return bytes(model.SerializeToString())


def _model(weights: Weights) -> bytes:
    recipe, window = weights.recipe, weights.window
    chain = _Chain(
        {
            "b": weights.filters.transpose(3, 2, 0, 1) if window else weights.data,
            "b_zero_point": np.array(weights.zero_point, weights.data.dtype),
            "scales": None if weights.scales is None else weights.scales.ravel(),
            "bias": weights.bias,
            "one": np.float32(1),
            "middle": np.uint8(UINT8_ZERO_POINT),
            "result_scale": np.float32(weights.result_scale),
        }
    )
    if window:
        geometry = {"strides": [window.stride] * 2, "pads": [window.padding] * 4, "group": window.groups}
        if not recipe.requantize:
            chain.then("Conv", "b", "bias", **geometry)
            return chain.serialize(recipe.a, [1, window.channels, window.image, window.image])
        # Its quantised convolution works on NHWC, and these transposes cancel the ones that it would insert.
        chain.then("Transpose", perm=[0, 3, 1, 2])
        chain.then("QLinearConv", *_QLINEAR_INPUTS, **geometry)
        chain.then("Transpose", perm=[0, 2, 3, 1])
        return chain.serialize(recipe.a, [1, window.image, window.image, window.channels])
    if recipe.b == "int4":
        sizes = {"K": weights.k, "N": weights.n, "bits": 4, "block_size": BLOCK}
        accuracy = 4 if recipe.quantize_input else 0
        chain.then("MatMulNBits", "b", "scales", domain="com.microsoft", accuracy_level=accuracy, **sizes)
    elif recipe.requantize:
        chain.then("QLinearMatMul", *_QLINEAR_INPUTS)
    elif recipe.a == "uint8":
        chain.then("MatMulInteger", "b", "", "b_zero_point")
    else:
        chain.then("MatMul", "b")
    if recipe.bias:
        chain.then("Add", "bias")
    if recipe.gelu:
        chain.then("Gelu")
    return chain.serialize(recipe.a, ["rows", weights.k])


class LibraryRunner(Runner):
    def __init__(self, weights: Weights, threads: int) -> None:
        super().__init__(weights, threads)
        _start_pool(threads)
        self._model = _model(weights)
        self._channels_first = weights.window is not None and not self.recipe.requantize

    def pack(self) -> Any:
        options = onnxruntime.SessionOptions()
        options.use_per_session_threads = False
        return onnxruntime.InferenceSession(self._model, options, providers=["CPUExecutionProvider"])

    def bind(self, packed: Any, a: Array) -> Call:
        if self._channels_first:
            a = np.ascontiguousarray(a.transpose(0, 3, 1, 2))
        return partial(packed.run, [packed.get_outputs()[0].name], {"a": a})

    def to_numpy(self, result: list[Array]) -> Array:
        return result[0].transpose(0, 2, 3, 1) if self._channels_first else result[0]
