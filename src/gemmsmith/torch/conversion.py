"""Choosing the modules of a model to accelerate, and converting them."""

import logging
from collections import Counter
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import TypeVar

from torch import nn

from gemmsmith.torch.fusion import fuse_activations
from gemmsmith.torch.layers import Accelerated, Conv2d, Linear, Precision

Model = TypeVar("Model", bound=nn.Module)

_log = logging.getLogger("gemmsmith.torch")
_INTEGER_WEIGHTS = ("int8", "int4", "uint4")
_WEIGHTS = (None, "bfloat16", *_INTEGER_WEIGHTS)


def accelerate(
    model: Model,
    *,
    weights: str | None = None,
    quantize_input: str | None = None,
    skip: str | Iterable[str] = (),
) -> Model:
    """Run `nn.Linear`, transformers' `Conv1D` and `nn.Conv2d` on packed weights, in place, for inference.

    `weights` is None (as they are), "bfloat16", "int8" (a scale per column), or "int4" or "uint4" (blocks
    of 32, with the output head in int8). `quantize_input` is None, "row" or "block". `skip` holds glob
    patterns of the names of modules to leave alone, with all that they contain.

    Returns `model`, which after an error is as it was. The logger "gemmsmith.torch" tells what was
    replaced, fused and skipped.
    """
    _check_arguments(model, weights, quantize_input)
    skipped = _skipped_modules(model, [skip] if isinstance(skip, str) else list(skip))
    owners = Counter(
        parameter.data_ptr()
        for module in model.modules()
        for parameter in module.parameters(recurse=False)
        if type(parameter) is nn.Parameter
    )
    heads = _output_heads(model)

    # Everything that can fail comes before the first change to the model.
    conversions = []
    for name, module in model.named_modules():
        kind = _accelerated_class(module)
        if kind is None:
            continue
        if reason := "its name matches skip" if module in skipped else kind.objection(module):
            _log.info("skipped %s: %s", name, reason)
            continue
        precision = _precision(kind, weights, quantize_input, is_head=module in heads)
        try:
            packed = kind.pack(module, precision)
        except (TypeError, ValueError) as error:
            raise type(error)(f"module {name!r} cannot be accelerated: {error}") from None
        conversions.append((name, module, kind, precision, packed))

    for name, module, kind, precision, packed in conversions:
        tied = owners[module.get_parameter("weight").data_ptr()] > 1
        kind.adopt(module, precision, packed, tied)
        _log.info(
            "replaced %s: %s weights%s", name, packed.dtype, ", beside the tied originals" if tied else ""
        )
    for name, module in model.named_modules():
        if module not in skipped:
            for layer, activation in fuse_activations(module):
                _log.info("fused %s into %s in %s", activation, layer, name or "the model")
    if not conversions:
        _log.warning("no module of this %s was replaced", type(model).__name__)
    return model


def _check_arguments(model: object, weights: str | None, quantize_input: str | None) -> None:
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
            _log.warning("skip pattern %r matches no name in model.named_modules()", pattern)
        for module in matches:
            skipped.update(module.modules())
    return skipped


def _output_heads(model: nn.Module) -> set[object]:
    """The layers that give a language model's logits, where 4-bit errors cost the most."""
    heads: set[object] = set()
    tables = {id(module.weight) for module in model.modules() if isinstance(module, nn.Embedding)}
    for name, module in model.named_modules():
        if name.rpartition(".")[2] == "lm_head" or id(module._parameters.get("weight")) in tables:
            heads.add(module)
        if callable(find_head := getattr(module, "get_output_embeddings", None)):
            heads.add(find_head())
    return heads


def _accelerated_class(module: nn.Module) -> type[Accelerated] | None:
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


def _precision(
    kind: type[Accelerated], weights: str | None, quantize_input: str | None, is_head: bool
) -> Precision:
    if weights not in _INTEGER_WEIGHTS:
        return Precision(weights)
    if kind is Conv2d:
        return Precision()
    return Precision("int8" if is_head else weights, quantize_input)
