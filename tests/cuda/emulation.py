"""A card that is not there: host memory behind CuPy's interface, and kernels that run in the interpreter."""

import ctypes
import math
from contextlib import nullcontext
from types import SimpleNamespace

from gemmsmith import verify
from gemmsmith.cuda.cards import Card
from gemmsmith.cuda.launch import is_ptx
from tests.cuda.ptx_emulator import emulate

# So few processors that a persistent program takes several tiles, and an ordinal that no real card has.
H100 = Card(0, "H100", 90, 132, 232448, 50 << 20, 1.98e9, 3.35e12)
A100 = Card(0, "A100", 80, 108, 166912, 40 << 20, 1.41e9, 1.56e12)
EMULATED = H100._replace(ordinal=99, name="emulated", processors=4)


class HostArray:
    __module__ = "cupy"
    device = SimpleNamespace(id=EMULATED.ordinal)

    def __init__(self, values):
        self.values = values
        self.shape, self.strides, self.dtype, self.nbytes = (
            values.shape,
            values.strides,
            values.dtype,
            values.nbytes,
        )
        self.data = SimpleNamespace(ptr=values.ctypes.data)

    def get(self):
        return self.values.copy()

    def copy(self, order):
        return HostArray(self.values.copy(order))


def _empty(shape, dtype):
    """Full of NaN, and ending within 16 bytes of an unmapped page."""
    size = math.prod(shape) * dtype.itemsize
    memory = verify.guarded(size + -size % 16)
    memory[:] = 0xFF
    return HostArray(memory[:size].view(dtype).reshape(shape))


CUPY = SimpleNamespace(
    empty=_empty,
    cuda=SimpleNamespace(Device=nullcontext, get_current_stream=lambda ordinal: SimpleNamespace(ptr=0)),
)


class HostMemory(verify.Memory):
    def can_hold(self, view):
        whole = view.dtype.isnative and view.offset % view.dtype.itemsize == 0
        return whole and "int4" not in view.dtype.name

    def cut(self, buffer, view):
        return HostArray(view.of(buffer))

    def download(self, array):
        return array.get() if isinstance(array, HostArray) else array


class InterpretedGpu:
    card, driver_version = EMULATED, "none"

    def __init__(self):
        self.launched = []
        self.uploads = 0

    def load(self, launches):
        from tests.cuda.interpreter import interpret

        def run(addresses, stream):
            self.launched += launches
            for launch in launches:
                (emulate if is_ptx(launch.kernel) else interpret)(launch, addresses)

        return run

    def upload(self, address, values, stream):
        self.uploads += 1
        ctypes.memmove(address, values.ctypes.data, values.nbytes)

    def wait(self, stream):
        pass

    def is_capturing(self, stream):
        return False
