"""From Dynamo's graph to one of ATen's operators, with no mutation but at its end."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from functorch.compile import make_boxed_func
from torch import Tensor, fx
from torch._decomp import get_decompositions
from torch._dynamo import trace_rules
from torch._dynamo.backends.common import aot_autograd
from torch.utils._pytree import tree_leaves

from gemmsmith.graph.settings import Settings
from gemmsmith.torch.compiler import notices
from gemmsmith.torch.compiler.binding import CompiledGraph
from gemmsmith.torch.compiler.names import paths_of
from gemmsmith.torch.compiler.operators import DECOMPOSED

_OPTIONS = tuple(inspect.signature(Settings.read).parameters)

# Dynamo would trace the NumPy inside a call of `gs.matmul` or of a layer, and fail. Let the graph break.
for _package in ("core", "operators", "cpu", "cuda", "opencl", "tuning"):
    trace_rules.add(f"gemmsmith.{_package}")


def backend(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """`options` are the keywords of `gemmsmith.onnx.InferenceSession`. `mode` is Inductor's, and ignored."""
    for name in options or ():
        if name not in _OPTIONS:
            raise TypeError(f"options has {name!r}; gemmsmith takes {', '.join(_OPTIONS)}")
    settings = Settings.read(**options or {})
    if _needs_gradients(module):
        notices.warn_once(
            "gemmsmith leaves what needs gradients to torch; for inference, call the model under "
            "torch.no_grad() or torch.inference_mode()"
        )
        return module.forward
    paths = paths_of(module, inputs)
    operators = [getattr(torch.ops.aten, name) for name in DECOMPOSED if hasattr(torch.ops.aten, name)]
    compiled: Callable[..., Any] = aot_autograd(
        inference_compiler=lambda graph, _: CompiledGraph(graph, settings, paths),
        fw_compiler=lambda graph, _: make_boxed_func(graph.forward),
        decompositions=get_decompositions(operators),
        keep_inference_input_mutations=True,
    )(module, inputs)
    return compiled


backend.reset = notices.forget  # type: ignore[attr-defined]


def _needs_gradients(module: fx.GraphModule) -> bool:
    (end,) = module.graph.find_nodes(op="output")
    results = tree_leaves([node.meta.get("example_value") for node in end.all_input_nodes])
    return any(isinstance(each, Tensor) and each.grad_fn is not None for each in results)
