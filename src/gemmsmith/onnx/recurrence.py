"""A recurrent layer as a stage: one native call for its inputs, and one for each time step."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..graph.settings import Settings
from .file import FileNode, ModelFile
from .operators.recurrent import ATTRIBUTES, CELLS, OWN_DOMAIN, directions_of
from .stages import NativeStage

_CELL_OF = {**{cell: cell for cell in CELLS}, "com.microsoft.DynamicQuantizeLSTM": "LSTM"}
_OF_A_STEP = (2, 3, 7, 10, 11)  # among the inputs: R, B, the peepholes, and any scale and zero point of R


def is_recurrent(node: FileNode) -> bool:
    return node.kind in _CELL_OF and set(ATTRIBUTES).issuperset(node.attributes)


class RecurrentStage:
    kernel = "a native call for each time step"

    def __init__(self, file: ModelFile, settings: Settings, node: FileNode) -> None:
        self.node = node

        def stage(op_type: str, inputs: Sequence[str], outputs: list[str]) -> NativeStage:
            attributes = {**node.attributes, "cell": _CELL_OF[node.kind]}
            part = node._replace(
                op_type=op_type,
                domain=OWN_DOMAIN,
                inputs=tuple(inputs),
                outputs=tuple(outputs),
                attributes=attributes,
            )
            return NativeStage(file, settings, [part], outputs)

        # No file has a name with a null character.
        self._carried = ["\0shares", "\0exists", "\0h", "\0c"]
        self._project = stage("Project", node.inputs[:10], self._carried)
        weights = [node.inputs[index] if index < len(node.inputs) else "" for index in _OF_A_STEP]
        self._advance = stage("Advance", self._carried + weights, ["\0y", "\0next h", "\0next c"])

    def run(self, values: dict[str, Any], threads: int) -> None:
        model, arrays = self._project.model(values)
        shares, exists, *states = model.run(arrays, threads=threads)
        y, spare = np.empty((len(shares), *states[0].shape), shares.dtype), list(map(np.empty_like, states))
        if y.size:
            first = dict(zip(self._carried, (shares[0], exists[0], *states), strict=True))
            model, arrays = self._advance.model(values | first)
            weights, program = arrays[len(first) :], None
            for share, flags, output in zip(shares, exists, y, strict=True):
                # Finding the program again would take as long as a small cell's step.
                if not program or program(share, flags, *states, *weights, output, *spare) is None:
                    program = model.start(
                        [share, flags, *states, *weights], [output, *spare], threads=threads
                    )
                states, spare = spare, states
        for direction in np.flatnonzero(directions_of(self.node.attributes)):
            y[:, direction] = y[::-1, direction]
        if self.node.attributes.get("layout"):
            y, states = y.transpose(2, 0, 1, 3), [each.swapaxes(0, 1) for each in states]
        values.update(
            (name, each) for name, each in zip(self.node.outputs, (y, *states), strict=False) if name
        )
