"""Chats with images."""

import base64
import io
import re
import subprocess
import sys

import openai
import pytest
from PIL import Image
from transformers import CLIPImageProcessor, LlavaProcessor

import hotlap
from hotlap.llm.stream import open_stream
from tests.llm.test_stream import drain
from tests.models import DEVICE, calls, reasons
from tests.serve.served import (
    KEY,
    PATIENCE,
    TOKENIZER,
    Endpoint,
    byte_level_tokenizer,
    chat,
    serving,
    small,
    stock_text,
)
from tests.serve.test_server_command import refusal
from tests.vision_models import IMAGE, processed, tiny_vlm

pytestmark = pytest.mark.usefixtures("untimed")

TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {% for part in m.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}; {% endfor %}assistant:"
)
GREEDY = {"model": "tiny", "temperature": 0, "max_tokens": 16}


@pytest.fixture
def processor():
    tokenizer = byte_level_tokenizer()
    tokenizer.add_special_tokens({"extra_special_tokens": ["<image>"]})
    images = CLIPImageProcessor(size={"shortest_edge": 8}, crop_size=8)
    return LlavaProcessor(images, tokenizer, 4, "default", TEMPLATE, num_additional_image_tokens=1)


def llava():
    model = tiny_vlm("llava", vocab_size=len(TOKENIZER) + 1)
    model.config.image_token_id = len(TOKENIZER)
    model.config.vision_feature_layer = -1
    return model


def part_with(url, **options):
    return {"type": "image_url", "image_url": {"url": url, **options}}


def part_of(image, length=None, **options):
    image.save(file := io.BytesIO(), "PNG")
    return part_with(f"data:image/png;base64,{base64.b64encode(file.getvalue()[:length]).decode()}", **options)


def picture(colour):
    return Image.new("RGB", (12, 9), colour)


def answer(api, *parts):
    return api.client.chat.completions.create(messages=chat(list(parts)), **GREEDY).choices[0].message.content


def stock_answer(model, processor, text, *images):
    inputs = processor(text=f"user: {text}; assistant:", images=list(images), return_tensors="pt")
    ids = model.generate(**inputs.to(model.device), max_new_tokens=16)
    return processor.decode(ids[0, -16:], skip_special_tokens=True)


def test_images_get_stocks_answers_and_bad_ones_a_400(processor):
    model, stock = hotlap.tune(llava(), backends=["eager"]), llava()
    red, blue, text = picture("red"), picture("blue"), {"type": "text", "text": "or"}
    want = [stock_answer(stock, processor, "<image>or<image>", *pair) for pair in ((red, blue), (blue, red))]
    assert want[0] != want[1]
    with serving(model, processor=processor) as api:
        assert [answer(api, part_of(a), text, part_of(b, detail="auto")) for a, b in ((red, blue), (blue, red))] == want
        for parts, words in [
            ([part_with(f"{api.url}/health")], "fetches no URL"),
            ([part_with(__file__)], "fetches no URL"),
            ([part_with("data:image/png;base64,é")], "not base64"),
            ([part_with("data:image/png;base64,AAAA")], "no known format"),
            ([part_of(Image.effect_noise((64, 64), 50), length=500)], "send a whole file"),
            ([part_of(red, detail="low")], "give only its url"),
            ([{"type": "image_url", "image_url": "data:"}], "each part must be"),
            ([part_of(red)] * 17, "send fewer"),
            ([part_of(Image.new("1", (6000, 6000)))] * 2, "scale them down"),
            ([part_of(Image.new("1", (14000, 14000)))], "scale them down"),
            ([part_of(red), {"type": "text", "text": "<image>"}], "the processor refused it"),
        ]:
            with pytest.raises(openai.BadRequestError, match=words):
                answer(api, *parts)
        assert answer(api, text) == stock_text(stock, chat("or"), 16)
    assert calls(model) == (3, 0), reasons(model)


def test_images_that_the_model_refuses_cost_no_other_request_its_answer(monkeypatch):
    monkeypatch.setattr("hotlap.engine.engine.RUNS_AHEAD_ON", (DEVICE,))
    model, stock = hotlap.tune(tiny_vlm("llava"), backends=["eager"]), tiny_vlm("llava")
    good, text = (processed(model, row) | {"max_new_tokens": 9} for row in ([3, "image", 2], [20]))
    bad = good | {"input_ids": good["input_ids"].masked_fill(good["input_ids"] == IMAGE, 5)}
    progress = []
    with open_stream(model, None, {}) as stream:
        for request in (text, bad, good, bad, good):  # The first bad one is found by the verification.
            stream.submit(stream.read(request))
            progress += stream.step()
        tokens, last = drain(stream, progress)
        assert not stream.pages_in_use
    assert [tokens[index] for index in (0, 2, 4)] == [
        stock.generate(**one)[0, -9:].tolist() for one in (text, good, good)
    ]
    assert "do not match" in last[1].error and "the model refused its images" in last[3].error


def test_the_command_refuses_images_that_it_cannot_serve(tmp_path, capsys):
    for model, words in ((small(), "leave --images out"), (llava(), "has no processor files")):
        model.config.save_pretrained(tmp_path)
        TOKENIZER.save_pretrained(tmp_path)
        assert words in refusal(capsys, f"--model_id={tmp_path}", "--images")


@pytest.mark.slow
def test_the_command_serves_images(tmp_path, processor):
    model = llava().cpu()
    model.save_pretrained(tmp_path / "tiny")
    processor.save_pretrained(tmp_path / "tiny")
    command = [sys.executable, "-m", "hotlap", "serve", "--model_id=tiny", "--images", "--port=0", f"--api_key={KEY}"]
    command += ["--device=cpu", "--backends=eager"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as process:
        try:
            line = next(line for line in process.stdout if line.startswith("Serving "))
            api, red = Endpoint(re.search(r"(http://127\.0\.0\.1:\d+)/v1", line)[1]), picture("red")
            assert answer(api, part_of(red)) == stock_answer(model, processor, "<image>", red)
            process.terminate()
            assert process.wait(PATIENCE) == 0
        finally:
            process.kill()
