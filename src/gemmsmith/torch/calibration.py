"""Gathering what each layer sees of sample inputs, a few layers at a time.

A layer's statistics are a K×K matrix, so only a few are held at once, and the samples pass through the model
once for each group of layers. A pass stops at the group's last layer. Where the model is a chain of blocks it
also starts late: the blocks that are done just hand back the output that the last of them gave.
"""

import inspect
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
from rich.console import Console
from rich.progress import track
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

from gemmsmith.operators.embedding import Gram

Batch = tuple[tuple[Any, ...], dict[str, Any]]

_GROUP_BYTES = 16 << 20  # of statistics, unless one layer's are larger


class _Enough(BaseException):  # so that no handler in the model takes it
    pass


def read_batches(calibration: Any, model: nn.Module) -> list[Batch]:
    if isinstance(calibration, torch.Tensor | Mapping):
        calibration = [calibration]
    try:
        given = list(calibration)
    except TypeError:
        raise TypeError(f"calibration is a {type(calibration).__name__}; give batches of inputs") from None
    if not given:
        raise ValueError("calibration holds no batch; give at least one of the model's inputs")
    # A decoder's cache of keys and values would grow with every block.
    lean = {"use_cache": False} if "use_cache" in inspect.signature(model.forward).parameters else {}
    batches: list[Batch] = []
    for index, batch in enumerate(given):
        if isinstance(batch, Mapping):
            batches.append(((), {**lean, **batch}))
        elif isinstance(batch, torch.Tensor | tuple | list):
            arguments = (batch,) if isinstance(batch, torch.Tensor) else tuple(batch)
            batches.append((arguments, lean if len(arguments) == 1 else {}))
        else:
            raise TypeError(
                f"calibration[{index}] is a {type(batch).__name__}; a batch is a tensor, a tuple of "
                "arguments or a dict of keywords"
            )
    return batches


def gather(
    model: nn.Module, depths: Mapping[nn.Module, int], batches: list[Batch]
) -> Iterator[tuple[nn.Module, Gram]]:
    """Each layer of `depths` that the samples reach, with the statistics of its input."""
    survey = _Survey(model, depths, batches[0])
    groups, room = list[list[nn.Module]](), 0
    for layer in survey.leaders:
        if (room := room - 4 * depths[layer] ** 2) < 0:
            groups.append([])
            room = max(_GROUP_BYTES - 4 * depths[layer] ** 2, 0)
        groups[-1].append(layer)
    passes = _Passes(model, survey, batches)
    for group in track(groups, "Calibrating", console=Console(stderr=True), auto_refresh=False):
        grams = {layer: Gram(depths[layer]) for layer in group}
        passes.run(grams)
        for layer in group:
            if (gram := grams.pop(layer)).samples:
                yield from ((member, gram) for member in survey.leaders[layer])


def _first(*values: Any) -> Any:
    return next((leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)), None)


def _before(module: nn.Module, hook: Callable[[Any, Any], None]) -> Any:
    return module.register_forward_pre_hook(lambda _, *inputs: hook(module, _first(inputs)), with_kwargs=True)


def _after(module: nn.Module, hook: Callable[[Any, Any], None]) -> Any:
    return module.register_forward_hook(lambda _, inputs, output: hook(module, output))


def _call(model: nn.Module, batches: list[Batch], index: int) -> None:
    arguments, keywords = batches[index]
    try:
        with torch.no_grad(), suppress(_Enough):
            model(*arguments, **keywords)
    except Exception as error:
        raise ValueError(f"the model fails on calibration[{index}]: {error}") from error


