"""Whole ONNX models on the CPU: `InferenceSession` stands in for ONNX Runtime's."""

try:
    import onnx  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "gemmsmith.onnx reads files with onnx; pip install 'gemmsmith[onnx]'"
    ) from error

from .metadata import SessionOptions
from .session import InferenceSession

__all__ = ["InferenceSession", "SessionOptions"]
