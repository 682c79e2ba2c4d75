"""Uses a tuned model without code: files of prompts, and the HTTP server."""
