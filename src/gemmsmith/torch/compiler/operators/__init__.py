"""Readers of ATen's operators."""

from gemmsmith.torch.compiler.operators import arithmetic, products, reductions, shapes  # noqa: F401
from gemmsmith.torch.compiler.operators.images import filters_of
from gemmsmith.torch.compiler.operators.layers import HeldLayer, handles_of
from gemmsmith.torch.compiler.operators.table import DECOMPOSED, Context, reader_for

__all__ = ["DECOMPOSED", "Context", "HeldLayer", "filters_of", "handles_of", "reader_for"]
