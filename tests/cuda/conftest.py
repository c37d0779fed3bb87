import sys
from importlib.util import find_spec
from typing import Any, NamedTuple

import pytest

import gemmsmith as gs
from gemmsmith import cuda, verify
from gemmsmith.cuda.device import CudaBackend
from gemmsmith.cuda.memory import Memory
from gemmsmith.operators import matmul
from gemmsmith.operators.product import Site
from tests.cuda.emulation import CUPY, HostMemory, InterpretedGpu
from tests.support import unavailable


class Place(NamedTuple):
    device: str
    memory: verify.Memory
    backend: Any

    def array(self, values, layout="dense"):
        return verify.Placed(values, layout, memory=self.memory).array

    def check(self, **fields):
        __tracebackhide__ = True
        case = verify.legal(verify.Case(self.device, **fields))
        assert verify.check(case, self.memory) is None, case


@pytest.fixture
def triton():
    if find_spec("triton") is None:
        if sys.platform != "linux":
            pytest.skip("Triton runs on Linux only")
        unavailable("Triton is not installed")


@pytest.fixture
def emulated(triton, monkeypatch):
    gpu: Any = InterpretedGpu()
    backend, site = CudaBackend(Memory(gpu, home="cupy")), Site(constant=False)
    monkeypatch.setitem(sys.modules, "cupy", CUPY)
    monkeypatch.setattr(cuda, "backend", lambda index, arrays: backend)
    monkeypatch.setattr(matmul, "_SITE", site)
    return Place(backend.device, HostMemory(), backend)


@pytest.fixture
def card():
    if not cuda.devices():
        pytest.skip("no NVIDIA GPU")
    device = cuda.devices()[0]
    assert device in gs.devices()
    return Place(device, verify.memory_for(device), cuda.backend(None, ()))


@pytest.fixture
def place(request):
    """The card if there is one, and otherwise the interpreter."""
    return request.getfixturevalue("card" if cuda.devices() else "emulated")
