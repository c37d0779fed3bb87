"""ONNX's operators, each as a function that adds the graph's nodes for it."""

from . import arithmetic, attention, blocks, decoders, images, normalization, products, quantization, shapes  # noqa: F401
from .table import Context, operator_for, reads

__all__ = ["Context", "operator_for", "reads"]
