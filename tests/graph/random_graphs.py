"""Seeded random graphs, grown node by node. `onnx.reference` works out every value on the way."""

import numpy as np
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator

from tests.onnx.building import Builder, random_array

CALLS = 3
MOST_ELEMENTS = 30_000
UNARY = ["Relu", "Sigmoid", "Tanh", "Erf", "Neg", "Abs", "Gelu", "HardSwish", "LeakyRelu", "Softplus", "Elu"]


class Unsuitable(Exception):
    """This move makes no sense for the values at hand."""


class Growing(Builder):
    """`values` has each name's array in every call. The open sizes differ from call to call."""

    def __init__(self, seed):
        super().__init__(20, seed)
        self.values, self.pool = {}, []
        sizes = {name: self.rng.choice([1, 2, 3, 4, 6, 9, 17], CALLS) for name in ("n", "h", "w")}
        width = self.pick([4, 6, 8, 12, 24])
        shape = self.pick([["n", width], ["n", "h", width], ["n", width, "h", "w"], ["n", width, 4, 6]])
        for name in ("x", "y"):
            shapes = ([sizes[s][call] if s in sizes else s for s in shape] for call in range(CALLS))
            self.values[self.input(name, shape)] = [random_array(self.rng, each) for each in shapes]
            self.pool.append(name)

    def pick(self, choices):
        if not len(choices):
            raise Unsuitable
        return choices[self.rng.integers(len(choices))]

    def constant(self, values, name=None):
        name = super().constant(values, name)
        self.values[name] = [numpy_helper.to_array(self.initializers[-1])] * CALLS
        return name

    def node(self, *arguments, **keywords):
        result = super().node(*arguments, **keywords)
        proto = self.nodes[-1]
        evaluator = ReferenceEvaluator(proto, opsets={"": self.opset})
        feeds = ({name: self.values[name][call] for name in proto.input if name} for call in range(CALLS))
        try:
            with np.errstate(all="raise", under="ignore"):
                calls = [evaluator.run(None, feed) for feed in feeds]
        except (ValueError, IndexError, ArithmeticError, RuntimeError, TypeError) as error:
            raise Unsuitable from error
        for name, arrays in zip(proto.output, zip(*calls, strict=True), strict=True):
            self.values[name] = [np.asarray(array) for array in arrays]
            if not all(0 < np.size(array) <= MOST_ELEMENTS for array in arrays):
                raise Unsuitable
        return result

    def shape(self, x):
        """With None for a size that changes."""
        axes = zip(*(array.shape for array in self.values[x]), strict=True)
        return [sizes[0] if len(set(sizes)) == 1 else None for sizes in axes]

    def axis(self, x):
        return self.pick(range(len(self.shape(x))))

    def fixed(self, x, axis):
        shape = self.shape(x)
        if not -len(shape) <= axis < len(shape) or shape[axis] is None:
            raise Unsuitable
        return shape[axis]

    def like(self, x):
        """Another value of the same shape, or else `x` itself."""
        shapes = [array.shape for array in self.values[x]]
        return self.pick([y for y in self.pool if [array.shape for array in self.values[y]] == shapes])

    def operand(self, x):
        """Something that broadcasts to `x`."""
        kind = self.rng.integers(4)
        if kind == 0:
            return self.like(x)
        if kind == 1:
            return self.ReduceMean(self.like(x), [self.axis(x)])
        shape = [size if size and self.rng.integers(2) else 1 for size in self.shape(x)]
        return self.weight(*shape[self.rng.integers(len(shape) + 1) :])

    def reshaped(self, x, first, stop, middle):
        """With `middle` in place of some axes, and the others' sizes read from the shape."""
        parts = [self.Shape(x, end=first)] if first else []
        parts += [middle, *([self.Shape(x, start=stop)] if stop < len(self.shape(x)) else [])]
        return self.Reshape(x, self.Concat(*parts, axis=0))


def unary(g, x):
    return g.node(g.pick(UNARY), x)


def binary(g, x):
    return g.node(g.pick(["Add", "Add", "Sub", "Mul", "Max"]), *g.rng.permutation([x, g.operand(x)]).tolist())


def choose(g, x):
    return g.Where(g.Less(x, 0.0), g.Mul(x, g.operand(x)), x)


def transposition(g, x):
    return g.Transpose(x, perm=g.rng.permutation(len(g.shape(x)) or 1).tolist())


def join_axes(g, x):
    first = g.axis(x)
    return g.reshaped(x, first, first + g.pick([2, 2, 3]), [-1])


def split_axis(g, x):
    axis = g.axis(x)
    factor = g.pick([n for n in (1, 2, 3, 4) if g.fixed(x, axis) % n == 0 and len(g.shape(x)) < 6])
    return g.reshaped(x, axis, axis + 1, g.pick([[factor, -1], [-1, factor]]))


def shuffle(g, x):
    return join_axes(g, transposition(g, split_axis(g, x)))


def restore(g, x):
    return g.Reshape(x, g.Shape(g.pick(g.pool)))


