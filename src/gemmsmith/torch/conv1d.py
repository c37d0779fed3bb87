"""transformers' `Conv1D`, which is GPT-2's linear layer with its weight held as K×N."""

from typing import Any

import torch
from transformers import pytorch_utils

from gemmsmith.torch.accelerated import Accelerated


class Conv1D(Accelerated, pytorch_utils.Conv1D):
    original = pytorch_utils.Conv1D
    axes = (0, 1)

    def _settings(self) -> Any:
        return self.original.forward, self.nf

    def _fits(self, x: torch.Tensor) -> bool:
        return (*x.shape[-1:], self.nf) == self._gemmsmith.shape

    def _result_layout(self, x: torch.Tensor) -> tuple[list[int], bool]:
        return [*x.shape[:-1], self.nf], False
