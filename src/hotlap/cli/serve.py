"""`hotlap serve`."""

import functools
import os
import re
import secrets
import signal
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from hotlap.bench.limits import MOST_TOKENS
from hotlap.bench.spec import ModelSpec
from hotlap.cli import options
from hotlap.errors import HotlapError

KEY_VARIABLE = "HOTLAP_API_KEY"


def serve(
    model_id: options.ModelId = options.DEFAULT_MODEL,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free one.")] = 8000,
    host: Annotated[str, typer.Option(metavar="ADDRESS", help="0.0.0.0 lets other machines in.")] = "127.0.0.1",
    api_key: Annotated[
        str | None, typer.Option("--api_key", metavar="KEY", help=f"Default: ${KEY_VARIABLE}, or a new one.")
    ] = None,
    no_auth: Annotated[bool, typer.Option("--no_auth", help="Serve everyone who can reach the port.")] = False,
    max_new_tokens: Annotated[
        int,
        typer.Option(
            "--max_new_tokens", min=1, max=MOST_TOKENS, metavar="COUNT", help="For a chat that sets no limit."
        ),
    ] = 4096,
    max_requests: Annotated[
        int, typer.Option("--max_requests", min=1, metavar="COUNT", help="Running and waiting. More get a 429.")
    ] = 2048,
    max_body_bytes: Annotated[
        int, typer.Option("--max_body_bytes", min=1, metavar="BYTES", help="A larger request gets a 413.")
    ] = 4 * 2**20,
    images: Annotated[bool, typer.Option("--images", help="Take images in chats, as data: URLs.")] = False,
    device: options.Device = None,
    dtype: options.DtypeOption = options.Dtype.auto,
    random_weights: options.RandomWeights = False,
    adapter: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=FOLDER", help="A PEFT adapter to serve as the model NAME. May be repeated."),
    ] = None,
    backends: options.Backends = None,
    quantize: options.Quantize = None,
    keep_original: options.KeepOriginal = True,
    load: Annotated[Path | None, typer.Option(help="Start from a file that tune --save wrote.")] = None,
) -> None:
    """Tune a language model, and serve it with OpenAI's API.

    \b
    Example: hotlap serve --model_id HuggingFaceTB/SmolLM2-135M-Instruct
    """
    from hotlap.bench.session import working_on
    from hotlap.serve.adapters import parse_adapters
    from hotlap.serve.address import listen, url_of
    from hotlap.serve.recipe import Recipe, check, processor_for, tuned_model

    if not (find_spec("fastapi") and find_spec("uvicorn")):
        raise HotlapError('hotlap serve needs FastAPI and uvicorn: pip install "hotlap[serve]"')
    options.check_load(load, backends, quantize, keep_original)
    given_key = _given_key(api_key, no_auth)
    key = None if no_auth else given_key or f"hotlap-{secrets.token_urlsafe(24)}"
    adapters = parse_adapters(adapter or [], model_id)
    recipe = Recipe(
        ModelSpec(model_id, device, dtype.value, random_weights),
        backends=options.parse_backends(backends),
        quantize=options.parse_format(quantize, keep_original),
        keep_original=keep_original,
        load=str(load) if load else None,
        images=images,
    )
    listen(host, port).close()  # Holding it already would leave clients hanging while the model is tuned.

    with working_on(device, functools.partial(check, recipe)):
        from hotlap import api
        from hotlap.serve.gate import Gate
        from hotlap.serve.server import Server
        from hotlap.serve.translate import Served
        from hotlap.tuning.tables import report_tables

        config, tokenizer = check(recipe)
        processor = processor_for(recipe, config) if images else None
        model = tuned_model(recipe, config, adapters)
        options.show(report_tables(api.report(model).to_dict()))
        served = Served(model, tokenizer, model_id, tuple(adapters), max_new_tokens, processor)
        server = Server(served, Gate(key, max_body_bytes, max_requests))

        def announce() -> None:
            # uvicorn raises the signal again once it has shut down, which would skip giving the GPU back.
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, lambda *_: server.stop())
            if key != given_key:
                print(f"API key: {key}")
            print(f"Serving {', '.join(served.names)} at {url_of(listener)}/v1", flush=True)

        with listen(host, port) as listener:
            server.run(listener, announce)


def _given_key(api_key: str | None, no_auth: bool) -> str | None:
    if no_auth:
        if api_key is not None:
            raise HotlapError("--no_auth and --api_key contradict each other: give only one")
        return None
    key = os.environ.get(KEY_VARIABLE) if api_key is None else api_key
    if key is not None and not re.fullmatch("[!-~]+", key):
        source = KEY_VARIABLE if api_key is None else "--api_key"
        raise HotlapError(f"{source} must be ASCII without spaces, and not empty: change it, or pass --no_auth")
    return key
