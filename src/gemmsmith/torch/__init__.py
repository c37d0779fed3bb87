"""Run a PyTorch model's linear and convolution layers on gemmsmith: `accelerate(model.eval())`."""

from gemmsmith.torch.conversion import accelerate

__all__ = ["accelerate"]
