"""Building small ONNX models, and holding a session to `onnx.reference` or to ONNX Runtime.

g = Builder()
x = g.input("x", ["rows", 8])
session = check(g.model(g.Relu(g.MatMul(x, g.weight(8, 4)))), rows=[1, 7])
assert kinds(session, rows=7) == ["product"]
"""

import warnings

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from gemmsmith.onnx import InferenceSession

MICROSOFT = "com.microsoft"
IR_VERSION = 10  # which every supported ONNX Runtime reads


def element_type(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def random_array(rng, shape, dtype=np.float32):
    """Floats are normal, bytes cover their range, and wider integers are 0 or 1."""
    dtype = np.dtype(dtype)
    if dtype.kind not in "biu":
        return np.asarray(rng.standard_normal(shape), dtype)
    if dtype.itemsize == 1 and dtype.kind != "b":
        return np.asarray(rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max + 1, shape), dtype)
    return np.asarray(rng.integers(0, 2, shape), dtype)


class Builder:
    """`g.Add(x, 1.0)` adds a node, and gives its output's name, which is the node's name too.

    An operand is a name, None (left out) or a constant; plain floats are float32 and plain integers int64.
    Keywords are attributes, except for `outputs` (a count), `domain` and `name`.
    """

    def __init__(self, opset=18, seed=0):
        self.opset, self.rng = opset, np.random.default_rng(seed)
        self.nodes, self.inputs, self.initializers = [], [], []

    def input(self, name, shape, dtype=np.float32):
        self.inputs.append(helper.make_tensor_value_info(name, element_type(dtype), shape))
        return name

    def constant(self, values, name=None):
        array = np.asarray(values)
        if not isinstance(values, np.ndarray | np.generic) and array.dtype == np.float64:
            array = array.astype(np.float32)
        self.initializers.append(numpy_helper.from_array(array, name or f"w{len(self.initializers)}"))
        return self.initializers[-1].name

    def weight(self, *shape, dtype=np.float32, scale=None, name=None):
        values = random_array(self.rng, shape, dtype)
        return self.constant(values if scale is None else np.asarray(values * scale, dtype), name)

    def node(self, op_type, *operands, outputs=1, domain="", name=None, **attributes):
        name = name or f"{op_type}_{len(self.nodes)}"
        inputs = ["" if x is None else x if isinstance(x, str) else self.constant(x) for x in operands]
        results = [name, *(f"{name}:{index}" for index in range(1, outputs))]
        self.nodes.append(helper.make_node(op_type, inputs, results, name, domain=domain, **attributes))
        return name if outputs == 1 else results

    def __getattr__(self, op_type):
        if not op_type[0].isupper():
            raise AttributeError(op_type)
        return lambda *operands, **keywords: self.node(op_type, *operands, **keywords)

    def model(self, *outputs):
        results = [onnx.ValueInfoProto(name=name) for name in outputs]
        graph = helper.make_graph(self.nodes, "test", self.inputs, results, self.initializers)
        domains = {"": self.opset} | {node.domain: 1 for node in self.nodes if node.domain}
        opsets = [helper.make_opsetid(*pair) for pair in domains.items()]
        return helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION)


def open_natively(model, *arguments, **options):
    """A session for a model or a path. It is an error if any node is left to `onnx.reference`."""
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        return InferenceSession(source, *arguments, **options)


def feed_for(session, seed=0, **sizes):
    """Random inputs, given the size of each named axis."""
    rng = np.random.default_rng(seed)
    return {
        each.name: random_array(rng, [sizes.get(size, size) for size in each.shape], each.dtype)
        for each in session.get_inputs()
    }


def by_reference(model):
    """A function from a feed to the outputs."""
    evaluator = ReferenceEvaluator(model)

    def run(feed):
        with np.errstate(all="ignore"):
            return evaluator.run(None, feed)

    return run


def by_onnxruntime(model):
    """Likewise, node by node: its optimiser changes the arithmetic of quantised models."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.add_session_config_entry("session.x64quantprecision", "1")  # or AVX2's 8-bit sums saturate
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    session = onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])
    return lambda feed: session.run(None, feed)


def assert_close(results, expected, tolerance=1e-5, levels=0):
    """Floats within `tolerance` of each output's largest finite value; integers within `levels`."""
    __tracebackhide__ = True
    for result, wanted in zip(results, map(np.asarray, expected), strict=True):
        assert (result.dtype, result.shape) == (wanted.dtype, wanted.shape)
        if wanted.dtype.kind in "biu" and not levels:
            np.testing.assert_array_equal(result, wanted)
            continue
        exact = wanted.astype(np.float64)
        largest = np.abs(exact[np.isfinite(exact)]).max(initial=0)
        allowed = levels if wanted.dtype.kind in "biu" else tolerance * largest
        np.testing.assert_allclose(result.astype(np.float64), exact, rtol=0, atol=allowed)


def check(model, *feeds, judge=by_reference, tolerance=1e-5, levels=0, options=None, **sizes):
    """Run a model natively on `feeds`, or else on random inputs of each size listed. Gives the session."""
    __tracebackhide__ = True
    session, expected = open_natively(model, **options or {}), judge(model)
    cases = [dict(zip(sizes, each, strict=True)) for each in zip(*sizes.values(), strict=True)] or [{}]
    for feed in feeds or [feed_for(session, seed, **case) for seed, case in enumerate(cases)]:
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            results = session.run(None, feed)
        assert_close(results, expected(feed), tolerance, levels)
    return session


def kinds(session, feed=None, **sizes):
    """The kind of each step."""
    return [step.kind for step in session.explain(feed or feed_for(session, **sizes))]


def encoder(layers=1, width=32, vocabulary=50):
    """A text encoder, as torch's older exporter writes one. Its inputs are `ids` and `mask`."""
    g = Builder(17)
    ids, mask = (g.input(name, ["batch", "length"], np.int64) for name in ("ids", "mask"))
    x = g.Gather(g.weight(vocabulary, width, name="words"), ids, name="embed")
    hidden = g.Mul(g.Sub(1.0, g.Cast(g.Unsqueeze(mask, [1, 2]), to=1)), np.finfo(np.float32).min)

    def linear(x, name):
        w = g.weight(width, width, scale=width**-0.5, name=f"{name}.weight")
        return g.Add(g.MatMul(x, w, name=name), g.weight(width))

    def heads(x, order):
        return g.Transpose(g.Reshape(x, [0, 0, 2, width // 2]), perm=order)

    for layer in range(layers):
        q, k, v = (linear(x, f"{layer}.{name}") for name in "qkv")
        scores = g.Add(g.Div(g.MatMul(heads(q, [0, 2, 1, 3]), heads(k, [0, 2, 3, 1])), 4.0), hidden)
        mixed = g.Transpose(g.MatMul(g.Softmax(scores), heads(v, [0, 2, 1, 3])), perm=[0, 2, 1, 3])
        x = g.Add(linear(g.Reshape(mixed, g.Shape(x)), f"{layer}.out"), x)
        x = g.LayerNormalization(x, g.weight(width), g.weight(width))
    return g.model(g.Identity(x, name="tokens"), g.ReduceMean(x, axes=[1], keepdims=0, name="pooled"))
