"""What is planned for each x86 CPU. That depends only on a CPU's description, so none need be present."""

import functools
from collections import defaultdict

import pytest

from gemmsmith.core.selection import select
from gemmsmith.cpu.host.machine import Cpu
from gemmsmith.cpu.host.system.base import Caches
from gemmsmith.cpu.isa import amx, avx2, avx512
from gemmsmith.cpu.planning import steps
from gemmsmith.cpu.planning.table import CpuTable
from gemmsmith.cpu.runtime.program import Program, Threads
from gemmsmith.verify import Case, Trial, legal

KIB, MIB = 1 << 10, 1 << 20
CPUS = {
    name: Cpu("x86_64", frozenset(isa.features), name, Caches(*caches), cores=16)
    for name, isa, caches in [
        ("znver3", avx2.AVX2, (32 * KIB, 512 * KIB, 32 * MIB)),
        ("znver5", avx512.AVX512_BF16, (48 * KIB, MIB, 32 * MIB)),
        ("sapphirerapids", amx.AMX, (48 * KIB, 2 * MIB, 105 * MIB)),
    ]
}
table_of = functools.cache(lambda name: CpuTable(CPUS[name]))


def chosen(name, **fields):
    return select(table_of(name), Trial(legal(Case(**fields))).problem(), threads=1)[0]


@pytest.mark.parametrize("name", CPUS)
@pytest.mark.parametrize("empty", ["m", "n"])
def test_an_empty_product_gets_a_kernel_where_arithmetics_compete(name, empty):
    sizes = {"m": 8, "n": 8, "k": 64, empty: 0}
    assert chosen(name, b="int4", b_scale="block", **sizes) in table_of(name).kernels()


def test_an_a_beyond_a_near_l3_is_staged():
    assert chosen("znver3", m=4096, n=512, k=4096).method.name == "interleaved"


@pytest.mark.parametrize("name", ["znver5", "sapphirerapids"])
def test_four_columns_get_a_tile_of_four_dot_products(name):
    assert chosen(name, m=512, n=4, k=768).name == "avx512_dot_f32_6x4"


@pytest.mark.parametrize(("b_layout", "fetched"), [("dense", 0), ("transposed", 64)])
def test_a_matrix_unit_prefetches_an_unpacked_b_only_along_its_runs(b_layout, fetched, monkeypatch):
    monkeypatch.setattr(steps.jit, "load", lambda generator: {})
    table = table_of("sapphirerapids")
    problem = Trial(Case(a="int8", b="int8", m=64, n=2048, k=2048, b_layout=b_layout)).problem()
    (kernel,) = (kernel for kernel in table.kernels() if kernel.name == "amx_interleaved_s8_32x32")
    step = steps.product_step(Program(Threads(None, 1)), table, problem, kernel, defaultdict(int))
    assert step.record.value("prefetch").value("step") == fetched
