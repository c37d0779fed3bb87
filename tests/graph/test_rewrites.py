import pytest

from gemmsmith.graph.rewrites.table import REWRITES
from tests.graph.patterns import CASES
from tests.onnx.building import check, feed_for, open_natively


def options_of(case):
    if case.rewrite == "quantized_rows":
        return {"weights": "int8", "quantize_input": "row", "skip": "skipped"}
    return {"weights": "bfloat16", "skip": "skipped"} if case.rewrite == "precision" else {}


def fired(session):
    (stage,) = session._stages
    model, arrays = stage.model(feed_for(session, n=5))
    return model.prepare([array.shape for array in arrays]).rewrites


def test_every_rewrite_has_cases_of_both_kinds():
    names = {each.__name__ for table in REWRITES.values() for row in table.values() for each in row}
    for fires in (True, False):
        assert {case.rewrite for case in CASES if case.fires == fires} == names


@pytest.mark.parametrize("case", CASES, ids=str)
def test_a_rewrite_fires_only_where_it_is_right(case):
    assert (case.rewrite in fired(open_natively(case.model(), **options_of(case)))) == case.fires


@pytest.mark.usual("*-fires-", "attention-fires-*", "scale_columns-fires-*")
@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_values_stay(case):
    check(case.model(), options=options_of(case), levels=case.rewrite == "requantize", n=[5, 7])
