"""Every row on Oclgrind's simulated device, where any report of a bad access or a race fails the test."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import unavailable

ROOT = Path(__file__).parents[2]
ICD = next(Path("/usr/lib/oclgrind").glob("*-rt-icd.so"), None)
PRELUDE = """
import numpy as np, pyopencl.array, gemmsmith as gs
from gemmsmith import opencl
from gemmsmith.verify import Case, check, check_kernel, memory_for
from tests.opencl import cases
assert "Oclgrind" in opencl.queue().device.name
memory = memory_for("opencl")
"""


@pytest.fixture
def simulate(tmp_path):
    """Runs code on the simulator, and gives what it printed and what the simulator reported."""
    if ICD is None or shutil.which("oclgrind") is None:
        unavailable("no Oclgrind; install oclgrind")
    (tmp_path / "oclgrind.icd").write_text(f"{ICD}\n")

    def run(code):
        log = tmp_path / "log"
        variables = {
            "OCL_ICD_VENDORS": tmp_path,
            "OCLGRIND_LOG": log,
            "OCLGRIND_DATA_RACES": 1,
            "OCLGRIND_UNIFORM_WRITES": 1,
            "PYOPENCL_NO_CACHE": 1,
        }
        command = [
            "env",
            "-u",
            "OCL_ICD_FILENAMES",
            *(f"{name}={value}" for name, value in variables.items()),
            sys.executable,
            "-c",
        ]
        done = subprocess.run([*command, PRELUDE + code], cwd=ROOT, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout, log.read_text() + done.stderr

    return run


def test_a_read_past_the_buffer_is_reported(simulate):
    _, report = simulate("""
short = pyopencl.array.to_device(opencl.queue(), np.ones(7, np.float32))
a = pyopencl.array.Array(short.queue, (2, 4), np.float32, data=short.data)
gs.matmul(a, np.ones((4, 3), np.float32), device="opencl").get()
""")
    assert "Invalid read" in report


@pytest.mark.usual("gemv", "reshaped_local", "depthwise")
@pytest.mark.parametrize(
    "family",
    [
        "native",
        "reshaped_rhs",
        "reshaped",
        "reshaped_local",
        "gemv",
        "gemv_ptx",
        "mmul_arm",
        "mmul_ptx",
        "depthwise",
    ],
)
def test_edges(family, simulate):
    printed, report = simulate(f"""
for row in cases.rows():
    if row.config.method == {family!r}:
        case = cases.demanding(row).but(m=3, n=row.config.n0 + 5, k=row.tile[2] + 3)
        assert check(case, memory) is None, case.command
        print(row.name)
""")
    assert len(printed.split()) >= (1 if family == "gemv_ptx" else 2)
    assert report == ""


def test_the_steps_around_a_multiplication(simulate):
    """Quantising rows, widening 4-bit blocks, aligned reads, patches, and joining the parts of K."""
    _, report = simulate("""
for kernel, fields in [
    ("gemv_f32_1", "entry=layer b=int4 b_scale=block b_zero=block quantize_input=block m=1 n=9 k=96"),
    ("reshaped_rhs_s8", "entry=conv a=uint8 a_scale=tensor a_zero=tensor b=int8 m=3 n=2 k=16"),
    ("gemv_f32_1", "a=float16 b=float16 m=1 n=24 k=34"),
    ("reshaped_rhs_s8", "entry=layer b=uint4 b_scale=column quantize_input=row m=3 n=5 k=37"),
    ("gemv_s8_1", "a=uint8 b=uint8 b_layout=transposed out=int64 m=1 n=2 k=33104"),
]:
    case = Case.parse(f"device=opencl kernel={cases.row_named(kernel)} {fields}")
    assert check(case, memory) is None, case.command
""")
    assert report == ""


@pytest.mark.exhaustive
@pytest.mark.parametrize("row", ["gemv_f32_1", "gemv_s8_1", "native_f32", "reshaped_rhs_image_f32"])
def test_everything_that_a_row_declares(row, simulate):
    _, report = simulate(f"""
row = next(row for row in cases.rows() if row.name == cases.row_named({row!r}))
report = check_kernel(row, "opencl", "smoke", memory)
assert report.ok, report
""")
    assert report == ""
