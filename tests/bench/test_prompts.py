import csv
import io
import json
from pathlib import Path
from unittest.mock import Mock, patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hotlap import HotlapError
from hotlap.bench import loading
from hotlap.bench.json_array import array_items
from hotlap.bench.prompts import parse_prompts, read_prompts
from hotlap.bench.reading import open_text
from hotlap.bench.records import read_records
from hotlap.bench.spec import ModelSpec
from tests.bench.conftest import SMALL, add_tokenizer

PROMPTS = ['Say "hi", café', "[1, 2]", "one\u2028line", "42"]
PIECES = [*'{}[]":,;\t\r\n 1-', "prompt", '"prompt":', '"messages":', '{"role":"user"', '"content":', "null"]
SUFFIXES = [".txt", ".jsonl", ".csv", ""]
CHAT = [{"role": "system", "content": "b"}, {"role": "user", "content": "a a"}]
FORMS = {
    "text": PROMPTS,
    "objects": [json.dumps({"id": 1, "Prompt": prompt}, ensure_ascii=False) for prompt in PROMPTS],
    "array": json.dumps([{"text": prompt} for prompt in PROMPTS], indent=1).splitlines(),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r", " \n\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_however_it_was_saved(form, ending, encoding):
    assert parse_prompts(ending.join(FORMS[form]).encode(encoding)) == PROMPTS


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"\n \n", "no prompt"),
        ("a\ncafé".encode("cp1252"), "line 2 is not UTF-8"),
        (b"PK\x03\x04\x14\x00", "not text"),
        (b'{"prompt": "a"}\n{"prompt": "b"', "line 2 is not a JSON object, though line 1 is"),
        (b'{"prompt": "a", "text": "b"}', "has 2 of the keys"),
        (b'{"question": "a"}', "has 0 of the keys"),
        (b'{"messages": []}', "has no messages"),
        (b'{"messages": [{"role": "human", "content": "a"}]}', 'has the role "human"'),
        (b'{"messages": "a"}', '"messages" of line 1 are no JSON list'),
        (json.dumps({"messages": repr(CHAT)}).encode(), "no JSON list"),
        (json.dumps({"messages": json.dumps(CHAT), "tools": [{}]}).encode(), '"tools", which are not read'),
        (b'{"messages": ["a"]}', "message 1 of line 1 has no role"),
        (b'{"messages": [{"role": "user", "content": [{"image": "a.png"}]}]}', "is not text"),
        (b'{"messages": [{"role": "assistant", "content": "a"}]}', "end with the assistant's"),
        (b'{"messages": [{"role": "user", "content": "a"}], "tools": [{}]}', '"tools", which are not read'),
        (b"- first\n- second\n", "YAML list"),
        (b"---\n# mine\nprompts:\n  - id: 1\n    prompt: |\n      two\n      lines\n", "YAML list"),
        (b'[\n  "a",\n  "b",\n]', "looks like JSON"),
        (b'{\n  "prompt": "a"\n}\n{\n  "prompt": "b"\n}', "looks like JSON"),
        (b'[\n  {\n    "prompt": "cut', "looks like JSON"),
        (b'[[{"role": "user", "content": "a"}]]', "looks like JSON"),
        (b"{'prompt': 'a'}\n{'prompt': 'b'}", "looks like JSON"),
        (b"id,prompt\n1,a\n", "name the file .csv"),
        (b"id,prompt,gold answer text\n1,a,b\n", "name the file .csv"),
        (b"Prompt\na\n", "name the file .csv"),
        (b'{\n "prompt": "a"\n}', "looks like JSON"),
        (b'["a", "b"]', "looks like JSON"),
        (b'{"prompt": "a"},', "looks like JSON"),
        (b'{"prompt": 3}', "not a string"),
    ],
)
def test_an_ambiguous_file_is_refused_with_the_cause(data, message):
    with pytest.raises(HotlapError, match=message):
        parse_prompts(data)


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("start", "encoding", "fault"),
    [
        ("a", "utf-8", b'"caf\xe9"\n"b"'),
        ("[", "utf-8-sig", '"é'.encode()[:-1]),
        ("a", "utf-16", b"a"),
        ("a", "utf-32", b"a\0"),
        ("a", "utf-8", b"\0"),
    ],
)
def test_a_bad_byte_or_a_cut_character_has_its_line(tmp_path, ending, start, encoding, fault):
    text = start + ending + f'"{"上" * 100}",{ending}' * 200  # In UTF-16, one of its bytes is that of a line feed.
    (path := tmp_path / "prompts.txt").write_bytes(text.encode(encoding) + fault)
    with pytest.raises(HotlapError, match=r"line 202 .* as UTF-8"):
        read_prompts(path)
    with pytest.raises(HotlapError, match=r"line 202 .* as UTF-8"), open_text(path) as file:
        list(read_records(file, ".txt"))


