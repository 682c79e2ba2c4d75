"""`hotlap generate`, in this process. tests/serve/test_generate_jobs.py kills it and spreads it."""

import io
import json
import os
import resource
import shutil
import threading
import tracemalloc
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from filelock import FileLock
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

import hotlap
from hotlap.bench.records import Record
from hotlap.bench.spec import ModelSpec
from hotlap.cli import main
from hotlap.llm.stream import OUT_OF_MEMORY, Progress, Stream
from hotlap.serve.files import answering, worker
from hotlap.serve.files.answering import tuned_model
from hotlap.serve.files.backlog import read_backlog
from hotlap.serve.files.jsonl import encode
from hotlap.serve.files.output import ANSWERS, open_output
from hotlap.serve.files.parts import Parts
from hotlap.serve.files.progress import Meter, Tally
from hotlap.serve.files.requests import row_seed
from hotlap.serve.files.rows import ADDED, Row, is_answer_to, kept
from hotlap.serve.files.settings import Settings
from tests.models import calls, tiny

TEMPLATE = "{% for m in messages %}w7 {{ m.content }} {% endfor %}{% if add_generation_prompt %}w8{% endif %}"
ROWS = [{"id": index, "prompt": f"w{10 + index} w5", "max_new_tokens": 1 + 5 * index % 7} for index in range(9)]
SAMPLED = ["--temperature", 2, "--seed", 3]
OUT = Path("out.jsonl")
HOME = Path(".out.jsonl.hotlap")


def write(rows, path="in.jsonl"):
    Path(path).write_bytes(b"".join(map(encode, rows)))


def read(path=OUT):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    tiny().save_pretrained(folder)
    words = Tokenizer(models.WordLevel({f"w{index}": index for index in range(101)}, "w3"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words, chat_template=TEMPLATE).save_pretrained(folder)
    stock = AutoModelForCausalLM.from_pretrained(folder)
    return SimpleNamespace(folder=folder, stock=stock, tokenizer=AutoTokenizer.from_pretrained(folder))


@pytest.fixture
def generate(checkpoint, tmp_path, monkeypatch, capsys, quick):
    """Runs the command on one tuned model, and notes how many rows took the fast path."""
    monkeypatch.chdir(tmp_path)
    if not hasattr(checkpoint, "model"):
        checkpoint.model = hotlap.tune(AutoModelForCausalLM.from_pretrained(checkpoint.folder), backends=["eager"])
    monkeypatch.setattr(answering, "tuned_model", lambda *_: checkpoint.model)
    write(ROWS)
    flags = ["--output", OUT, "--model_id", checkpoint.folder, "--device", "cpu", "--max_new_tokens", 3]

    def run(*words, file="in.jsonl"):
        before = calls(checkpoint.model)[0]
        with pytest.raises(SystemExit) as stop:
            main([str(word) for word in ("generate", file, *flags, *words)])
        out, run.err = capsys.readouterr()
        run.served = calls(checkpoint.model)[0] - before
        assert out == "" and calls(checkpoint.model)[1] == 0
        return stop.value.code

    return run


def stock_text(checkpoint, text, count, **options):
    ids = torch.tensor([checkpoint.tokenizer(text)["input_ids"]])
    out = checkpoint.stock.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, **options)
    return checkpoint.tokenizer.decode(out[0, ids.shape[1] :], skip_special_tokens=True)


@pytest.mark.parametrize(("flags", "form"), [([], "w7 {} w8"), (["--no-chat-template"], "{}")])
def test_each_row_gets_stocks_answer_in_the_inputs_order(generate, checkpoint, flags, form):
    assert generate(*flags) == 0 and generate.served == len(ROWS)
    for row, answer in zip(ROWS, read(), strict=True):
        prompt = form.format(row["prompt"])
        assert answer == row | {
            "text": stock_text(checkpoint, prompt, row["max_new_tokens"]),
            "finish_reason": "length",
            "prompt_tokens": len(prompt.split()),
            "completion_tokens": row["max_new_tokens"],
        }
    assert "has all 9 rows" in generate.err and "tokens/s" in generate.err
    assert not list(HOME.glob("run-*"))


