"""Tunes a sentence-transformers model for texts of any length. It needs `pip install sentence-transformers`.

Usage: python examples/embeddings.py [BACKEND ...]
"""

import sys

import numpy as np
from sentence_transformers import SentenceTransformer

import hotlap

model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2").eval()
texts = ["Hello.", "A lap is one circuit of a track.", "The quickest lap of a session decides who starts first. " * 9]
before = model.encode(texts)

samples = [["How long is the track?"], ["Rain is expected.", "The tyres are cold for the first two corners of a lap."]]
ranges = {"input_ids": {0: (1, 32), 1: (2, 256)}}  # rows and tokens; the mask follows
hotlap.tune(model, samples, call=model.encode, dynamic=ranges, backends=sys.argv[1:] or None)

after = model.encode(texts)
print(hotlap.report(model))
print("The same embeddings:", np.allclose(before, after, atol=1e-4))
