"""Text from tokens as they come, and the parser of requests."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_params

from hotlap.serve.protocol import ApiError, ChatBody, CompletionBody, parse
from hotlap.serve.text import Detokenizer, StopFinder, Vocabulary
from tests.serve.served import TOKENIZER, chat, sentencepiece_tokenizer

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=100)
SENTENCEPIECE = sentencepiece_tokenizer()
TEXTS = st.text("ab é中😀\n", max_size=12)
LEAST = {ChatBody: {"model": "m", "messages": chat("a")}, CompletionBody: {"model": "m", "prompt": "a"}}
SPECIFIED = {
    ChatBody: list(chat_params.CompletionCreateParamsBase.__annotations__),
    CompletionBody: list(completion_create_params.CompletionCreateParamsBase.__annotations__),
}


def pieces_of(tokenizer, tokens, prompt=()):
    detokenizer = Detokenizer(Vocabulary(tokenizer), prompt)
    return [*map(detokenizer.add, tokens), detokenizer.rest()]


@seeded
@given(st.lists(st.integers(0, len(TOKENIZER) + 1) | st.integers(0x80, 0xBF), max_size=30))
def test_any_tokens_give_the_tokenizers_text(tokens):
    assert "".join(pieces_of(TOKENIZER, tokens)) == TOKENIZER.decode(tokens, skip_special_tokens=True)


@pytest.mark.parametrize("tokenizer", [TOKENIZER, SENTENCEPIECE], ids=["byte-level", "sentencepiece"])
@seeded
@given(TEXTS, TEXTS)
def test_a_completion_continues_its_prompt_a_whole_character_at_a_time(tokenizer, start, rest):
    prompt = tokenizer("b" + start + "b")["input_ids"]
    tokens = tokenizer("b" + start + "b" + rest)["input_ids"][len(prompt) :]
    pieces = pieces_of(tokenizer, tokens, prompt)
    assert "".join(pieces) == rest and max(map(len, pieces)) <= 2
    assert b"".join(Vocabulary(tokenizer).spell(token)[1] for token in tokens) == rest.encode()


def test_half_a_character_at_the_end_spoils_none_before_it():
    assert "".join(pieces_of(SENTENCEPIECE, list("中文".encode()[:4]))) == "中\ufffd"


@seeded
@given(st.lists(st.text("abc", max_size=3)), st.lists(st.text("abc", min_size=1, max_size=4), max_size=4))
def test_text_ends_before_the_first_stop_however_it_is_cut(pieces, stops):
    finder = StopFinder(stops)
    shown = "".join(finder.add(piece) for piece in pieces if not finder.has_stopped)
    text = "".join(pieces)
    end = next((end for end in range(len(text) + 1) if text[:end].endswith(tuple(stops))), None)
    if end is None:
        assert shown + finder.held == text and not finder.has_stopped
        assert not finder.held or any(stop.startswith(finder.held) for stop in stops)
    else:
        longest = max(len(stop) for stop in stops if text[:end].endswith(stop))
        assert shown == text[: end - longest] and finder.has_stopped


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["", "a", "user", "text", "\ud800"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["role", "content", "type"]), inner),
    max_leaves=4,
)


@pytest.mark.parametrize("kind", LEAST)
@seeded
@given(st.data())
def test_any_value_is_taken_or_refused_with_a_400(kind, data):
    name = data.draw(st.sampled_from([*SPECIFIED[kind], "messages", "prompt", "stream"]))
    try:
        parse(kind, json.dumps(LEAST[kind] | {name: data.draw(VALUES)}).encode())
    except ApiError as error:
        assert error.status == 400 and (name in str(error) or "not valid JSON" in str(error))


@pytest.mark.parametrize("kind", LEAST)
def test_every_option_of_openais_is_served_or_refused(kind):
    others = set(SPECIFIED[kind]) - set(kind.model_fields)
    assert others
    for name in others:
        with pytest.raises(ApiError, match=f"{name} is not served"):
            parse(kind, json.dumps(LEAST[kind] | {name: "something"}).encode())
        parse(kind, json.dumps(LEAST[kind] | {name: None}).encode())
