from contextlib import contextmanager

import torch

from gemmsmith.torch.layers import Accelerated

_PRODUCTS = ("aten::linear", "aten::addmm", "aten::mm", "aten::matmul", "aten::convolution")


def replaced(model):
    return [name for name, module in model.named_modules() if isinstance(module, Accelerated)]


def relative_error(actual, expected):
    return float((actual.double() - expected).norm().detach() / expected.double().norm().detach())


@contextmanager
def no_product_in_torch():
    with torch.autograd.profiler.profile() as profile:
        yield
    assert not [event.name for event in profile.function_events if event.name in _PRODUCTS]
