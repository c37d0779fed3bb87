import numpy as np
import pytest

import gemmsmith as gs


@pytest.mark.parametrize("shape", ["128x768x384", "128X768X384", "128×768×384", " 128 x 768 x 384 "])
def test_every_spelling_gives_the_library_s_choice(command, shape):
    expected = gs.explain(np.zeros((128, 384), np.float32), np.zeros((384, 768), np.float32))
    answer = command("explain", shape, "--json").json()
    assert answer["chosen"] == expected.chosen
    assert answer["candidates"] == [candidate._asdict() for candidate in expected.candidates]


@pytest.mark.parametrize(
    "options",
    [
        "--packed --activation gelu -t 1",
        "--transpose-b --dtype bfloat16",
        "--dtype uint8 --weights int8",
        "--packed --weights int4 --quantize-input block",
    ],
)
def test_the_table_marks_the_choice(command, options):
    chosen = command("explain", "4x96x80", *options.split(), "--json").json()["chosen"]
    assert f"* {chosen}" in command("explain", "4x96x80", *options.split()).out


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("128x768", "MxNxK"),
        ("0x4x4", "at least 1"),
        ("4x4x4 --dtype object", "object"),
        ("4x4x4 --kernel fastest", "fastest"),
        ("4x4x4 --threads 0", "--threads"),
        ("99999999999x99999999999x99999999999", "too big"),
    ],
)
def test_bad_input(command, words, cause):
    command("explain", *words.split()).assert_refused(cause)
