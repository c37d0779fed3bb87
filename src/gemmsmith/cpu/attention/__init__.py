"""Attention as one fused kind of step: blocks of keys under a running softmax."""
