import numpy as np
import pytest

from gemmsmith import bench
from gemmsmith.bench.one_off.products import products_of, random_product
from gemmsmith.bench.one_off.worker import find_error


def test_the_search_checks_and_times_each_problem():
    request = bench.Request(suites=("random:4",), threads=(1,), seconds=0.01)
    [section] = bench.run(request, lambda fraction, description: None).sections
    assert section.right and all(row.ratio and row.peers[0].right for row in section.comparisons)
    assert len(section.comparisons) == 4 and section.figures[-1].at_most == 1


def test_problems_are_well_formed_and_a_wrong_answer_is_noticed():
    for product in map(random_product, range(40)):
        a, b = product.operands()
        result = np.array(a @ b)
        assert product.operations in (2 * result.size * a.shape[-1], 8 * result.size * a.shape[-1])
        assert find_error(result, a, b) is None, product
        result.flat[-1] = not result.flat[-1] if result.dtype == bool else result.flat[-1] + 50
        assert find_error(result, a, b), product


@pytest.mark.parametrize("suite", ["random:0", "random:many", "random:-1", "awkward:3"])
def test_a_bad_count_is_refused(suite):
    with pytest.raises(ValueError, match="random:N"):
        products_of(suite)
