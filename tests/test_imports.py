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
    "opencl": {"core"},
    "cuda": {"core"},
    # It loads a back end by name, and then knows it only by `core.backend`.
    "operators": {"core"},
    "": LIBRARY,
    "graph": {"core", "cpu", "operators"},
    "onnx": {"core", "cpu", "operators", "graph"},
    "torch": LIBRARY | {"graph"},
    "verify": LIBRARY | {"reference"},
    "tuning": LIBRARY | {"reference"},
    "bench": LIBRARY | {"tuning", "reference", "verify", "torch", "onnx"},
    "cli": LIBRARY | {"tuning", "reference", "verify", "bench", "onnx"},
    "__main__": {"cli"},
}


# Inside `cpu/`, each may import only those on the lines before it.
CPU_LAYERS = [
    {"compiler"},
    {"host"},
    {"runtime"},
    {"gemm"},
    {"isa"},
    {"planning"},
    {"weights", "small"},
    {"rows"},
    {"attention", "window"},
    {"plan"},
    {"device"},
]


def imported_names(path):
    """The full names that a file imports from the package, at its top or inside functions."""
    package = ".".join(path.relative_to(ROOT.parent).parent.parts)
    for node in ast.walk(ast.parse(path.read_text())):
        names = []
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names = [f"{module}.{alias.name}" for alias in node.names]
        yield from ([*name.split(".")[1:], "", ""] for name in names if name.partition(".")[0] == "gemmsmith")


def imported_parts(path):
    return (part if part in MAY_IMPORT else "" for part, *_ in imported_names(path))


def test_the_cpu_back_end_has_no_circle():
    level = {name: index for index, names in enumerate(CPU_LAYERS) for name in names}
    wrong = []
    for path in (ROOT / "cpu").rglob("*.py"):
        own = path.relative_to(ROOT / "cpu").parts[0].removesuffix(".py")
        wrong += [
            f"{path.relative_to(ROOT)} imports cpu.{other}"
            for part, other, *_ in imported_names(path)
            if part == "cpu" and other != own and level.get(other, len(level)) >= level.get(own, len(level))
        ]
    assert not wrong


def test_frameworks_use_only_the_interface_that_is_meant_for_them():
    private = {
        name for held in (gs.Gemm([[1.0]]), gs.pack([[1.0]]), gs.quantize([1.0])) for name in dir(held)
    }
    private = {name for name in private if name.startswith("_") and not name.endswith("__")}
    wrong = []
    for path in (ROOT / "torch").rglob("*.py"):
        for part, module, *_ in imported_names(path):
            if part in ("operators", *BACK_ENDS) and (part, module) != ("operators", "embedding"):
                wrong.append(f"{path.name} imports {part}.{module}")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Attribute) and node.attr in private and ast.unparse(node.value) != "self":
                wrong.append(f"{path.name} reads {ast.unparse(node)}")
    assert not wrong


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
