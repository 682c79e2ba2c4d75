"""The server's throughput against `hotlap.generate`, and its latencies, on the "ragged" workload.

    python benchmarks/serving.py --model_id benchmarks/llama-3.1-8b --backends fused

The weights are random. The clients run in other processes, and each sends its next request when its last has ended.
"""

import argparse
import asyncio
import gc
import json
import multiprocessing
import random
import threading
import time
from concurrent.futures import Executor, ProcessPoolExecutor
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

TEMPERATURE = 0.6
KEY = "benchmark"
LEAST_REQUESTS = 8
REQUESTS_PER_CLIENT = 3  # where the workload has that many

Request = tuple[list[int], int]  # a prompt, and the tokens to generate


class Trace(NamedTuple):
    """`time.monotonic` is one clock for all processes."""

    sent: float
    chunks: list[float]
    num_tokens: int


async def ask(port: int, request: Request) -> Trace:
    prompt, count = request
    options = {"model": "model", "prompt": prompt, "max_tokens": count, "temperature": TEMPERATURE, "stream": True}
    body = json.dumps(options)
    head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {KEY}\r\nConnection: close\r\n"
    sent = time.monotonic()
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
    chunks = []
    num_tokens = 0
    line = b""
    async for line in reader:
        if line.startswith(b'data: {"id"'):
            chunks.append(time.monotonic())
            num_tokens += json.loads(line[6:])["choices"][0]["text"].count(" ")
        elif b'{"error"' in line:
            break
    writer.close()
    if num_tokens != count:
        raise RuntimeError(f"asked for {count} tokens, and got {num_tokens} and then {line!r}")
    return Trace(sent, chunks, num_tokens)


def run_clients(port: int, requests: list[Request], num_clients: int) -> list[Trace]:
    waiting = iter(requests)

    async def client() -> list[Trace]:
        return [await ask(port, request) for request in waiting]

    async def all_clients() -> list[list[Trace]]:
        return await asyncio.gather(*(client() for _ in range(num_clients)))

    return [trace for traces in asyncio.run(all_clients()) for trace in traces]


def measure(pool: Executor, processes: int, port: int, requests: list[Request], num_clients: int) -> dict[str, Any]:
    processes = min(processes, num_clients)
    shares = [(requests[index::processes], len(range(index, num_clients, processes))) for index in range(processes)]
    futures = [pool.submit(run_clients, port, *share) for share in shares]
    traces = [trace for future in futures for trace in future.result()]
    seconds = max(trace.chunks[-1] for trace in traces) - min(trace.sent for trace in traces)
    latencies = {
        "first_token_ms": [trace.chunks[0] - trace.sent for trace in traces],
        "between_chunks_ms": [after - before for trace in traces for before, after in pairwise(trace.chunks)],
        # A request's mean. It is below the time between chunks where those hold several tokens.
        "per_token_ms": [(trace.chunks[-1] - trace.chunks[0]) / max(1, trace.num_tokens - 1) for trace in traces],
    }
    row = {"clients": num_clients, "requests": len(traces)}
    row["tokens_per_second"] = round(sum(trace.num_tokens for trace in traces) / seconds, 1)
    for name, values in latencies.items():
        row[name] = {f"p{rank}": round(1000 * np.percentile(values or [np.nan], rank), 2) for rank in (50, 99)}
    return row


def one_word_a_token(vocabulary: int) -> Any:
    """A byte-level tokenizer whose every token starts with a space, so that clients can count them."""
    from tokenizers import Tokenizer, decoders, models
    from transformers import PreTrainedTokenizerFast

    backend = Tokenizer(models.BPE({f"Ġ{token:x}": token for token in range(vocabulary)}, []))
    backend.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=backend)


def compare(arguments: argparse.Namespace, pool: Executor) -> None:
    from transformers import GenerationConfig

    import hotlap
    from hotlap.bench.loading import load_config, load_model
    from hotlap.bench.spec import ModelSpec
    from hotlap.bench.workloads import LENGTHS
    from hotlap.serve import worker
    from hotlap.serve.address import listen
    from hotlap.serve.gate import Gate
    from hotlap.serve.server import Server
    from hotlap.serve.translate import Served

    spec = ModelSpec(arguments.model_id, arguments.device, random_weights=True)
    config = load_config(spec)
    vocabulary = config.get_text_config().vocab_size
    model = load_model(spec, config)
    model.generation_config = GenerationConfig(eos_token_id=vocabulary)  # It is checked for, and never comes.
    hotlap.tune(model, backends=arguments.backends)
    served = Served(model, one_word_a_token(vocabulary), "model")
    worker.MOST_CHUNKS_PER_SECOND = arguments.chunks_per_second or worker.MOST_CHUNKS_PER_SECOND
    gc.freeze()
    draw = random.Random(0)

    def fresh(count: int) -> list[Request]:
        """New prompts each time, or the prefix cache would serve them."""
        lengths = [(isl // arguments.shrink, osl // arguments.shrink) for isl, osl in LENGTHS["ragged"][:count]]
        return [(draw.choices(range(vocabulary), k=isl), osl) for isl, osl in lengths]

    def offline() -> float:
        requests = [{"input_ids": prompt, "max_new_tokens": count} for prompt, count in fresh(256)]
        start = time.monotonic()
        results = hotlap.generate(model, requests, progress=False, do_sample=True, temperature=TEMPERATURE, top_k=0)
        return sum(len(result.tokens) for result in results) / (time.monotonic() - start)

    offline()
    baseline = max(offline() for _ in range(arguments.iterations))
    print(json.dumps({"hotlap.generate": round(baseline, 1)}), flush=True)

    server = Server(served, Gate(KEY, 2**22, 2048))
    with listen("127.0.0.1", 0) as listener:
        port = listener.getsockname()[1]
        thread = threading.Thread(target=server.run, args=[listener, lambda: None])
        thread.start()
        try:
            measure(pool, arguments.processes, port, [(prompt, 8) for prompt, _ in fresh(256)], 256)
            for num_clients in arguments.clients:
                count = max(LEAST_REQUESTS, REQUESTS_PER_CLIENT * num_clients)
                for _ in range(arguments.iterations if num_clients == 256 else 1):
                    row = measure(pool, arguments.processes, port, fresh(count), num_clients)
                    if num_clients == 256:
                        row["share_of_generate"] = round(row["tokens_per_second"] / baseline, 3)
                    print(json.dumps(row), flush=True)
        finally:
            server.stop()
            thread.join()
    report = hotlap.report(model).to_dict()
    winners = [graph["winner"] for graph in report["graphs"]]
    print(json.dumps({"winners": winners} | {name: report[name] for name in ("calls", "fallback_reasons", "notes")}))


def main() -> None:
    from hotlap.bench.session import working_on

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model_id", default="benchmarks/llama-3.1-8b")
    parser.add_argument("--device")
    parser.add_argument("--backends", nargs="+")
    parser.add_argument("--clients", nargs="+", type=int, default=[256, 32, 1])
    parser.add_argument("--iterations", type=int, default=2, help="of the baseline, and of the run with 256 clients")
    parser.add_argument("--processes", type=int, default=4, help="that the clients are spread over")
    parser.add_argument("--shrink", type=int, default=1, help="divide all lengths by this, to try it on a CPU")
    parser.add_argument("--chunks_per_second", type=int, help="in place of the server's own limit")
    arguments = parser.parse_args()
    spawn = multiprocessing.get_context("spawn")
    with working_on(arguments.device), ProcessPoolExecutor(arguments.processes, spawn) as pool:
        compare(arguments, pool)


if __name__ == "__main__":
    main()
