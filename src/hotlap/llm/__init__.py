"""Causal language models: a generation loop and a KV cache of our own, and candidates for the decode step."""
