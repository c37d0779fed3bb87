"""A GPU's kernel that does not build or start gives way, unless it was asked for by name."""

import numpy as np
import pytest

import gemmsmith as gs
from gemmsmith.core.errors import KernelError
from gemmsmith.cuda import compiler
from tests.cuda.conftest import emulated, triton  # noqa: F401
from tests.opencl.conftest import pretend, queue  # noqa: F401


@pytest.fixture
def refusing(emulated, monkeypatch):  # noqa: F811
    def refuse(faulty):
        gpu = emulated.backend.memory.gpu
        load = gpu.load

        def load_unless_faulty(launches):
            if any(map(faulty, launches)):
                raise KernelError("it does not build")
            return load(launches)

        monkeypatch.setattr(gpu, "load", load_unless_faulty)

    return refuse


def test_the_next_kernel_runs_and_is_chosen_from_then_on(refusing):
    a, b = np.ones((70, 256), np.float16), np.ones((256, 64), np.float16)
    first, tried = gs.explain(a, b, device="cuda").chosen, []
    refusing(lambda launch: tried.append(launch) or launch.kernel == tried[0].kernel)
    with pytest.warns(RuntimeWarning, match="gives way to .*: it does not build"):
        assert (gs.matmul(a, b, device="cuda") == 256).all()
    assert gs.explain(a, b, device="cuda").chosen != first
    with pytest.raises(gs.UnsupportedError, match="does not build"):
        gs.matmul(a, b, device="cuda", kernel=first)


def test_when_none_builds_nothing_is_written(refusing, emulated):  # noqa: F811
    refusing(lambda launch: True)
    a, out = (emulated.array(np.ones((3, 3), np.float32)) for _ in range(2))
    with pytest.warns(RuntimeWarning), pytest.raises(gs.UnsupportedError, match="does not build"):
        gs.matmul(a, a, out=out)
    assert (out.get() == 1).all()


@pytest.mark.usefixtures("triton")
def test_any_failure_of_triton_is_the_kernels():
    with pytest.raises(KernelError, match=r"tiles\.missing does not compile with Triton 3\."):
        compiler.build(compiler.Variant("tiles.missing", (), 4, 1, None, 90))


def test_opencl_asks_each_kernel_for_its_largest_group(pretend, monkeypatch):  # noqa: F811
    """The passes shrink to fit, and a product that needs more gives way."""
    import pyopencl.array

    from gemmsmith.opencl.runtime import Runtime

    monkeypatch.setattr(
        Runtime, "largest_group", lambda _, kernel: 16 if kernel.function_name == "gemv" else 64
    )
    own = pretend()
    a, b = (pyopencl.array.to_device(own, np.ones(shape, np.float32)) for shape in ((1, 512), (512, 512)))
    layer = gs.Gemm(b)
    first = layer.explain(a).chosen
    with pytest.warns(RuntimeWarning, match="gemv kernel in groups of 16"):
        assert (layer(a).get() == 512).all()
    with pytest.raises(gs.UnsupportedError, match="groups of 16"):
        gs.Gemm(b, kernel=first)(a)
