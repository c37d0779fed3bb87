"""The commands in the manual. Those that take minutes are parsed, and the others run."""

import re
import shlex

import numpy as np
import pytest
from safetensors.numpy import save_file

import gemmsmith as gs
from gemmsmith.cli import _COMMANDS, _parser
from tests.onnx.building import Builder
from tests.test_docs import FENCE, PAGES, ROOT

BLOCKS = [fence[3] for page in PAGES for fence in FENCE.finditer(page.read_text("utf-8")) if fence[2] == "sh"]
LINES = re.split(r"\n|&&", "".join(BLOCKS).replace("\\\n", ""))
COMMANDS = sorted(
    {found[1].strip() for line in LINES if (found := re.search(r"\bgemmsmith (?!as )([^#>]*)", line))}
)


@pytest.fixture
def files(command, rng):
    for name in "abx":
        np.save(f"{name}.npy", rng.random((8, 8), np.float32))
    tensors = {"weight": np.ones((8, 8), np.float32), "bias": np.ones(8, np.float32)}
    save_file({f"pooler.dense.{name}": array for name, array in tensors.items()}, "model.safetensors")
    g = Builder()
    model = g.model(
        g.Gather(g.weight(30, 8), g.input("input_ids", ["batch_size", "sequence_length"], np.int64))
    )
    with open("model.onnx", "wb") as file:
        file.write(model.SerializeToString())


@pytest.mark.parametrize("line", COMMANDS)
def test_a_command_works(line, command, files):
    words = shlex.split(line)
    arguments = _parser(_COMMANDS).parse_args(words)
    quick = words[0] in ("info", "run", "explain") or "--case" in words
    if quick and any(name.startswith(arguments.device or "cpu") for name in gs.devices()):
        outcome = command(*words)
        assert outcome.status == 0, outcome.err


def test_the_scripts_exist():
    scripts = re.findall(r"\b(?:benchmarks|examples|tools)/[\w.-]+\.\w+", "".join(BLOCKS))
    assert scripts and [name for name in scripts if not (ROOT / name).exists()] == []
