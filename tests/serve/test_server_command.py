"""`hotlap serve`."""

import os
import re
import signal
import socket
import subprocess
import sys

import pytest

from hotlap.cli import main
from tests.serve.served import PATIENCE, TOKENIZER, Endpoint, chat, small, stock_text, wait_until


def refusal(capsys, *words):
    with pytest.raises(SystemExit) as stop:
        main(["serve", "--model_id=./none", "--device=cpu", "--port=0", *words])
    assert stop.value.code == 1
    return capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["--no_auth", "--api_key=a"], "give only one"),
        (["--api_key="], "not empty"),
        (["--adapter=a.b=."], "NAME=FOLDER"),
        (["--adapter=a=."], "adapter_config.json"),
        (["--load=a", "--backends=eager"], "leave --backends out"),
        ([], "is not a folder"),
    ],
)
def test_bad_options_are_refused_with_the_mend(capsys, words, expected):
    assert expected in refusal(capsys, *words)


def test_an_empty_key_in_the_environment_opens_nothing(capsys, monkeypatch):
    monkeypatch.setenv("HOTLAP_API_KEY", "")
    assert "HOTLAP_API_KEY must be" in refusal(capsys)


def test_a_taken_port_is_reported_before_the_model_is_read(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "another --port" in refusal(capsys, f"--port={taken.getsockname()[1]}")


def test_without_the_extra_it_says_what_to_install(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert 'pip install "hotlap[serve]"' in refusal(capsys)


def is_refused(address):
    with socket.socket() as probe:
        return probe.connect_ex(address) != 0


@pytest.mark.slow
def test_it_makes_a_key_and_lets_running_requests_finish_after_sigterm(tmp_path):
    model = small().cpu()
    model.save_pretrained(tmp_path / "tiny")
    TOKENIZER.save_pretrained(tmp_path / "tiny")
    command = [sys.executable, "-c", "import hotlap.cli; hotlap.cli.main()", "serve", "--model_id=tiny", "--port=0"]
    environment = {name: value for name, value in os.environ.items() if name != "HOTLAP_API_KEY"}
    with subprocess.Popen(
        [*command, "--device=cpu", "--backends=eager"], cwd=tmp_path, env=environment, stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            key = next(line for line in process.stdout if line.startswith("API key: ")).split()[-1]
            api = Endpoint(re.search(r"(http://127\.0\.0\.1:\d+)/v1", next(process.stdout))[1], key)
            assert api.call("/v1/models", headers={})[0] == 401
            options = {"model": "tiny", "temperature": 0, "max_tokens": 600, "stream": True}
            chunks = api.client.chat.completions.create(messages=chat("a"), **options)
            process.send_signal(signal.SIGTERM)
            wait_until(lambda: is_refused(api.address))
            assert "".join(chunk.choices[0].delta.content for chunk in chunks) == stock_text(model, chat("a"), 600)
            assert process.wait(PATIENCE) == 0
        finally:
            process.kill()
