"""Layers: weights packed once, with their options."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Mapping
from typing import Any, Self

import numpy as np
from numpy import ndarray
from numpy.typing import NDArray

from ..core.activation import Activation
from ..core.arrays import as_array, compact, host_array, native_copy
from ..core.backend import Backend, State, table_of
from ..core.dtypes import ONE_OFF_ONLY, as_dtype
from ..core.fast_math import FastMath, looser
from ..core.options import Bias, Options, read_options
from ..core.problem import check_requantize
from ..core.quantized import Quantized
from ..core.requantize import Requantize, requantize_from
from ..core.scope import class_tops
from ..core.selection import Explanation, find_kernel
from ..core.threads import this_thread
from .call import Call, read_input, read_out, with_extras
from .choice import explanation_of
from .keys import passing_scales
from .packed import Packed, pack_for
from .product import Site
from .warm_up import parts_for, smaller_indices, smaller_inputs


class _Layer:
    def _hold(self, weights: Packed, options: Options) -> None:
        if options.kernel is not None:
            find_kernel(table_of(weights._backend), options.kernel)
        if options.quantize_input and weights._side.spec.dtype.bits > 8:
            raise TypeError(f"quantize_input needs a quantised b, not {weights.dtype}; see gs.quantize")
        if options.requantize is not None:
            check_requantize(options.requantize, weights.shape[-1] if len(weights.shape) > 1 else 1)
        if options.bias is not None:
            values = options.bias.array.numpy()
            if options.bias.array.spec.dtype in ONE_OFF_ONLY:
                raise TypeError(f"bias has type {values.dtype}; a layer takes floats or integers")
            if values.ndim and len(weights.shape) > 1 and values.shape[-1] not in (1, weights.shape[-1]):
                raise ValueError(
                    f"bias has shape {values.shape}; its last axis must be N = {weights.shape[-1]}, or 1"
                )
            snapshot = np.broadcast_to(native_copy(compact(values)), values.shape)
            options = options._replace(bias=Bias.of(host_array(snapshot))._replace(convert=True))
        self._weights = weights
        self._options = options._replace(fast_math=looser(options.fast_math, weights._fast_math))
        self._site = Site(constant=True)

    @property
    def weights(self) -> Packed:
        return self._weights

    def _read_call(self, a: Any, out: Any, accumulate: bool, backend: Backend | None = None) -> Call:
        raise NotImplementedError

    def __call__(
        self,
        a: Any,
        *,
        out: Any = None,
        accumulate: bool = False,
        residual: Any = None,
        gate: Any = None,
        rows: Any = None,
        experts: Any = None,
    ) -> Any:
        site = self._site
        settings: Hashable = (accumulate,)
        if type(a) is ndarray and out is rows is experts is None and accumulate is False:
            # The commonest calls make their own key; see `key_of`.
            if residual is gate is None:
                for shortcut in site.shortcuts.get((site.classify(a), this_thread.requested), ()):
                    if (result := shortcut(a)) is not None:
                        return result
                settings = None
            elif (residual is None or gate is None) and type(
                other := gate if residual is None else residual
            ) is ndarray:
                settings = "gate" if residual is None else "residual"
                for shortcut in site.shortcuts.get(
                    (site.classify(a, other), this_thread.requested, settings), ()
                ):
                    if (result := shortcut(a, other)) is not None:
                        return result
        given = {"a": a, "out": out, "residual": residual, "gate": gate, "rows": rows, "experts": experts}
        passed = given
        if type(a) is Quantized and self._options.requantize is None:
            passed, settings = passing_scales(given, settings)
        if type(settings) is tuple and (result := site.repeat(passed, settings)) is not None:
            return result
        return site.run(self._read_given(given, accumulate), out, passed, settings)

    def _read_given(self, given: Mapping[str, Any], accumulate: bool) -> Call:
        return with_extras(self._read_call(given["a"], given["out"], accumulate), given)

    def warm_up(
        self,
        a: Any,
        *,
        out: Any = None,
        accumulate: bool = False,
        residual: Any = None,
        gate: Any = None,
        rows: Any = None,
        experts: Any = None,
    ) -> None:
        """Make this call, and one like it in each smaller size class, so that no later one waits."""
        call = functools.partial(_Layer.__call__, self)
        by_result, indices = (
            {"out": out, "residual": residual, "gate": gate},
            {"rows": rows, "experts": experts},
        )
        if out is not None and (whole := tuple(call(a, **indices).shape)) != as_array(out, "out").spec.shape:
            raise ValueError(f"out has shape {np.shape(out)}; to warm up, it must be the result's {whole}")
        call(a, accumulate=accumulate, **by_result, **indices)
        array = self._read_call(a, None, False).a.array
        shape = array.spec.shape
        sizes = self._input_sizes(shape) if rows is experts is None else [class_tops(shape[0])]
        counts = [] if rows is None else class_tops(len(rows))
        if rows is not None and experts is None:
            counts = self._input_sizes((len(rows), shape[-1]))[0]
        for smaller in smaller_inputs(array.handle if isinstance(a, list | tuple) else a, sizes):
            for chosen in smaller_indices(rows, counts, experts, smaller.shape[0] if sizes else 0):
                result = tuple(call(smaller, **chosen).shape)
                if parts := parts_for(by_result, result):
                    call(smaller, accumulate=accumulate, **parts, **chosen)

    def _input_sizes(self, shape: tuple[int, ...]) -> list[list[int]]:
        """For each axis but the last, a size from every class up to that of `shape`."""
        # Batched weights, and a bias with rows, fix the axes along which they vary.
        bias = self._options.bias.array.spec.shape if self._options.bias else ()
        fixed = (*self._weights.shape[:-2], 1), bias[:-1] if len(self._weights.shape) > 1 else bias
        return [
            [size] if any(axis >= -len(s) and s[axis] > 1 for s in fixed) else self._sizes_up_to(size, axis)
            for axis, size in enumerate(shape[:-1], 1 - len(shape))
        ]

    def _sizes_up_to(self, size: int, axis: int) -> list[int]:
        """One for each plan. `axis` counts back from the input's last, which is 0."""
        return class_tops(size)

    def explain(
        self,
        a: Any,
        *,
        out: Any = None,
        accumulate: bool = False,
        residual: Any = None,
        gate: Any = None,
        rows: Any = None,
        experts: Any = None,
    ) -> Explanation:
        """Which kernel this call would run, and why not the others. It runs nothing."""
        given = {"a": a, "out": out, "residual": residual, "gate": gate, "rows": rows, "experts": experts}
        return explanation_of(self._read_given(given, accumulate))

    def _state(self) -> State:
        weights, packed_arrays = self._weights._state()
        arrays = {f"weights.{name}": values for name, values in packed_arrays.items()}
        options = self._options
        about: dict[str, Any] = {
            "weights": weights,
            "alpha": options.alpha,
            "beta": options.beta,
            # As text, since JSON has no infinity.
            "activation": options.activation
            and [options.activation.name, *map(repr, options.activation.parameters)],
            "out_dtype": options.out_dtype and options.out_dtype.name,
            "fast_math": options.fast_math,
            "quantize_input": options.quantize_input,
            "kernel": options.kernel,
            "bias": None,
            "requantize": None,
        }
        if options.bias is not None:
            spec = options.bias.array.spec
            about["bias"] = {"dtype": spec.dtype.name, "shape": list(spec.shape)}
            arrays["bias"] = compact(options.bias.array.handle).copy().view(spec.dtype.carrier)
        if options.requantize is not None:
            fields = options.requantize.__getstate__()
            about["requantize"] = {
                name: value for name, value in fields.items() if not isinstance(value, ndarray)
            }
            arrays |= {
                f"requantize.{name}": value for name, value in fields.items() if isinstance(value, ndarray)
            }
        return about, arrays

    @classmethod
    def _restore(cls, about: dict[str, Any], arrays: dict[str, NDArray[Any]]) -> Self:
        """Rebuild from `_state`. Damaged input raises ValueError, TypeError or KeyError."""

        def under(prefix: str) -> dict[str, NDArray[Any]]:
            return {
                name.removeprefix(prefix): values
                for name, values in arrays.items()
                if name.startswith(prefix)
            }

        weights = Packed._restore(about["weights"], under("weights."))
        bias, activation, requantize = about["bias"], about["activation"], about["requantize"]
        if bias is not None:
            bias = np.broadcast_to(
                arrays["bias"].view(as_dtype(bias["dtype"], "bias").numpy), tuple(bias["shape"])
            )
        if activation is not None:
            name, *texts = activation
            activation = Activation(
                name, *(int(t) if str(t).lstrip("-").isdigit() else float(t) for t in texts)
            )
        if requantize is not None:
            requantize = requantize_from({**requantize, **under("requantize.")})
        # A kernel's name means nothing on another machine or in another release.
        kernel = (
            about["kernel"]
            if any(k.name == about["kernel"] for k in table_of(weights._backend).kernels())
            else None
        )
        options = read_options(
            bias,
            about["alpha"],
            about["beta"],
            activation,
            about["out_dtype"],
            requantize,
            about["fast_math"],
            about["quantize_input"],
            kernel,
        )
        layer = cls.__new__(cls)
        layer._hold(weights, options)
        return layer

    def __reduce__(self) -> tuple[Any, ...]:
        return self._restore, self._state()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._weights!r})"


class Gemm(_Layer):
    """A layer that computes `matmul`'s formula on a snapshot of `b` and `bias`."""

    __module__ = "gemmsmith"

    def __init__(
        self,
        b: Any,
        *,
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
    ) -> None:
        options = read_options(
            bias, alpha, beta, activation, out_dtype, requantize, fast_math, quantize_input, kernel
        )
        self._hold(pack_for(b, options.fast_math, device, kernel), options)

    def _read_call(self, a: Any, out: Any, accumulate: bool, backend: Backend | None = None) -> Call:
        weights = self._weights
        return Call(
            read_input(a, "a", weights._side),
            weights,
            read_out(out),
            bool(accumulate),
            self._options,
            backend,
        )
