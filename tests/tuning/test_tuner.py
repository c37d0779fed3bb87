"""The one tuner on both back ends. Without a card, CUDA's kernels are emulated and the clock is made up."""

import itertools
import random

import numpy as np
import pytest

import gemmsmith as gs
from gemmsmith import cuda, opencl
from gemmsmith.core.errors import KernelError
from gemmsmith.tuning import rig_for, tuner

SHAPE = (24, 40, 48)


@pytest.fixture(params=["opencl", "cuda"])
def backend(request, tmp_path, monkeypatch):
    """With an empty tuning file."""
    monkeypatch.setenv("GEMMSMITH_CACHE_DIR", str(tmp_path))
    if request.param == "opencl":
        from gemmsmith.opencl.winners import tuning_file

        fresh = tuning_file(request.getfixturevalue("queue").device)
        backend = opencl.backend(0, ())
    else:
        from gemmsmith.cuda import rig, winners

        backend = request.getfixturevalue("card" if cuda.devices() else "emulated").backend
        fresh = winners.tuning_file(backend.memory.gpu)
        if not cuda.devices():
            seconds = itertools.cycle([3e-6, 1e-6, 2e-6])
            monkeypatch.setattr(rig.Rig, "record", lambda *_: (lambda time: lambda _: time)(next(seconds)))
            monkeypatch.setattr(rig.Rig, "copies_past_cache", lambda *_: 1)
    fresh.revision = random.getrandbits(60)  # so that nothing selected under another file is reused
    monkeypatch.setattr(backend, "tuning", fresh)
    return backend


def tune_some(backend, count):
    """Interrupts when candidate `count` + 1 is announced."""
    seen = itertools.count()

    def progress(fraction, text):
        assert 0 <= fraction <= 1
        if next(seen) == count:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        tuner.tune(backend.device, [SHAPE], ["float16"], 1e6, progress)


def test_an_interrupted_search_keeps_what_it_found(backend):
    tune_some(backend, 1)
    assert len(backend.tuning.read()) == 1


@pytest.mark.parametrize("fault", ["writes nothing", "does not build"])
def test_a_faulty_candidate_never_wins(fault, backend, monkeypatch):
    def plan(*_):
        if fault == "does not build":
            raise KernelError(fault)

    monkeypatch.setattr(type(rig_for(backend.device)), "plan", lambda *_: plan)
    tune_some(backend, 4)
    assert backend.tuning.read() == {}


def test_the_budget_ends_the_search_and_selection_takes_the_winner(backend):
    [result, *_] = tuner.tune(backend.device, [SHAPE], ["float16"], 2.0, lambda *_: None)
    assert (result["shape"], result["packed"], result["wrong"]) == (list(SHAPE), True, 0)
    assert result["speedup"] >= 1
    m, n, k = SHAPE
    layer, a = gs.Gemm(np.ones((k, n), np.float16), device=backend.device), np.ones((m, k), np.float16)
    assert layer.explain(a).chosen == result["kernel"]
    assert (layer(a) == k).all()


def test_the_tuner_names_what_it_takes():
    with pytest.raises(ValueError, match="'float64' is not a kind of product; use any of float32"):
        tuner.tune("cuda", None, ["float64"], 1, print)
    with pytest.raises(ValueError, match="at least 1"):
        tuner.tune("opencl", [(0, 1, 1)], None, 1, print)
