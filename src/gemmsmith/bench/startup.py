"""The time from `import gemmsmith` to the first result, NumPy's own import included."""

import os
import subprocess
import sys
from statistics import median
from tempfile import TemporaryDirectory

from gemmsmith.bench.results import Figure, Section
from gemmsmith.bench.workloads import STARTUP

_EMPTY_CACHE_LIMIT_SECONDS = 1.5
_WARM_CACHE_LIMIT_SECONDS = 0.4
_PROGRAM = """
from time import perf_counter
start = perf_counter()
import gemmsmith as gs, numpy as np
result = gs.matmul(np.ones((128, 768), np.float32), np.ones((768, 768), np.float32))
print(perf_counter() - start)
raise SystemExit(0 if (result == 768).all() else "the first result is wrong")
"""


def measure_startup(rounds: int) -> Section:
    empty, warm = [], []
    with TemporaryDirectory() as folder:
        # An installed package has its bytecode, which a checkout may lack. The untimed first run writes it.
        environment = os.environ | {"PYTHONPYCACHEPREFIX": folder, "PYTHONDONTWRITEBYTECODE": ""}
        _first_result_seconds(environment, f"{folder}/untimed")
        for index in range(rounds):
            empty.append(_first_result_seconds(environment, f"{folder}/kernels{index}"))
            warm.append(_first_result_seconds(environment, f"{folder}/kernels{index}"))
    figures = (
        Figure("On an empty cache", median(empty), "s", at_most=_EMPTY_CACHE_LIMIT_SECONDS),
        Figure("On a warm cache", median(warm), "s", at_most=_WARM_CACHE_LIMIT_SECONDS),
    )
    return Section(STARTUP, "From import to the first result", "128×768×768", figures=figures)


def _first_result_seconds(environment: dict[str, str], cache: str) -> float:
    environment = environment | {"GEMMSMITH_CACHE_DIR": cache}
    return float(subprocess.check_output([sys.executable, "-c", _PROGRAM], env=environment))
