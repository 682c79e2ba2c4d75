"""A tiny model with a tokenizer that splits characters, and a server for it on a free port."""

import contextlib
import http.client
import json
import re
import socket
import threading
import time

import openai
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode

from hotlap.serve.address import listen, url_of
from hotlap.serve.gate import Gate
from hotlap.serve.server import Server
from hotlap.serve.translate import Served
from tests.models import alone, tiny

KEY = "the-key"
PATIENCE = 120  # seconds
SCRIPTS = "中文日本語한국어हिन्दीไทย😀🌍"
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"


def byte_level_tokenizer():
    """As GPT-2's. Beside the bytes, it has tokens that end one character and start the next."""
    pieces = [bytes([byte]) for byte in range(256)]
    pieces += [start + one.encode()[:-1] for one in SCRIPTS for start in (b"", b" ", b"\xad")]
    alphabet = bytes_to_unicode()
    names = dict.fromkeys("".join(alphabet[byte] for byte in piece) for piece in pieces)
    backend = Tokenizer(models.BPE({name: index for index, name in enumerate(names)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>", chat_template=TEMPLATE)


def sentencepiece_tokenizer():
    """As Llama 2's: it drops the space that starts a text, and spells rare characters in bytes."""
    names = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a"]
    vocabulary = {name: index for index, name in enumerate(names)}
    backend = Tokenizer(models.BPE(vocabulary, [("▁", "a")], byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>")


TOKENIZER = byte_level_tokenizer()


def small(**changes):
    return tiny(vocab_size=len(TOKENIZER), **changes)


def chat(text):
    return [{"role": "user", "content": text}]


def stock_tokens(model, prompt, max_new_tokens, **options):
    if isinstance(prompt, str):
        ids = TOKENIZER(prompt)["input_ids"]
    else:
        ids = TOKENIZER.apply_chat_template(prompt, add_generation_prompt=True, return_dict=True)["input_ids"]
    return alone(model, {"input_ids": ids, "max_new_tokens": max_new_tokens} | options)


def stock_text(model, prompt, max_new_tokens, **options):
    return TOKENIZER.decode(stock_tokens(model, prompt, max_new_tokens, **options), skip_special_tokens=True)


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


class Endpoint:
    def __init__(self, url, key=KEY):
        self.url = url
        self.key = key
        self.address = "127.0.0.1", int(url.rpartition(":")[2])
        self.client = self.new_client(openai.OpenAI, openai.DefaultHttpxClient)

    def new_client(self, kind=openai.AsyncOpenAI, transport=openai.DefaultAsyncHttpxClient):
        direct = transport(trust_env=False)
        return kind(base_url=f"{self.url}/v1", api_key=self.key, max_retries=0, timeout=PATIENCE, http_client=direct)

    def call(self, path, body=None, headers=None):
        """Return the status and the text."""
        headers = {"Authorization": f"Bearer {self.key}"} if headers is None else headers
        with contextlib.closing(http.client.HTTPConnection(*self.address, timeout=PATIENCE)) as connection:
            data = json.dumps(body) if isinstance(body, dict) else body
            connection.request("GET" if body is None else "POST", path, data, headers)
            response = connection.getresponse()
            return response.status, response.read().decode()

    def send(self, body, receive_buffer=None):
        """Return the socket of a request for a completion, of which nothing has been read."""
        data = json.dumps({"model": "tiny"} | body)
        head = f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {self.key}\r\n"
        connection = socket.socket()
        connection.settimeout(PATIENCE)
        if receive_buffer:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
        connection.connect(self.address)
        connection.sendall(f"{head}Content-Length: {len(data)}\r\n\r\n{data}".encode())
        return connection

    def metric(self, name):
        found = re.search(rf"^hotlap_{re.escape(name)} (\S+)$", self.call("/metrics")[1], re.MULTILINE)
        return float(found[1]) if found else 0

    def wait_until_idle(self):
        wait_until(lambda: self.metric("open_sequences") == self.metric("engine_sequences") == 0)


@contextlib.contextmanager
def serving(model, adapters=(), max_requests=256, send_buffer=None, **served):
    server = Server(
        Served(model, TOKENIZER, "tiny", adapters, max_new_tokens=20, **served), Gate(KEY, 100_000, max_requests)
    )
    with listen("127.0.0.1", 0) as listener:
        if send_buffer:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, send_buffer)
        endpoint = Endpoint(url_of(listener))
        endpoint.server = server
        endpoint.errors = []

        def run():
            try:
                server.run(listener, lambda: None)
            except Exception as error:
                endpoint.errors.append(error)

        thread = threading.Thread(target=run, daemon=True)
        thread.start()
        try:
            assert endpoint.call("/health")[0] == 200
            yield endpoint
        finally:
            endpoint.client.close()
            server.stop()
            thread.join(PATIENCE)
    assert not thread.is_alive()
