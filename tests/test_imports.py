"""Imports point one way, and the slow ones wait until they are needed."""

import ast
import importlib.util
from pathlib import Path

import pytest

import gemmsmith as gs
from tests.support import run_python

ROOT = Path(gs.__file__).parent
BACK_ENDS = {"cpu", "opencl", "cuda"}
# "" is the package itself, which gathers the operators.
LIBRARY = {"", "operators", "core", *BACK_ENDS}
MAY_IMPORT = {
    "reference": set(),
    "core": set(),
    "cpu": {"core"},
    # A tuner checks each candidate's answer.
    "opencl": {"core", "reference"},
    "cuda": {"core", "reference"},
    "operators": {"core", *BACK_ENDS},
    "": LIBRARY,
    "torch": LIBRARY,
    "verify": LIBRARY | {"reference"},
    "bench": LIBRARY | {"reference", "verify", "torch"},
    "cli": LIBRARY | {"reference", "verify", "bench"},
    "__main__": {"cli"},
}


def imported_parts(path):
    """The parts of the package that a file imports, at its top or inside functions."""
    package = ".".join(path.relative_to(ROOT.parent).parent.parts)
    for node in ast.walk(ast.parse(path.read_text())):
        names = []
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names = [f"{module}.{alias.name}" for alias in node.names]
        for name in names:
            top, part, *_ = *name.split("."), ""
            if top == "gemmsmith":
                yield part if part in MAY_IMPORT else ""


def test_imports_point_one_way():
    wrong = []
    for path in ROOT.rglob("*.py"):
        part = path.relative_to(ROOT).parts[0].removesuffix(".py").replace("__init__", "")
        wrong += [
            f"{path.relative_to(ROOT)} imports gemmsmith.{other}"
            for other in set(imported_parts(path)) - MAY_IMPORT[part] - {part}
        ]
    assert not wrong


@pytest.mark.parametrize(
    ("code", "allowed"),
    [
        ("", set()),
        ("gs.matmul(np.float32([[1]]), np.float32([[1]]))", {"llvmlite"}),
        ("from gemmsmith import verify; assert verify.check(verify.Case()) is None", {"llvmlite"}),
    ],
)
def test_slow_imports_wait(code, allowed):
    loaded = set(run_python(f"import sys\n{code}\nprint(*sys.modules)").split())
    assert loaded & {"llvmlite", "ml_dtypes", "torch", "triton", "pyopencl", "rich", "matplotlib"} <= allowed


def test_the_public_names():
    operators = {"matmul", "attention", "Gemm", "Conv2d", "pack", "Packed", "Activation", "save", "load"}
    quantisation = {"Quantized", "quantize", "Requantize"}
    control = {"kernels", "explain", "devices", "set_num_threads", "get_num_threads", "UnsupportedError"}
    control |= {"num_threads"}
    assert set(gs.__all__) == operators | quantisation | control
