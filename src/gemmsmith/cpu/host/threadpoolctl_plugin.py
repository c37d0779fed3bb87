"""Lets threadpoolctl list and limit our threads, as it does those of any BLAS."""

from . import threads


def register(version: str) -> None:
    try:
        from threadpoolctl import LibController, register
    except ImportError:  # absent, or older than 3.2
        return

    class GemmsmithController(LibController):  # type: ignore[misc]
        user_api, internal_api = "blas", "gemmsmith"
        # It finds pools by their shared libraries. We have none, but NumPy's is loaded whenever we are.
        filename_prefixes = ("_multiarray_umath",)

        def get_num_threads(self) -> int:
            return threads.get_num_threads()

        def set_num_threads(self, num_threads: int) -> None:
            threads.change_count_in_force(num_threads)

        def get_version(self) -> str:
            return version

        def set_additional_attributes(self) -> None:
            self.threading_layer = "native"

    register(GemmsmithController)
