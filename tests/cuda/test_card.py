"""What only a real card shows: streams, graphs, CuPy, races, and sizes past 32 bits."""

import gc
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest

import gemmsmith as gs
from gemmsmith import bench
from gemmsmith.bench.shapes import Shape
from gemmsmith.cuda.table import TABLE
from gemmsmith.verify import Memory, check_random

_BUSY_CYCLES = 500_000_000


@pytest.fixture
def torch(card):
    import torch

    return torch


@pytest.fixture
def whole(torch, card):
    """Small whole numbers, whose products are exact in any order of summing."""
    return lambda *shape, dtype=torch.float16: torch.randint(-2, 3, shape, device=card.device).to(dtype)


@pytest.mark.parametrize("kernel", TABLE, ids=lambda kernel: kernel.name)
def test_a_full_card_shows_no_race(kernel, card, torch, whole):
    """Many tiles on each processor and many steps in each, with every call reading the one before."""
    if kernel not in gs.kernels(card.device):
        pytest.skip("not a kernel for this card")
    size, family = 2048, kernel.family
    dtype = {"s8": torch.int8, "f1": torch.float16}.get(family[:2], torch.float32)
    dtype = torch.float8_e4m3fn if family.startswith("e4m3") else dtype
    a, w = whole(size, size, dtype=dtype), whole(size, size, dtype=dtype)
    weights = [w]
    if family in ("f16w", "f32w", "s8w4", "s8b", "narrow"):
        levels = w.to(torch.int8).cpu().numpy()
        block = None if family == "s8w4" else 32
        kinds = [ml_dtypes.int4] if family == "s8w4" else [ml_dtypes.int4, np.int8]
        weights = [gs.Quantized(levels.astype(kind), 1.0, block=block) for kind in kinds]
    elif "e4m3" in family:
        weights = [gs.Quantized(w.to(torch.float8_e4m3fn), 1.0)]
    product = (a.double() @ w.double()).float()
    a = gs.Quantized(a, 1.0) if family.startswith("e4m3") else a
    for b in weights:
        layer = gs.Gemm(b, kernel=kernel.name, fast_math=family in ("tf32", "e4m3fast"), device=card.device)
        total = torch.zeros_like(product)
        for _ in range(6):
            layer(a, out=total, accumulate=True)
        assert torch.equal(total, 6 * product)
        assert torch.equal(layer(a).float(), product)


def test_chained_layers_wait_for_each_other(torch, whole, card):
    order = torch.randperm(4096, device=card.device)
    layer = gs.Gemm(torch.eye(4096, device=card.device, dtype=torch.float16)[:, order])
    for rows in (1, 16, 700):
        x = wanted = whole(rows, 4096)
        for _ in range(50):
            x = layer(x)
        for _ in range(50):
            wanted = wanted[:, order]
        assert torch.equal(x, wanted)


def test_work_goes_on_the_current_stream_without_a_wait(torch, whole):
    a, b, bias = whole(16, 4096), whole(4096, 64), whole(64)
    layer, stream = gs.Gemm(b, bias=bias), torch.cuda.Stream()
    late = torch.zeros_like(a)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for _ in range(2):  # the first time is to compile
            late.zero_()
            torch.cuda._sleep(_BUSY_CYCLES)
            late.copy_(a)
            results = layer(late), gs.matmul(late, b, bias=bias)
        assert not stream.query()
    stream.synchronize()
    assert all(torch.equal(result, a @ b + bias) for result in results)


def test_a_warm_layer_can_be_captured(torch, whole, card):
    x, w = whole(4, 8192, dtype=torch.int8), whole(8192, 96, dtype=torch.int8)
    layer = gs.Gemm(w, bias=np.ones(96, np.float32))
    layer(gs.Quantized(x, 2.0, 1))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = layer(gs.Quantized(x, 2.0, 1))
    for scale in range(3, 300):  # pushes the captured scale out of every cache
        layer(gs.Quantized(x, float(scale), 1))
    gc.collect()
    x.copy_(whole(4, 8192))
    graph.replay()
    assert torch.equal(y, 2 * ((x.float() - 1) @ w.float()) + 1)


def test_threads_share_a_layer(torch, whole):
    w = whole(2048, 128)
    layer, inputs = gs.Gemm(w), [whole(8, 2048) for _ in range(64)]
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(layer, inputs))
    assert all(torch.equal(y, x @ w) for x, y in zip(inputs, results, strict=True))


def test_gradients_are_refused_even_when_warm(torch, whole):
    layer, x = gs.Gemm(whole(32, 32)), whole(2, 32).requires_grad_()
    with torch.no_grad():
        layer(x)
    with pytest.raises(ValueError, match="requires gradients"):
        layer(x)


def test_more_than_two_billion_elements(torch, whole, card):
    if torch.cuda.mem_get_info(card.device)[0] < 16 << 30:
        pytest.skip("needs 16 GB")
    rows, b = (1 << 25) + 3, whole(80, 80, dtype=torch.int8)
    pattern = whole(1021, 80, dtype=torch.int8)
    a = pattern.repeat(rows // 1021 + 1, 1)[:rows]
    wanted = (pattern.float() @ b.float()).half()
    last = torch.arange(rows - 5000, rows, device=card.device)
    methods = {kernel.method: kernel.name for kernel in card.backend.kernels() if kernel.family == "s8"}
    for name in methods.values():
        assert torch.equal(gs.matmul(a, b, out_dtype="float16", kernel=name)[last], wanted[last % 1021])
    tall = pattern[:1, :1].expand((1 << 31) + 5, 1)
    assert (gs.matmul(tall, b[:1, :1], requantize=gs.Requantize(1.0)).data == pattern[0, 0] * b[0, 0]).all()


def test_cupy_arrays_and_streams(card):
    cupy = pytest.importorskip("cupy")

    class CuPyMemory(Memory):
        def can_hold(self, view):
            return view.dtype.isbuiltin == 1 and view.offset % view.dtype.itemsize == 0

        def upload(self, buffer, edge):
            return cupy.asarray(buffer)

        def cut(self, buffer, view):
            return cupy.ndarray(view.shape, view.dtype, buffer.data + view.offset, view.strides)

        def download(self, array):
            return array.get()

    with cupy.cuda.Stream(non_blocking=True):
        report = check_random(range(0, 4000, 170), card.device, CuPyMemory())
        assert report.ok, report
        x = cupy.ones((3, 40), "float16")
        layer = gs.Gemm(cupy.ones((40, 5), "float16"), bias=cupy.ones(5, "float16"))
        for y in (layer(x), layer(x)):
            assert isinstance(y, cupy.ndarray) and (y.get() == 41).all()


def test_the_benchmark_checks_every_workload(card):
    request = bench.Request(
        card.device, ("all",), shapes=(Shape(24, 256, 512),), seconds=0.001, rounds=1, rotate=False
    )
    report = bench.run(request, lambda *_: None)
    rows = [row for section in report.sections for row in section.comparisons]
    assert report.right and rows and all(row.ratio for row in rows)
