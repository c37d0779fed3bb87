"""Whether a call is an ordinary one, which gemmsmith's kernels can stand in for."""

from functools import cache

import torch
from torch._C import (
    _are_functorch_transforms_active,
    _get_tracing_state,
    _is_any_autocast_enabled,
    _len_torch_dispatch_stack,
    _len_torch_function_stack,
)
from torch.autograd import forward_ad
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext

# Torch 2.6 cannot tell. A graph exported there refuses to run in another process.
is_exporting = getattr(torch.compiler, "is_exporting", lambda: False)


def is_recording() -> bool:
    """Whether the compiler or the tracer is building a graph."""
    return torch.compiler.is_compiling() or _get_tracing_state() is not None


def any_mode() -> bool:
    """Whether autocast is on, or there may be an `observer`."""
    return bool(
        _is_any_autocast_enabled()
        or _len_torch_dispatch_stack()
        or _len_torch_function_stack()
        or _are_functorch_transforms_active()
        or forward_ad._current_level >= 0
    )


def observer() -> str | None:
    """What expects to see each of torch's operators, and would miss a kernel of ours."""
    if _are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return "a torch.func transform or forward-mode differentiation"
    modes = _get_current_function_mode_stack()  # type: ignore[no-untyped-call]
    if _len_torch_dispatch_stack() or not all(type(mode) is DeviceContext for mode in modes):
        return "a torch function mode or dispatch mode"
    return None


def is_ordinary(x: torch.Tensor) -> bool:
    """Whether `x` is plain strided memory: sparse, nested, lazy and other kinds each have a dispatch key."""
    return not torch._C._dispatch_keys(x).raw_repr() & ~_usual_keys(x.device)


@cache
def _usual_keys(device: torch.device) -> int:
    with torch.inference_mode(False):
        return torch._C._dispatch_keys(torch.empty(0, device=device)).raw_repr()
