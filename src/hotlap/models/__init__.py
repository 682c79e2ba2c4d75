"""One short file per family, which reads a transformers model into layers. It makes views, and no copies."""
