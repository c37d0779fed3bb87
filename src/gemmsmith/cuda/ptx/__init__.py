"""Kernels written as PTX: Hopper's product, the gemv, and the passes.

Triton's tiles are powers of two, its blocks cannot share operands, its warps all have the same job, and it
takes several times as long to compile.
"""
