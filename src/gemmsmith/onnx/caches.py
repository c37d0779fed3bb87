"""A shortcut for a decoder's next token. Checking dozens of caches again would take a fifth of its time."""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from operator import attrgetter, call, is_
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..cpu.host.memory import new_result
from ..graph.model import Model
from .feed import read_feed
from .stages import NativeStage, Refusal

_describe = attrgetter("shape", "strides", "dtype", "flags.writeable")


def grows_in_place(inputs: Sequence[Any], written: Sequence[Any], targets: Mapping[str, Any]) -> bool:
    """Whether every target is an input, and was written directly."""
    return set(map(id, inputs)).intersection(map(id, written)).issuperset(map(id, targets.values()))


class GrowingCaches:
    """Repeats a call whose `out` was all caches that grew in place. It refers to them only weakly."""

    def __init__(
        self,
        stage: NativeStage,
        model: Model,
        inputs: Sequence[NDArray[Any]],
        out: Mapping[str, NDArray[Any]],
    ) -> None:
        self._stage, self._model, self._presents = stage, model, list(out)
        self._pairs = model.overwritable(inputs)
        self._outputs = [stage.outputs.index(name) for name in out]
        self._pasts = [stage.inputs[self._pairs[index]] for index in self._outputs]
        self._others = [each for each in stage.file.inputs if each.name not in self._pasts]
        self._fresh = [(index, name) for index, name in enumerate(stage.outputs) if name not in out]
        self._names = {each.name for each in stage.file.inputs}
        self._references = list(map(weakref.ref, out.values()))
        self._described = list(map(_describe, out.values()))
        self._results = list(map(model.results(inputs).__getitem__, self._outputs))

    def run(self, feed: Any, out: dict[str, Any], threads: int) -> dict[str, Any] | None:
        """All the outputs; or None, with nothing done, if this is not such a call."""
        caches = list(out.values())
        if not (
            type(feed) is dict
            and feed.keys() == self._names
            and list(out) == self._presents
            and all(map(is_, caches, map(call, self._references)))
            and all(map(is_, caches, map(feed.__getitem__, self._pasts)))
            and set(map(type, caches)) == {np.ndarray}
            and list(map(_describe, caches)) == self._described
        ):
            return None
        others = {each.name: feed[each.name] for each in self._others}
        if not all(isinstance(value, np.ndarray | list) for value in others.values()):
            return None
        # As copies, they cannot lie in a cache.
        values = feed | {name: array.copy() for name, array in read_feed(self._others, others).items()}
        inputs, model = list(map(values.__getitem__, self._stage.inputs)), self._model
        try:
            results = model.results(inputs)
        except Refusal:
            return None
        if (
            list(map(results.__getitem__, self._outputs)) != self._results
            or model.overwritable(inputs) != self._pairs
        ):
            return None
        made = out | {
            name: new_result(results[index][0], results[index][1].numpy) for index, name in self._fresh
        }
        model.run(inputs, list(map(made.__getitem__, self._stage.outputs)), threads=threads)
        return made
