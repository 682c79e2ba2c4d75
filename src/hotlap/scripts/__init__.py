"""Runs a script unchanged, and tunes or inspects the models that it calls."""
