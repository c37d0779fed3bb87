"""An embedding table that stays in a GGUF file's quantised form. Only the rows asked for become floats."""

from typing import Any

import torch
from torch import Tensor, nn

import gemmsmith as gs
from gemmsmith.torch import custom_op
from gemmsmith.torch.modes import is_exporting, is_ordinary, observer
from gemmsmith.torch.packed_module import PackedModule
from gemmsmith.torch.packing import Rows
from gemmsmith.torch.state import Slot


class Embedding(PackedModule, nn.Embedding):
    original = nn.Embedding

    @classmethod
    def slots(cls, module: nn.Module) -> list[Slot]:
        return [Slot("weight", None, (1, 0), ("cpu",))]

    @classmethod
    def objection(cls, module: nn.Module) -> str | None:
        return "it has a forward of its own" if "forward" in vars(module) else None

    def forward(self, input: Tensor) -> Any:
        if torch.compiler.is_compiling():
            state = self._states["weight"]
            if is_exporting():
                raise RuntimeError(custom_op.cannot_record("torch.export"))
            if state.owns(self._parameters):
                return custom_op.run_layer(
                    input, self._handle, [*input.shape, state.shape[1]], state.dtype, False
                )
        elif (rows := self._rows(input)) is not None:
            ids = input.flatten().tolist()
            if ids and min(ids) >= 0 and max(ids) < len(rows.data):
                values = gs.Quantized.from_gguf(rows._replace(data=rows.data[ids])).dequantize()
                result = torch.empty((*input.shape, len(values)), dtype=self.weight.dtype, device="cpu")
                return result.copy_(torch.from_numpy(values).T.reshape(result.shape))
        return self.original.forward(self, input)

    def _rows(self, ids: Tensor) -> Rows | None:
        """None if the original `forward` has to look them up."""
        if torch.jit.is_tracing():  # type: ignore[attr-defined,no-untyped-call]
            raise RuntimeError(custom_op.cannot_record("torch.jit.trace"))
        state = self._states["weight"]
        if type(ids) is not Tensor or observer() or not (ids.is_cpu and is_ordinary(ids)):
            return None
        if (
            ids.dtype not in (torch.int32, torch.int64)
            or self.max_norm is not None
            or self._settings_objection()
        ):
            return None
        state.follow_swap()
        if state.weight.rows is None or state.update(self._parameters, None):
            return None
        return state.weight.rows