def test_a_rows_options_outrank_the_flags_and_a_temperature_samples(generate, checkpoint):
    own = [{}, {"seed": 11, "top_k": None}, {"temperature": 0, "max_new_tokens": 6.0}, {"logprobs": True, "stop": "x"}]
    write([{"prompt": "w9", **options} for options in own])
    assert generate(*SAMPLED) == 0 and "only copied, and have no effect on the answers: stop" in generate.err
    first, second, greedy, last = read()
    for answer, seed in ((first, row_seed(3, 0)), (second, 11)):
        torch.manual_seed(seed)
        assert answer["text"] == stock_text(checkpoint, "w7 w9 w8", 3, do_sample=True, temperature=2.0)
    assert greedy["text"] == stock_text(checkpoint, "w7 w9 w8", 6)
    assert len(last["token_logprobs"]) == 3 and last["text"] != first["text"]


def test_messages_token_ids_and_an_eos(generate, checkpoint):
    first = int(stock_text(checkpoint, "w7 w9 w8", 1)[1:])
    padded = {"input_ids": [0, 7, 9, 8], "attention_mask": [0, 1, 1, 1], "eos_token_id": first}
    write([{"prompt": None, "messages": [{"role": "user", "content": "w9"}]}, {"input_ids": [7, 9, 8]}, padded])
    assert generate("--no_chat_template") == 0
    chat, ids, stopped = read()
    assert chat["text"] == ids["text"] == stock_text(checkpoint, "w7 w9 w8", 3)
    assert (stopped["output_ids"], stopped["finish_reason"]) == ([first], "stop")


def test_bad_rows_get_an_error_and_the_rest_go_on(generate):
    bad = [
        ({"prompt": "w4 " * 700}, "700 positions"),
        ({"prompt": "w" * 10**5}, "100,000 characters"),
        ({"question": "w4"}, "has 0 of the keys"),
        ({"prompt": "w4", "top_p": "most"}, "top_p='most'"),
        ({"input_ids": [1, True]}, "not a list of token ids"),
        ({"input_ids": [101]}, "outside the model's vocabulary"),
    ]
    write([row for row, _ in bad] + ROWS[:1])
    with Path("in.jsonl").open("a") as file:
        file.write('{"prompt": "cut')
    assert generate() == 1 and "error: 7 of 8 rows" in generate.err and generate.served == 1
    *answers, good, torn = read()
    for (row, message), answer in zip(bad, answers, strict=True):
        assert message in answer.pop("error") and answer == row
    assert good["text"] and torn["input"] == '{"prompt": "cut' and "line 8" in torn["error"]
    assert generate("--resume") == 1 and "error: 7 of 8 rows" in generate.err and generate.served == 0


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("in.csv", "sep=;\r\n;Text;Max_New_Tokens;do_sample\r\n0;w9;2;FALSE\r\n;;;\r\n1;w4 w5; ;\r\n".encode("utf-16")),
        ("in.json", b'\xef\xbb\xbf[\n {"text": "w9", "max_new_tokens": 2},\n "w4 w5"\n]'),
    ],
    ids=["csv", "json"],
)
def test_other_forms_give_the_same_answers(generate, checkpoint, name, data):
    Path(name).write_bytes(data)
    assert generate(file=name) == 0
    assert [row["text"] for row in read()] == [
        stock_text(checkpoint, "w7 w9 w8", 2),
        stock_text(checkpoint, "w7 w4 w5 w8", 3),
    ]
    assert "w9" in read()[0].values() and generate("--resume", file=name) == 0


def test_pipes_are_read(generate, monkeypatch):
    os.mkfifo("pipe")
    (writer := threading.Thread(target=Path("pipe").write_text, args=["w4\nw5\n"])).start()
    assert generate(file="pipe") == 0
    writer.join()
    monkeypatch.setattr("sys.stdin", SimpleNamespace(buffer=io.BytesIO(b'prompt\nw4\n"w5"\nw6')))
    assert generate("--resume", file="-") == 0 and generate.served == 1
    assert [row["prompt"] for row in read()] == ["w4", "w5", "w6"]


NAMES = st.sampled_from(["text", "input_text", "input_input_text", "error", "id", "\ud800"])


@settings(derandomize=True, deadline=None)
@given(st.dictionaries(NAMES, st.text(st.characters(max_codepoint=0xD8FF)) | st.floats() | st.none()))
def test_no_field_is_lost_to_a_name_of_the_answer(fields):
    record = Record("line 1", fields)
    assert list(kept(record).values()) == list(fields.values()) and not set(kept(record)) & set(ADDED)
    assert is_answer_to(json.loads(encode(kept(record) | {"text": "a"})), record)
    assert not is_answer_to(kept(record), Record("line 1", fields | {"more": 1}))


