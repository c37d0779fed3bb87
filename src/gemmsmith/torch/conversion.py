"""Choosing the modules of a model to accelerate, and converting them."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any, TypeVar

from torch import nn

from gemmsmith.operators.embedding import read_block
from gemmsmith.torch.accelerated import Accelerated, log
from gemmsmith.torch.coverage import report_coverage
from gemmsmith.torch.fusion import fuse_activations
from gemmsmith.torch.layers import Conv2d, Linear
from gemmsmith.torch.packed_weight import PackedWeight
from gemmsmith.torch.packing import BLOCK, Precision, pack_weight

Model = TypeVar("Model", bound=nn.Module)

_INTEGER_WEIGHTS = ("int8", "int4", "uint4")
_WEIGHTS = (None, "bfloat16", *_INTEGER_WEIGHTS)


def accelerate(
    model: Model,
    *,
    weights: str | None = None,
    quantize_input: str | None = None,
    block: int = BLOCK,
    fast_math: Any = False,
    skip: str | Iterable[str] = (),
) -> Model:
    """Run `nn.Linear`, transformers' `Conv1D` and `nn.Conv2d` on packed weights, in place, for inference.

    `weights` is None (as they are), "bfloat16", "int8" (a scale per column), or "int4" or "uint4" (a scale
    per `block` values, with the output head in int8). `quantize_input` is None, "row" or "block". `fast_math`
    is as for `gs.Gemm`. `skip` holds glob patterns of the names of modules to leave alone, with all that they
    contain.

    Returns `model`, which after an error is as it was. The logger "gemmsmith.torch" tells what was
    replaced, fused and skipped.
    """
    wanted = Precision(weights, quantize_input, read_block(block), fast_math)
    _check_arguments(model, wanted)
    skipped = _skipped_modules(model, [skip] if isinstance(skip, str) else list(skip))
    heads, reasons = _output_heads(model), _multiplied_by_owners(model)

    # Everything that can fail comes before the first change to the model.
    conversions = []
    for name, module in model.named_modules():
        kind = accelerated_class(module)
        if kind is None:
            continue
        if module in skipped or isinstance(module, Accelerated):
            reasons.pop(module, None)
            log.info(
                "skipped %s: %s",
                name,
                "its name matches skip" if module in skipped else "it is accelerated already",
            )
        elif reason := reasons.get(module) or kind.objection(module) or kind.weight_objection(module.weight):
            reasons[module] = reason
            log.info("skipped %s: %s", name, reason)
        else:
            precision = _precision(kind, wanted, is_head=module in heads)
            try:
                packed = pack_weight(module.get_parameter("weight"), kind.axes, precision)
            except (TypeError, ValueError) as error:
                raise type(error)(f"module {name!r} cannot be accelerated: {error}") from None
            conversions.append((name, module, kind, precision, packed))

    for name, module, kind, precision, packed in conversions:
        weight = PackedWeight.following(module.get_parameter("weight"), packed, kind.axes, precision)
        kind.adopt(module, weight)
        if weight.problem:
            reasons[module] = f"its weight {weight.problem}"
        beside = "" if weight.plain is None else ", beside the originals, which are tied or referred to"
        log.info("replaced %s: %s weights%s", name, packed.dtype, beside)
    fuse_all(model, skipped)
    report_coverage(model, reasons, skipped)
    return model


def fuse_all(model: nn.Module, skipped: set[nn.Module]) -> None:
    for name, module in model.named_modules():
        if module not in skipped:
            for layer, activation in fuse_activations(module):
                log.info("fused %s into %s in %s", activation, layer, name or "the model")


def _check_arguments(model: object, precision: Precision) -> None:
    weights, quantize_input, _, fast_math = precision
    if fast_math not in (False, True, "split"):
        raise ValueError(f"fast_math is {fast_math!r}; use False, True or 'split'")
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; give a torch.nn.Module")
    if weights not in _WEIGHTS:
        raise ValueError(f"weights is {weights!r}; use one of {', '.join(map(repr, _WEIGHTS))}")
    if quantize_input not in (None, "row", "block"):
        raise ValueError(f"quantize_input is {quantize_input!r}; use 'row', 'block' or None")
    if quantize_input and weights not in _INTEGER_WEIGHTS:
        raise ValueError(f"quantize_input needs weights to be one of {_INTEGER_WEIGHTS}, not {weights!r}")
    for name, module in model.named_modules():
        if module.training:
            which = f"model's module {name!r}" if name else "model"
            raise ValueError(
                f"{which} is in training mode, and gemmsmith has no autograd; call model.eval() first"
            )


def _skipped_modules(model: nn.Module, patterns: list[str]) -> set[nn.Module]:
    named = list(model.named_modules(remove_duplicate=False))
    skipped: set[nn.Module] = set()
    for pattern in patterns:
        matches = [module for name, module in named if fnmatchcase(name, pattern)]
        if not matches:
            log.warning("skip pattern %r matches no name in model.named_modules()", pattern)
        for module in matches:
            skipped.update(module.modules())
    return skipped


def _output_heads(model: nn.Module) -> set[object]:
    """The layers that give a language model's logits, where 4-bit errors cost the most."""
    heads: set[object] = set()
    tables = {
        id(module._parameters.get("weight", module))
        for module in model.modules()
        if isinstance(module, nn.Embedding)
    }
    for name, module in model.named_modules():
        if name.rpartition(".")[2] == "lm_head" or id(module._parameters.get("weight")) in tables:
            heads.add(module)
        if callable(find_head := getattr(module, "get_output_embeddings", None)):
            heads.add(find_head())
    return heads


def accelerated_class(module: nn.Module) -> type[Accelerated] | None:
    if isinstance(module, nn.Linear):
        return Linear
    if isinstance(module, nn.Conv2d):
        return Conv2d
    if any(
        base.__name__ == "Conv1D" and base.__module__.startswith("transformers.")
        for base in type(module).__mro__
    ):
        from gemmsmith.torch.conv1d import Conv1D

        return Conv1D
    return None


def _multiplied_by_owners(model: nn.Module) -> dict[nn.Module, str]:
    """The layers whose weights torch's own fused operators read."""
    reasons: dict[nn.Module, str] = {}
    for module in model.modules():
        if isinstance(module, nn.MultiheadAttention):
            reasons[module] = reasons[module.out_proj] = (
                "nn.MultiheadAttention multiplies by its weights itself"
            )
        elif isinstance(module, nn.TransformerEncoder) and getattr(module, "use_nested_tensor", False):
            # Only with plain weights there does the encoder skip padded positions and return zeros for them.
            reason = "nn.TransformerEncoder needs a plain first layer, unless enable_nested_tensor=False"
            reasons |= {
                layer: reason for layer in module.layers[0].children() if isinstance(layer, nn.Linear)
            }
    return reasons


def _precision(kind: type[Accelerated], wanted: Precision, is_head: bool) -> Precision:
    if wanted.weights not in _INTEGER_WEIGHTS:
        return Precision(wanted.weights, fast_math=wanted.fast_math)
    if kind is Conv2d:
        return Precision(fast_math=wanted.fast_math)
    if is_head or wanted.weights == "int8":
        return wanted._replace(weights="int8", block=BLOCK)
    return wanted
