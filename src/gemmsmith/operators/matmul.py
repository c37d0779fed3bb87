"""One-off products."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from typing import Any, TypeVar, cast

from numpy import ndarray

from ..core.activation import Activation
from ..core.fast_math import FastMath, looser
from ..core.options import Options, read_options
from ..core.quantized import Operand, Quantized, as_operand
from ..core.requantize import Requantize
from ..core.rules import Side
from ..core.selection import Explanation
from ..core.threads import this_thread
from .call import Call, read_input, read_out, with_extras
from .choice import explanation_of
from .devices import canonical_name
from .keys import passing_scales
from .packed import Packed
from .product import Site

_SITE = Site(constant=False)
_NUMBERS = (float, int)
_Matmul = TypeVar("_Matmul", bound=Callable[..., Any])


def _with_bare_calls_first(full: _Matmul) -> _Matmul:
    """Try calls with no options first: merely filling in the defaults takes longer than a small product."""

    @functools.wraps(full)
    def matmul(a: Any, b: Any, out: Any = None, **options: Any) -> Any:
        # These make their own keys; see `key_of`.
        if options or not (type(a) is type(b) is ndarray):
            return full(a, b, out, **options)
        if out is None:
            for shortcut in _SITE.shortcuts.get((_SITE.classify(a, b), this_thread.requested), ()):
                if (result := shortcut(a, b)) is not None:
                    return result
        elif type(out) is ndarray:
            for shortcut in _SITE.shortcuts.get(
                (_SITE.classify(a, b, out), this_thread.requested, "out"), ()
            ):
                if shortcut(a, b, out) is not None:
                    return out
        else:
            return full(a, b, out)
        call = _read_call(a, b, out, False, Options(), None, {})
        return _SITE.run(call, out, {"a": a, "b": b, "out": out}, None if out is None else "out")

    return cast(_Matmul, matmul)


@_with_bare_calls_first
def matmul(
    a: Any,
    b: Any,
    out: Any = None,
    *,
    accumulate: bool = False,
    residual: Any = None,
    gate: Any = None,
    bias: Any = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    activation: str | Activation | None = None,
    out_dtype: Any = None,
    requantize: Requantize | None = None,
    fast_math: FastMath = False,
    quantize_input: str | None = None,
    kernel: str | None = None,
    device: Any = None,
) -> Any:
    """`activation(alpha · a @ b + beta · bias + residual + (out if accumulate else 0)) · gate`.

    Shapes are `np.matmul`'s. A plain `b` is read anew at every call; for constant weights `Gemm` is faster.
    """
    extras = {"residual": residual, "gate": gate}
    given = {"a": a, "b": b, "bias": bias, "out": out, **extras}
    settings: Hashable = (
        accumulate,
        alpha,
        beta,
        activation,
        out_dtype,
        requantize,
        fast_math,
        quantize_input,
        kernel,
        device,
    )
    if type(a) is Quantized and requantize is None:
        given, settings = passing_scales(given, settings)
    if type(alpha) not in _NUMBERS or type(beta) not in _NUMBERS:
        given = {}  # an array may be hashable, and yet change
    elif (result := _SITE.repeat(given, settings)) is not None:
        return result
    options = read_options(
        bias, alpha, beta, activation, out_dtype, requantize, fast_math, quantize_input, kernel
    )
    return _SITE.run(_read_call(a, b, out, accumulate, options, device, extras), out, given, settings)


def explain(
    a: Any,
    b: Any,
    out: Any = None,
    *,
    accumulate: bool = False,
    residual: Any = None,
    gate: Any = None,
    bias: Any = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    activation: str | Activation | None = None,
    out_dtype: Any = None,
    requantize: Requantize | None = None,
    fast_math: FastMath = False,
    quantize_input: str | None = None,
    kernel: str | None = None,
    device: Any = None,
) -> Explanation:
    """Which kernel the same call of `matmul` would run, and why not the others. It runs nothing."""
    options = read_options(
        bias, alpha, beta, activation, out_dtype, requantize, fast_math, quantize_input, kernel
    )
    extras = {"residual": residual, "gate": gate}
    return explanation_of(_read_call(a, b, out, accumulate, options, device, extras))


def _read_call(
    a: Any, b: Any, out: Any, accumulate: bool, options: Options, device: Any, extras: dict[str, Any]
) -> Call:
    device = None if device is None else canonical_name(device)
    right: Operand | Packed
    if isinstance(b, Packed):
        left, right = read_input(a, "a", b._side), b
        options = options._replace(fast_math=looser(options.fast_math, b._fast_math))
        on_gpu = b.device != "cpu"
    else:
        right = as_operand(b, "b")
        # Against a plain array, a list is promoted as NumPy would.
        left = read_input(a, "a", Side(right.spec, right.scaling)) if right.scaling else as_operand(a, "a")
        on_gpu = not left.array.on_host or device not in (None, "cpu")
    if on_gpu and options.bias:
        options = options._replace(bias=options.bias._replace(convert=True))
    return with_extras(Call(left, right, read_out(out), bool(accumulate), options, device), extras)