def take_slice(g, x):
    start, stop, step = g.pick([(0, 2, 1), (1, 99, 1), (0, -1, 1), (0, 99, 2), (-1, -99, -1), (-2, 99, 1)])
    return g.Slice(x, [start], [stop], [g.axis(x)], [step])


def split(g, x):
    axis = g.axis(x)
    half = g.fixed(x, axis) // 2
    first, second = g.Split(x, [half, g.fixed(x, axis) - half], axis=axis, outputs=2)
    return g.Concat(
        *g.pick([(first, second, x), (g.Neg(second), first), (first, unary(g, second))]), axis=axis
    )


def concatenation(g, x):
    return g.Concat(*(g.like(x) for _ in range(g.pick([1, 2]))), x, axis=g.axis(x))


def padding(g, x):
    mode = g.pick(["constant", "constant", "edge", "wrap"])
    return g.Pad(x, g.rng.integers(0, 3, 2), g.pick([None, 0.5]), [g.axis(x)], mode=mode)


def gather(g, x):
    return g.Gather(x, np.array(g.pick([0, -1, [0, -1, 0], [[0], [-1]]])), axis=g.axis(x))


def expansion(g, x):
    rank = len(g.shape(x))
    repeats = np.ones(rank + 1, np.int64)
    repeats[axis := g.pick(range(rank + 1))] = 2
    return g.pick([g.Expand, g.Tile])(g.Unsqueeze(x, [axis]), repeats)


def reduction(g, x):
    axes = sorted({g.axis(x) for _ in range(g.pick([1, 2, 3]))})
    return g.node(g.pick(["ReduceMean", "ReduceMax", "ReduceL2"]), x, axes, keepdims=g.pick([0, 1, 1]))


def normalization(g, x):
    kind, axis = g.rng.integers(4), g.axis(x)
    if kind == 0:
        return g.LayerNormalization(x, g.weight(g.fixed(x, -1)), epsilon=0.1)
    if kind == 1 and len(g.shape(x)) > 2 and g.fixed(x, 1) % 2 == 0:
        groups = g.InstanceNormalization(g.Reshape(x, [0, 2, -1]), g.weight(2), g.weight(2), epsilon=0.1)
        return g.Reshape(groups, g.Shape(x))
    return g.Softmax(x, axis=axis) if kind == 2 else g.CumSum(x, axis)


def layer(g, x):
    depth = g.fixed(x, -1)
    columns = g.pick([depth, depth, 4, 10])
    y = g.MatMul(x, g.weight(depth, columns, scale=depth**-0.5))
    return g.Add(y, g.weight(columns)) if g.rng.integers(2) else y


def attention(g, x):
    if len(g.shape(x)) < 2:
        raise Unsuitable
    *batch, rows, columns = range(len(g.shape(x)))
    scores = g.Mul(g.MatMul(x, g.Transpose(g.like(x), perm=[*batch, columns, rows])), 0.1)
    g.pool.append(scores)
    scores = g.Add(scores, g.operand(scores)) if g.rng.integers(2) else scores
    return g.MatMul(g.Softmax(scores), g.like(x))


def window(g, x):
    if len(g.shape(x)) != 4:
        raise Unsuitable
    channels, taps = g.fixed(x, 1), g.pick([1, 3])
    geometry = {"kernel_shape": [taps] * 2, "pads": [taps // 2] * 4, "strides": [g.pick([1, 1, 2])] * 2}
    kind = g.rng.integers(6)
    if kind == 0:
        return g.AveragePool(x, **geometry)
    if kind == 1:
        return g.Resize(x, None, [1.0, 1.0, 2.0, 2.0], mode="nearest")
    if kind == 2:
        return g.ConvTranspose(x, g.weight(channels, 2, taps, taps, scale=0.2), g.weight(2), **geometry)
    groups = g.pick([1, channels])
    filters = g.weight(channels, channels // groups, taps, taps, scale=0.2)
    return g.Conv(x, filters, g.weight(channels), group=groups, **geometry)


VIEWS = [transposition, join_axes, split_axis, shuffle, restore, take_slice, split, concatenation, expansion]
MOVES = [*VIEWS, padding, gather, unary, binary, binary, binary, choose, reduction, normalization]
MOVES += [layer, layer, attention, window, window, window]


def random_graph(seed, moves=8):
    """A model, and for each call its feed and its outputs."""
    g = Growing(seed)
    for _ in range(20 * moves):
        counts = len(g.nodes), len(g.pool)
        try:
            g.pool.append(g.pick(MOVES)(g, g.pool[-1] if g.rng.integers(4) else g.pick(g.pool)))
        except Unsuitable:
            del g.nodes[counts[0] :], g.pool[counts[1] :]
        if len(g.pool) >= 2 + moves:
            break
    read = {name for node in g.nodes for name in node.input}
    outputs = [name for name in g.pool[2:] if name not in read or not g.rng.integers(10)]
    calls = [
        ({name: g.values[name][call] for name in "xy"}, [g.values[name][call] for name in outputs])
        for call in range(CALLS)
    ]
    return g.model(*outputs), calls
