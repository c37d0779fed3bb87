"""Run a PyTorch model's linear and convolution layers on gemmsmith: `accelerate(model.eval())`."""

from gemmsmith.torch.conversion import accelerate
from gemmsmith.torch.loading import load
from gemmsmith.torch.model_file import save

__all__ = ["accelerate", "load", "save"]
