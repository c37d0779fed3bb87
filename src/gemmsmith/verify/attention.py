"""Holding attention to the reference, on each instruction set, with every array against an unmapped page."""

import functools
import random
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

import gemmsmith as gs
from gemmsmith import reference
from gemmsmith.core.arrays import host_array
from gemmsmith.core.attention import describe_attention
from gemmsmith.core.dtypes import as_dtype
from gemmsmith.core.scope import Scope
from gemmsmith.cpu.attention.kernel import instruction_sets
from gemmsmith.cpu.device import CpuBackend, host_backend
from gemmsmith.operators.attention import spec_in
from gemmsmith.reference.expected import Array
from gemmsmith.verify.memory import Placed
from gemmsmith.verify.table import Failure, Report

FAMILY_SIZE = 20  # neighbouring seeds share their types and steps, and so their compiled code
_FAMILIES = {"smoke": 2, "quick": 7, "full": 13}

_F32, _F16, _BF16 = "float32", "float16", "bfloat16"
_CONTIGUOUS = "dense", "padded", "unaligned", "pitched"
_STRIDED, _TRANSPOSED = ("strided", "reversed"), ("transposed", "pitched_transposed")
# The types of q, of k and v, of out and of the mask, and the layouts to choose among.
_FORMS = (
    (_F32, _F32, _F32, None, _CONTIGUOUS),
    (_BF16, _BF16, _BF16, "bool", _CONTIGUOUS),
    (_F32, _F32, _F32, _F32, _STRIDED),
    (_F16, _F16, _F16, _F16, _CONTIGUOUS),
    (_BF16, _BF16, _BF16, None, _CONTIGUOUS),
    (_F32, _F32, _F32, "bool", _CONTIGUOUS),
    (_BF16, _BF16, _F32, _BF16, _TRANSPOSED),
    (_F32, _BF16, _F32, "float64", _CONTIGUOUS),
    (_F16, _F16, _F16, "bool", _STRIDED),
    (_F32, _F32, _F32, _F32, _CONTIGUOUS),
    (_F32, _F32, _F32, "bool", _TRANSPOSED),
    (_BF16, _F16, _BF16, None, _STRIDED),
    (_F32, _F16, _F16, None, _CONTIGUOUS),
)
_DEPTHS = (2, 3, 7, 8, 15, 16, 17, 31, 32, 33, 48, 64, 80, 128, 130)
_KEYS = (2, 3, 7, 8, 9, 16, 31, 33, 63, 64, 65, 127, 128, 129, 200, 257, 530, 1100)
_QUERIES = (1, 1, 1, 1, 2, 3, 4, 5, 7, 9, 15, 16, 17, 33, 47, 49, 64, 65, 100, 150)


@dataclass(frozen=True)
class AttentionCase:
    isa: str = "generic"
    seed: int = 0
    batches: int = 1
    kv_heads: int = 1
    group: int = 1
    queries: int = 1
    keys: int = 1
    depth: int = 16
    value_depth: int = 16
    q: str = _F32
    kv: str = _F32
    out: str = _F32
    mask: str | None = None
    mask_varies: str = "batch query"  # and with "head"
    causal: bool = False
    window: int | None = None
    lengths: bool = False  # each batch has its own number of valid keys
    scale: float | None = None
    values: str = "random"  # or "rising" scores, which keep moving the maximum, or "nan" in some keys
    layouts: tuple[str, ...] = ("dense",) * 5  # of q, k, v, out and the mask
    edge: str = "end"

    @property
    def command(self) -> str:
        """For one that `random_case` made."""
        return f"gemmsmith verify --case 'attention {self.isa} {self.seed}'"

    @staticmethod
    def parse(text: str) -> "AttentionCase":
        _, *words = text.split()
        names = attention_instruction_sets()
        if len(words) != 2 or words[0] not in names or not words[1].isdecimal():
            raise ValueError(f"case is {text!r}; write 'attention ISA SEED', with one of {', '.join(names)}")
        return random_case(words[0], int(words[1]))


def attention_instruction_sets() -> list[str]:
    """Those on this machine that have an attention kernel of their own."""
    return instruction_sets(host_backend())


