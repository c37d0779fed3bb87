"""Weights in blocks on AMX. Its tile instructions are emulated, so the code around them runs on any CPU."""

import pytest

import gemmsmith as gs
from gemmsmith import cpu
from gemmsmith.cpu.compiler.isa import Isa
from gemmsmith.cpu.isa import amx_blocks
from gemmsmith.cpu.isa.x86 import X86
from gemmsmith.verify import Case, check, legal
from tests.cpu.attention import emulated_amx

FORMATS = [
    "Q4_K",
    *(pytest.param(name, marks=pytest.mark.exhaustive) for name in ("Q4_0", "Q8_0", "Q5_0", "IQ4_XS", None)),
]


@pytest.mark.parametrize("name", FORMATS)
def test_under_emulation(name, monkeypatch):
    emulated = emulated_amx.backend(monkeypatch, amx_blocks.kernels)
    monkeypatch.setattr(X86, "look_up_bytes", Isa.look_up_bytes)  # this CPU may have no 64-byte shuffle
    monkeypatch.setattr(cpu, "backend", lambda *_: emulated)
    kernel = next(
        k.name for k in gs.kernels() if k.name.startswith(f"amx_interleaved_q8s{8 if name == 'Q8_0' else 4}")
    )
    base = Case(
        kernel=kernel,
        entry="layer",
        b="uint4",
        b_format=name,
        quantize_input="block",
        b_scale="block",
        b_zero="block",
    )
    for m, n, k in [(1, 16, 256), (37, 83, 300), (70, 130, 1300)]:
        case = legal(base.but(m=m, n=n, k=k))
        assert (problem := check(case)) is None, f"{problem}\n{case.command}"
