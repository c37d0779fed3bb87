import pytest

from gemmsmith import bench
from gemmsmith.bench.shapes import Shape, convolution
from gemmsmith.bench.workloads import WORKLOADS

USUAL = "float32", "matmul", "requantized", "int4", "conv"


def run(**fields):
    return bench.run(bench.Request(seconds=0.002, rounds=2, **fields), lambda fraction, description: None)


@pytest.mark.parametrize("shape", [Shape(9, 40, 96), convolution(9, 5, 12, taps=3, stride=2)], ids=str)
def test_every_workload_runs_beside_a_right_peer(shape, exhaustive):
    names = tuple(name for name, work in WORKLOADS.items() if work.is_convolution == bool(shape.window))
    names = tuple(name for name in names if name != "routing" and (exhaustive or name in USUAL))
    report = run(workloads=names, shapes=(shape,), threads=(1,))
    assert {"gemmsmith", "torch", "onnxruntime"} <= set(report.versions)
    for name, section in zip(names, report.sections, strict=True):
        [row] = section.comparisons
        assert row.ours.right, (name, row.ours.problem)
        assert row.ours.kernel and row.ratio and row.ceiling_share
        assert len(row.peers) == len(WORKLOADS[name].peers)
        for peer in row.peers:
            assert peer.seconds, (name, peer.problem)
            # On AVX2 these saturate.
            assert peer.right or "×s8" in peer.contender, (name, peer.problem)


def test_targets_come_with_their_own_suite_only():
    [own] = run(workloads=("call",), threads=(1,)).sections
    [other] = run(workloads=("call",), shapes=(Shape(4, 4, 4, rotate=True),), threads=(1,)).sections
    assert own.outcomes and not other.outcomes


def test_batches_at_several_thread_counts():
    report = run(shapes=(Shape(4, 5, 6, batch=7),), threads=(1, 2), peers=("numpy",))
    assert [(s.workload, s.setting) for s in report.sections] == [
        ("matmul", "1 thread"),
        ("matmul", "2 threads"),
    ]
    assert all(section.geometric_mean for section in report.sections)


@pytest.mark.exhaustive
def test_start_up_is_timed_on_both_caches():
    request = bench.Request(workloads=("startup",), rounds=1)
    [section] = bench.run(request, lambda fraction, description: None).sections
    assert [figure.at_most for figure in section.figures] == [1.5, 0.4]
    assert all(figure.value > 0 for figure in section.figures)
