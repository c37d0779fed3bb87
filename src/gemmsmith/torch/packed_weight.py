"""A parameter that stands for a packed weight, so that the original can be freed."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch.utils._pytree import tree_map_only

import gemmsmith as gs
from gemmsmith.core.arrays import as_array, export

# Methods that never read the values.
_METADATA_METHODS = frozenset(
    {
        *("__len__", "__hash__", "__set__", "__delete__", "size", "dim", "ndimension", "numel", "nelement"),
        *("stride", "storage_offset", "element_size", "data_ptr", "untyped_storage", "get_device"),
        *(
            "is_contiguous",
            "is_floating_point",
            "is_complex",
            "is_inference",
            "is_conj",
            "is_neg",
            "_is_view",
        ),
    }
)
_VIEW_PROPERTIES = frozenset({"T", "mT", "H", "mH", "real"})
_READ_ONLY = (
    "this weight is packed by gemmsmith and cannot be changed in place; "
    "call load_state_dict, or assign a new nn.Parameter"
)


class PackedWeight(torch.Tensor):
    """Has the shape, type and device of the original but no storage; its values are unpacked when read."""

    packed: gs.Packed
    axes: tuple[int, ...]
    """The permutation that turns the packed array into the original."""
    _is_param = True

    def __new__(
        cls,
        packed: gs.Packed,
        axes: tuple[int, ...],
        shape: Sequence[int],
        strides: Sequence[int],
        dtype: torch.dtype,
        device: torch.device,
    ) -> Self:
        with torch.inference_mode(False):
            weight: Self = cls._make_wrapper_subclass(cls, shape, strides, dtype=dtype, device=device)
        weight.packed, weight.axes = packed, axes
        return weight

    def unpack(self) -> torch.Tensor:
        """A plain copy; of the rounded values, if the weights were quantised."""
        values = self.packed.unpack()
        if isinstance(values, gs.Quantized):
            values = values.dequantize()
        tensor = export(as_array(values, "weight"), "torch")
        tensor = tensor.reshape([self.shape[self.axes.index(axis)] for axis in range(self.ndim)])
        plain = torch.empty_strided(self.shape, self.stride(), dtype=self.dtype, device=self.device)
        return plain.copy_(tensor.permute(self.axes))

    def _arguments(self) -> tuple[Any, ...]:
        return self.packed, self.axes, tuple(self.shape), self.stride(), self.dtype, self.device

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return PackedWeight, self._arguments()

    def __deepcopy__(self, memo: dict[int, Any]) -> "PackedWeight":
        return PackedWeight(*self._arguments())

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        kwargs = kwargs or {}
        if name == "__get__":
            attribute = getattr(func.__self__, "__name__", "")  # type: ignore[attr-defined]
            if attribute == "data":
                return args[0]
            reads_values = attribute in _VIEW_PROPERTIES
        else:
            # Writes go on to the dispatcher, which knows what each operator writes to.
            writes = (name.endswith("_") and not name.endswith("__")) or "out" in kwargs
            reads_values = not writes and name not in _METADATA_METHODS
        if name == "__setitem__" and isinstance(args[0], cls):
            raise RuntimeError(_READ_ONLY)
        if reads_values:
            args, kwargs = tree_map_only(cls, cls.unpack, (args, kwargs))
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        for index, parameter in enumerate(func._schema.arguments):
            value = args[index] if index < len(args) else kwargs.get(parameter.name)
            targets = value if isinstance(value, list | tuple) else [value]
            if parameter.is_write and any(isinstance(target, cls) for target in targets):
                raise RuntimeError(_READ_ONLY)
        args, kwargs = tree_map_only(cls, cls.unpack, (args, kwargs))
        return func(*args, **kwargs)
