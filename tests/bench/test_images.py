"""Vision-language models in the commands, and --image."""

import json
import sys
from pathlib import Path

import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor, PreTrainedTokenizerFast

from hotlap import HotlapError
from hotlap.bench import calls
from hotlap.bench.images import read_image
from hotlap.bench.loading import load_config, load_model, load_tokenizer
from hotlap.bench.spec import Form, ModelSpec
from hotlap.layers.quantized import QuantizedLinear
from tests.models import BASE, sharpen

Image = pytest.importorskip("PIL.Image")

EAGER = ["--device", "cpu", "--backends", "eager"]
IMAGE_ID, IMAGE_TOKENS = 100, 4
ENCODER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
ENCODER |= {"image_size": 8, "patch_size": 4}
# Like those of LLaVA and SmolVLM, it reads only lists of parts.
TEMPLATE = (
    "{% for message in messages %}w7 {% for part in message.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }} {% endfor %}{% endfor %}w8"
)


@pytest.fixture
def llava(folder):
    from transformers import CLIPImageProcessor, LlavaProcessor

    torch.manual_seed(0)
    text, vision = BASE | {"model_type": "llama"}, ENCODER | {"model_type": "clip_vision_model"}
    config = AutoConfig.for_model(
        "llava", text_config=text, vision_config=vision, image_token_id=IMAGE_ID, vision_feature_layer=-1
    )
    model = sharpen(AutoModelForImageTextToText.from_config(config)).eval()
    model.save_pretrained("llava")
    words = Tokenizer(models.WordLevel({f"w{index}": index for index in range(100)} | {"<image>": IMAGE_ID}, "w3"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, extra_special_tokens={"image_token": "<image>"})
    images = CLIPImageProcessor(size={"shortest_edge": 8}, crop_size=8)
    LlavaProcessor(images, tokenizer, 4, "default", TEMPLATE, num_additional_image_tokens=1).save_pretrained("llava")
    for colour in ("red", "blue"):
        Image.new("RGB", (12, 9), colour).save(f"{colour}.png")
    return model


def stock_answer(model, colour):
    processor = AutoProcessor.from_pretrained("llava")
    inputs = processor(text="w7 <image> w20 w8", images=Image.open(f"{colour}.png"), return_tensors="pt")
    tokens = model.generate(**inputs, max_new_tokens=5)[0, -5:]
    return processor.decode(tokens, skip_special_tokens=True)


def test_tune_asks_about_the_image(hotlap, llava):
    answers = {colour: stock_answer(llava, colour) for colour in ("red", "blue")}
    assert answers["red"] != answers["blue"]
    words = ["tune", "--model_id", "llava", "--prompt", "w20", "--max_new_tokens", 5]
    for colour, more in (("red", [*EAGER, "--save", "saved"]), ("blue", [*EAGER[:2], "--load", "saved"])):
        code, out, err = hotlap(*words, "--image", f"{colour}.png", *more)
        assert code == 0 and out.count(f":\n{answers[colour]}\n") == 2, err
        assert "No call has fallen back" in out


def test_text_alone_reaches_the_model_through_a_template_that_reads_only_parts(hotlap, llava):
    Path("in.txt").write_text("w20 w21\n")
    code, _, err = hotlap("generate", "in.txt", "--output", "out", "--model_id", "llava", "--max_new_tokens", 3, *EAGER)
    want = llava.generate(torch.tensor([[7, 20, 21, 8]]), max_new_tokens=3)[0, 4:]
    row = json.loads(Path("out").read_text())
    assert (code, row["prompt_tokens"]) == (0, 4), err
    assert row["text"] == load_tokenizer(ModelSpec("llava")).decode(want, skip_special_tokens=True)


@pytest.mark.parametrize("scenario", ["aot", "vanilla"])
def test_benchmark_puts_the_image_before_fresh_text(hotlap, llava, monkeypatch, scenario):
    seen = []
    monkeypatch.setattr(calls, "time_batch", lambda *args, real=calls.time_batch: seen.append(args[1]) or real(*args))
    words = ["--model_id", "llava", "--random_weights", "--image", "red.png", "--scenario", scenario, *EAGER]
    sizes = ["--sequence_lengths", "150,2", "--batch_size", 2, "--iterations", 1]
    code, _, err = hotlap("benchmark", *words, *sizes, "--output", "rows.json")
    assert code == 0, err
    (row,) = json.loads(Path("rows.json").read_text())["rows"]
    assert (row["isl"], "image red.png" in row["setup"]) == (150, True)
    assert row["backend"] == ("eager" if scenario == "aot" else "stock")
    for prompt in seen:
        assert prompt["pixel_values"].shape == (2, 3, 8, 8) and prompt["attention_mask"].all()
        assert (prompt["input_ids"] == IMAGE_ID).sum(1).tolist() == [IMAGE_TOKENS] * 2
        assert prompt["input_ids"].shape == prompt["attention_mask"].shape == (2, 5 + IMAGE_TOKENS + 150)
    assert not torch.equal(seen[0]["input_ids"], seen[1]["input_ids"])


@pytest.mark.slow
def test_the_encoder_of_images_is_not_quantised(hotlap, llava):
    spec = ModelSpec("llava", "cpu")
    model = load_model(spec, load_config(spec), form=Form("int8", keep_original=False))
    paths = [path for path, layer in model.named_modules() if isinstance(layer, QuantizedLinear)]
    assert len(paths) == 2 * 7 + 1 and all("language_model" in path or path == "lm_head" for path in paths)
    words = ["--model_id", "llava", "--image", "red.png", "--quantize", "int8", "--no_keep_original"]
    code, out, err = hotlap("tune", *words, "--max_new_tokens", 2, *EAGER)
    assert code == 0 and "are the same" in out, err


def test_a_checkpoint_with_two_classes_is_loaded_whole_only_for_images(folder):
    text = BASE | {"head_dim": 16, "layer_types": ["full_attention"] * 2}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 48}
    config = AutoConfig.for_model("qwen3_5", text_config=text, vision_config=vision)
    AutoModelForImageTextToText.from_config(config).save_pretrained("qwen")
    for random_weights in (False, True):
        spec = ModelSpec("qwen", "cpu", random_weights=random_weights)
        kinds = [type(load_model(spec, load_config(spec), form=Form(takes_images=one))) for one in (False, True)]
        assert [kind.__name__ for kind in kinds] == ["Qwen3_5ForCausalLM", "Qwen3_5ForConditionalGeneration"]


