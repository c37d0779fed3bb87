"""How long `gs.load` takes on a gigabyte of layers in a new process.

python benchmarks/loading.py
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np

import gemmsmith as gs
from gemmsmith.bench.report import print_report
from gemmsmith.bench.results import Figure, Report, Section
from gemmsmith.cli import terminal
from gemmsmith.cpu import describe

LIMIT_SECONDS = 0.2
RUNS = 5
PROGRAM = """
import sys, time, gemmsmith as gs
start = time.perf_counter()
layers = gs.load(sys.argv[1])
print(time.perf_counter() - start)
"""


def main() -> None:
    parser = argparse.ArgumentParser(description="Time gs.load.")
    parser.add_argument("--layers", type=terminal.count, default=128, help="of 8 MiB each")
    arguments = parser.parse_args()

    weights = np.random.default_rng(0).random((2048, 1024), np.float32)
    with TemporaryDirectory() as folder:
        path = Path(folder, "layers.safetensors")
        gs.save(path, {str(index): gs.Gemm(weights, bias=weights[0]) for index in range(arguments.layers)})
        setting = f"{arguments.layers} layers, {path.stat().st_size / 2**30:.2f} GiB"
        # An installed package has its bytecode, which a checkout may lack. The untimed first run writes it.
        environment = os.environ | {"PYTHONPYCACHEPREFIX": folder, "PYTHONDONTWRITEBYTECODE": ""}
        command = [sys.executable, "-c", PROGRAM, str(path)]
        _, *seconds = (float(subprocess.check_output(command, env=environment)) for _ in range(1 + RUNS))
    figure = Figure("After import", median(seconds), "s", at_most=LIMIT_SECONDS)
    section = Section("load", "Loading saved layers", setting, figures=(figure,))
    print_report(Report(describe()["name"], (section,)), terminal.console())


if __name__ == "__main__":
    main()
