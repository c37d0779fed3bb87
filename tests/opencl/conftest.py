from dataclasses import replace

import pytest

import gemmsmith as gs
from gemmsmith import opencl
from gemmsmith.verify import OpenClMemory
from tests.support import unavailable


@pytest.fixture
def queue():
    """The library's own queue. Its context is shared by all tests, and so are the programs built in it."""
    if "opencl:0" not in gs.devices():
        unavailable("no OpenCL runtime; install pocl-opencl-icd")
    return opencl.queue()


@pytest.fixture
def memory(queue):
    return OpenClMemory(queue)


@pytest.fixture
def pretend(queue, monkeypatch):
    """Gives a queue on a new context, whose device the library takes to have the given properties."""
    import pyopencl as cl

    from gemmsmith.opencl import device
    from gemmsmith.opencl.profile import read_profile

    real = read_profile(queue.device)

    def make(**properties):
        monkeypatch.setattr(device, "read_profile", lambda _: replace(real, **properties))
        return cl.CommandQueue(cl.Context([queue.device]))

    return make
