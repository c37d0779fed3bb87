"""Tensors that pass through a product stay as free as torch's own."""

import pytest
import torch
from torch.testing import assert_close

import gemmsmith as gs


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("rows", [0, 3])
def test_operands_and_results_can_be_resized(dtype, rows):
    for _ in range(2):  # the second call is replayed
        a, b, bias, out = (torch.ones(shape, dtype=dtype) for shape in [(rows, 8), (8, 4), (4,), (rows, 4)])
        gs.matmul(a, b, bias=bias, out=out)
        quantized = gs.quantize(b)
        results = gs.matmul(a, b), gs.Gemm(b, bias=bias)(a), quantized.dequantize(), quantized.data
        assert_close(results[:2], (out - 1, out))
        for tensor in (a, b, bias, out, *results):
            assert tensor.resize_(1000).fill_(2).sum() == 2000


def test_a_resized_operand_is_read_at_its_new_address():
    a, layer = torch.ones(3, 8), gs.Gemm(torch.ones(8, 4))
    layer(a)
    a.resize_(100_000).fill_(2).resize_(3, 8)
    assert_close(layer(a), torch.full((3, 4), 16.0))


def test_a_tensor_without_memory_is_refused():
    with pytest.raises(TypeError, match="a is a tensor whose memory"):
        torch.vmap(lambda a: gs.matmul(a, torch.ones(8, 4)))(torch.ones(2, 3, 8))
