"""transformers' `Conv1D`, which is GPT-2's linear layer with its weight held as K×N."""

from typing import Any

from transformers import pytorch_utils

from gemmsmith.torch.accelerated import Accelerated


class Conv1D(Accelerated, pytorch_utils.Conv1D):  # type: ignore[misc]
    original = pytorch_utils.Conv1D
    axes = (0, 1)

    def _settings(self) -> Any:
        return self.original.forward, self.nf

    def _settings_objection(self) -> str | None:
        return (
            super()._settings_objection()
            if self.nf == self._gemmsmith.shape[1]
            else "its nf is not its width"
        )
