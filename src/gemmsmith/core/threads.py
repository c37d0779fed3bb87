"""The number of threads that the caller has asked for."""

import threading


class Request(threading.local):
    """The count that was asked for, or 0. Cached calls carry it in their keys, so it must be quick to read.

    The class holds the process's request, which a thread's own attribute hides inside `num_threads`.
    """

    requested = 0

    def __init__(self) -> None:
        self.blocks: dict[object, int] = {}  # coroutines on one thread may end theirs in any order

    def follow_blocks(self) -> None:
        if self.blocks:
            self.requested = next(reversed(self.blocks.values()))
        else:
            del self.requested


this_thread = Request()
