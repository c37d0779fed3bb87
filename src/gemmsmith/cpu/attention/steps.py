"""Adding attention to a program."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from ...core import attention as geometry
from ...core.attention import MOST_KEYS, Attention
from ...core.dtypes import UINT8
from ...core.errors import UnsupportedError
from ...core.geometry import Walk as Axes
from ...core.scope import top
from ...core.sizes import Int, ceil_div, largest, round_up, smallest
from ..compiler import jit
from ..compiler.ir import Contents
from ..host.memory import CACHE_LINE
from ..planning.cost import CLOCK
from ..planning.table import CpuTable
from ..runtime.pool import USABLE_SCRATCH
from ..runtime.program import Program, Step
from ..runtime.walks import Walk
from .dots import Dots
from .kernel import AttentionKernel, select_kernel
from .merge import Merge
from .records import PARTIAL_HEADER, Form, Forms, Heads, Job
from .task import MOST_ROWS, length_of_failure
from .tiles import Tiles

_MOST_DEPTH = 16384  # of k and v together, so that a block of each fits the scratch
_WANTED_TASKS = 48  # keys are split to make this many, whatever the threads, since the split shapes the bits
_MOST_SPLIT_ROWS = 64
_LEAST_DOT_PART, _LEAST_TILED_PART = 128, 256  # keys
_STAGING_ROWS = 16  # staging a key and its value costs about as much as meeting them with so many rows
_SOFTMAX_CYCLES = 8  # for a vector of scores
_LEAST_PER_THREAD = 6000  # cycles of work that repay another thread


class Split(NamedTuple):
    """A step's division into tasks."""

    task_rows: Int
    row_blocks: Int
    parts: int  # of the keys
    least_part: int
    tasks: Int
    threads: Int
    seconds: float  # at the top of the class


def add_attention(
    program: Program, table: CpuTable, attention: Attention, places: Mapping[str, Any]
) -> AttentionKernel | None:
    """Append one step, or two if keys are split. Gives the kernel, or None for an empty result.

    `places` has the addresses of "q", "k", "v" and "out", and of "mask" and "lengths" if they are described.
    """
    if attention.empty:
        return None
    kernel = select_kernel(table, attention)
    split, forms = split_of(table, attention, kernel, program.threads.count), _forms_of(attention)
    multiplier, tiling, rows = kernel
    code = jit.load(Tiles(multiplier, tiling, forms) if tiling else Dots(multiplier, rows, forms))
    hooks = {hook: code[name] for hook, name in (("begin", "enter"), ("end", "leave")) if name in code}
    kv_heads = attention.batches * attention.kv_heads
    partial_bytes = PARTIAL_HEADER + round_up(4 * attention.value_depth, CACHE_LINE)
    partials = None
    if split.parts > 1:
        partials = program.reserve(kv_heads * split.parts * attention.rows * partial_bytes)
    job = _job(attention, split, places, partials=partials or 0, partial_bytes=partial_bytes)
    program.add(Step(code | hooks, job, split.tasks, split.threads, split.seconds, error=_bad_length))
    if partials:
        merge = jit.load(Merge(multiplier.isa, forms.out))
        program.add(Step(merge, job, kv_heads, split.threads, 0.0, error=_bad_length))
        program.release(partials)
    return kernel


def _bad_length(code: int) -> Exception:
    return ValueError(
        f"attention is given {length_of_failure(code)} as a number of valid keys; "
        "it must be from 0 up to the length of the cache"
    )


