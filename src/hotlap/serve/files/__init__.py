"""Answers a file of prompts, for `hotlap generate`."""
