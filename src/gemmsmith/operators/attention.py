"""Fused attention."""

from __future__ import annotations

import numbers
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy import ndarray

from ..core.arrays import Array, Spec, as_array, host_array, native_copy, note_written, tensor_of
from ..core.attention import Attention, AttentionExplanation, describe_attention
from ..core.backend import HostBackend, is_host
from ..core.dtypes import FLOAT32
from ..core.errors import UnsupportedError
from ..core.plan_cache import PlanCache
from ..core.scope import Scope
from ..core.threads import this_thread
from .call import read_out
from .devices import find_backend
from .keys import Classifier, Unrepeatable, exact_class, key_of

_PLANS = PlanCache(512)  # under the keys of callers' own arrays too, where those need no copying
_PLAIN_SCALES = (type(None), float, int)
_classify: Classifier = exact_class  # until the back end has loaded


def attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    mask: Any = None,
    causal: bool = False,
    scale: float | None = None,
    out: Any = None,
) -> Any:
    """`softmax(scale · q·kᵀ + mask) · v`, without ever holding the scores. CPU only.

    `q` is (…, H, L, D), `k` is (…, G, S, D) and `v` is (…, G, S, Dv), where G divides H. `scale` defaults to
    1/√D. `mask` broadcasts to (…, H, L, S): floats are added, and True means "attend". With `causal`, query i
    sees the keys up to i + S − L. A row that sees nothing gives zeros.
    """
    if type(scale) not in _PLAIN_SCALES or type(causal) is not bool:
        causal, scale = _read_settings(causal, scale)
    key: Any
    if type(q) is type(k) is type(v) is ndarray and mask is out is None:
        key, handles, boolean = (_classify(q, k, v), this_thread.requested, causal, scale), [q, k, v], False
    else:
        mask, boolean = _as_bytes(mask)
        try:
            key, handles = key_of((q, k, v, mask, out), (causal, scale, boolean), _classify)
        except Unrepeatable:
            key = None
    if key in _PLANS and (out is None or _may_write(handles)):
        for plan in _PLANS.get(key, ()):
            if (result := plan(*handles)) is not None:
                return result if out is None else _written(out)
    return _run(_read_arrays(q, k, v, mask, boolean, out), causal, scale, out, key)


def explain(
    q: Any,
    k: Any,
    v: Any,
    *,
    mask: Any = None,
    causal: bool = False,
    scale: float | None = None,
    out: Any = None,
) -> AttentionExplanation:
    """Which kernel the same call of `attention` would run, and in how many tasks. It runs nothing."""
    with _described(
        _read_arrays(q, k, v, *_as_bytes(mask), out), *_read_settings(causal, scale)
    ) as described:
        return _backend().explain_attention(described)


attention.explain = explain  # type: ignore[attr-defined]


def _run(given: dict[str, Array], causal: bool, scale: float | None, out: Any, shortcut_key: Any) -> Any:
    """Plan if need be. Where the arrays serve as they are, the plan also goes under `shortcut_key`."""
    arrays = {
        name: host_array(native_copy(array.handle), array.spec.dtype, array.kind)
        if array.spec.swapped
        else array
        for name, array in given.items()
    }
    if out is not None:
        if not given["out"].handle.flags.writeable:
            raise ValueError("out is read-only; pass a writeable array")
        if not _may_write([array.handle for array in arrays.values()]) or given["out"].spec.swapped:
            with _described(given, causal, scale):  # the caller's own must be fit too
                arrays["out"] = host_array(native_copy(given["out"].handle), given["out"].spec.dtype)
    global _classify
    loaded, _classify = _classify is not exact_class, _backend().classifier()
    key, handles = key_of(arrays.values(), (causal, scale, arrays["q"].kind, *arrays), _classify)
    for plan in _plans_for(key, arrays, causal, scale):
        if (result := plan(*handles)) is not None:
            break
    assert result is not None, "a plan declined the call that it was made for"
    if loaded and shortcut_key is not None and all(arrays[name] is given[name] for name in given):
        _PLANS.add(shortcut_key, plan)
    if out is None:
        return result
    if arrays["out"] is not given["out"]:
        given["out"].handle[...] = arrays["out"].handle
    return _written(out)


