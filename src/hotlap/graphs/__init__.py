"""Records calls, and describes their tensors, axes and phases."""
