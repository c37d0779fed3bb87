import subprocess
import sys
import tracemalloc

import numpy as np
import pytest

import gemmsmith as gs
from tests.support import run_python


def test_the_integer_model_gives_the_same_bits(script, capsys):
    with pytest.raises(SystemExit, match="0"):
        script("examples/quantized_chain.py").main()
    printed = capsys.readouterr().out
    assert printed.startswith("0 of 320 results differ")
    assert float(printed.split()[-2]) < 8


def test_search_finds_the_best_rows_in_bounded_memory(script, tmp_path, rng):
    example = script("examples/int8_search.py")
    example.CHUNK_ROWS = 500
    path, queries = tmp_path / "corpus", rng.standard_normal((3, 384), np.float32)
    example.write_corpus(path, example.random_unit_vectors(20_100))
    example.search(path, queries, 5)
    tracemalloc.start()
    rows, scores = example.search(path, queries, 5)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()

    corpus = np.concatenate([chunk.dequantize() for _, chunk in example.read_corpus(path)])
    exact = gs.quantize(queries, "int8", per="row").dequantize() @ corpus.T
    np.testing.assert_array_equal(rows, np.argsort(-exact)[:, :5])
    np.testing.assert_allclose(scores, np.take_along_axis(exact, rows, 1), rtol=1e-5)
    assert peak < path.stat().st_size / 10


def test_search_as_a_script(script, capsys):
    script("examples/int8_search.py", "--rows", 3000).main()
    assert "32 of 32" in capsys.readouterr().out


def test_dask_gives_the_layer_s_own_bits_and_sends_it_once_to_each_worker(request):
    printed = run_python(
        """
        import dask.array as da
        from dask.distributed import Client
        from dask_cluster import apply_layer, local_cluster

        gs.set_num_threads(6)
        x, w = np.random.default_rng(0).standard_normal((2, 200, 200), np.float32)
        layer = gs.Gemm(w[:, :50], activation="gelu")
        with local_cluster(2) as cluster, Client(cluster) as client:
            y = apply_layer(client, layer, da.from_array(x, chunks=(30, 64)))
            assert np.array_equal(y.compute(), layer(x))
            holders = [workers for key, workers in client.who_has().items() if str(key).startswith("Gemm")]
            print([len(workers) for workers in holders], list(client.run(gs.get_num_threads).values()))
        """,
        PYTHONPATH=request.config.rootpath / "examples",
    )
    assert printed == "[2] [3, 3]"


def test_dask_as_a_script(request):
    path = request.config.rootpath / "examples" / "dask_cluster.py"
    printed = subprocess.check_output([sys.executable, path, "--rows", "5000", "--workers", "1"], text=True)
    assert "5,000 rows in 2 chunks" in printed


def test_the_loading_benchmark(script, capsys):
    benchmark = script("benchmarks/loading.py", "--layers", 2)
    benchmark.RUNS = 1
    benchmark.main()
    assert "2 layers, 0.02 GiB" in capsys.readouterr().out
