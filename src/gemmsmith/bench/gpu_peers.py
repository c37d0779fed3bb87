"""Other libraries on the same GPU: NVIDIA's through torch, and CLBlast."""

import ctypes
import functools
from collections.abc import Callable, Iterator, Sequence
from ctypes import byref, c_float, c_size_t, c_void_p
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from typing import Any, cast

import numpy as np

import gemmsmith as gs
from gemmsmith.core.arrays import export, host_array
from gemmsmith.core.dtypes import FLOAT16, FLOAT32, UINT8
from gemmsmith.core.tuning import Rig, Timer
from gemmsmith.tuning.samples import Sample

Call = Callable[[], Any]
_ROW_MAJOR, _AS_GIVEN, _TRANSPOSED, _CROSS_CORRELATION = 101, 111, 112, 151  # CLBlast's constants
_GATED_TAIL = "template <typename T> T tail(T x, T r, T g) { return x + r > T(0) ? (x + r) * g : T(0); }"


@dataclass(frozen=True)
class Contender:
    name: str
    library: str
    make: Callable[[], Call]
    """A call with its own copy of the operands, which gives the result on the device."""
    record: Callable[[Sequence[Call]], Timer]
    nbytes: int
    bare: bool = False
    """It leaves out the bias and all that follows, which favours it."""
    arrange: Callable[[Any], Any] = np.asarray
    """From its result on the host to gemmsmith's order of axes."""
    kernel_of: Callable[[Call], str] | None = None


def _channels_last(values: Any) -> Any:
    return values.transpose(0, 2, 3, 1)


def _nvidia(rig: Rig, sample: Sample) -> Iterator[Contender]:
    """On the CUDA device of the same name. Where torch has several ways, the fastest counts."""
    if (
        "NVIDIA" not in rig.name
        or find_spec("torch") is None
        or (sample.a.ndim == 3 and sample.kind.b.bits <= 8)
    ):
        return
    import torch

    from gemmsmith.cuda.timing import Stopwatch

    names = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    if rig.name not in names or (sample.filter and sample.kind.b.bits <= 8):
        return
    family, _, index = rig.backend.device.partition(":")
    ordinal = int(index) if family == "cuda" else names.index(rig.name)
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = sample.kind.fast_math
    torch.backends.cudnn.benchmark = True

    def upload(values: Any) -> Any:
        return export(host_array(values), "torch").to(f"cuda:{ordinal}")

    record = Stopwatch(ordinal).record
    for name, function, operands, details in _torch_ways(torch, sample, upload):
        nbytes = sum(operand.nbytes for operand in operands)
        yield Contender(name, "cublas", partial(_with_copies, function, operands), record, nbytes, **details)


def _with_copies(function: Callable[..., Any], operands: list[Any]) -> Call:
    return partial(function, *(operand.clone() for operand in operands))


def _torch_ways(
    torch: Any, sample: Sample, upload: Callable[[Any], Any]
) -> Iterator[tuple[str, Callable[..., Any], list[Any], dict[str, Any]]]:
    kind, functional = sample.kind, torch.nn.functional
    a = upload(sample.a)
    if sample.filter:
        filters = upload(sample.b).permute(3, 2, 0, 1).contiguous(memory_format=torch.channels_last)
        operands = [a.permute(0, 3, 1, 2), filters, upload(sample.options["bias"])]
        settings = {name: [sample.geometry.get(name, 1)] * 2 for name in ("stride", "padding", "dilation")}
        settings["groups"] = sample.geometry["groups"]
        fused = partial(torch.cudnn_convolution_relu, **settings)
        yield "cuDNN fused", fused, operands, {"arrange": _channels_last}
        yield (
            "cuDNN",
            lambda *x: functional.conv2d(*x, **settings).relu_(),
            operands,
            {"arrange": _channels_last},
        )
        return
    b = upload(sample.b.astype(np.int8) if kind.b.bits < 8 else sample.b).mT.contiguous().mT
    if sample.a.ndim == 3:
        yield "cuBLAS", torch.matmul, [a, b], {"bare": True}
    elif not kind.a.is_float:
        yield (
            "cuBLAS int8",
            torch._int_mm,
            [(a ^ 128).view(torch.int8) if kind.a is UINT8 else a, b],
            {"bare": True},
        )
    elif sample.a_scale is not None:
        scaled = partial(torch._scaled_mm, out_dtype=torch.bfloat16, use_fast_accum=kind.fast_math)
        yield "torch._scaled_mm", scaled, [a, b, upload(sample.a_scale), upload(sample.scale)[None]], {}
    elif sample.scale is not None:
        scales = upload(sample.scale)
        real = b.float() * (scales.repeat_interleave(sample.block, 0)[: len(b)] if sample.block else scales)
        yield "cuBLAS float16", functional.linear, [a, real.T.half().contiguous()], {}
    elif kind.gated:
        operands = [upload(values) for values in (sample.options["bias"], *sample.terms.values())]
        # One pass over the result, as torch.compile would make.
        tail = torch.cuda.jiterator._create_jit_fn(_GATED_TAIL)

        def in_two(a: Any, b: Any, bias: Any, residual: Any, gate: Any) -> Any:
            return tail(torch.addmm(bias, a, b), residual, gate)

        def eagerly(a: Any, b: Any, bias: Any, residual: Any, gate: Any) -> Any:
            return torch.addmm(bias, a, b).add_(residual).relu_().mul_(gate)

        yield "cuBLASLt + one pass", in_two, [a, b, *operands], {}
        yield "cuBLASLt + eager", eagerly, [a, b, *operands], {}
    else:
        fused = partial(torch._addmm_activation, use_gelu=kind.activation != "relu")
        yield "cuBLASLt", fused, [upload(sample.options["bias"]), a, b], {}


