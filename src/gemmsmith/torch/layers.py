"""The accelerated linear and convolution layers."""

from torch import nn

from gemmsmith.torch.accelerated import Accelerated
from gemmsmith.torch.convolution import Convolution
from gemmsmith.torch.packing import Precision

__all__ = ["Accelerated", "Conv1d", "Conv2d", "Linear", "Precision"]  # pickles name them here


class Linear(Accelerated, nn.Linear):
    original = nn.Linear
    axes = (1, 0)


class Conv1d(Convolution, nn.Conv1d):
    original = nn.Conv1d
    axes = (2, 1, 0)


class Conv2d(Convolution, nn.Conv2d):
    original = nn.Conv2d
    axes = (3, 2, 0, 1)