class _Survey:
    """What one batch shows of the order of the layers, and of the blocks that form chains."""

    def __init__(self, model: nn.Module, depths: Mapping[nn.Module, int], batch: Batch) -> None:
        self.leaders: dict[nn.Module, list[nn.Module]] = {}
        """In order of use, each with the layers that have the same input."""
        self.calls: Counter[nn.Module] = Counter()
        self.source: dict[nn.Module, nn.Module] = {}
        """For a block, the one before it, if that gives it its input, and both give results of one shape."""
        self.finished: dict[nn.Module, int] = {}
        """For a block, how many leaders had been called when it returned."""
        self._input: Any = (None, None)
        self._output: Any = (None, None)
        self._shapes: dict[nn.Module, Any] = {}
        with ExitStack() as hooks:
            for block in _blocks(model):
                hooks.enter_context(_before(block, self._enter))
                hooks.enter_context(_after(block, self._leave))
            for layer in depths:
                hooks.enter_context(_before(layer, self._see))
            _call(model, [batch], 0)
        self._input = self._output = None
        self.leaders |= {layer: [layer] for layer in depths if layer not in self.calls}

    def _see(self, layer: nn.Module, x: Any) -> None:
        self.calls[layer] += 1
        if self.calls[layer] == 1:
            if x is not self._input[0]:
                self._input = x, layer
            self.leaders.setdefault(self._input[1], []).append(layer)

    def _enter(self, block: nn.Module, x: Any) -> None:
        if x is not None and x is self._output[0]:
            self.source[block] = self._output[1]

    def _leave(self, block: nn.Module, output: Any) -> None:
        is_repeated = block in self.finished
        self._output = _first(output), block
        self._shapes[block] = [getattr(leaf, "shape", None) for leaf in tree_leaves(output)]
        self.finished[block] = len(self.leaders)
        if is_repeated:
            self._shapes[block] = object()
        if self._shapes.get(self.source.get(block, block)) != self._shapes[block] or is_repeated:
            self.source.pop(block, None)

    def is_replayable(self, block: nn.Module) -> bool:
        return isinstance(self._shapes[block], list)


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The members of the outermost lists of modules."""
    for child in module.children():
        is_member = isinstance(module, nn.ModuleList | nn.Sequential) and not isinstance(child, nn.ModuleList)
        yield from [child] if is_member else _blocks(child)


class _Passes:
    def __init__(self, model: nn.Module, survey: _Survey, batches: list[Batch]) -> None:
        self._model, self._survey, self._batches = model, survey, batches
        self._done = 0  # leaders
        self._saved: list[tuple[nn.Module, Any] | None] = [None] * len(batches)
        """For each batch, the last block that no later pass needs to enter, and its output."""
        self._replays = True

    def run(self, grams: dict[nn.Module, Gram]) -> None:
        self._done += len(grams)
        for index in range(len(self._batches)):
            try:
                self._pass(grams, index)
            except ValueError:
                if not self._replays:
                    raise
                # A block may hand on more than its output, such as keys that later blocks share.
                self._replays = False
                self._pass(grams, index)

    def _pass(self, grams: dict[nn.Module, Gram], index: int) -> None:
        survey, mask = self._survey, self._batches[index][1].get("attention_mask")
        is_surveyed = all(layer in survey.calls for layer in grams)
        remaining = Counter({layer: survey.calls[layer] for layer in grams})

        def add(layer: nn.Module, x: torch.Tensor) -> None:
            is_padded = isinstance(mask, torch.Tensor) and mask.shape == x.shape[:-1]
            grams[layer].add(x[mask != 0] if is_padded else x)
            remaining[layer] -= 1
            if is_surveyed and not +remaining:
                raise _Enough

        def save(block: nn.Module, output: Any) -> None:
            self._saved[index] = block, _copy(output)

        with ExitStack() as hooks:
            for layer in grams:
                hooks.enter_context(_before(layer, add))
            if self._replays and is_surveyed:
                replayed = self._replay(index, hooks)
                first = max((survey.finished[block] for block in replayed), default=0)
                for block, count in survey.finished.items():
                    if first < count <= self._done and survey.is_replayable(block):
                        hooks.enter_context(_after(block, save))
            _call(self._model, self._batches, index)

    def _replay(self, index: int, hooks: ExitStack) -> list[nn.Module]:
        """Have the saved block, and the chain that leads to it, give the saved output without computing."""
        block, output = self._saved[index] or (None, None)
        chain: list[nn.Module] = []
        while block is not None and block not in chain:
            own = vars(block)
            hooks.callback(
                partial(own.__setitem__, "forward", own["forward"])
                if "forward" in own
                else partial(own.pop, "forward")
            )
            own["forward"] = partial(_give, output if chain else _copy(output))
            chain.append(block)
            block = self._survey.source.get(block)
        return chain


def _give(output: Any, /, *arguments: Any, **keywords: Any) -> Any:
    return output


def _copy(output: Any) -> Any:
    """The next block may work in place."""
    return tree_map_only(torch.Tensor, torch.clone, output)
