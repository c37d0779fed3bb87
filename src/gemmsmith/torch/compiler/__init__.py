"""The back end of `torch.compile`, which finds it by entry point.

Dynamo's graph → ATen's operators → stages → `gemmsmith.graph`
   `backend`                        `stages`   `reading`, `operators/`
"""

from gemmsmith.torch.compiler.backend import backend

__all__ = ["backend"]
