"""`gs.matmul` as a stand-in for `np.matmul`: the suites `awkward`, `large` and `random`."""
