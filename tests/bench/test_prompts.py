import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hotlap import HotlapError
from hotlap.bench.prompts import parse_prompts

PROMPTS = ['Say "hi", café', "[1, 2]", "one\u2028line", "42"]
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
        ("a\ncafé".encode("cp1252"), "line 2 is in an encoding"),
        ("ab".encode("utf-16-le"), "byte order mark"),
        (b'{"prompt": "a"}\n{"prompt": "b"', "line 2 is not a JSON object, though line 1 is"),
        (b'{"prompt": "a", "text": "b"}', "has 2 of the keys"),
        (b'{"messages": []}', "has 0 of the keys"),
        (b'{\n "prompt": "a"\n}', "looks like JSON"),
        (b'["a", "b"]', "looks like JSON"),
        (b'{"prompt": "a"},', "looks like JSON"),
        (b'{"prompt": 3}', "not a string"),
    ],
)
def test_an_ambiguous_file_is_refused_with_the_cause(data, message):
    with pytest.raises(HotlapError, match=message):
        parse_prompts(data)


@settings(derandomize=True, deadline=None)
@given(st.lists(st.text(min_size=1).filter(str.strip), min_size=1))
def test_json_lines_keep_any_text(prompts):
    assert parse_prompts("\n".join(map(json.dumps, prompts)).encode(), is_json=True) == prompts


@settings(derandomize=True, deadline=None)
@given(st.binary() | st.text('{}[]":,\n promt1').map(str.encode), st.booleans())
def test_any_file_gives_prompts_or_a_clear_error(data, is_json):
    try:
        assert all(prompt.strip() for prompt in parse_prompts(data, is_json))
    except HotlapError as error:
        assert ":" in str(error)
