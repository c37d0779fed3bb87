"""Running programs of steps: the entry from Python and the thread pool. It knows no kind of step."""