@functools.cache
def _clblast_library() -> Any:
    try:
        return ctypes.CDLL("libclblast.so.1")
    except OSError:
        return None


def _clblast(rig: Rig, sample: Sample) -> Iterator[Contender]:
    """In float32: its float16 also sums in float16, and needs an extension that NVIDIA's driver lacks."""
    kind = sample.kind
    takes = kind.a is FLOAT32 and sample.a.ndim == 2 if not sample.filter else kind.b in (FLOAT16, FLOAT32)
    if (
        takes
        and sample.geometry.get("groups", 1) == 1
        and not kind.fast_math
        and _clblast_library() is not None
    ):
        peer = _ClBlast(rig, sample)
        arrange = _channels_last if sample.filter else np.asarray
        yield Contender("clblast", "clblast", peer.make, rig.record, peer.nbytes, bare=True, arrange=arrange)


class _ClBlast:
    """SGEMM with its scratch buffer made beforehand, SGEMV for one row, or SCONVGEMM on NCHW images."""

    def __init__(self, rig: Rig, sample: Sample) -> None:
        self._backend = cast(Any, rig.backend)
        self._sample, self._library = sample, _clblast_library()
        self._queue = byref(c_void_p(self._backend.runtime.queue.int_ptr))
        a, b = sample.a, sample.b
        shape: tuple[int, ...] = (len(a), b.shape[-1])
        needed = c_size_t()
        if sample.filter:
            outputs = (sample.filter.size - 1) // sample.filter.stride + 1
            a, b, shape = a.transpose(0, 3, 1, 2), b.transpose(3, 2, 0, 1), (*shape, outputs, outputs)
        else:
            m, n, k = self._sizes = tuple(map(c_size_t, (*shape, len(b))))
            zero = c_size_t(0)
            self._library.CLBlastSGemmTempBufferSize(
                _ROW_MAJOR,
                _AS_GIVEN,
                _AS_GIVEN,
                m,
                n,
                k,
                zero,
                k,
                zero,
                n,
                zero,
                n,
                self._queue,
                byref(needed),
            )
        self.nbytes = 4 * (a.size + b.size)
        *self._operands, self._out, self._scratch = (
            self._backend.copy(host_array(values.astype(np.float32)), None)
            for values in (a, b, np.zeros(shape), np.zeros(needed.value // 4 + 1))
        )

    def make(self) -> Call:
        return partial(self._call, *(self._backend.copy(operand, None) for operand in self._operands))

    def _call(self, *operands: Any) -> Any:
        a, b, out = (
            (c_void_p(array.handle.base_data.int_ptr), c_size_t(0)) for array in (*operands, self._out)
        )
        alpha, beta, unit, ending = c_float(1), c_float(0), c_size_t(1), (self._queue, None)
        if filter := self._sample.filter:
            *_, channels, filters = self._sample.b.shape
            pairs = (filter.size, filter.taps, filter.taps // 2, filter.stride, 1)
            numbers = map(c_size_t, (channels, *np.repeat(pairs, 2).tolist(), filters, filter.images))
            status = self._library.CLBlastSconvgemm(_CROSS_CORRELATION, *numbers, *a, *b, *out, *ending)
        elif (sizes := self._sizes)[0].value == 1:
            _, n, k = sizes
            status = self._library.CLBlastSgemv(
                _ROW_MAJOR, _TRANSPOSED, k, n, alpha, *b, n, *a, unit, beta, *out, unit, *ending
            )
        else:
            m, n, k = sizes
            product = (_AS_GIVEN, _AS_GIVEN, m, n, k, alpha, *a, k, *b, n, beta, *out, n)
            scratch = c_void_p(self._scratch.handle.base_data.int_ptr)
            status = self._library.CLBlastSgemmWithTempBuffer(_ROW_MAJOR, *product, *ending, scratch)
        if status:
            raise gs.UnsupportedError(f"CLBlast gave the status {status}")
        return self._out.handle


PEERS = {"cuda": {"cublas": _nvidia}, "opencl": {"clblast": _clblast, "cublas": _nvidia}}
