"""The shapes that are measured: named suites, shapes as users type them, and a model's own matrices."""

import random
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple


@dataclass(frozen=True)
class Window:
    """A square filter over square images, padded by half the filter."""

    image: int
    channels: int
    taps: int
    stride: int
    images: int = 1
    groups: int = field(default=1, kw_only=True)

    @property
    def padding(self) -> int:
        return self.taps // 2

    @property
    def outputs(self) -> int:
        """Pixels along one side of the result."""
        return (self.image + 2 * self.padding - self.taps) // self.stride + 1


@dataclass(frozen=True)
class Heads:
    """Makes a shape attention, of M queries to N keys of depth K."""

    queries: int
    keys: int
    causal: bool = False


class Mixture(NamedTuple):
    """Makes a shape a layer of experts, of which each row chooses a few."""

    experts: int
    chosen: int
    skewed: bool = False
    """The nth most popular expert is drawn 1/n as often as the first."""


@dataclass(frozen=True)
class StoredMatrix:
    """A weight matrix in a safetensors file."""

    path: Path
    name: str
    transposed: bool
    """Stored as N×K, which is how `nn.Linear` keeps it."""


@dataclass(frozen=True)
class Shape:
    """`batch` products of M×K by K×N."""

    m: int
    n: int
    k: int
    batch: int = 1
    rotate: bool = False
    """Its users meet these weights once per pass over a large model, and so never in a cache."""
    window: Window | None = None
    stored: StoredMatrix | None = None
    changing: Literal["m", "n"] | None = None
    """A call is one product at each size up to this: rows in random order, or columns as they grow."""
    heads: Heads | None = None
    mixture: Mixture | None = None

    @property
    def operations(self) -> int:
        whole = 2 * self.batch * self.m * self.n * self.k
        if self.mixture:
            return whole * self.mixture.chosen
        if self.heads:
            return whole * self.heads.queries * (1 if self.heads.causal else 2)
        return whole * (int(getattr(self, self.changing)) + 1) // 2 if self.changing else whole

    def __str__(self) -> str:
        if heads := self.heads:
            remark = " causal" * heads.causal + f" on {heads.keys}" * (heads.keys != heads.queries)
            return f"{self.batch}×{heads.queries}×{self.m}×{self.n}×{self.k}{remark}"
        if self.mixture:
            experts, chosen, skewed = self.mixture
            return f"{self.m}×{self.n}×{self.k}, {chosen} of {experts}" + " skewed" * skewed
        if window := self.window:
            images = f"{window.images} of " if window.images > 1 else ""
            taps = f"{window.taps}×{window.taps}/{window.stride}"
            return f"{images}{window.image}² {window.channels}→{self.n} {taps}"
        product = "×".join(f"{'1…' * (self.changing == axis)}{getattr(self, axis)}" for axis in "mnk")
        return product if self.batch == 1 else f"{self.batch} of {product}"


_SHAPE = re.compile(r"(?:(\d{1,12})\s*of\s*)?(\d{1,12})\s*[x×*]\s*(\d{1,12})\s*[x×*]\s*(\d{1,12})", re.I)


def parse_shape(text: str) -> Shape:
    """Read `MxNxK` or `B of MxNxK`, with x, X, × or * between the sizes."""
    match = _SHAPE.fullmatch(text.strip())
    if not match:
        raise ValueError(f"{text!r} is not a shape; write MxNxK, such as 128x768x768")
    batch, m, n, k = (int(size) for size in match.groups(default="1"))
    if 0 in (batch, m, n, k):
        raise ValueError(f"shape {text!r} is empty; every size must be at least 1")
    return Shape(m, n, k, batch)


def convolution(image: int, channels: int, filters: int, taps: int, stride: int, images: int = 1) -> Shape:
    window = Window(image, channels, taps, stride, images)
    return Shape(images * window.outputs**2, filters, taps * taps * channels, window=window)


def _depthwise(image: int, channels: int, stride: int) -> Shape:
    window = Window(image, channels, 3, stride, groups=channels)
    return Shape(window.outputs**2, channels, 9, window=window)


def _parse_all(text: str) -> tuple[Shape, ...]:
    return tuple(parse_shape(shape) for shape in text.split(","))


