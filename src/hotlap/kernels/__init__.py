"""Triton kernels for one decode step. They know tensors, not models."""
