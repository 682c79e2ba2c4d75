"""The parts of a fused model. Each reads the user's own weights, and launches kernels on a packed batch."""