def random_case(isa: str, seed: int) -> AttentionCase:
    pick = random.Random(seed).choice
    q, kv, out, mask, layouts = _FORMS[seed // FAMILY_SIZE % len(_FORMS)]
    causal = pick((False, True))
    return AttentionCase(
        isa,
        seed,
        batches=pick((1, 1, 2)),
        kv_heads=pick((1, 2, 3)),
        group=pick((1, 1, 2, 3, 4)),
        queries=_QUERIES[seed % len(_QUERIES)],
        keys=pick(_KEYS),
        depth=pick(_DEPTHS),
        value_depth=pick(_DEPTHS),
        q=q,
        kv=kv,
        out=out,
        mask=mask,
        mask_varies=pick(("", "batch", "query", "batch head", "batch head query")),
        causal=causal,
        window=pick((None, None, 1, 20, 300)) if causal else None,
        lengths=pick((False, False, True)),
        scale=pick((None, None, None, 0.5, -0.2, 0.0)),
        values=pick(("random", "rising", "nan")),
        layouts=tuple(pick(layouts) for _ in range(5)),
        edge=pick(("start", "end")),
    )


def jobs(level: str) -> dict[str, Callable[..., Report]]:
    """For `gemmsmith verify`, by name."""
    seeds = range(_FAMILIES[level] * FAMILY_SIZE)
    return {
        f"{isa}_attention": functools.partial(check_attention, isa, seeds)
        for isa in attention_instruction_sets()
    }


def check_attention(
    isa: str, seeds: Iterable[int], announce: Callable[[Any], object] = lambda case: None
) -> Report:
    report = Report(f"{isa}_attention")
    for case in (random_case(isa, seed) for seed in seeds):
        announce(case)
        try:
            problem = check_case(case)
        except Exception as error:
            problem = f"{type(error).__name__}: {error}"
        report.ran += 1
        if problem:
            report.failures.append(Failure(case, f"{problem}\n  {case}"))
    return report


def check_case(case: AttentionCase, backend: CpuBackend | None = None) -> str | None:
    """What is wrong, or None. It runs on one thread and on three, which must give the same bits."""
    values = _draw(case)
    names = [name for name in ("q", "k", "v", "out", "mask", "lengths") if name in values]
    layouts = dict(zip(("q", "k", "v", "out", "mask"), case.layouts, strict=True))
    results = []
    for threads in (1, 3):
        placed = {name: Placed(values[name], layouts.get(name, "dense"), case.edge) for name in names}
        with gs.num_threads(threads):
            run_step(backend or _backend(case.isa), {name: placed[name].array for name in names}, case)
        out = placed.pop("out")
        if out.changed_outside() or any(array.changed() for array in placed.values()):
            return "memory outside the result was written"
        results.append(out.current)
    for batch, result in enumerate(results[0]):
        if problem := _expected(case, values, batch).mismatch(result):
            return f"in batch {batch}, {problem}"
    alone, shared = (result.astype(np.float32) for result in results)
    return None if np.array_equal(alone, shared, equal_nan=True) else "the bits depend on the threads"


def run_step(backend: CpuBackend, arrays: dict[str, Array], case: AttentionCase) -> None:
    """As a model's program would, since lengths and windows are not among `gs.attention`'s arguments."""
    arrays = {name: array.view(np.uint8) if array.dtype == bool else array for name, array in arrays.items()}
    with Scope().active() as scope:
        specs: dict[str, Any] = {
            name: spec_in(scope, name, host_array(array)) for name, array in arrays.items()
        }
        attention = describe_attention(**specs, causal=case.causal, scale=case.scale, window=case.window)
        run = backend.plan_attention(attention, "numpy")
    if run(*arrays.values()) is None:
        raise AssertionError("the plan declined its own arrays")


@functools.cache
def _backend(isa: str) -> CpuBackend:
    return CpuBackend(host_backend().cpu, isa)


def _draw(case: AttentionCase) -> dict[str, Array]:
    rng, heads = np.random.default_rng(case.seed), case.kv_heads * case.group
    q = rng.standard_normal((case.batches, heads, case.queries, case.depth))
    k, v = (
        rng.standard_normal((case.batches, case.kv_heads, case.keys, depth))
        for depth in (case.depth, case.value_depth)
    )
    if case.values == "rising":
        k *= np.linspace(1, 30, case.keys)[:, None]
    for array in (k, v, v) if case.values == "nan" and case.keys else ():
        array[rng.integers(case.batches), 0, rng.integers(case.keys), -1] = np.nan
    arrays = {}
    if case.lengths:
        arrays["lengths"] = rng.integers(0, case.keys, case.batches, np.int32, endpoint=True)
        for batch, length in enumerate(arrays["lengths"]):
            k[batch, :, length:] = v[batch, :, length:] = np.nan
    if case.mask:
        axes = {"batch": case.batches, "head": heads, "query": case.queries}
        shape = (*(size if axis in case.mask_varies else 1 for axis, size in axes.items()), case.keys)
        # Runs of hidden keys at each end, so that whole blocks and whole rows are hidden too.
        first, stop = rng.integers(-case.keys, 2 * case.keys + 1, (2, *shape[:-1], 1))
        keys = np.arange(case.keys)
        seen = (keys >= first // 3) & (keys < stop + case.keys * 2 // 3) & (rng.random(shape) < 0.9)
        biases = np.where(seen, rng.standard_normal(shape), -np.inf)
        arrays["mask"] = seen if case.mask == "bool" else _as(biases, case.mask)
    out = _as(np.full((*q.shape[:-1], case.value_depth), 7.0), case.out)
    return arrays | {"q": _as(q, case.q), "k": _as(k, case.kv), "v": _as(v, case.kv), "out": out}


def _as(values: Array, dtype: str) -> Array:
    return values.astype(as_dtype(dtype, "case").numpy)


def _expected(case: AttentionCase, values: dict[str, Array], batch: int) -> reference.Expected:
    """Lengths, the diagonal that follows them and the window all become part of the mask."""
    length = int(values["lengths"][batch]) if case.lengths else case.keys
    keys, seen = np.arange(case.keys), np.arange(case.keys) < length
    if case.causal:
        diagonal = max(length - case.queries, 0) if case.lengths else length - case.queries
        last = np.minimum(np.arange(case.queries) + diagonal, length - 1)[:, None]
        seen = (keys <= last) & (keys > last - (case.window or case.keys))
    mask = values["mask"][batch % len(values["mask"])] if case.mask else np.True_
    mask = mask & seen if mask.dtype == bool else np.where(seen, mask.astype(np.float64), -np.inf)
    q, k, v = (values[name][batch] for name in "qkv")
    return reference.attention(q, k, v, mask=mask, scale=case.scale, out_dtype=values["out"].dtype)
