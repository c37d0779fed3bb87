"""The one exception of our own; bad shapes, values and types raise the built-in ones."""


class UnsupportedError(RuntimeError):
    """The request is well formed, but no kernel or device here can serve it."""

    __module__ = "gemmsmith"


class KernelError(UnsupportedError):
    """A GPU's kernel could not be built or started, though another might."""
