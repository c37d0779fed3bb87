import warnings
from collections import Counter

import pytest
import torch

from gemmsmith.cpu.device import CpuBackend
from gemmsmith.graph.model import Model
from gemmsmith.torch.compiler.binding import CompiledGraph


@pytest.fixture(autouse=True)
def fresh_compiler():
    """Any operator that is left to torch fails a test that does not expect it."""
    torch.compiler.reset()
    with torch.no_grad(), warnings.catch_warnings():
        warnings.filterwarnings("error", "gemmsmith")
        yield


@pytest.fixture
def counts(monkeypatch):
    """How many graphs have been compiled, programs planned, weights packed and native calls made."""
    counts = Counter()

    def count(name, owner, attribute):
        original = getattr(owner, attribute)

        def counting(*arguments, **keywords):
            counts[name] += 1
            return original(*arguments, **keywords)

        monkeypatch.setattr(owner, attribute, counting)

    count("graphs", CompiledGraph, "__init__")
    count("plans", Model, "_plan")
    count("packings", CpuBackend, "pack")
    count("calls", Model, "run")
    return counts