def split_of(table: CpuTable, attention: Attention, kernel: AttentionKernel, threads: int) -> Split:
    depths = attention.depth + attention.value_depth
    if depths > _MOST_DEPTH:
        raise UnsupportedError(f"k and v have {depths} columns together; the limit is {_MOST_DEPTH}")
    multiplier, rows = kernel.multiplier, attention.rows
    kv_heads, lanes = attention.batches * attention.kv_heads, multiplier.lanes
    keys = (
        smallest(attention.keys, attention.window + attention.queries) if attention.window else attention.keys
    )
    least_part, parts = _LEAST_TILED_PART if kernel.tiling else _LEAST_DOT_PART, 1
    if top(rows) <= _MOST_SPLIT_ROWS:
        parts = max(1, min(top(keys) // least_part, ceil_div(_WANTED_TASKS, top(kv_heads))))
    # Cycles for each key of a KV head. The dot method spends about as much again on loading and on sums.
    per_vector = math.ceil(depths * multiplier.cycles / multiplier.depth) + _SOFTMAX_CYCLES
    per_key = ceil_div(rows + _STAGING_ROWS, lanes) * per_vector
    if kernel.tiling is None:
        per_key = (rows + 2) * ceil_div(per_vector + 2 * lanes, lanes)
    cycles = kv_heads * keys * per_key
    used = min(threads, max(1, top(cycles) // _LEAST_PER_THREAD))
    task_rows, blocks = rows, 1
    if kernel.tiling:
        # Its queries and sums should leave half of L2 to the keys and values that pass through.
        most = min(table.cpu.caches.l2, USABLE_SCRATCH // 4) // 2 // (4 * depths)
        most = max(min(most, MOST_ROWS) // lanes, 1)
        blocks = _row_blocks(ceil_div(top(rows), lanes), most, top(kv_heads) * parts, used, lanes)
        task_rows = round_up(ceil_div(rows, blocks), lanes)
        blocks = ceil_div(rows, task_rows)
    wanted = smallest(used, largest(1, cycles // _LEAST_PER_THREAD))
    return Split(
        task_rows, blocks, parts, least_part, kv_heads * parts * blocks, wanted, top(cycles) / used / CLOCK
    )


def _row_blocks(vectors: int, most: int, others: int, threads: int, lanes: int) -> int:
    """Into how many blocks to cut a KV head's vectors of rows: each stages the keys again."""

    def time(blocks: int) -> float:
        # Half a task stands for what the last thread is late by, since tasks and threads are uneven.
        rounds = ceil_div(others * blocks, threads) + 0.5 * (threads > 1)
        return rounds * (ceil_div(vectors, blocks) * lanes + _STAGING_ROWS)

    fewest = ceil_div(vectors, most)
    return min(range(fewest, min(vectors, fewest + 4 * threads) + 1), key=time)


def _forms_of(attention: Attention) -> Forms:
    def form(heads: geometry.Heads, columns: Int) -> Form:
        dtype = heads.dtype if heads.dtype.is_float else UINT8
        return Form(dtype, heads.step == dtype.itemsize or columns <= 1)

    def cache_form(heads: geometry.Heads, columns: Int) -> Form:
        plain = form(heads, columns)
        return plain._replace(transposed=not plain.contiguous and heads.row == heads.dtype.itemsize)

    q, out = form(attention.q, attention.depth), form(attention.out, attention.value_depth)
    k, v = cache_form(attention.k, attention.depth), cache_form(attention.v, attention.value_depth)
    return Forms(q, k, v, out, attention.mask and form(attention.mask, attention.keys))


def _job(attention: Attention, split: Split, places: Mapping[str, Any], **partials: Any) -> Contents:
    arrays = {name: getattr(attention, name) for name in Forms._fields}
    # A positive scale keeps the scores' order, so without a mask to add it can wait for the exponent.
    waits = attention.mask is None and 1e-30 < attention.scale < 1e30
    return Job.of(
        **{name: heads and Heads.encode(heads, places[name]) for name, heads in arrays.items()},
        lengths=0 if attention.lengths is None else places["lengths"],
        length_walk=Walk.encode(attention.lengths or Axes()),
        length_offset=attention.length_offset,
        kv_heads=attention.kv_heads,
        group=attention.group,
        queries=attention.queries,
        keys=attention.keys,
        depth=attention.depth,
        value_depth=attention.value_depth,
        lead=0 if attention.causal else 2 * MOST_KEYS,
        window=min(attention.window or MOST_KEYS, MOST_KEYS),
        scale=1.0 if waits else attention.scale,
        to_exponent=math.log2(math.e) * (attention.scale if waits else 1.0),
        task_rows=split.task_rows,
        row_blocks=split.row_blocks,
        parts=split.parts,
        least_part=split.least_part,
        **partials,
    )
