"""transformers' `Conv1D`, which is GPT-2's linear layer with its weight held as K×N."""

import torch
from transformers import pytorch_utils

from gemmsmith.torch.layers import Accelerated


class Conv1D(Accelerated, pytorch_utils.Conv1D):
    original = pytorch_utils.Conv1D
    axes = (0, 1)

    def _result_layout(self, x: torch.Tensor) -> tuple[list[int], bool]:
        return [*x.shape[:-1], self.nf], False
