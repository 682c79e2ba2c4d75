"""Which format version a saved file gets. The fixtures were written by the release at commit bf63a60."""

from pathlib import Path

import pytest
import torch

import hotlap
from hotlap.llm.saving import version_for
from hotlap.tuning.saved import Archive
from tests.models import calls, logits_of, prompts, tiny

FIXTURES = Path(__file__).parent / "fixtures"


def version_of(path):
    return int.from_bytes(path.read_bytes()[7:9], "little")


@pytest.mark.parametrize(
    ("shape", "options", "version"),
    [
        ("llama", {}, 1),
        ("llama", {"quantize": "int8"}, 1),
        ("mixtral", {}, 1),
        ("llama", {"quantize": "int4"}, 2),
        ("llama", {"quantize": "fp8", "keep_original": False}, 2),
        ("mixtral", {"quantize": "int8"}, 2),
    ],
)
def test_only_a_file_that_the_release_would_misread_has_version_2(tmp_path, shape, options, version):
    model = hotlap.tune(tiny(shape), backends=["eager"], batch_sizes=[1], **options)
    hotlap.save(model, tmp_path / "tuned")
    assert version_of(tmp_path / "tuned") == version
    loaded = hotlap.load(tiny(shape), tmp_path / "tuned")
    assert torch.equal(logits_of(loaded, **prompts(4)), logits_of(model, **prompts(4)))


def test_a_winner_that_the_release_does_not_know_needs_version_2():
    choices = Archive.read(FIXTURES / "version-1.hotlap").data["language_model"] | {"keep_original": True}
    assert [version_for(tiny(), choices | {"winner": name}) for name in ("inductor", "cuda_graph")] == [1, 2]


def test_a_modules_file_without_a_screen_keeps_version_1(tmp_path):
    hotlap.save(hotlap.tune(torch.nn.Linear(2, 2).eval(), [torch.ones(1, 2)], backends=[]), tmp_path / "tuned")
    assert version_of(tmp_path / "tuned") == 1


def test_the_releases_file_for_a_mixture_loads_and_its_figures_are_renewed():
    """It is of `tiny("mixtral")`, tuned with quantize="int8", which left the experts as they were."""
    file = FIXTURES / "version-1-mixture.hotlap"
    model = hotlap.load(tiny("mixtral"), file)
    model.generate(**prompts(4), max_new_tokens=2)
    found, saved = hotlap.report(model).to_dict(), Archive.read(file).data["report"]
    assert (version_of(file), calls(model), found["quantization"]["keep_original"]) == (1, (1, 0), True)
    assert found["quantization"]["weight_bytes"] < saved["quantization"]["weight_bytes"] / 2
    assert "verified again" in found["notes"][-1]