def _plans_for(
    key: Any, arrays: dict[str, Array], causal: bool, scale: float | None
) -> Iterator[Callable[..., Any]]:
    """Those in the cache that may serve, then a new one."""
    yield from _PLANS.get(key, ())
    kind, dtype = arrays["q"].kind, arrays["q"].spec.dtype
    with _described(arrays, causal, scale) as described:
        run = _backend().plan_attention(described, kind)

    def exporting(*handles: Any) -> Any:
        result = run(*handles)
        return None if result is None else tensor_of(result, dtype)

    _PLANS.add(key, plan := exporting if kind == "torch" and "out" not in arrays else run)
    yield plan


@contextmanager
def _described(arrays: dict[str, Array], causal: bool, scale: float | None) -> Iterator[Attention]:
    """For every call of the arrays' class."""
    with Scope().active() as scope:
        specs = {name: spec_in(scope, name, array) for name, array in arrays.items()}
        q, k, v, out, mask = specs["q"], specs["k"], specs["v"], specs.get("out"), specs.get("mask")
        yield describe_attention(q, k, v, out, mask, causal=causal, scale=scale)


def spec_in(scope: Scope, slot: str, array: Array) -> Spec:
    shape, strides = scope.describe(slot, array.handle)
    return array.spec._replace(shape=shape, strides=strides)


def _backend() -> HostBackend:
    backend = find_backend("cpu", {})
    assert is_host(backend)
    return backend


def _may_write(handles: list[Any]) -> bool:
    """Whether a plan may write straight to the last of these."""
    *inputs, out = handles
    return out.flags.writeable and not any(np.may_share_memory(array, out) for array in inputs)


def _written(out: Any) -> Any:
    note_written(out)
    return out


def _read_settings(causal: Any, scale: Any) -> tuple[bool, float | None]:
    if not isinstance(causal, numbers.Integral | np.bool_):
        raise TypeError(f"causal is a {type(causal).__name__}; pass True or False, and any array as mask=")
    if scale is not None and not (isinstance(scale, numbers.Real) or getattr(scale, "ndim", None) == 0):
        raise TypeError(f"scale is a {type(scale).__name__}; pass one number")
    return bool(causal), None if scale is None else float(scale)


def _as_bytes(mask: Any) -> tuple[Any, bool]:
    """A boolean mask as its bytes, and whether it was one."""
    if mask is None:
        return None, False
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(mask, torch.Tensor):
        return (mask.view(torch.uint8), True) if mask.dtype is torch.bool else (mask, False)
    if isinstance(mask, list | tuple | bool | np.bool_):
        mask = np.asarray(mask)
    return (
        (np.asanyarray(mask).view(np.uint8), True)
        if getattr(mask, "dtype", None) == np.bool_
        else (mask, False)
    )


def _read_arrays(q: Any, k: Any, v: Any, mask: Any, boolean: bool, out: Any) -> dict[str, Array]:
    """In the order in which plans take them."""
    arrays = {}
    for name, value in (("q", q), ("k", k), ("v", v)):
        arrays[name] = as_array(value, name)
        if isinstance(value, list | tuple):  # it has no type of its own
            arrays[name] = host_array(arrays[name].numpy().astype(FLOAT32.numpy))
    if mask is not None:
        arrays["mask"] = as_array(mask, "mask")
        if not (boolean or arrays["mask"].spec.dtype.is_float):
            raise TypeError(
                f"mask has type {arrays['mask'].spec.dtype}, which could mean either; "
                "pass booleans (mask != 0), or floats to add to the scores"
            )
    if (target := read_out(out)) is not None:
        arrays["out"] = target
    for name, array in arrays.items():
        if not array.on_host:
            raise UnsupportedError(f"{name} is on {array.spec.device}; attention runs on the CPU only")
    return arrays
