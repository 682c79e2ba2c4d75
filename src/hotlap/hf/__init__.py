"""Speaks transformers: its options, its caches, its results, and the model's own forward as a runner."""
