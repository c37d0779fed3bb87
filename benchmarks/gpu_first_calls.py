"""Seconds from making a layer to its first result on a GPU, in a new process with empty caches."""

import argparse
import multiprocessing
import os
import tempfile
import time
from typing import Any

import numpy as np

import gemmsmith as gs

N, K = 1536, 1024
# The input's type, its rows, the weights' type and block, and the layer's options.
CASES: dict[str, tuple[str, int, str, int | None, dict[str, Any]]] = {
    "float32": ("float32", 300, "float32", None, {"activation": "relu"}),
    "float16": ("float16", 300, "float16", None, {"activation": "gelu"}),
    "float16, 4 rows": ("float16", 4, "float16", None, {}),
    "int8, requantised": ("int8", 300, "int8", None, {"requantize": gs.Requantize(0.5)}),
    "int8, 4 rows": ("int8", 4, "int8", None, {}),
    "int8, quantised input": ("float16", 300, "int8", None, {"quantize_input": "row"}),
    "int8 weights, 1 row": ("float16", 1, "int8", None, {}),
    "int4, 1 row": ("float16", 1, "int4", 32, {}),
    "int4, 300 rows": ("float16", 300, "int4", 32, {}),
}


def first_call(device: str, name: str) -> float:
    a_type, rows, b_type, block, options = CASES[name]
    rng = np.random.default_rng(0)
    x: Any = rng.integers(-9, 9, (rows, K)).astype(a_type)
    w: Any = rng.standard_normal((K, N), np.float32)
    if "int" in b_type:
        w = gs.quantize(w, b_type, **{"block": block} if block else {"per": "column"})
    with tempfile.TemporaryDirectory() as folder:
        for cache in ("GEMMSMITH_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH", "POCL_CACHE_DIR"):
            os.environ[cache] = folder
        gs.kernels(device)  # starting the driver is not part of it
        if device.startswith("cuda"):
            import torch

            torch.empty(1, device=device)
        start = time.perf_counter()
        layer = gs.Gemm(
            w if "int" in b_type else w.astype(b_type), bias=np.ones(N, "f4"), device=device, **options
        )
        layer(gs.Quantized(x, 1.0) if a_type == "int8" else x)
        return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device")
    parser.add_argument("--processes", type=int, default=1, help="cases to run at once")
    arguments = parser.parse_args()
    if arguments.device.startswith("cuda"):
        import torch  # noqa: F401 (once, for all the processes)
    with multiprocessing.get_context("fork").Pool(arguments.processes, maxtasksperchild=1) as pool:
        times = pool.starmap(first_call, [(arguments.device, name) for name in CASES], chunksize=1)
    for name, seconds in zip([*CASES, "all"], [*times, sum(times)], strict=True):
        print(f"{name:24}{seconds:6.2f}")


if __name__ == "__main__":
    main()
