"""A module with packed weights, as torch's machinery sees it: assignment, conversion, loading and pickling.

A module is converted by changing its class to a subclass, so its hooks and every reference to it stay. One
rule keeps it right: gemmsmith's kernels run only while everything that the original `forward` would read is
known to be as it was when they were set up. Any other call goes to the original `forward`, and is logged.
"""

import logging
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, ClassVar, Self

from torch import Tensor, is_grad_enabled, nn

from gemmsmith.torch import custom_op
from gemmsmith.torch.packed_weight import PackedWeight, weight_objection
from gemmsmith.torch.packing import Precision
from gemmsmith.torch.state import ABSENT, Slot, State

log = logging.getLogger("gemmsmith.torch")


class PackedModule(nn.Module):
    original: ClassVar[Any]
    _vouched: ClassVar[list[Any]]
    """The original's `forward`, as it was when it was vouched for."""

    _states: dict[str, State]
    _handle: Tensor

    def __init_subclass__(cls) -> None:
        if "original" in vars(cls):
            cls._vouched = [cls.original.forward]

    @classmethod
    def slots(cls, module: nn.Module) -> list[Slot]:
        """The weights to pack."""
        raise NotImplementedError

    @classmethod
    def objection(cls, module: nn.Module) -> str | None:
        """Why `module` has to stay as it is, whatever its weights' type and device."""
        raise NotImplementedError

    @classmethod
    def adopt(cls, module: nn.Module, weights: Mapping[str, PackedWeight]) -> None:
        """Convert `module`. A weight that does not follow the module's parameter replaces it."""
        module.__class__ = _class_for(cls, module.__class__)
        assert isinstance(module, PackedModule)
        module._take_weights(weights)

    def _take_weights(self, weights: Mapping[str, PackedWeight]) -> None:
        self._states = {
            slot.name: State(self._parameters, weights[slot.name], slot) for slot in self.slots(self)
        }
        self._handle = custom_op.register(self)

    def can_revert(self) -> bool:
        return "original" in vars(type(self))  # `parametrize` puts a class of its own on top

    def revert(self) -> None:
        """Become the original module again. A weight that is still packed stays readable."""
        for name in self._states:
            held = self._parameters.get(name, ABSENT)
            if isinstance(held, PackedWeight) and held.plain is not None:
                self._parameters[name] = held.plain
        for name in ("_states", "_handle", "_gemmsmith"):
            vars(self).pop(name, None)
        self.__class__ = self.original

    def _settings(self) -> Any:
        """All that the original `forward` reads, other than the parameters."""
        return self.original.forward

    def _settings_objection(self) -> str | None:
        return None if [self.original.forward] == self._vouched else "its class's forward is replaced"

    def _refuse_training(self) -> None:
        if self.training and is_grad_enabled():
            raise RuntimeError("a model that gemmsmith has accelerated cannot be trained; call model.eval()")

    def _decline(self, reason: str) -> Any:
        _warn_once(self.original.__name__, reason)

    def update(self) -> None:
        """Follow every change now, rather than at the next call."""
        for state in self._states.values():
            state.update(self._parameters, self._settings(), now=True)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        super().register_parameter(name, param)
        for state in self._states.values():
            if name in (state.slot.name, state.slot.bias):
                state.note_assignment(self._parameters)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Behind `.to()`, `.half()` and their kin."""
        for state in self._states.values():
            state.follow_swap()
        done = {
            id(state.weight)
            for name, state in self._states.items()
            if self._parameters.get(name, ABSENT) is state.weight and state.weight.convert_unopened(fn)
        }
        try:
            super()._apply(lambda tensor: tensor if id(tensor) in done else fn(tensor), recurse)  # type: ignore[no-untyped-call]
        finally:
            for state in self._states.values():
                state.note_assignment(self._parameters)
            if self.can_revert() and any(map(self._is_unsupported, self._states.values())):
                self.revert()
            else:
                self.update()
        return self

    def _is_unsupported(self, state: State) -> bool:
        held = self._parameters.get(state.slot.name, ABSENT)
        plain = held.plain if isinstance(held, PackedWeight) else held
        return isinstance(plain, nn.Parameter) and bool(
            weight_objection(plain, len(state.slot.axes), state.slot.device_types)
        )

    def _load_from_state_dict(self, *arguments: Any, **named: Any) -> None:
        super()._load_from_state_dict(*arguments, **named)
        self.update()

    def extra_repr(self) -> str:
        chosen, defaults = next(iter(self._states.values())).precision._asdict(), Precision._field_defaults
        settings = [f"{name}={value}" for name, value in chosen.items() if value != defaults[name]]
        return ", ".join(filter(None, [super().extra_repr(), "gemmsmith", *settings]))

    def __prepare_scriptable__(self) -> None:
        raise RuntimeError(custom_op.cannot_record("torch.jit.script"))

    def __reduce_ex__(self, protocol: Any) -> Any:
        reduced, base = super().__reduce_ex__(protocol), vars(type(self)).get("_base")
        return (_new_instance, (base, self.original), *reduced[2:]) if base else reduced

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_handle": None}  # type: ignore[no-untyped-call,no-any-return]

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._handle = custom_op.register(self)


@cache
def _warn_once(kind: str, reason: str) -> None:
    log.warning("gemmsmith leaves calls of an accelerated %s to torch while %s", kind, reason)


_classes: dict[tuple[type, type], type[PackedModule]] = {}


def _class_for(base: type[PackedModule], original: type) -> type[PackedModule]:
    if original is not getattr(base, "original", None) and (base, original) not in _classes:
        _classes[base, original] = type(
            original.__name__, (base, original), {"original": original, "_base": base}
        )
    return _classes.get((base, original), base)


def _new_instance(base: type[PackedModule], original: type) -> PackedModule:
    """For pickles, which cannot name a class that was made at run time."""
    return object.__new__(_class_for(base, original))
