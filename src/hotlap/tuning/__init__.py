"""Verifies candidates, times them, chooses among them and reports. It knows tensors and calls, not models."""
