import pytest
import torch

import gemmsmith as gs
from gemmsmith.bench import experts
from gemmsmith.bench.operands import Weights, random_input
from gemmsmith.bench.shapes import Mixture, Shape
from gemmsmith.bench.worker import Service
from gemmsmith.bench.workloads import WORKLOADS, Contender, Recipe

SHAPE = Shape(16, 48, 64, mixture=Mixture(4, 2, skewed=True))


@pytest.mark.parametrize("name", ["experts", "routing", "residual", "gate"])
@torch.no_grad()  # the torch peer turns gradients off for good, and this turns them back on
def test_every_contender_is_right(name):
    workload, threads = WORKLOADS[name], gs.get_num_threads()
    for contender in (Contender("gemmsmith", "gemmsmith", workload.recipe), *workload.peers):
        pytest.importorskip(contender.library)
        service = Service(contender.library)
        service.load(contender, Shape(16, 48, 64) if workload.recipe.elementwise else SHAPE, threads, {})
        assert service.check(0).right


def test_a_wrong_expert_is_noticed():
    weights, a = Weights(Recipe(), SHAPE), random_input(Recipe(), SHAPE)
    routing = next(experts.routings(weights, SHAPE.m))
    assert experts.find_error(gs.Gemm(weights.data)(a, experts=routing[:, ::-1]), a, weights, SHAPE)
