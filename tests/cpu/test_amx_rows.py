"""The tile unit, emulated, reads whole tiles of a narrow product's rows where they lie."""

import pytest

from gemmsmith import cpu
from gemmsmith.cpu.isa import amx
from gemmsmith.verify import Case, check, legal, memory_for
from tests.cpu.attention import emulated_amx

KERNEL = "amx_interleaved_s8_32x32"


@pytest.mark.parametrize("a_layout", ["dense", "pitched", "reversed"])
def test_lent_and_copied_rows_mix(monkeypatch, a_layout):
    emulated = emulated_amx.backend(
        monkeypatch, lambda cpu: [k for k in amx.kernels(cpu) if k.name == KERNEL]
    )
    monkeypatch.setattr(cpu, "backend", lambda *_: emulated)
    base = Case(kernel=KERNEL, entry="layer", a="int8", b="int8", a_layout=a_layout, n=40, repeated=True)
    for m, k in [(16, 64), (48, 128), (75, 128), (65, 64), (32, 100), (32, 4224)]:
        case = legal(base.but(m=m, k=k))
        assert (problem := check(case, memory_for("cpu"))) is None, f"{problem}\n{case.command}"
