"""The speed of each weight format on this CPU, with quantised input.

One row reads its weights from memory, so it is set against the read bandwidth. Many rows are set against the
same product with int8 weights and `quantize_input="row"`.

    python benchmarks/formats.py [--threads N] [--only one|many|load] [FORMAT …]
"""

import argparse
import statistics
import time
from types import SimpleNamespace

import gguf
import numpy as np

import gemmsmith as gs
from gemmsmith.cpu import ceilings
from gemmsmith.cpu.device import host_backend
from gemmsmith.verify.case import GGUF_TYPES

OWN = {"int8": {"per": "column"}, "int4": {"block": 32}, "uint4": {"block": 32}}
NAMES = (*GGUF_TYPES, *OWN, "MatMulNBits")
LARGE, SMALL, SMALL_IN_256S = (4096, 4096), (576, 1536), (512, 1536)  # K × N
MANY_ROWS, MANY_ROWS_SHAPE = 256, (2048, 2048)
ROUNDS = 7
rng = np.random.default_rng(0)


def gguf_tensor(name, depth, columns):
    """Random blocks, with scales of an ordinary size."""
    kind = gguf.GGMLQuantizationType[name]
    values, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = rng.integers(0, 256, (1 << 14, size), np.uint8)
    with np.errstate(all="ignore"):
        peaks = np.abs(gguf.dequantize(blocks, kind)).max(axis=1)
    usable = blocks[(peaks > 1e-3) & (peaks < 1e3)]
    data = usable[rng.integers(len(usable), size=depth * columns // values)].reshape(columns, -1)
    return SimpleNamespace(tensor_type=kind, data=data)


def weights(name, depth, columns):
    if name in GGUF_TYPES:
        return gs.Quantized.from_gguf(gguf_tensor(name, depth, columns))
    if name in OWN:
        return gs.quantize(rng.random((depth, columns), np.float32) - 0.5, name, **OWN[name])
    codes = rng.integers(0, 256, (columns, depth // 32, 16), np.uint8)
    return gs.Quantized.from_matmulnbits(codes, rng.random(codes.shape[:2], np.float32), k=depth, block=32)


def layer_of(q):
    return gs.Gemm(q, quantize_input="block" if q.block else "row")


def checked_input(q, rows):
    x = rng.standard_normal((rows, q.shape[0]), np.float32)
    right = np.einsum("k,kn", x[-1], q.dequantize())  # BLAS would leave its threads spinning beside ours
    assert np.linalg.norm(layer_of(q)(x)[-1] - right) < 0.03 * np.linalg.norm(right), f"{q} is wrong"
    return x


def seconds(layers, x):
    start = time.perf_counter()
    for layer in layers:
        layer(x)
    return (time.perf_counter() - start) / len(layers)


def one_row(name, shape):
    """Bytes per second, through more layers than the caches hold."""
    q = weights(name, *shape)
    x, size = checked_input(q, 1), gs.pack(q).nbytes
    total = min(max(4 * host_backend().cpu.caches.l3, 128 << 20), 1 << 30)
    layers = [layer_of(q) for _ in range(total // size)]
    return size / statistics.median(seconds(layers, x) for _ in range(ROUNDS + 1))


def report_one_row(names):
    print("one row: GB/s, and share of the read bandwidth, which drifts and so is measured for each format")
    for name in names:
        small = SMALL_IN_256S if name.endswith(("_K", "_XS")) else SMALL
        rates = {LARGE: one_row(name, LARGE)}
        bandwidth, rates[small] = ceilings.read_bandwidth(), one_row(name, small)
        cells = (f"{k:>6}×{n} {rate / 1e9:6.1f} {rate / bandwidth:4.0%}" for (k, n), rate in rates.items())
        print(f"{name:<12}", *cells, f"  of {bandwidth / 1e9:.1f}", flush=True)


def report_many_rows(names):
    print(f"{MANY_ROWS} rows by {MANY_ROWS_SHAPE[0]}×{MANY_ROWS_SHAPE[1]}: GOP/s, and share of int8's")
    yardstick = layer_of(weights("int8", *MANY_ROWS_SHAPE))
    for name in names:
        q = weights(name, *MANY_ROWS_SHAPE)
        x, layer = checked_input(q, MANY_ROWS), layer_of(q)
        rounds = [(seconds([layer] * 3, x), seconds([yardstick] * 3, x)) for _ in range(ROUNDS)]
        own, int8 = map(statistics.median, zip(*rounds, strict=True))
        rate = 2 * x.size * q.shape[1] / own / 1e9
        print(f"{name:<12} {rate:7.0f} {int8 / own:4.0%}  {layer.explain(x).chosen}", flush=True)


def report_loading(names):
    print("importing and packing: seconds for 10⁹ weights")
    for name in filter(GGUF_TYPES.__contains__, names):
        tensor, times = gguf_tensor(name, *SMALL_IN_256S), []
        for _ in range(ROUNDS):
            start = time.perf_counter()
            layers = [gs.Gemm(gs.Quantized.from_gguf(tensor)) for _ in range(8)]
            times.append((time.perf_counter() - start) / len(layers))
        print(f"{name:<12} {statistics.median(times) * 1e9 / np.prod(SMALL_IN_256S):5.2f}", flush=True)


REPORTS = {"one": report_one_row, "many": report_many_rows, "load": report_loading}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("formats", nargs="*", default=NAMES, metavar="FORMAT", help=", ".join(NAMES))
    parser.add_argument("--threads", type=int, default=gs.get_num_threads())
    parser.add_argument("--only", choices=REPORTS)
    arguments = parser.parse_args()
    gs.set_num_threads(arguments.threads)
    for key, report in REPORTS.items():
        if arguments.only in (None, key):
            report(arguments.formats)
