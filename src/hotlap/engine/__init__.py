"""Continuous batching on a paged KV cache. It knows no model, and never imports transformers."""
