"""What the tests of drafts share."""

import pytest
import torch

from hotlap.llm.draft_costs import Prices
from tests.models import Collector, tiny


@pytest.fixture
def cheap_checks(monkeypatch):
    """On any device a step costs as much as it has layers, with or without drafts."""
    for name in ("FUSED", "EAGER_ON_GPU", "ON_CPU"):
        monkeypatch.setattr(f"hotlap.llm.draft_costs.{name}", Prices(layer=1e9, checking=0.0, doubling_tokens=512))


def few_words(name, **changes):
    """With so few tokens, many drafts are right and many are wrong."""
    return tiny(name, vocab_size=5, **changes)


def streamed(model, seed, **options):
    """The result of a seeded call, and all that its streamer saw."""
    streamer = Collector()
    torch.manual_seed(seed)
    return model.generate(**options, streamer=streamer).tolist(), streamer.seen
