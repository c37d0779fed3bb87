import re

import numpy as np
import pytest

import gemmsmith as gs
from tests.support import run_python

A, B = np.ones((24, 40), np.float32), np.ones((40, 32), np.float32)


def test_kernel_names_are_distinct_and_follow_the_pattern(device):
    names = [kernel.name for kernel in gs.kernels(device)]
    assert len(set(names)) == len(names) > 0
    assert all(re.fullmatch(r"[a-z0-9]+(_[a-z0-9]+){3,}", name) for name in names), names


def test_every_listed_device_is_accepted():
    assert "cpu" in gs.devices()
    for device in gs.devices():
        assert gs.kernels(device)


@pytest.mark.parametrize("explain", [lambda: gs.explain(A, B), lambda: gs.Gemm(B).explain(A)])
def test_explain_accounts_for_every_kernel(explain):
    explanation = explain()
    assert sorted(c.name for c in explanation.candidates) == sorted(kernel.name for kernel in gs.kernels())
    able = {c.name: c.estimate for c in explanation.candidates if c.rejected is None}
    assert 0 < able[explanation.chosen] == min(able.values()) < 1
    for candidate in explanation.candidates:
        assert re.search(f"{candidate.name} .*{re.escape(candidate.rejected or '')}", str(explanation))


def test_explain_runs_nothing():
    out = np.full((24, 32), 7, np.float32)
    gs.explain(A, B, out=out)
    gs.Gemm(B).explain(A, out=out, accumulate=True)
    assert (out == 7).all()


def test_a_named_kernel_is_chosen_or_refused_with_the_reason():
    for candidate in gs.explain(A, B).candidates:
        if candidate.estimate is not None:
            assert gs.explain(A, B, kernel=candidate.name).chosen == candidate.name
        else:
            with pytest.raises(gs.UnsupportedError, match=re.escape(str(candidate.rejected))):
                gs.matmul(A, B, kernel=candidate.name)


def test_max_isa_limits_the_table():
    code = "print({kernel.name.split('_')[0] for kernel in gs.kernels()})"
    assert run_python(code, GEMMSMITH_MAX_ISA="generic") == "{'generic'}"


def test_an_unknown_max_isa_is_named():
    code = """
        try:
            gs.kernels()
        except ValueError as error:
            print(error)
    """
    assert re.search("GEMMSMITH_MAX_ISA.*avx3.*generic", run_python(code, GEMMSMITH_MAX_ISA="avx3"))