@settings(derandomize=True, deadline=None)
@given(st.lists(st.text(min_size=1).filter(str.strip), min_size=1))
def test_json_lines_keep_any_text(prompts):
    assert parse_prompts("\n".join(map(json.dumps, prompts)).encode(), ".jsonl") == prompts


@settings(derandomize=True, deadline=None)
@given(st.binary() | st.lists(st.sampled_from(PIECES)).map("".join).map(str.encode), st.sampled_from(SUFFIXES))
def test_any_file_gives_prompts_or_a_clear_error(data, suffix):
    try:
        assert all(parse_prompts(data, suffix))
    except HotlapError as error:
        assert ":" in str(error)


@pytest.mark.parametrize(
    "lines", [["- a", "b"], ["Read this audio, text, or video", "a"], ["[INST] a [/INST]", "{name} is"], ["text"]]
)
def test_text_that_only_resembles_a_structure_stays_text(lines):
    assert parse_prompts("\n".join(lines).encode()) == lines


@pytest.mark.parametrize(
    ("text", "prompts"),
    [
        ("id,prompt,gold answer text\n1,What is 2+2?,4\n", ["What is 2+2?"]),
        ('id,prompt\n1,"Mend this:\n{}\n"\n', ["Mend this:\n{}\n"]),
        ('{"prompt": "audio,text,video"}\n', ["audio,text,video"]),
        ("Read this audio, text, or video\na\n", ["Read this audio, text, or video", "a"]),
        ("Hi, you\nBye, you\n", ["Hi, you", "Bye, you"]),
        ('Hi,you\n"Bye" you\n', ["Hi,you", '"Bye" you']),
    ],
)
def test_with_no_suffix_the_first_line_tells_a_table_from_text(text, prompts):
    assert parse_prompts(text.encode(), "") == prompts


@pytest.mark.parametrize(
    "text",
    [
        'id,prompt\n1,"one\ntwo"\n2,"a, b"\n',
        '\ufeffsep=;\r\nID;Prompt ;;\r\n;;;\r\n1;"one\r\ntwo";;\r\n\r\n2;a, b;;note\r\n',
        'id, text\n1, "one\ntwo"\n2, "a, b",\n',
        'text\tid\n"one\ntwo"\t1\na, b\t2',
        ',prompt,note\n0,"one\ntwo",x,\n1,"a, b",, \n',
        'prompt\n"one\ntwo"\na, b\n',
    ],
)
def test_a_csv_gives_its_column_of_prompts(text):
    assert parse_prompts(text.encode(), ".csv") == parse_prompts(text.encode(), "") == ["one\ntwo", "a, b"]