def random_layers(count: int, seed: int) -> tuple[Shape, ...]:
    """Matrices of transformers, at any number of tokens up to 16,384, each power of two being as likely."""
    draw, shapes = random.Random(seed), []
    for _ in range(count):
        width = 128 * draw.choice((3, 4, 5, 6, 7, 8, 9, 10, 12, 16, 18, 20, 24, 28, 32, 40))
        gated = -(-width * 8 // 3 // 128) * 128
        other = draw.choice((width, 3 * width, 4 * width, gated))
        n, k = draw.choice(((width, other), (other, width)))
        shapes.append(Shape(round(2 ** draw.uniform(0, 14)), n, k))
    return tuple(sorted(shapes, key=lambda shape: shape.m))


def _resnet50(images: int) -> tuple[Shape, ...]:
    """Every distinct convolution, on 224×224 images."""
    layers = [(224, 3, 64, 7, 2), (56, 64, 64, 1, 1)]
    for size, width in ((56, 64), (28, 128), (14, 256), (7, 512)):
        if size < 56:
            layers += [(2 * size, 2 * width, width, 1, 1), (2 * size, width, width, 3, 2)]
            layers += [(2 * size, 2 * width, 4 * width, 1, 2)]
        layers += [(size, width, width, 3, 1), (size, width, 4 * width, 1, 1), (size, 4 * width, width, 1, 1)]
    return tuple(convolution(*layer, images) for layer in layers)


_DECODER_WEIGHTS = ((4096, 4096), (11008, 4096), (4096, 11008), (2048, 2048))
_MIXTURES = ((768, 2048, Mixture(64, 8)), (3584, 1024, Mixture(8, 2)))

_LAYERS = _parse_all(
    "1x4096x4096, 1x1536x576, 1x49152x576, 4x3072x1024, 8x2048x2048, 16x384x384, 128x1536x384,"
    "128x384x1536, 384x3072x768, 512x768x3072, 12544x64x147, 3136x64x576, 784x128x1152, 49x512x4608,"
    "429x871x923, 1x783x1021, 1000x24x1000"
)
SUITES: dict[str, tuple[Shape, ...]] = {
    "layers": _LAYERS,
    "tall": tuple(shape for shape in _LAYERS if shape.m >= 128),
    "square": tuple(Shape(size, size, size) for size in (8, 32, 64, 256, 1024, 2048, 4096)),
    "batched": _parse_all("96 of 128x128x32, 96 of 128x32x128, 4096 of 8x8x8"),
    "decode": tuple(Shape(m, n, k, rotate=True) for n, k in _DECODER_WEIGHTS for m in (1, 4, 32)),
    "one-row": tuple(Shape(1, n, k, rotate=True) for n, k in _DECODER_WEIGHTS),
    # A layer under requests of any length, and queries against a growing cache of keys.
    "changing": (Shape(600, 256, 256, changing="m"), Shape(1, 512, 64, batch=12, changing="n")),
    "attention": (
        Shape(16, 16, 32, heads=Heads(12, 12)),
        Shape(128, 128, 32, batch=32, heads=Heads(12, 12)),
        Shape(512, 512, 64, heads=Heads(12, 12)),
        Shape(2048, 2048, 128, heads=Heads(32, 32, causal=True)),
        Shape(1, 4096, 128, heads=Heads(32, 8)),
    ),
    "experts": tuple(Shape(m, n, k, mixture=mixture) for n, k, mixture in _MIXTURES for m in (1, 32, 512)),
    # On average 32 rows for each expert.
    "routing": tuple(
        Shape(32 * experts // chosen, n, k, mixture=Mixture(experts, chosen, skewed))
        for n, k, (experts, chosen, _) in _MIXTURES
        for skewed in (False, True)
    ),
    "tiny": (Shape(8, 8, 8),),
    # Every distinct convolution of ResNet-18 on one 224×224 image.
    "resnet18": (
        convolution(224, 3, 64, taps=7, stride=2),
        convolution(56, 64, 64, taps=3, stride=1),
        convolution(56, 64, 128, taps=3, stride=2),
        convolution(56, 64, 128, taps=1, stride=2),
        convolution(28, 128, 128, taps=3, stride=1),
        convolution(28, 128, 256, taps=3, stride=2),
        convolution(28, 128, 256, taps=1, stride=2),
        convolution(14, 256, 256, taps=3, stride=1),
        convolution(14, 256, 512, taps=3, stride=2),
        convolution(14, 256, 512, taps=1, stride=2),
        convolution(7, 512, 512, taps=3, stride=1),
    ),
    "resnet-3x3": tuple(convolution(size, c, c, 3, 1) for size, c in ((56, 64), (28, 128), (14, 256))),
    # Every distinct depthwise layer of MobileNetV2 on one 224×224 image.
    "mobilenet": (
        _depthwise(112, 32, stride=1),
        _depthwise(112, 96, stride=2),
        _depthwise(56, 144, stride=1),
        _depthwise(56, 144, stride=2),
        _depthwise(28, 192, stride=1),
        _depthwise(28, 192, stride=2),
        _depthwise(14, 384, stride=1),
        _depthwise(14, 576, stride=1),
        _depthwise(14, 576, stride=2),
        _depthwise(7, 960, stride=1),
    ),
    "gpu": _parse_all(
        "4096x4096x4096, 8192x8192x8192, 8192x3072x768, 2048x11008x4096, 512x4096x4096, 32x4096x4096,"
        "1x11008x4096, 50176x64x576, 1023x2049x1025"
    ),
    # The estimates of CUDA's kernels were fitted to other seeds.
    "gpu-layers": random_layers(40, seed=0),
    "gpu-rows": tuple(Shape(m, 11008, 4096) for m in (1, 2, 4, 8, 16)),
    "gpu-resnet50": _resnet50(images=32),
}
