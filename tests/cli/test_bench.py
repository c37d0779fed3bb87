from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

QUICK = ("--seconds", "0.005", "--rounds", "2", "--threads", "1", "--peers", "numpy")


def test_a_table_and_a_chart(command):
    outcome = command("bench", "16X24x32", "3×5×7", *QUICK, "--chart", "speed.png")
    assert outcome.status == 0
    for expected in ("16×24×32", "3×5×7", "NumPy", "Geometric mean", "checked and is right"):
        assert expected in outcome.out
    assert Path("speed.png").read_bytes().startswith(b"\x89PNG")


def test_a_model_s_own_matrices(command, rng):
    shapes = {
        "embeddings.weight": (100, 16),
        "up.weight": (48, 16),
        "up.bias": (48,),
        "h.c_fc.weight": (16, 64),
    }
    save_file({name: rng.random(shape).astype("f2") for name, shape in shapes.items()}, "model.safetensors")
    [section] = command("bench", "model.safetensors", "--rows", "1,5", *QUICK, "--json").json()["sections"]
    assert [row["shape"] for row in section["comparisons"]] == ["1×48×16", "5×48×16", "1×64×16", "5×64×16"]
    assert all(row["ours"]["right"] and row["ratio"] > 0 for row in section["comparisons"])


def test_a_shape_that_gemmsmith_cannot_run_fails_the_command(command):
    outcome = command("bench", "4x4x4", "-w", "int8", "--kernel", "fastest", *QUICK)
    assert outcome.status == 1
    assert "fastest" in outcome.out


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("layer", "layers"),
        ("12x12", "MxNxK"),
        ("missing.safetensors", "No such file"),
        ("vectors.safetensors", "no float weight matrices"),
        ("-w float33", "float33"),
        ("-w conv layers", "resnet18"),
        ("-w int8 batched", "matmul"),
        ("--peers blis", "blis"),
        ("--threads 0", "--threads"),
        ("--threads 99999", "limit"),
        ("--seconds nan", "--seconds"),
        ("--device tpu", "tpu"),
        ("--chart speed.doc", ".png"),
        ("--chart nowhere/speed.png", "No such file"),
    ],
)
def test_bad_input(command, words, cause):
    save_file({"bias": np.ones(4, np.float32)}, "vectors.safetensors")
    command("bench", *words.split()).assert_refused(cause)
