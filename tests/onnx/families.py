"""Tiny random models of many families, and the ways that they reach an ONNX file."""

import logging
import warnings
from typing import NamedTuple

import numpy as np
import torch
import transformers
from torch import nn
from torch.nn import functional

VOCABULARY = 100
LAYERS = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
TEXT = LAYERS | {"vocab_size": VOCABULARY}
PATCHES = LAYERS | {"image_size": 32, "patch_size": 8}


class Family(NamedTuple):
    make: object
    inputs: dict  # each one's shape, with a name for each open axis
    sizes: tuple  # of those axes, in a few calls; the first is exported


class FirstOutput(nn.Module):
    """Takes its inputs by position, as the exporters give them."""

    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, first, second=None):
        return self.model(**dict(zip(self.names, (first, second), strict=False)))[0]


def library(name, inputs, sizes, part=None, **settings):
    def make():
        kind = getattr(transformers, name)
        model = kind(kind.config_class(**settings))
        return FirstOutput(getattr(model, part) if part else model, list(inputs))

    return Family(make, inputs, sizes)


def text(name, **settings):
    inputs = dict.fromkeys(("input_ids", "attention_mask"), ("batch", "length"))
    sizes = [{"batch": batch, "length": length} for batch, length in ((2, 9), (1, 5), (3, 21), (2, 14))]
    return library(name, inputs, sizes, **settings)


def image_sizes(size):
    """Only the batch is open if `size` is given."""
    if size:
        return {"pixel_values": ("batch", 3, size, size)}, [{"batch": batch} for batch in (2, 1, 3)]
    sizes = [{"batch": n, "height": h, "width": w} for n, h, w in ((2, 64, 64), (1, 96, 64), (3, 64, 128))]
    return {"pixel_values": ("batch", 3, "height", "width")}, sizes


def vision(name, size=None, **settings):
    return library(name, *image_sizes(size), **settings)


