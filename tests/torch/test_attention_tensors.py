import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

import gemmsmith as gs


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2)])
@pytest.mark.parametrize("kind", ["plain", "causal", "boolean", "added"])
def test_it_agrees_with_torch_on_views_of_one_projection(dtype, tolerance, kind):
    generator = torch.Generator().manual_seed(0)
    merged = torch.randn(2, 50, 10, 32, generator=generator).to(dtype).transpose(1, 2)
    q, k, v = merged.split((6, 2, 2), dim=1)
    added = torch.randn(2, 1, 50, 50, generator=generator)
    mask, causal = {"boolean": added > 1.5, "added": added}.get(kind), kind == "causal"
    expected = scaled_dot_product_attention(
        q.float(), k.float(), v.float(), mask, is_causal=causal, enable_gqa=True
    )
    for _ in range(3):
        result = gs.attention(q, k, v, mask=mask, causal=causal)
        assert result.dtype is dtype
        torch.testing.assert_close(result.float(), expected, atol=tolerance, rtol=tolerance)


def test_out_is_returned_and_autograd_hears_of_it():
    q, out = torch.ones(2, 20, 8), torch.zeros(20, 2, 8).transpose(0, 1)
    for _ in range(3):
        version = out._version
        assert gs.attention(q, q, q, out=out) is out
        assert out._version > version
    torch.testing.assert_close(out, q)


def test_gradients_are_refused():
    q = torch.ones(2, 20, 8)
    tracked = q.clone().requires_grad_()
    for _ in range(3):
        with torch.no_grad():
            gs.attention(q, q, tracked)
    with torch.enable_grad(), pytest.raises(ValueError, match="v requires gradients"):
        gs.attention(q, q, tracked)
