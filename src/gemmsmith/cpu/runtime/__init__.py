"""The native code around the kernels, compiled once: the entry from Python, the pool and the loop nest."""