def unit(inputs, outputs, taps=1, stride=1, groups=1, activation=nn.ReLU):
    convolution = nn.Conv2d(inputs, outputs, taps, stride, taps // 2, groups=groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), activation())


class SqueezeAndExcite(nn.Module):
    """As in MobileNetV3."""

    def __init__(self):
        super().__init__()
        self.stem = unit(3, 16, 3, 2, activation=nn.Hardswish)
        self.expand = nn.Sequential(unit(16, 48), unit(48, 48, 5, groups=48, activation=nn.Hardswish))
        self.excite = nn.Sequential(
            nn.AdaptiveAvgPool2d(1), nn.Conv2d(48, 16, 1), nn.ReLU(), nn.Conv2d(16, 48, 1), nn.Hardsigmoid()
        )
        self.project, self.head = unit(48, 16, activation=nn.Identity), nn.Linear(16, 10)

    def forward(self, x):
        x = self.stem(x)
        wide = self.expand(x)
        return self.head((x + self.project(wide * self.excite(wide))).mean((2, 3)))


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.ModuleList([unit(3, 16, 3), unit(16, 32, 3), unit(32, 32, 3)])
        self.up = nn.ModuleList([nn.ConvTranspose2d(32, 32, 2, 2), nn.ConvTranspose2d(32, 16, 4, 2, 1)])
        self.join = nn.Sequential(nn.Conv2d(64, 32, 3, padding=1), nn.GroupNorm(4, 32), nn.SiLU())
        self.last = nn.Sequential(
            nn.ReflectionPad2d(1), nn.Conv2d(32, 16, 3), nn.InstanceNorm2d(16, affine=True), nn.PReLU(16)
        )
        self.head = nn.Sequential(nn.Conv2d(16, 12, 1), nn.PixelShuffle(2), nn.Softmax(1))

    def forward(self, x):
        full = self.down[0](x)
        half = self.down[1](functional.max_pool2d(full, 2))
        x = self.down[2](functional.max_pool2d(half, 2))
        x = self.join(torch.cat([half, self.up[0](x)], 1))
        return self.head(self.last(torch.cat([full, self.up[1](x)], 1)))


class Branches(nn.Module):
    """Blocks of DenseNet and of Inception."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(unit(3, 16, 7, 2), nn.MaxPool2d(3, 2, ceil_mode=True))
        self.dense = nn.ModuleList(
            nn.Sequential(nn.BatchNorm2d(n), nn.ReLU(), unit(n, 32), nn.Conv2d(32, 16, 3, padding=1))
            for n in (16, 32, 48)
        )
        row, column = nn.Conv2d(16, 16, (1, 7), padding=(0, 3)), nn.Conv2d(16, 16, (7, 1), padding=(3, 0))
        pooled = nn.Sequential(nn.AvgPool2d(3, 1, 1), unit(64, 16))
        self.branches = nn.ModuleList([unit(64, 16), nn.Sequential(unit(64, 16), row, column), pooled])
        self.head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(48, 10))

    def forward(self, x):
        parts = [self.stem(x)]
        for layer in self.dense:
            parts.append(layer(torch.cat(parts, 1)))
        x = torch.cat(parts, 1)
        return self.head(torch.cat([branch(x) for branch in self.branches], 1))


class Shuffles(nn.Module):
    """As in ShuffleNetV2."""

    def __init__(self):
        super().__init__()
        self.stem, self.head = unit(3, 48, 3, 2), unit(48, 32)
        self.blocks = nn.ModuleList(
            nn.Sequential(unit(24, 24), unit(24, 24, 3, groups=24, activation=nn.Identity), unit(24, 24))
            for _ in range(2)
        )

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            kept, changed = x.chunk(2, 1)
            x = torch.cat([kept, block(changed)], 1)
            images, _, height, width = x.shape
            x = x.view(images, 2, 24, height, width).transpose(1, 2).reshape(images, 48, height, width)
        return self.head(x).mean((2, 3))


class Detector(nn.Module):
    """As in YOLO: split blocks, a pyramid of pools, an upsampled neck, and boxes from distributions."""

    def __init__(self):
        super().__init__()
        sizes = (12, 32, 3), (16, 16, 3), (48, 32), (32, 32, 3, 2), (96, 32), (64, 32)
        self.units = nn.ModuleList(unit(*each, activation=nn.SiLU) for each in sizes)
        self.heads = nn.ModuleList(nn.Conv2d(32, 4 * 8 + 5, 1) for _ in range(2))
        self.expectation = nn.Conv2d(8, 1, 1, bias=False)

    def forward(self, x):
        stem, inner, join, down, pyramid, neck = self.units
        x = stem(torch.cat([x[..., i::2, j::2] for i in (0, 1) for j in (0, 1)], 1))
        kept, changed = x.split(16, 1)
        fine = join(torch.cat([kept, changed, changed + inner(changed)], 1))
        pools = [down(fine)]
        for _ in range(2):
            pools.append(functional.max_pool2d(pools[-1], 5, 1, 2))
        coarse = pyramid(torch.cat(pools, 1))
        fine = neck(torch.cat([functional.interpolate(coarse, scale_factor=2.0), fine], 1))
        cells = torch.cat([head(x).flatten(2) for head, x in zip(self.heads, (fine, coarse), strict=True)], 2)
        boxes, classes = cells.split([32, 5], 1)
        sides = self.expectation(boxes.unflatten(1, (4, 8)).transpose(1, 2).softmax(1))[:, 0]
        near, far = sides.chunk(2, 1)
        return torch.cat([(far - near) / 2, far + near, classes.sigmoid()], 1)


class TorchEncoder(nn.Module):
    """torch's own layers, whose batch is the second axis."""

    def __init__(self):
        super().__init__()
        self.words, self.layer = nn.Embedding(VOCABULARY, 64), nn.TransformerEncoderLayer(64, 4, 96)

    def forward(self, tokens, mask):
        x = self.layer(self.words(tokens).transpose(0, 1), src_key_padding_mask=mask == 0).transpose(0, 1)
        return functional.normalize((x * mask[..., None]).sum(1) / mask.sum(1, keepdim=True).clamp(min=1))


STAGES = {"hidden_sizes": [16, 32], "depths": [1, 1]}
FAMILIES = {
    "bert": text("BertModel", **TEXT),
    "distilbert": text(
        "DistilBertModel", vocab_size=VOCABULARY, dim=64, hidden_dim=96, n_layers=2, n_heads=4
    ),
    "roberta": text("RobertaForSequenceClassification", **TEXT),
    "mpnet": text("MPNetModel", **TEXT),
    "deberta": text(
        "DebertaV2Model",
        **TEXT,
        relative_attention=True,
        position_buckets=8,
        pos_att_type=["p2c", "c2p"],
        share_att_key=True,
        norm_rel_ebd="layer_norm",
        position_biased_input=False,
    ),
    "albert": text("AlbertModel", **TEXT, embedding_size=32),
    "modernbert": text("ModernBertModel", **TEXT, local_attention=8, pad_token_id=0),
    "clip_text": text("CLIPTextModelWithProjection", **TEXT, eos_token_id=2, projection_dim=32),
    "t5": text(
        "T5EncoderModel",
        vocab_size=VOCABULARY,
        d_model=64,
        d_kv=16,
        d_ff=96,
        num_layers=2,
        num_heads=4,
        feed_forward_proj="gated-gelu",
    ),
    "gpt2": text("GPT2LMHeadModel", vocab_size=VOCABULARY, n_embd=64, n_layer=2, n_head=4, use_cache=False),
    "llama": text("LlamaForCausalLM", **TEXT, num_key_value_heads=2, use_cache=False),
    "electra": text("ElectraForTokenClassification", **TEXT, embedding_size=32),
    "squeezebert": text("SqueezeBertModel", **TEXT, embedding_size=64),
    "roformer": text("RoFormerModel", **TEXT),
    "torch_encoder": text("")._replace(make=TorchEncoder),
    "whisper": library(
        "WhisperModel",
        {"input_features": ("batch", 16, 48)},
        [{"batch": batch} for batch in (2, 1, 3)],
        part="encoder",
        num_mel_bins=16,
        max_source_positions=24,
        d_model=48,
        encoder_layers=2,
        encoder_ffn_dim=96,
        decoder_layers=0,
    ),
    "wav2vec2": library(
        "Wav2Vec2ForCTC",
        {"input_values": ("batch", "samples")},
        [{"batch": batch, "samples": samples} for batch, samples in ((2, 400), (1, 1001), (3, 333))],
        **LAYERS,
        conv_dim=[32, 32, 32],
        conv_kernel=[10, 3, 2],
        conv_stride=[5, 2, 2],
        num_conv_pos_embeddings=8,
        num_conv_pos_embedding_groups=4,
    ),
    "vit": vision("ViTForImageClassification", 32, **PATCHES),
    "clip_vision": vision("CLIPVisionModelWithProjection", 32, **PATCHES, projection_dim=32),
    "siglip": vision("SiglipVisionModel", 32, **PATCHES),
    "dinov2": vision("Dinov2Model", **PATCHES, layerscale_value=0.5),
    "swin": vision("SwinModel", 64, embed_dim=32, depths=[2, 1], num_heads=[2, 4], window_size=4),
    "swinv2": vision(
        "Swinv2Model", 64, image_size=64, embed_dim=32, depths=[2, 1], num_heads=[2, 4], window_size=4
    ),
    "convnext": vision("ConvNextForImageClassification", **STAGES, num_stages=2, layer_scale_init_value=0.5),
    "convnextv2": vision("ConvNextV2ForImageClassification", **STAGES, num_stages=2),
    "efficientnet": vision(
        "EfficientNetForImageClassification",
        64,
        width_coefficient=1.0,
        depth_coefficient=1.0,
        kernel_sizes=[3, 5],
        in_channels=[32, 16],
        out_channels=[16, 24],
        strides=[1, 2],
        num_block_repeats=[1, 2],
        expand_ratios=[1, 6],
        hidden_dim=1280,
    ),
    "regnet": vision("RegNetForImageClassification", **STAGES, groups_width=8),
    "resnet": vision("ResNetForImageClassification", hidden_sizes=[32, 64], depths=[1, 2], embedding_size=16),
    "mobilevit": vision(
        "MobileViTForImageClassification", 64, hidden_sizes=[32] * 3, neck_hidden_sizes=[16] * 6 + [32]
    ),
    "segformer": vision(
        "SegformerForSemanticSegmentation",
        **STAGES,
        num_encoder_blocks=2,
        sr_ratios=[4, 2],
        num_attention_heads=[1, 2],
        decoder_hidden_size=32,
    ),
    "mobilenet_v3": Family(SqueezeAndExcite, *image_sizes(None)),
    "unet": Family(UNet, *image_sizes(None)),
    "densenet": Family(Branches, *image_sizes(None)),
    "shufflenet": Family(Shuffles, *image_sizes(None)),
    "yolo": Family(Detector, *image_sizes(None)),
}


def feeds_of(family):
    """One for each of its sizes. The last row of a mask is half padding."""
    rng, feeds = np.random.default_rng(0), []
    for sizes in family.sizes:
        feeds.append({})
        for name, axes in family.inputs.items():
            shape = [sizes.get(axis, axis) for axis in axes]
            if name == "input_ids":
                values = rng.integers(3, VOCABULARY, shape)
            elif name == "attention_mask":
                values = np.ones(shape, np.int64)
                values[-1, (shape[1] + 1) // 2 :] = 0
            else:
                values = rng.standard_normal(shape, np.float32)
            feeds[-1][name] = values
    return feeds


def model_of(family):
    """With weights that keep values near 1, and none of the zeros and ones that would hide a mistake."""
    torch.manual_seed(0)
    model = family.make().eval().requires_grad_(False)
    for name, values in model.state_dict().items():
        if not values.is_floating_point():
            continue
        if values.ndim > 1 and values.std() > 0:
            values.normal_(0, values[0].numel() ** -0.5)
        else:
            values += torch.rand_like(values) * 0.4 - (0 if name.endswith("var") else 0.2)
    return model


def export(family, path, exporter):
    """`exporter` is "dynamo", or the operator set for the older one."""
    model, feed = model_of(family), feeds_of(family)[0]
    open_axes = {
        name: {axis: size for axis, size in enumerate(shape) if isinstance(size, str)}
        for name, shape in family.inputs.items()
    }
    if exporter == "dynamo":
        how = {"dynamo": True, "dynamic_shapes": tuple(open_axes.values()), "external_data": False}
    else:
        how = {"dynamo": False, "dynamic_axes": open_axes, "opset_version": exporter}
    if exporter != "dynamo" and exporter < 14 and isinstance(model, FirstOutput):
        model.model.set_attn_implementation("eager")
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        arguments = tuple(map(torch.from_numpy, feed.values()))
        torch.onnx.export(model, arguments, path, input_names=list(feed), verbose=False, **how)
    return path


def optimize(source, path, model_type="bert"):
    """By ONNX Runtime's optimiser for transformers."""
    from onnxruntime.transformers.optimizer import optimize_model

    optimize_model(str(source), model_type, opt_level=0).save_model_to_file(str(path))
    return path


def halve(source, path):
    """To float16, but for the inputs and outputs."""
    import onnx
    from onnxruntime.transformers.onnx_model import OnnxModel

    model = OnnxModel(onnx.load(source))
    model.convert_float_to_float16(use_symbolic_shape_infer=False, keep_io_types=True)
    model.save_model_to_file(str(path))
    return path


def quantize(family, source, path, how):
    """`how` is "dynamic", "QOperator" or "QDQ". Signed weights have 7 bits, lest ONNX Runtime saturate."""
    from onnxruntime import quantization

    class Samples(quantization.CalibrationDataReader):
        feeds = iter(feeds_of(family))

        def get_next(self):
            return next(self.feeds, None)

    if how == "dynamic":
        quantization.quantize_dynamic(source, path, weight_type=quantization.QuantType.QUInt8)
    else:
        inputs = quantization.QuantType.QInt8 if how == "QDQ" else quantization.QuantType.QUInt8
        form = quantization.QuantFormat[how]
        quantization.quantize_static(source, path, Samples(), form, None, True, True, inputs)
    return path
