"""Apply a layer to a chunked array on a Dask cluster.

pip install "dask[array,distributed]"
python examples/dask_cluster.py
"""

import argparse
from typing import Any

import dask
import dask.array as da
import numpy as np
from dask.distributed import Client, LocalCluster

import gemmsmith as gs


def local_cluster(workers: int) -> Any:
    """Worker processes that run one task at a time, on their share of this machine's cores."""
    threads = max(1, gs.get_num_threads() // workers)
    # Otherwise Dask drops the copies of a layer from workers that are idle for a moment.
    dask.config.set({"distributed.scheduler.active-memory-manager.start": False})
    return LocalCluster(
        n_workers=workers,
        threads_per_worker=1,
        env={"GEMMSMITH_NUM_THREADS": str(threads)},
        host="127.0.0.1",
        dashboard_address=None,
    )


def apply_layer(client: Any, layer: gs.Gemm, x: Any) -> Any:
    """`layer(x)` as a lazy array. The layer travels once to each worker, instead of once with every chunk."""
    [shared] = client.scatter([layer], broadcast=True, hash=False)
    whole_rows = x.rechunk({1: -1})
    empty_result = layer(np.empty((0, x.shape[1]), x.dtype))
    chunks = whole_rows.chunks[0], empty_result.shape[1:]
    return whole_rows.map_blocks(_call, shared, chunks=chunks, meta=empty_result)


def _call(rows: Any, layer: gs.Gemm) -> Any:
    return layer(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description="Apply a 384×1536 layer to random rows on a local cluster.")
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--workers", type=int, default=min(4, gs.get_num_threads()))
    arguments = parser.parse_args()

    weights = np.random.default_rng(0).standard_normal((384, 1536), np.float32) / 384**0.5
    layer = gs.Gemm(weights, activation="gelu")
    x = da.random.default_rng(1).standard_normal((arguments.rows, 384), chunks=(4096, 384), dtype=np.float32)
    with local_cluster(arguments.workers) as cluster, Client(cluster) as client:
        y = apply_layer(client, layer, x)
        print(f"{y.shape[0]:,} rows in {y.npartitions} chunks; mean activation {y.mean().compute():.4f}")
        print("threads of each worker:", list(client.run(gs.get_num_threads).values()))


if __name__ == "__main__":
    main()
