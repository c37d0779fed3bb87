"""What the OpenCL benchmark times. Each holds `copies` of the operands, and takes them in turn."""

import ctypes
import itertools
from ctypes import byref, c_float, c_size_t, c_void_p
from functools import cache, partial
from importlib.util import find_spec
from typing import Any, Protocol

import numpy as np
import pyopencl as cl
import pyopencl.array
from numpy.typing import NDArray

import gemmsmith as gs
from gemmsmith.core.arrays import as_array, export, host_array
from gemmsmith.core.dtypes import FLOAT32
from gemmsmith.opencl.samples import Sample
from gemmsmith.opencl.timing import Call, Stopwatch

_ROW_MAJOR, _AS_GIVEN, _TRANSPOSED = 101, 111, 112


class Contender(Protocol):
    kernel: str | None

    def result(self) -> NDArray[Any]:
        """Warm every copy, and give the product."""

    def seconds(self, duration: float) -> float: ...


class _OnQueue:
    kernel: str | None = None

    def __init__(self, stopwatch: Stopwatch) -> None:
        self._stopwatch = stopwatch
        self._calls: list[Call] = []
        self._out: Any = None

    def _upload(self, values: NDArray[Any]) -> Any:
        return cl.array.to_device(self._stopwatch.queue, values)

    def result(self) -> NDArray[Any]:
        for call in self._calls:
            call()
        values: NDArray[Any] = self._out.get()
        return values

    def seconds(self, duration: float) -> float:
        return self._stopwatch.seconds(self._calls, duration)


class Ours(_OnQueue):
    def __init__(self, stopwatch: Stopwatch, sample: Sample, copies: int, packed: bool, kernel: str | None):
        super().__init__(stopwatch)
        options: dict[str, Any] = sample.options | {"kernel": kernel}
        for _ in range(copies):
            a, b = self._upload(sample.a), sample.weights(self._upload(sample.b))
            if packed:
                layer = gs.Gemm(b, **options)
                product, self.kernel = partial(layer, a), layer.explain(a).chosen
            else:
                product, self.kernel = partial(gs.matmul, a, b, **options), gs.explain(a, b, **options).chosen
            self._calls.append(partial(self._call, product))

    def _call(self, product: Any) -> cl.Event:
        result = product()
        self._out = result.data if isinstance(result, gs.Quantized) else result
        event: cl.Event = self._out.events[-1]
        return event


@cache
def _clblast() -> Any:
    try:
        return ctypes.CDLL("libclblast.so.1")
    except OSError:
        return None


class ClBlast(_OnQueue):
    """SGEMM with its scratch buffer made beforehand, or SGEMV for one row."""

    name = "clblast"

    @staticmethod
    def takes(sample: Sample, stopwatch: Stopwatch) -> bool:
        plain = sample.workload.a is FLOAT32 and not sample.workload.fast_math and sample.a.ndim == 2
        return plain and _clblast() is not None

    def __init__(self, stopwatch: Stopwatch, sample: Sample, copies: int) -> None:
        super().__init__(stopwatch)
        self._queue = byref(c_void_p(stopwatch.queue.int_ptr))
        self._out = self._upload(np.zeros((len(sample.a), sample.b.shape[1]), np.float32))
        m, n, k = self._sizes = tuple(map(c_size_t, (*self._out.shape, len(sample.b))))
        zero, needed = c_size_t(0), c_size_t()
        _clblast().CLBlastSGemmTempBufferSize(
            _ROW_MAJOR, _AS_GIVEN, _AS_GIVEN, m, n, k, zero, k, zero, n, zero, n, self._queue, byref(needed)
        )
        self._scratch = cl.Buffer(stopwatch.queue.context, cl.mem_flags.READ_WRITE, max(needed.value, 4))
        self._calls = [
            partial(self._call, self._upload(sample.a), self._upload(sample.b)) for _ in range(copies)
        ]

    def _call(self, *operands: Any) -> cl.Event:
        m, n, k = self._sizes
        a, b, out = ((c_void_p(array.base_data.int_ptr), c_size_t(0)) for array in (*operands, self._out))
        alpha, beta, unit, event = c_float(1), c_float(0), c_size_t(1), c_void_p()
        ending = (self._queue, byref(event))
        arguments: tuple[Any, ...]
        if m.value == 1:
            arguments = (_TRANSPOSED, k, n, alpha, *b, n, *a, unit, beta, *out, unit, *ending)
            status = _clblast().CLBlastSgemv(_ROW_MAJOR, *arguments)
        else:
            arguments = (_AS_GIVEN, _AS_GIVEN, m, n, k, alpha, *a, k, *b, n, beta, *out, n, *ending)
            status = _clblast().CLBlastSgemmWithTempBuffer(
                _ROW_MAJOR, *arguments, c_void_p(self._scratch.int_ptr)
            )
        if status:
            raise gs.UnsupportedError(f"CLBlast gave the status {status}")
        return cl.Event.from_int_ptr(event.value or 0, retain=False)


class CuBlas:
    """Through torch, on the CUDA device of the same name."""

    name = "cublas"
    kernel: str | None = None

    @staticmethod
    def _index(stopwatch: Stopwatch) -> int | None:
        device = stopwatch.queue.device
        if "NVIDIA" not in device.vendor or find_spec("torch") is None:
            return None
        import torch

        names = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
        return names.index(device.name) if device.name in names else None

    @staticmethod
    def takes(sample: Sample, stopwatch: Stopwatch) -> bool:
        return sample.workload.b.is_float and CuBlas._index(stopwatch) is not None

    def __init__(self, stopwatch: Stopwatch, sample: Sample, copies: int) -> None:
        import torch

        self._torch, self._tf32 = torch, sample.workload.fast_math
        torch.cuda.set_device(self._index(stopwatch))
        host = [export(host_array(values), "torch") for values in (sample.a, sample.b)]
        self._operands = [[tensor.cuda() for tensor in host] for _ in range(copies)]

    def result(self) -> NDArray[Any]:
        self._torch.backends.cuda.matmul.allow_tf32 = self._tf32
        self._torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
        self._torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
        return as_array(self._torch.matmul(*self._operands[0]), "result").numpy()

    def seconds(self, duration: float) -> float:
        return self._mean(min(int(duration / self._mean(1)) + 1, Stopwatch.MOST_CALLS))

    def _mean(self, count: int) -> float:
        cuda = self._torch.cuda
        start, end = cuda.Event(enable_timing=True), cuda.Event(enable_timing=True)
        cuda._sleep(50_000 * count)  # cycles; holds the stream back while Python fills it
        start.record()
        for operands in itertools.islice(itertools.cycle(self._operands), count):
            self._torch.matmul(*operands)
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) * 1e-3 / count


PEERS: dict[str, type[ClBlast | CuBlas]] = {"clblast": ClBlast, "cublas": CuBlas}
