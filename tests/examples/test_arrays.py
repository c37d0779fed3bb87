import tracemalloc

import numpy as np
import pytest

import gemmsmith as gs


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


def test_the_loading_benchmark(script, capsys):
    benchmark = script("benchmarks/loading.py", "--layers", 2)
    benchmark.RUNS = 1
    benchmark.main()
    assert "2 layers, 0.02 GiB" in capsys.readouterr().out
