"""Whole models: a reader builds a graph, rewrites fuse it, and each class of sizes gets one program."""
