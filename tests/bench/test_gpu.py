import pytest

from gemmsmith import bench
from gemmsmith.bench.shapes import Shape, convolution
from gemmsmith.tuning.samples import KINDS, Sample
from tests.opencl.conftest import queue  # noqa: F401


@pytest.mark.usefixtures("queue")
@pytest.mark.parametrize(
    ("workload", "shape"),
    [("float32-one-off", Shape(3, 20, 40)), ("conv-int8", convolution(6, 16, 8, taps=3, stride=2, images=2))],
)
def test_an_answer_is_checked_and_timed(workload, shape):
    request = bench.Request("opencl", (workload,), shapes=(shape,), peers=(), seconds=0.002, rounds=2)
    report = bench.run(request, lambda *_: None)
    [row] = report.sections[0].comparisons
    assert report.right and row.ours.seconds > 0 and row.ours.kernel.startswith("opencl_")


def test_a_wrong_edge_is_noticed_in_a_peer_too():
    sample = Sample(KINDS["float32"], 500, 400, 64)
    result = sample.a @ sample.b
    assert sample.mismatch(result) is None
    result[-1, -1] += 0.01
    assert sample.mismatch(result) and not sample.mismatch(result, peer=True)
    result[-1, -1] += 1
    assert sample.mismatch(result, peer=True)
