import pytest

from tests.graph.random_graphs import random_graph
from tests.onnx.building import assert_close, open_natively


@pytest.mark.usual("[0-5]")
@pytest.mark.parametrize("seed", range(200))
def test_a_random_graph_agrees_with_the_reference(seed):
    model, calls = random_graph(seed)
    session = open_natively(model)
    for feed, expected in calls:
        assert_close(session.run(None, feed), expected, 1e-4)