@pytest.mark.parametrize("command", ["tune", "benchmark"])
@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("missing.png", "does not exist"),
        (".", "not a regular file"),
        ("text.png", "is no image"),
        ("empty.png", "is no image"),
        ("cut.png", "cannot read"),
        ("huge.png", "scale it down"),
    ],
)
def test_a_file_that_is_no_image_is_refused_before_the_model_is_looked_for(
    hotlap, tmp_path, monkeypatch, command, name, message
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100_000)
    Path("text.png").write_text("a cat")
    Path("empty.png").touch()
    Image.linear_gradient("L").save("cut.png")
    Path("cut.png").write_bytes(Path("cut.png").read_bytes()[:100])
    Image.new("L", (400, 400)).save("huge.png")
    code, out, err = hotlap(command, "--model_id", "./missing", "--image", name)
    assert (code, out) == (1, "") and err.startswith("error: ") and message in err


def test_an_image_that_cannot_be_used_is_refused_with_the_mend(hotlap, folder, llava, monkeypatch):
    llava.config.save_pretrained("bare")
    for words, message in [
        (["tune", "--model_id", folder], "takes only text"),
        (["tune", "--model_id", "bare", "--random_weights"], "has no processor files"),
        (["benchmark", "--model_id", "llava", "--workload", "many"], "goes with --sequence_lengths"),
        (["benchmark", "--model_id", "llava", "--sequence_lengths", "690,5"], "needs 704 positions"),
        (["tune", "--model_id", "llava", "--prompt", "<image> w5"], "--image"),
    ]:
        code, _, err = hotlap(*words, "--image", "red.png", *EAGER)
        assert code == 1 and message in err.splitlines()[-1]
    monkeypatch.setitem(sys.modules, "PIL", None)
    assert "pip install pillow" in hotlap("tune", "--image", "red.png")[2]


@pytest.mark.hub
@pytest.mark.slow
def test_smolvlm_gets_a_plain_question_whole():
    spec = ModelSpec("HuggingFaceTB/SmolVLM-256M-Instruct")
    options = {"add_generation_prompt": True, "tokenize": False}
    want = AutoProcessor.from_pretrained(spec.model_id).apply_chat_template(
        [{"role": "user", "content": [{"type": "text", "text": "Why?"}]}], **options
    )
    tokenizer = load_tokenizer(spec, load_config(spec))
    assert tokenizer.apply_chat_template([{"role": "user", "content": "Why?"}], **options) == want


def test_a_rotated_tiff_is_upright_and_one_with_no_known_white_is_refused(tmp_path):
    path, image, exif = tmp_path / "image.tif", Image.linear_gradient("L").resize((8, 4)), Image.Exif()
    exif[274] = 6
    image.save(path, exif=exif)
    assert read_image(path) == image.rotate(-90, expand=True).convert("RGB")
    for mode in "IF":
        image.convert(mode).save(path)
        with pytest.raises(HotlapError, match="save it with 8 or 16 bits"):
            read_image(path)