@pytest.mark.parametrize(
    ("suffix", "data", "message"),
    [
        (".csv", b"Why?\nHow?", 'no column named "prompt" or "text"'),
        (".csv", b"prompt,text\na,b", "2 columns"),
        (".csv", b"id,prompt\n1,a\n2,a, b", "line 3 has 3 cells"),
        (".csv", b'id,prompt\n1, "a, b"', "no space before them"),
        (".csv", b"id,prompt,\n1,hello, world", "line 2 has text in column 3, which has no name"),
        (".csv", b"prompt,id,,\nadd 1,000,7,", "line 2 has text in column 3"),
        (".csv", b"prompt,,id\nhello, world,1", "line 2 has text in column 2"),
        (".csv", b"id,prompt,note\n1,hello, world,", "line 2 has 4 cells, and the header 3"),
        (".csv", b"id,prompt\n1,one\ntwo", "line 3 has 1 cells"),
        (".csv", b'id,prompt\n1,"open\n2,b', "quotes from line 2"),
        (".csv", b"id,prompt\n1,", "line 2 is empty"),
        (".csv", b"id,prompt\n", "no prompt"),
        ("", b"id,prompt\n", "no prompt"),
        ("", b"id,prompt,gold answer text\n1,a, b,c", "line 2 has 4 cells"),
        ("", b"id, prompt, gold answer text\n1, a, b", "remove the spaces between its cells"),
        ("", b',question,answer\n0,"a\nb",c', 'name one of its columns "prompt"'),
        ("", b"\tquestion\n0\ta", 'name one of its columns "prompt"'),
        (".yaml", b"a: b", "YAML is not read"),
        (".json", b'[\n"a",\n"b" "c"]', "line 3 is not valid JSON"),
        (".json", b"[" * 100_000, "nested too deeply"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_broken_table_or_array_is_refused_with_its_line(suffix, data, message):
    with pytest.raises(HotlapError, match=message):
        parse_prompts(data, suffix)


@settings(derandomize=True, deadline=None)
@given(st.lists(st.text('a,;\t\n"é ').filter(str.strip), min_size=1), st.sampled_from(",;\t"), st.booleans())
def test_a_csv_keeps_any_text(prompts, delimiter, with_ids):
    text = io.StringIO()
    rows = [["prompt", "id"], *([prompt, index] for index, prompt in enumerate(prompts))]
    csv.writer(text, delimiter=delimiter).writerows(row[: 1 + with_ids] for row in rows)
    assert parse_prompts(text.getvalue().encode(), ".csv") == prompts


@pytest.mark.parametrize(
    ("suffix", "text", "fields"),
    [
        (".csv", "id,prompt,note\n0,    def f():,  x\n", {"id": "0", "prompt": "    def f():", "note": "  x"}),
        (".csv", '"a, b",prompt\n 0, a\n', {"a, b": " 0", "prompt": " a"}),
        (".csv", 'id, "prompt"\n0,   " a, b"\n', {"id": "0", "prompt": " a, b"}),
        (".txt", "\t  def f(): \r\n  \r\n", {"prompt": "\t  def f():"}),
        (".txt", '  {"prompt": " a"}\n', {"prompt": " a"}),
    ],
)
def test_an_indent_is_kept_unless_the_header_has_one(suffix, text, fields):
    assert [record.fields for record in read_records(io.StringIO(text, newline=""), suffix)] == [fields]


def test_messages_are_a_chat_unless_there_is_a_prompt():
    in_parts = [CHAT[0], {"role": "User", "content": [{"type": "text", "text": "a a"}]}]
    records = [{"messages": CHAT}, {"messages": in_parts}, {"prompt": CHAT}, {"prompt": "a", "messages": CHAT}]
    assert parse_prompts("\n".join(map(json.dumps, records)).encode(), ".jsonl") == [CHAT, CHAT, CHAT, "a"]


def test_messages_may_be_a_string_of_json_but_a_prompt_is_not_parsed():
    saved = json.dumps(CHAT)
    assert parse_prompts(json.dumps([{"messages": saved}, {"prompt": saved}]).encode()) == [CHAT, saved]


def tokenize(folder, prompts):
    spec = ModelSpec(folder)
    return loading.tokenize(spec, loading.load_config(spec), prompts, 2)


def test_a_chat_goes_through_the_template_and_a_text_does_not(folder):
    template = "{% for m in messages %}{{ m.content }} {% endfor %}{% if add_generation_prompt %}b b{% endif %}"
    add_tokenizer(folder, chat_template=template)
    assert tokenize(folder, [CHAT, "a"]) == [[4, 3, 3, 4, 4], [3]]


@pytest.mark.parametrize(
    ("template", "message"), [(None, "no chat template"), ("{{ raise_exception('no system') }}", "no system")]
)
def test_a_chat_that_the_tokenizer_cannot_take_is_named(folder, template, message):
    add_tokenizer(folder, chat_template=template)
    with pytest.raises(HotlapError, match=f"prompt 2 .*{message}"):
        tokenize(folder, ["a", CHAT])


def test_a_file_of_a_gigabyte_is_refused(tmp_path):
    with (path := tmp_path / "prompts.txt").open("wb") as file:
        file.truncate(10**9)
    with pytest.raises(HotlapError, match="over the limit of 100 MB"):
        read_prompts(path)


@pytest.mark.parametrize(
    ("piece", "count", "message"),
    [(b"a", 10**7, "line 1 has 10,000,000 characters"), (b"a\n", 10**6 + 1, "limit of 1,000,000 lines")],
)
def test_a_huge_line_and_too_many_lines_are_refused(piece, count, message):
    with pytest.raises(HotlapError, match=message):
        parse_prompts(piece * count)


def test_a_prompt_that_cannot_fit_is_not_tokenized(folder, monkeypatch):
    monkeypatch.setattr(loading, "load_tokenizer", Mock(return_value=Mock(side_effect=AssertionError)))
    with pytest.raises(HotlapError, match="prompt 1 has 1,000,000 characters"):
        tokenize(folder, ["a " * 500_000])


def test_the_results_do_not_replace_the_prompts(hotlap, folder):
    Path("p.csv").write_text("prompt\na\n")
    for command in ("benchmark", "benchmark-all"):
        code, _, err = hotlap(command, "--model_id", folder, "--prompts=p.csv", "--output=./p.csv", *SMALL)
        assert code == 1 and "is the file of --prompts" in err


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=6,
)


@settings(derandomize=True, deadline=None)
@given(st.lists(JSON_VALUES, max_size=5), st.integers(1, 40), st.sampled_from([None, 1]))
def test_an_array_is_read_the_same_wherever_its_chunks_end(items, chunk, indent):
    with patch("hotlap.bench.json_array.CHUNK", chunk):
        assert list(array_items(io.StringIO(json.dumps(items, indent=indent)))) == items


def test_a_fault_far_into_an_array_has_its_line():
    with pytest.raises(HotlapError, match="line 50002 is not valid JSON"):
        parse_prompts(b"[\n" + b'"a",\n' * 50_000 + b'"b" "c"]', ".json")
