"""Hopper's product, written as PTX.

Triton's tiles are powers of two, its blocks cannot share operands, and its warps all have the same job.
"""
