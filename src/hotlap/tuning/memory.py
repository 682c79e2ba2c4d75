"""Gives back the memory of weights that have been replaced."""

import gc

import torch


def release_memory() -> None:
    """Cycles may still hold the weights, and PyTorch would keep their memory from other programs."""
    gc.collect()
    torch.cuda.empty_cache()
