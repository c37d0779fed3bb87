import gemmsmith as gs
from gemmsmith import bench
from gemmsmith.bench import attention
from gemmsmith.bench.shapes import Heads, Shape

SHAPE = Shape(40, 40, 16, batch=2, heads=Heads(4, 2, causal=True))


def test_both_types_run_beside_torch():
    report = bench.run(bench.Request(shapes=(SHAPE,), threads=(1,), seconds=0.002, rounds=2), lambda *_: None)
    assert [section.workload for section in report.sections] == ["attention", "attention-bfloat16"]
    assert all(section.comparisons[0].ratio for section in report.sections)


def test_a_wrong_answer_is_noticed():
    operands = attention.operands("bfloat16", SHAPE)
    assert attention.find_error(gs.attention(*operands, causal=True), *operands, causal=True) is None
    assert attention.find_error(gs.attention(*operands, causal=True, scale=0.2), *operands, causal=True)
