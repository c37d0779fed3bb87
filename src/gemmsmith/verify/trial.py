"""Running one case and judging it."""

import math
from functools import partial
from typing import Any

import numpy as np

import gemmsmith as gs
from gemmsmith import reference
from gemmsmith.core.arrays import as_array
from gemmsmith.core.geometry import Window
from gemmsmith.core.options import read_options
from gemmsmith.core.problem import Problem, describe
from gemmsmith.core.quantized import as_operand, quantized_result
from gemmsmith.core.rules import Side
from gemmsmith.reference.expected import Array
from gemmsmith.reference.formula import dtype_named, result_type
from gemmsmith.reference.operand import Operand
from gemmsmith.verify import draw
from gemmsmith.verify.case import WINDOWS, Case
from gemmsmith.verify.memory import Memory, Placed

_PARAMETERS = {"clamp": (-1.0, 2.0), "leaky_relu": (0.2,), "elu": (1.5,), "linear": (-0.5, 0.25)}
_OPTIONAL_PARAMETERS = {"silu": (-1.7,), "tanh": (1.7, 0.6), "hardsigmoid": (0.2, 0.4)}
_ELEMENTWISE = ("residual", "gate")
_INTEGER_CLAMP = (-3000, 20000)


class Trial:
    """A case's arrays and options, ready to be passed to the library and to the reference."""

    def __init__(self, case: Case, memory: Memory | None = None) -> None:
        self.case = case
        self._memory = memory or Memory()
        self._values = draw.Values(case)
        self._inputs: dict[str, Placed] = {}
        a_shape, b_shape = draw.operand_shapes(case)
        self.a, host_a = self._operand("a", a_shape)
        if case.symmetric:
            self.b, host_b = self._inputs["a"].transposed, host_a.swapaxes(-1, -2)
        else:
            self.b, host_b = self._operand("b", b_shape)

        self._geometry: dict[str, Any] = {}
        if case.entry == "conv":
            self._geometry = dict(
                zip(("stride", "padding", "dilation"), WINDOWS[case.window][1:], strict=True)
            )
        self._shape = self._result_shape(a_shape, b_shape)
        if case.entry == "conv":
            self._geometry |= {"groups": case.groups, "winograd": case.winograd}
        formula = reference.conv2d if case.entry == "conv" else reference.matmul
        # The call's further operands; the indices are drawn here, since the reference needs them.
        indices = self._values.indices()
        self._extras = {name: self._place(name, values, case.out_layout) for name, values in indices.items()}
        host_a = _picked(host_a, indices["rows"]) if "rows" in indices else host_a
        if case.has_experts:
            self._reference = partial(reference.experts, host_a, host_b, indices["experts"])
        else:
            self._reference = partial(formula, host_a, host_b, **self._geometry)
        left, right = Operand.of(host_a), Operand.of(host_b)
        self._dtype = dtype_named(case.out) if case.out else result_type(left, right)

        self.options: dict[str, Any] = {
            "alpha": case.alpha,
            "beta": case.beta,
            "activation": self._activation(),
            "out_dtype": None if case.rounding else case.out,
            "requantize": self._requantize(left.scale.max(initial=0) * np.abs(right.scale).max(initial=0))
            if case.rounding
            else None,
            "fast_math": case.fast_math,
            "quantize_input": case.quantize_input,
        }
        self._bias = self._place("bias", self._bias_values(), case.out_layout) if case.bias else None
        self._out = None if case.out_layout == "fresh" else self._place_out()
        for name in _ELEMENTWISE:
            if (spread := getattr(case, name)) not in (None, "out"):
                alike = ("float" in self._dtype.name or case.is_complex) and case.seed % 2 == 0
                dtype = self._dtype if alike else np.dtype("float32")
                values = self._values.addend(draw.spread_shape(spread, self._shape), dtype)
                self._extras[name] = self._place(name, values, case.out_layout)

    def run(self) -> Any:
        return self._call(explain=False)

    def explain(self) -> Any:
        return self._call(explain=True)

    def problem(self) -> Problem:
        """The call as selection sees it, which says what it asks of a kernel."""
        case = self.case
        a, b = (Side(side.spec, side.scaling) for side in (as_operand(self.a, "a"), as_operand(self.b, "b")))
        window = None
        if case.entry == "conv":
            *taps, channels, filters = b.spec.shape
            flat = b.spec._replace(shape=(math.prod(taps) * channels, filters), strides=(0, 0))
            b = b._replace(spec=flat)
            window = Window(
                WINDOWS[case.window][0],
                (1, 1),
                (1, 1),
                (0, 0),
                (self._shape[1], self._shape[2]),
                case.groups,
                case.winograd,
            )
        options = read_options(bias=self._bias and self._bias.array, kernel=None, **self.options)
        out = as_array(self._out.array, "out").spec if self._out else None
        extras = {
            name: as_array(placed.array, name).spec for name, placed in self._extras_with(self._out).items()
        }
        layout = None if case.entry == "matmul" else "packed"
        return describe(a, b, out, case.accumulate, options, layout, window, extras=extras)

    def judge(self, result: Any) -> str | None:
        """None if the call that returned `result` did all it should and no more, else what went wrong."""
        for name, placed in self._inputs.items():
            if placed.changed():
                return f"{name} was written to"
        if isinstance(result, gs.Quantized) != bool(self.case.rounding):
            return f"the result is a {type(result).__name__}"
        data = result.data if self.case.rounding else result
        if self._out is None:
            got = (
                np.asarray(data) if isinstance(data, np.ndarray | np.generic) else self._memory.download(data)
            )
            if got.shape != self._shape:
                return f"the result has shape {got.shape}, not {self._shape}"
        elif self._out.changed_outside():
            return "bytes outside out were written to"
        elif data is not self._out.array:
            return "the result is not out"
        else:
            got = self._out.current
        return self.expected().mismatch(got)

    def expected(self) -> reference.Expected:
        extras = self._extras_with(self._out)
        return self._reference(
            **{name: extras[name].original for name in _ELEMENTWISE if name in extras},
            bias=self._bias.original if self._bias else None,
            previous=self._out.original if self._out and self.case.accumulate else None,
            **self.options,
        )

    def _call(self, *, explain: bool) -> Any:
        case, b = self.case, self.b
        options: dict[str, Any] = self.options | {"kernel": case.kernel, "device": case.device}
        options["bias"] = self._bias.array if self._bias else None
        if case.entry in ("layer", "conv"):
            layer = (gs.Conv2d if case.entry == "conv" else gs.Gemm)(b, **self._geometry, **options)
            call = partial(layer.explain if explain else layer, self.a, accumulate=case.accumulate)
        else:
            b = gs.pack(b, fast_math=case.fast_math, device=case.device) if case.entry == "packed" else b
            operator = gs.explain if explain else gs.matmul
            call = partial(operator, self.a, b, accumulate=case.accumulate, **options)

        def call_into(out: Placed | None) -> Any:
            return call(
                out=out and out.array,
                **{name: placed.array for name, placed in self._extras_with(out).items()},
            )

        if case.repeated and not explain:
            call_into(self._out and Placed(self._out.original, case.out_layout, case.edge, self._memory))
        return call_into(self._out)

    def _extras_with(self, out: Placed | None) -> dict[str, Placed]:
        return self._extras | {
            name: out for name in _ELEMENTWISE if out and getattr(self.case, name) == "out"
        }

    def _place(self, name: str, values: Array, layout: str) -> Placed:
        self._inputs[name] = Placed(values, layout, self.case.edge, self._memory)
        return self._inputs[name]

    def _operand(self, side: str, shape: draw.Shape) -> tuple[Any, Any]:
        """The operand for the library, and a dense copy on the host for the reference."""
        case = self.case
        placed = self._place(side, self._values.data(side, shape), getattr(case, f"{side}_layout"))
        kind = getattr(case, f"{side}_scale")
        if kind is None:
            return placed.array, placed.original
        if side == "b" and case.b_format:
            scaling = self._values.in_format(shape)
            return quantized_result(placed.array, scaling), quantized_result(placed.original, scaling)
        scale, zero_point = self._values.scale(side, shape), self._values.zero_point(side, shape)
        block = case.block if kind == "block" else None
        return (
            gs.Quantized(placed.array, scale, zero_point, block=block),
            reference.Parts(placed.original, scale, zero_point, block),
        )

    def _result_shape(self, a: draw.Shape, b: draw.Shape) -> draw.Shape:
        if self.case.entry == "conv":
            one_channel = np.zeros((*a[:-1], 1)), np.zeros((*b[:2], 1, 1))
            return (*reference.conv2d(*one_channel, **self._geometry).value.shape[:-1], b[-1])
        if self.case.routing:
            return (
                (self.case.m, draw.CHOSEN, b[-1]) if self.case.has_experts else (*b[:-2], self.case.m, b[-1])
            )
        return (*np.broadcast_shapes(a[:-2], b[:-2]), *a[-2:-1], *(b[-1:] if len(b) > 1 else ()))

    def _activation(self) -> Any:
        name = self.case.activation
        if name == "clamp" and self.case.result_is_integer:
            return gs.Activation(name, *_INTEGER_CLAMP)
        parameters = _OPTIONAL_PARAMETERS if self.case.parameters else _PARAMETERS
        return gs.Activation(name, *parameters[name]) if name in parameters else name

    def _requantize(self, product_scale: float) -> Any:
        """An output stage under which results fill their type and a few saturate."""
        case, random = self.case, self._values.random
        limits = np.iinfo(self._dtype)
        span = limits.max - limits.min
        zero_point = limits.min + int(span * random.uniform(0.3, 0.7))
        peak = np.abs(np.nan_to_num(self._reference(out_dtype="float32").value)).max(initial=0)
        scale = 4.0 if case.values == "ties" else float(peak or 1) / span * random.uniform(1.5, 3)
        bounds = (limits.min + span // 5, limits.max - span // 7) if case.bounds else None
        common: dict[str, Any] = {"dtype": case.out, "rounding": case.rounding, "bounds": bounds}
        if not case.fixed_point:
            return gs.Requantize(scale, zero_point, **common)
        shape = (case.n,) if case.b_scale == "column" else ()
        multiplier = random.integers(2**30, 2**30 + 1 if case.values == "ties" else 2**31, shape)
        shift = np.clip(round(math.log2(scale / (product_scale or 1))) - random.integers(0, 2, shape), -8, 30)
        if case.rounding == "floor":
            offset = int(np.clip(zero_point * scale / (product_scale or 1), -(2**30), 2**30))
            return gs.Requantize.integer_scale(multiplier, shift + 31, offset, case.out, bounds=bounds)
        if case.rounding == "nearest_away":
            return gs.Requantize.float_scale(
                np.ldexp(multiplier, -31 - shift), zero_point, case.out, bounds=bounds
            )
        return gs.Requantize.fixed_point(multiplier, shift, zero_point, **common)

    def _bias_values(self) -> Array:
        case = self.case
        dtype = self._dtype
        if case.rounding:
            dtype = np.dtype("int32" if case.sums_are_integers and not case.real_bias else "float32")
        elif dtype.itemsize == 2 and "float" in dtype.name and case.seed % 2:
            dtype = np.dtype("float32")
        values = self._values.addend(draw.bias_shape(case, self._shape), dtype)
        return np.full_like(values, np.nan) if case.beta == 0 else values

    def _place_out(self) -> Placed:
        shape = draw.out_shape(self.case, self._shape)
        if self.case.accumulate or "out" in (self.case.residual, self.case.gate):
            values = self._values.addend(shape, self._dtype)
        else:
            values = np.full(shape, np.nan if "float" in self._dtype.name else 77, self._dtype)
        return Placed(values, self.case.out_layout, self.case.edge, self._memory)


def _picked(a: Any, rows: Array) -> Any:
    if isinstance(a, reference.Parts):
        scale, zero_point = (part[rows] if np.ndim(part) == 2 else part for part in (a.scale, a.zero_point))
        return reference.Parts(a.data[rows], scale, zero_point)
    return a[rows]


def check(case: Case, memory: Memory | None = None) -> str | None:
    """Run `case`: None if it is right, else what went wrong. The library's errors pass through."""
    trial = Trial(case, memory)
    return trial.judge(trial.run())
