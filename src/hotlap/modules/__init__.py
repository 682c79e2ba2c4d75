"""Tunes any module or pipeline: the generic search, run for each graph of each module that is worth it."""
