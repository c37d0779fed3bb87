"""Tuning files that 0.1.0 wrote on an H100 are found under their names, and still decide."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import gemmsmith as gs
from gemmsmith import cuda
from gemmsmith.core.folders import cache_folder
from tests.cuda.emulation import H100

NAME = "NVIDIA H100 80GB HBM3"
A, B = np.ones((16, 512), np.float16), np.ones((512, 1024), np.float16)


@pytest.fixture(autouse=True)
def released_files(tmp_path, monkeypatch):
    monkeypatch.setenv("GEMMSMITH_CACHE_DIR", str(tmp_path))
    shutil.copytree(Path(__file__).parents[1] / "data/tuning_0.1.0", cache_folder("tuning"))


def test_cuda(emulated):
    from gemmsmith.cuda.winners import tuning_file

    layer = gs.Gemm(B, device="cuda")
    assert layer.explain(A).chosen != "cuda_persistent_f16_32x32x256"
    card = SimpleNamespace(card=H100._replace(name=NAME), driver_version="13000")
    cuda.backend(None, ()).tuning = tuning_file(card)
    assert layer.explain(A).chosen == "cuda_persistent_f16_32x32x256"


def test_opencl(pretend):
    import pyopencl.array

    from gemmsmith import opencl
    from gemmsmith.core.arrays import as_array
    from gemmsmith.opencl.winners import tuning_file

    queue = pretend(kind="desktop")
    a, b = (pyopencl.array.to_device(queue, values) for values in (A, B))
    backend = opencl.backend(None, [as_array(a, "a")])
    platform = SimpleNamespace(name="NVIDIA CUDA")
    backend.tuning = tuning_file(SimpleNamespace(name=NAME, platform=platform, driver_version="580.178.04"))
    assert len(backend.tuning.entries()) == 2
    [chosen, *_] = gs.explain(a, b).candidates
    assert (chosen.name, chosen.estimate) == ("opencl_gemv_f32_1x8x32", pytest.approx(7.10575e-6))
