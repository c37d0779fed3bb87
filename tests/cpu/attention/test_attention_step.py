"""The attention step on each instruction set, with what only models use: lengths and windows."""

from dataclasses import replace

import numpy as np
import pytest

from gemmsmith.core.arrays import Spec, dense_strides
from gemmsmith.core.attention import describe_attention
from gemmsmith.core.dtypes import BFLOAT16, FLOAT32
from gemmsmith.cpu.attention import steps, tiles
from gemmsmith.cpu.attention.kernel import select_kernel
from gemmsmith.cpu.compiler import jit
from gemmsmith.cpu.device import host_backend
from gemmsmith.cpu.host.machine import Cpu
from gemmsmith.cpu.isa.amx import AMX
from gemmsmith.cpu.planning.table import CpuTable
from gemmsmith.verify import attention as verify
from gemmsmith.verify.attention import FAMILY_SIZE, AttentionCase
from tests.cpu.attention import emulated_amx

ISAS = verify.attention_instruction_sets()
XEON = CpuTable(Cpu("x86_64", frozenset(AMX.features), cores=16))


def described(batches, heads, kv_heads, queries, keys, depth, dtype=FLOAT32):
    shapes = (batches, heads, queries, depth), *[(batches, kv_heads, keys, depth)] * 2
    return describe_attention(*(Spec(shape, dense_strides(shape, dtype.itemsize), dtype) for shape in shapes))


@pytest.mark.parametrize("isa", ISAS)
def test_random_cases(isa, exhaustive):
    families = 24 if exhaustive else 4 if isa == ISAS[0] else 2
    report = verify.check_attention(isa, range(families * FAMILY_SIZE))
    assert report.ok, report


def test_the_tile_unit_under_emulation(monkeypatch, exhaustive):
    backend = emulated_amx.backend(monkeypatch)
    assert select_kernel(backend, described(1, 1, 1, 64, 64, 64, BFLOAT16)).name.startswith("amx")
    cases = [verify.random_case("amx", seed) for seed in range((24 if exhaustive else 2) * FAMILY_SIZE)]
    cases = [case for case in cases if case.q == case.kv == "bfloat16" and case.queries * case.group > 8]
    assert len(cases) > 10
    for case in cases:
        assert verify.check_case(case, backend) is None, case


def test_the_tile_units_own_instructions_compile():
    attention = described(1, 1, 1, 64, 64, 64, BFLOAT16)
    multiplier, tiling, _ = select_kernel(XEON, attention)
    assert "tdpbf16ps" in jit.assembly_of(tiles.Tiles(multiplier, tiling, steps._forms_of(attention)))


@pytest.mark.parametrize("queries", [1, 12])
@pytest.mark.parametrize("window", [None, 1, 64, 65, 700])
def test_a_decoders_cache(queries, window):
    case = AttentionCase(ISAS[0], batches=2, group=3, queries=queries, keys=2048, causal=True)
    assert verify.check_case(replace(case, lengths=True, window=window)) is None


@pytest.mark.parametrize("length", [-1, 601, -(2**31), 2**31 - 1])
def test_a_length_outside_the_cache_is_an_error(length):
    q, cache = np.ones((2, 1, 1, 16), np.float32), np.ones((2, 1, 600, 16), np.float32)
    arrays = {"q": q, "k": cache, "v": cache, "out": q.copy(), "lengths": np.int32([600, length])}
    with pytest.raises(ValueError, match=f"given {length} as a number of valid keys"):
        verify.run_step(host_backend(), arrays, AttentionCase(causal=True))


def test_the_checker_notices_a_diagonal_that_is_one_off(monkeypatch):
    job = steps.Job.of
    monkeypatch.setattr(steps.Job, "of", lambda **fields: job(**fields | {"lead": 1}))
    assert "wrong" in verify.check_case(AttentionCase(ISAS[0], queries=20, keys=100, causal=True))


@pytest.mark.parametrize(
    "sizes",
    [
        (1, 12, 12, 512, 512, 64),
        (1, 1, 1, 2048, 2048, 64),
        (1, 32, 8, 1, 4096, 128),
        (1, 32, 1, 1, 8192, 128),
    ],
)
def test_sixteen_cores_get_even_shares(sizes):
    attention = described(*sizes)
    split = steps.split_of(XEON, attention, select_kernel(XEON, attention), 16)
    assert split.threads == 16
    assert split.tasks / (-(-split.tasks // 16) * 16) > 0.9