def test_a_run_that_is_cut_anywhere_resumes_to_the_same_file(generate):
    assert generate(*SAMPLED) == 0
    whole = OUT.read_bytes()
    for size in (0, 5, whole.index(b"\n") + 1, len(whole) // 2, len(whole) - 1, len(whole)):
        OUT.write_bytes(whole[:size])
        assert generate(*SAMPLED, "--resume") == 0 and OUT.read_bytes() == whole
        assert generate.served == len(ROWS) - whole[:size].count(b"\n")


def test_an_earlier_output_is_left_as_it_is_by_any_run_that_does_not_continue_it(generate):
    assert generate() == 0
    OUT.write_bytes(earlier := OUT.read_bytes()[:-9])

    def refusal(*words):
        assert generate(*words) == 1 and OUT.read_bytes() == earlier and generate.served == 0
        return generate.err

    assert "exists: add --resume" in refusal()
    assert "--seed was not given, and is 1; --max_new_tokens was 3, and is 4" in refusal(
        "--resume", "--seed", 1, "--max_new_tokens", 4
    )
    write([*ROWS[:2], ROWS[2] | {"prompt": "w4"}, *ROWS[3:]])
    assert "line 3 of out.jsonl does not answer line 3" in refusal("--resume")
    write(ROWS[:4])
    assert "more rows than" in refusal("--resume")
    write(ROWS)
    with FileLock(HOME / "lock"):
        assert "another run is writing" in refusal("--resume")
    (HOME / "settings.json").write_text('{"version": 2}')
    assert "another version" in refusal("--resume")
    shutil.rmtree(HOME)
    assert "cannot be resumed without" in refusal("--resume") and not HOME.exists()


def test_rows_that_have_no_answer_yet_may_change(generate):
    write(ROWS[:2])
    assert generate() == 0
    write(ROWS)
    assert generate("--resume") == 0 and generate.served == 7 and len(read()) == 9


@pytest.mark.parametrize(
    ("words", "data", "message"),
    [
        ("--output ./in.jsonl", None, "is the input"),
        ("--output /dev/null", None, "is a stream"),
        ("--output out.csv", None, "name it .jsonl"),
        ("--output missing/out.jsonl", None, "create the folder"),
        ("--temperature inf", None, "expected a number"),
        ("--parallel 2 --device cuda:1", None, "names one card"),
        ("--load saved --quantize int8", None, "leave --quantize out"),
        ("--load saved --no_keep_original", None, "leave --no_keep_original out"),
        ("", b"\n", "holds no prompt"),
        ("", b'{"question": "a"}', 'line 1 has 0 of the keys "prompt"'),
        ("", b'{"prompts": [\n"a",\n"b"\n]}', "line 1 is not a JSON object"),
        ("", b'"a"\n' * 9999 + '"café"'.encode("cp1252"), "line 10000 is not UTF-8"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_input_is_refused_before_the_model_is_looked_for(generate, words, data, message):
    if data:
        Path("in.jsonl").write_bytes(data)
    assert generate("--model_id", "./missing", *words.split()) == 1 and message in generate.err
    assert [path.name for path in Path().iterdir()] == ["in.jsonl"]


def test_a_run_that_answered_nothing_does_not_stand_in_the_way(generate):
    assert generate("--model_id", "./missing") == 1 and "not a folder" in generate.err
    assert generate() == 0


def test_load_takes_the_place_of_tuning(generate, checkpoint, monkeypatch):
    assert generate() == 0
    whole = OUT.read_bytes()
    OUT.unlink()
    hotlap.save(checkpoint.model, "saved")
    monkeypatch.setattr(answering, "tuned_model", tuned_model)
    assert generate("--load", "saved") == 0 and OUT.read_bytes() == whole
    assert "loading" in generate.err and "recording" not in generate.err and "original code" not in generate.err


def test_an_adapter_gives_its_own_answers(generate, checkpoint, monkeypatch):
    torch.manual_seed(0)
    config = LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, lora_alpha=256)
    adapted = get_peft_model(AutoModelForCausalLM.from_pretrained(checkpoint.folder), config).eval()
    adapted.save_pretrained("lora")
    write([{"input_ids": [7, 9, 8]}])
    monkeypatch.setattr(answering, "tuned_model", tuned_model)
    assert generate("--adapter", "lora", "--backends", "eager") == 0 and "original code" not in generate.err
    ids = torch.tensor([[7, 9, 8]])
    want, plain = (model.generate(ids, max_new_tokens=3)[0, 3:].tolist() for model in (adapted, checkpoint.stock))
    assert read()[0]["output_ids"] == want != plain


def test_a_full_disk_loses_nothing(generate, monkeypatch):
    assert generate() == 0
    whole = OUT.read_bytes()
    OUT.unlink()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    fill = answering.Window.fill

    def filling(*arguments):
        resource.setrlimit(resource.RLIMIT_FSIZE, (len(whole) // 2, limits[1]))
        return fill(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(answering.Window, "fill", filling)
        try:
            code = generate()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert code == 1 and "File too large. Mend that, and go on with --resume" in generate.err
    assert OUT.read_bytes() == whole[: len(whole) // 2]
    assert generate("--resume") == 0 and OUT.read_bytes() == whole


def test_a_lack_of_memory_is_not_held_against_the_rows(generate, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Stream, "step", lambda _: [Progress(0, [], [], [], error=OUT_OF_MEMORY)])
        assert generate() == 1 and "ran out of memory" in generate.err
    assert generate("--resume") == 0 and generate.served == len(ROWS)


def test_the_engine_is_kept_full_and_a_long_answer_holds_back_a_bounded_number(generate, monkeypatch):
    monkeypatch.setattr(answering, "MOST_OPEN", 4)
    monkeypatch.setattr(answering, "MOST_HELD", 12)
    write([{"prompt": "w4", "max_new_tokens": 1 if index else 20} for index in range(30)])
    step = answering.Window.step
    seen = []

    def noting(window):
        seen.append((window.stream.num_open, len(window.slots), window.tally.rows))
        step(window)

    monkeypatch.setattr(answering.Window, "step", noting)
    assert generate() == 0 and max(held for _, held, _ in seen) == 12
    assert all(running == 4 or held == 12 or running + done == 30 for running, held, done in seen)


@pytest.mark.parametrize(
    ("name", "start", "line", "end"),
    [("in.txt", "", "{}\n", ""), ("in.csv", "text\n", "{}\n", ""), ("in.json", "[", '"{}",', '"a"]')],
)
def test_a_file_is_never_in_memory_whole(tmp_path, name, start, line, end):
    (tmp_path / name).write_text(start + line.format("word " * 400) * 2000 + end)
    tracemalloc.start()
    try:
        with (
            open_output(tmp_path / OUT, Settings(ModelSpec("m")), resume=False) as output,
            read_backlog(tmp_path / name, output) as backlog,
        ):
            peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert backlog.to_do >= 2000 and peak < (tmp_path / name).stat().st_size / 4


def test_parts_are_merged_while_they_grow(tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    first.write_bytes(b'[0, {"a": 0}]\n[2, {"a": 2}]\n[3, {"a"')
    parts = Parts([first, second])
    assert [parts.take(0), parts.take(1)] == [{"a": 0}, None]
    second.write_bytes(b'[1, {"a": 1}]\n[2, {"a": 2}]\n')
    with first.open("ab") as file:
        file.write(b": 3}]\n")
    parts.look_again()
    assert [parts.take(number) for number in (1, 2, 3, 4)] == [{"a": 1}, {"a": 2}, {"a": 3}, None]


def test_a_job_that_is_run_again_goes_on_after_its_whole_lines(generate, checkpoint):
    Path("rows").write_bytes(b"".join(Row(row["id"], Record("line", row)).encode() for row in ROWS))
    share = worker.Share(Settings(ModelSpec(str(checkpoint.folder), "cpu")), True, "rows", start=1, step=2)
    share.command(Path(), own_gpu=False)
    Path(ANSWERS).write_bytes(b'[1, {"id": "earlier"}]\n[3, {"i')
    worker.work(Path())
    assert [(number, row["id"]) for number, row in read(Path(ANSWERS))] == [(1, "earlier"), (3, 3), (5, 5), (7, 7)]


def test_the_meter_gives_the_rows_the_speed_and_the_time_left():
    meter = Meter(total=5000, to_do=4000)
    meter.tally = Tally(rows=1000, tokens=120_000)
    meter.seconds = 60
    assert str(meter) == "2,000 of 5,000 rows, 2,000 tokens/s, 3m left"
