"""Lets a vision-language model's chat template take messages that are plain text."""

from typing import Any

_PROBE = "a probing text"
_TEXT_INTO_PARTS = (
    "{%- set chat = namespace(messages=[]) -%}"
    "{%- for message in messages -%}"
    "{%- set parts = [{'type': 'text', 'text': message.content}] if message.content is string else message.content -%}"
    "{%- set chat.messages = chat.messages + [dict(message, content=parts)] -%}"
    "{%- endfor -%}"
    "{%- set messages = chat.messages -%}"
)


def for_plain_text(tokenizer: Any, template: Any) -> Any:
    """Some, like SmolVLM's and LLaVA's, read only a list of parts, and silently leave a string out."""
    if not isinstance(template, str):
        return template
    try:
        turn = [{"role": "user", "content": _PROBE}]
        keeps_text = _PROBE in tokenizer.apply_chat_template(turn, chat_template=template, tokenize=False)
    except Exception:  # A template may raise anything.
        keeps_text = False
    return template if keeps_text else _TEXT_INTO_PARTS + template
