"""One-off products as NumPy's users pose them: any type, layout and batch."""

import math
import random
from functools import cache
from typing import NamedTuple

import numpy as np

from gemmsmith.bench.operands import Array

SUITES = ("awkward", "large", "random")
RANDOM_COUNT = 2000

_MOST_ELEMENTS = 1 << 21  # in a random problem's three arrays
_LONGEST = 1 << 17
# By type: how often it is drawn, and the most multiplications, which NumPy takes a few milliseconds over.
_TYPES = {
    "float32": (6, 1 << 27),
    "float64": (6, 1 << 26),
    "complex64": (2, 1 << 25),
    "complex128": (2, 1 << 24),
    "int64": (2, 1 << 22),
    "int32": (1, 1 << 22),
    "int16": (0.5, 1 << 22),
    "int8": (0.5, 1 << 22),
    "float16": (1, 1 << 20),
    "bool": (1, 1 << 22),
}
_LAYOUTS = {"dense": 10, "transposed": 6, "sliced": 2, "strided": 1, "reversed": 1}
_POOL_LENGTH = 100_003


class Side(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    layout: str = "dense"

    def __str__(self) -> str:
        return "×".join(map(str, self.shape)) + f" {self.layout}" * (self.layout != "dense")


class Product(NamedTuple):
    a: Side
    b: Side | None  # None is a's own transpose

    @property
    def operations(self) -> int:
        a, b = self.a.shape, self.b.shape if self.b else (*self.a.shape[:-2], *self.a.shape[:-3:-1])
        batches = math.prod(np.broadcast_shapes(a[:-2], b[:-2]))
        real = 4 if "complex" in self.a.dtype + (self.b or self.a).dtype else 1
        return 2 * real * batches * math.prod(a[-2:]) * math.prod(b[1:][-1:])

    def operands(self) -> tuple[Array, Array]:
        a = _array(self.a, start=0)
        return a, _array(self.b, start=50_021) if self.b else a.swapaxes(-1, -2)

    def __str__(self) -> str:
        types = dict.fromkeys(side.dtype for side in self if side)
        return f"{self.a} @ {self.b or 'its transpose'}, {' × '.join(types)}"


@cache
def _pool(dtype: str) -> Array:
    real, imaginary = np.random.default_rng(0).uniform(-1, 1, (2, _POOL_LENGTH))
    kinds = {"b": real > 0.5, "i": real * 100, "c": real + 1j * imaginary}
    return np.asarray(kinds.get(np.dtype(dtype).kind, real).astype(dtype))


def _array(side: Side, start: int) -> Array:
    shape, layout = side.shape, side.layout
    if layout == "transposed" and len(shape) > 1:
        return _array(Side((*shape[:-2], shape[-1], shape[-2]), side.dtype), start).swapaxes(-1, -2)
    width = {"sliced": shape[-1] + 3, "strided": 2 * shape[-1]}.get(layout, shape[-1])
    whole = np.resize(np.roll(_pool(side.dtype), -start), (*shape[:-1], width))
    views = {"sliced": slice(1, -2), "strided": slice(None, None, 2)}
    return whole[::-1] if layout == "reversed" else whole[..., views.get(layout, slice(None))]


def _plain(a: tuple[int, ...], b: tuple[int, ...], dtype: str) -> Product:
    return Product(Side(a, dtype), Side(b, dtype))


def awkward() -> list[Product]:
    products = []
    for dtype in ("float32", "float64", "int64"):
        shapes = [((100,), (100,)), ((10**6,), (10**6,))]
        shapes += [((10**5, m, k), (10**5, k, n)) for m, n, k in ((1, 1, 3), (2, 2, 2), (3, 3, 3))]  # type: ignore[misc]
        shapes += [((m, 3), (3, n)) for m, n in ((10**6, 1), (10**6, 3), (4000, 16))]  # type: ignore[misc]
        products += [_plain(a, b, dtype) for a, b in shapes]
        tall = Side((500, 20_000), dtype, "transposed")
        products += [Product(tall, None), Product(tall, Side((20_000, 10), dtype))]
    return products


def large() -> list[Product]:
    types = ("float32", "float64", "complex64", "complex128")
    return [_plain((n, n), (n, n), dtype) for dtype in types for n in (256, 1024, 2048, 3000, 4096)]


def random_product(seed: int) -> Product:
    """Sizes are log-uniform, under a cap on the work."""
    draw = random.Random(seed)
    a_type, b_type = draw.choices(list(_TYPES), [weight for weight, _ in _TYPES.values()], k=2)
    b_type = b_type if draw.random() < 0.05 else a_type
    a_layout, b_layout = draw.choices(list(_LAYOUTS), list(_LAYOUTS.values()), k=2)
    batched, form = draw.choice(("", "", "", "", "", "", "a", "b", "ab", "ab")), draw.random()
    while True:
        batches, m, n, k = (round(_LONGEST ** draw.random()) for _ in range(4))
        batches = batches if batched else 1
        m, n = 1 if form < 0.06 else m, 1 if 0.04 < form < 0.12 else m if form > 0.95 else n
        a, b = (*[batches] * ("a" in batched), m, k), (*[batches] * ("b" in batched), k, n)
        fits = math.prod(a) + math.prod(b) + batches * m * n <= _MOST_ELEMENTS
        if fits and batches * m * n * k <= min(_TYPES[a_type][1], _TYPES[b_type][1]):
            break
    left = Side((k,) if a == (1, k) else a, a_type, a_layout)
    if form > 0.95 and len(left.shape) > 1 and batched != "b":
        return Product(left, None)
    return Product(left, Side((k,) if b == (k, 1) else b, b_type, b_layout))


def products_of(suite: str) -> list[Product]:
    """A suite's name, or `random:N` for the first N problems."""
    name, _, count = suite.partition(":")
    if name != "random" and not count:
        return awkward() if name == "awkward" else large()
    if name != "random" or not (count or "1").isdecimal() or count.strip("0") == "" != count:
        raise ValueError(f"{suite!r} is not a suite; write {name}, or random:N for N problems")
    return [random_product(seed) for seed in range(int(count or RANDOM_COUNT))]
