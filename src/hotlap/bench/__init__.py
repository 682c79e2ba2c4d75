"""Benchmarks of `generate`: scenarios, their results, and comparisons."""
