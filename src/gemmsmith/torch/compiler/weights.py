"""Tensors as constants of the graph. Each state of one has a name, under which all graphs share its forms."""

import itertools
import weakref

from torch import Tensor

from gemmsmith.graph.settings import Settings
from gemmsmith.graph.weights import Weights
from gemmsmith.torch.calls import view_of
from gemmsmith.torch.compiler.values import element_type
from gemmsmith.torch.packing import checksum
from gemmsmith.torch.watching import Watch, address_of, layout_of, obstacle

_numbers = itertools.count()
_stores: weakref.WeakValueDictionary[object, Weights] = weakref.WeakValueDictionary()


class Weight:
    """One state of a tensor. Only its storage holds it, so it dies when that changes or is freed."""

    def __init__(self, contents: tuple[int, int]) -> None:
        self.name, self.contents = f"weight {next(_numbers)}", contents
        self.watch: Watch | None = None
        weakref.finalize(self, _forget, self.name).atexit = False


def store_for(settings: Settings) -> Weights:
    """It lasts as long as any graph that uses it."""
    return _stores.setdefault(settings.fast_math, Weights())


def _forget(name: str) -> None:
    for store in list(_stores.values()):
        store.forget(name)


def follow(tensor: Tensor, store: Weights, rounded: bool) -> Weight | str:
    """The present state of `tensor`, entered in `store`; or else why a write to it could go unnoticed."""
    states: dict[object, Weight] = vars(tensor.untyped_storage()).setdefault("_gemmsmith_weights", {})
    weight = states.get(layout_of(tensor))
    if not (weight and weight.watch and weight.watch.holds(tensor)):
        if problem := obstacle(tensor, allow_views=weight is None or rounded, allow_copy=rounded):
            return problem
        watch = Watch(tensor)
        # Taking a tensor's address ends a watch too, and that alone should not cost a packing.
        contents = address_of(tensor), checksum(tensor)
        if weight is None or weight.contents != contents:
            weight = Weight(contents)
            # To be watched, the tensor may have moved to another storage.
            vars(tensor.untyped_storage()).setdefault("_gemmsmith_weights", {})[layout_of(tensor)] = weight
        weight.watch = watch
    if weight.name not in store:
        # The store reads this view only during a call that has found the tensor unchanged.
        store.add(weight.name, view_of(tensor, element_type(tensor.dtype).numpy))
    return weight
