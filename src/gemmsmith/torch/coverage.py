"""Telling how much of a model's matrix weights `accelerate` left to torch, and why."""

import re
from collections import defaultdict
from collections.abc import Mapping

from torch import nn

from gemmsmith.torch.packed_module import PackedModule, log

_WORTH_A_WARNING = 0.01  # of the matrix weights
_LOOKED_UP = re.compile("embed|token|table|position|bias")  # names of parameters that nothing multiplies by


def report_coverage(model: nn.Module, reasons: Mapping[nn.Module, str], skipped: set[nn.Module]) -> None:
    """`reasons` are for the layers that gemmsmith knows but does not run. The caller chose `skipped`."""
    total = 0
    left: dict[str, list[tuple[int, str]]] = defaultdict(list)
    for prefix, module in model.named_modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag):
            continue
        for name, weight in module.named_parameters(recurse=False):
            if nn.parameter.is_lazy(weight) or weight.ndim < 2 or _LOOKED_UP.search(name):
                continue
            total += weight.numel()
            if module in reasons or not (module in skipped or isinstance(module, PackedModule)):
                reason = reasons.get(module, f"{type(module).__name__} is not a layer that gemmsmith knows")
                left[reason].append((weight.numel(), f"{prefix}.{name}".lstrip(".")))
    shares = {reason: sum(size for size, _ in weights) / max(total, 1) for reason, weights in left.items()}
    causes = [
        f"{shares[reason]:.1%} in {max(left[reason], key=lambda weight: weight[0])[1]}"
        f"{f' and {len(left[reason]) - 1} more' if left[reason][1:] else ''}: {reason}"
        for reason in sorted(shares, key=shares.__getitem__, reverse=True)
    ]
    kind, share = type(model).__name__, sum(shares.values())
    if causes:
        tell = log.warning if share >= _WORTH_A_WARNING else log.info
        tell(
            "gemmsmith left %s of this %s's matrix weights to torch. %s",
            f"{share:.1%}",
            kind,
            "; ".join(causes),
        )
    if not any(isinstance(module, PackedModule) for module in model.modules()):
        log.warning("no module of this %s was replaced", kind)
