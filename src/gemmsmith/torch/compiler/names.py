"""What a model calls its weights, for `skip` and for finding its output head."""

import inspect
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor, fx, nn

from gemmsmith.graph.settings import Settings
from gemmsmith.torch.conversion import output_heads

_STEP = re.compile(r"\._(?:modules|parameters|buffers)\['([^']*)'\]")
_HELD = re.compile(r"\._(?:parameters|buffers)\['[^']*'\]$")


def paths_of(module: fx.GraphModule, inputs: Sequence[Any]) -> dict[int, str]:
    """The name of each parameter and buffer among the inputs, by its id, within the code being compiled."""
    paths = {id(each): name for name, each in (*module.named_parameters(), *module.named_buffers())}
    for node, value in zip(module.graph.find_nodes(op="placeholder"), inputs, strict=False):
        name = getattr(getattr(node, "_dynamo_source", None), "name", "")
        source = name() if callable(name) else name  # a method, in torch 2.6
        if isinstance(value, nn.Parameter) or (isinstance(value, Tensor) and _HELD.search(source)):
            paths[id(value)] = ".".join(_STEP.findall(source))
    return paths


def fit_settings(settings: Settings, weights: Mapping[str, tuple[Tensor, str]]) -> Settings:
    """The settings in terms of the graph's names for weights. Each of those has its tensor and its path."""
    if not settings.weights or not (settings.skip or settings.weights in ("int4", "uint4")):
        return settings._replace(skip=(), heads=())
    # After a graph break, or in a block compiled by itself, a path starts from the middle of the model.
    models = list(_running_modules())
    paths: dict[int, list[str]] = {id(tensor): [path] for tensor, path in weights.values()}
    for model in models[-1:]:
        for path, parameter in model.named_parameters(remove_duplicate=False):
            paths.get(id(parameter), []).append(path.replace("_orig_mod.", ""))
    heads = {
        id(getattr(head, "_parameters", {}).get("weight"))
        for each in models[-1:]
        for head in output_heads(each)
    }
    skipped, kept_wider = [], []
    for name, (tensor, _) in weights.items():
        own = paths[id(tensor)][1:] or paths[id(tensor)]
        if settings.skips(outer for path in own for outer in _with_owners(path)):
            skipped.append(name)
        if id(tensor) in heads or own[0].split(".")[-2:-1] == ["lm_head"]:
            kept_wider.append(name)
    return settings._replace(skip=tuple(skipped), heads=tuple(kept_wider))


def _with_owners(path: str) -> list[str]:
    parts = path.split(".")
    return [".".join(parts[:count]) for count in range(1, len(parts) + 1)]


def _running_modules() -> Iterator[nn.Module]:
    """Those that this thread is in the middle of calling, from the innermost."""
    frame = inspect.currentframe()
    while frame:
        if frame.f_code is nn.Module._call_impl.__code__:
            yield frame.f_locals["self"]
        frame = frame.f_back
