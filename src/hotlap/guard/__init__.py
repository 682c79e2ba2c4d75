"""Tells whether a model is still the one that was verified: its weights, layers, settings and code."""
