"""The `models` suite: common models with random weights, and the files that each runtime is given.

`python -m gemmsmith.bench.models.suite SOURCE CONVERSION TARGET` makes one, in a process of its own.
"""

import logging
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from gemmsmith.core.atomic_file import replacing


class Architecture(NamedTuple):
    title: str
    family: str  # its class in transformers
    configuration: dict[str, Any]
    sizes: tuple[tuple[int, int] | None, ...] = ()  # (batch, tokens) for text, or None for changing ones

    @property
    def is_transformer(self) -> bool:
        return self.family.startswith(("Bert", "ViT"))


_MINILM = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}
MODELS = {
    "minilm": Architecture("MiniLM-L6", "BertModel", _MINILM, ((1, 16), (32, 128), None)),
    "bert": Architecture("BERT-base", "BertModel", {}, ((1, 128),)),
    "vit": Architecture("ViT-B/16", "ViTForImageClassification", {"num_labels": 1000}),
    "resnet": Architecture("ResNet-50", "ResNetForImageClassification", {"num_labels": 1000}),
    "mobilenet": Architecture(
        "MobileNetV2", "MobileNetV2ForImageClassification", {"num_labels": 1000, "tf_padding": False}
    ),
}
_TEXT_INPUTS = ("input_ids", "attention_mask", "token_type_ids")
_IMAGE = 1, 3, 224, 224


def torch_model(name: str, attention: str = "sdpa") -> Any:
    """The same weights every time. It takes the file's inputs by name, and gives its one output."""
    import torch
    import transformers

    architecture = MODELS[name]
    family = getattr(transformers, architecture.family)
    configuration = family.config_class(**architecture.configuration)
    if architecture.is_transformer:
        configuration._attn_implementation = attention
    torch.manual_seed(0)
    model = family(configuration, add_pooling_layer=False) if architecture.sizes else family(configuration)
    with torch.no_grad():
        for label, parameter in model.named_parameters():
            if parameter.ndim == 1:  # exporters drop biases of zero, and merge equal ones
                parameter += 0.02 * torch.randn_like(parameter)
            if label.endswith("layer.2.normalization.weight"):
                parameter *= 0.2  # as in a trained ResNet; otherwise depth makes it chaotic
        if norms := [each for each in model.modules() if isinstance(each, torch.nn.BatchNorm2d)]:
            for norm in norms:
                norm.momentum = 1.0
            model.train()(torch.randn(2, *_IMAGE[1:]))

    class Text(torch.nn.Module):
        def forward(self, input_ids: Any, attention_mask: Any, token_type_ids: Any) -> Any:
            encoder = self.get_submodule("model")
            if attention == "eager":
                return _as_published(encoder, input_ids, attention_mask, token_type_ids)
            return encoder(input_ids, attention_mask, token_type_ids)[0]

    class Image(torch.nn.Module):
        def forward(self, pixel_values: Any) -> Any:
            return self.get_submodule("model")(pixel_values)[0]

    wrapper = Text() if architecture.sizes else Image()
    wrapper.add_module("model", model)
    return wrapper.eval().requires_grad_(False)


def _as_published(bert: Any, tokens: Any, mask: Any, segments: Any) -> Any:
    """BERT in the steps that published files have, which are the ones that ONNX Runtime's optimiser fuses."""
    tables, heads = bert.embeddings, bert.config.num_attention_heads
    depth = bert.config.hidden_size // heads
    x = tables.word_embeddings(tokens) + tables.token_type_embeddings(segments)
    x = tables.LayerNorm(x + tables.position_embeddings(tables.position_ids[:, : tokens.shape[1]]))
    penalty = (1.0 - mask[:, None, None, :].float()) * -3.4028234663852886e38
    for layer in bert.encoder.layer:
        own = layer.attention.self
        projections = own.query(x), own.key(x), own.value(x)
        q, k, v = (each.view(*each.shape[:2], heads, depth).transpose(1, 2) for each in projections)
        mixed = ((q @ k.transpose(2, 3) / depth**0.5 + penalty).softmax(-1) @ v).transpose(1, 2)
        x = layer.attention.output(mixed.reshape(*mixed.shape[:2], heads * depth), x)
        x = layer.output(layer.intermediate(x), x)
    return x


def _export(source: Path, path: Path) -> None:
    import torch

    name = source.stem
    if MODELS[name].sizes:
        example: Any = tuple(torch.ones(2, 8, dtype=torch.int64) for _ in _TEXT_INPUTS)
        axes = {each: {0: "batch", 1: "tokens"} for each in _TEXT_INPUTS}
    else:
        example, axes = (torch.zeros(_IMAGE),), {"pixel_values": {0: "batch"}}
    options: Any = {"input_names": list(axes), "dynamic_axes": axes, "opset_version": 17, "dynamo": False}
    torch.onnx.export(torch_model(name, "eager"), example, str(path), **options)


def _optimize(source: Path, path: Path) -> None:
    from onnxruntime.transformers.optimizer import optimize_model

    optimize_model(str(source), "bert", opt_level=0).save_model_to_file(str(path))


def _quantize_dynamic(source: Path, path: Path) -> None:
    """With 7-bit weights, since ONNX Runtime's 8-bit products saturate on AVX2."""
    from onnx import TensorProto
    from onnxruntime.quantization import quantize_dynamic

    types = {"DefaultTensorType": TensorProto.FLOAT}
    quantize_dynamic(source, path, ["MatMul", "Attention"], True, reduce_range=True, extra_options=types)


def _quantize_static(source: Path, path: Path) -> None:
    from types import SimpleNamespace

    from onnxruntime.quantization import QuantType, quantize_static

    from gemmsmith.bench.models.feeds import inputs_of, random_feed

    feeds = iter([random_feed(inputs_of(source), {}, seed) for seed in range(4)])
    samples = SimpleNamespace(get_next=lambda: next(feeds, None))
    quantize_static(
        source, path, samples, per_channel=True, reduce_range=True, activation_type=QuantType.QUInt8
    )


_CONVERSIONS: dict[str, Callable[[Path, Path], None]] = {
    "export": _export,
    "optimized": _optimize,
    "dynamic": _quantize_dynamic,
    "static": _quantize_static,
}

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    with replacing(sys.argv[3]) as draft:
        _CONVERSIONS[sys.argv[2]](Path(sys.argv[1]), draft)
