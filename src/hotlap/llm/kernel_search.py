"""Builds the fused runner. Its launch settings are searched on the user's card, and kept for the next process."""

import dataclasses
import itertools
import logging
from array import array
from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton

from hotlap.backends.capture import Captured, capture
from hotlap.engine.batch import MAX_ROWS, InputBuffers, Shape
from hotlap.engine.choose import sampler_launches
from hotlap.engine.kv_cache import CacheSpec, KVCache, pages_for
from hotlap.engine.mode import inference
from hotlap.engine.sequence import Sequence as TokenSequence
from hotlap.engine.sequence import Span
from hotlap.errors import Unsupported
from hotlap.kernels.search import compile_ahead, each_option, fastest
from hotlap.kernels.settings import INTERPRETED, Card, Settings
from hotlap.layers.attention import Attention
from hotlap.layers.base import Layer, pieces_of
from hotlap.layers.decoder import DECODE_ROWS, FusedRunner, decode_shape, long_shapes
from hotlap.layers.delta_net import DeltaNet
from hotlap.layers.launch import LENGTHS, Launch, Product
from hotlap.models.mixed_adapters import with_mixed_adapters
from hotlap.models.registry import read_model
from hotlap.tuning.load import watching_load
from hotlap.tuning.memo import Memo
from hotlap.tuning.timing import clock, synchronize

log = logging.getLogger("hotlap")

LAYERS = 8  # enough to be far larger than the card's cache, and to have one of each kind
CONTEXT = 640
SMALLEST_LAYER = 6_000_000  # weights; below this the launches take a step's time, whatever the settings


def fused_runner(model: Any, spec: CacheSpec, mixed_adapters: list[str] | None = None) -> FusedRunner:
    """With the settings of any earlier search."""
    if model.device.type != ("cpu" if INTERPRETED else "cuda") or torch.version.hip:
        raise Unsupported("it needs an NVIDIA GPU")
    decoder, card = read_model(model), Card.of(model.device)
    if not INTERPRETED and card.capability < 80:
        raise Unsupported("it needs an Ampere or newer GPU")
    if model.dtype not in (torch.float16, torch.float32, *(() if INTERPRETED else (torch.bfloat16,))):
        raise Unsupported(f"it does not compute in {model.dtype}")
    for layer in pieces_of(decoder):
        if isinstance(layer, Attention):
            heads, kept = layer.heads, spec.layers[layer.layer]
            if (heads.kv_heads, heads.head_dim) * 2 != kept[:4] or (heads.window or 2**62) > (kept.window or 2**62):
                raise Unsupported(f"layer {layer.layer} attends to other keys than its cache keeps")
        elif isinstance(layer, DeltaNet) and layer.heads.shapes != spec.recurrent[layer.layer][1:]:
            raise Unsupported(f"recurrent layer {layer.layer} has another state than its cache keeps")
    if mixed_adapters is not None:
        decoder = with_mixed_adapters(decoder, model, mixed_adapters)
    runner = FusedRunner(decoder, card)
    _recall(runner.launch, _memo(runner, spec).read())
    return runner


def _recall(launch: Launch, stored: dict[str, Any]) -> None:
    def offered(rows: int, plain: object) -> Settings:
        options, plain = launch.options(rows), plain if isinstance(plain, dict) else {}
        splits = {role: options[role][0] for role in launch.heads}  # The stored split may no longer be offered.
        return splits | {role: one for role in options for one in options[role] if _is_stored_as(one, plain.get(role))}

    for key in stored:
        if key.isdecimal() and int(key) >= 1:
            rows = _bucket(int(key))
            if (found := offered(rows, stored[key])).keys() == launch.options(rows).keys():
                launch.note_search(rows, found)
    if 1 in launch.searched:
        launch.by_length = {length: offered(1, stored.get(_up_to(length), stored.get("1"))) for length in LENGTHS}


def prepare_kernels(runner: FusedRunner, spec: CacheSpec, decode_rows: int, batch_sizes: Sequence[int]) -> None:
    """Compile all that it will run, side by side, and search the settings for `batch_sizes` if that is worth it."""
    launch = runner.launch
    sizes = [rows for rows in dict.fromkeys(map(_bucket, batch_sizes)) if rows not in launch.searched]
    products = [one for one in pieces_of(runner.decoder.blocks[0]) if isinstance(one, Product)]
    weights = sum(weight.numel() for one in products for weight in one.weights)
    if weights < SMALLEST_LAYER:
        sizes = []
    sample = Sample(runner, spec)
    jobs = [
        sample.idle(decode_shape(rows), settings) for rows in sizes for settings in each_option(launch.options(rows))
    ]
    shapes = [*runner.prefill_buckets(), *runner.decode_buckets(decode_rows), *reversed(long_shapes())]
    distinct = {launch.kernels_of(one): one for one in shapes}  # Of long ones that are alike, the shortest stays.
    jobs += [sample.idle(shape, launch.settings(shape)) for shape in distinct.values()]
    synchronize(spec.device)  # The threads may be on another stream.
    compile_ahead([*sampler_launches(runner.decoder.head.out_features, spec), *jobs])
    synchronize(spec.device)

    memo = _memo(runner, spec)
    for rows in sizes:
        log.info("searching the kernels' settings for batch %d on this card", rows)
        with watching_load(spec.device) as load:
            best = fastest(launch.options(rows), Sample(runner, spec, own_caches=rows == 1).timer([CONTEXT] * rows))
            found = {str(rows): best}
            if rows == 1:
                launch.by_length = {length: _best_splits(runner, spec, best, length) for length in LENGTHS}
                found |= {_up_to(length): one for length, one in launch.by_length.items()}
        launch.note_search(rows, best)
        if not load.was_busy:
            plain = {key: {role: _plain(option) for role, option in one.items()} for key, one in found.items()}
            memo.write(memo.read() | plain)


def _best_splits(runner: FusedRunner, spec: CacheSpec, best: Settings, length: int) -> Settings:
    """For a lone row of up to this length."""
    options, seconds = runner.launch.options(1), Sample(runner, spec, own_caches=True).timer([length * 3 // 4])
    return fastest({role: options[role] for role in runner.launch.heads}, lambda splits: seconds(best | splits))


class Sample:
    """A runner's first layers and its last two. Those of one kind and shape share one layer's cache."""

    def __init__(self, runner: FusedRunner, spec: CacheSpec, own_caches: bool = False) -> None:
        """A lone row needs `own_caches`: its entries would stay in L2 from one layer to the next."""
        kinds = [(layer._replace(window=None), index % LAYERS * own_caches) for index, layer in enumerate(spec.layers)]
        distinct = tuple(dict.fromkeys(kinds))

        def on_shared_cache(layer: Layer) -> Layer:
            if isinstance(layer, Attention):
                return dataclasses.replace(layer, layer=distinct.index(kinds[layer.layer]))
            return dataclasses.replace(layer, layer=0) if isinstance(layer, DeltaNet) else layer

        blocks = runner.decoder.blocks
        blocks = [list(map(on_shared_cache, block)) for block in blocks[:-2][: LAYERS - 2] + blocks[-2:]]
        self.runner = FusedRunner(dataclasses.replace(runner.decoder, blocks=blocks), runner.launch.card)
        layers = tuple(layer for layer, _ in distinct)
        self.cache = KVCache(dataclasses.replace(spec, layers=layers, recurrent=spec.recurrent[:1]))
        self.first: Captured | None = None

    def idle(self, shape: Shape, settings: Settings) -> Callable[[], object]:
        """A step with no sequence in it, which is enough to compile its kernels."""
        batch = InputBuffers(self.cache.num_groups, self.cache.spec.device).load([], shape)
        head_settings = settings if shape.max_query_len == 1 else None

        def step() -> None:
            with inference(self.cache.spec.device):
                self.runner.logits(self.runner(batch, self.cache, settings), head_settings)

        return step

    def timer(self, contexts: list[int]) -> Callable[[Settings], float]:
        """The seconds of a step of decoding, on random entries, for sequences of these lengths."""
        device, spans, used = self.cache.spec.device, [], 1
        vocabulary = len(self.runner.decoder.embedding.table)
        for index, context in enumerate(contexts):
            sequence = TokenSequence.of(index, [index % vocabulary] * (context + 1), 1)
            sequence.block_tables = [array("i", range(used, used := used + pages_for(context + 1)))]
            if self.cache.states:
                sequence.block_tables.append(array("i", [2 * index + 1, 2 * index + 2]))
            spans.append(Span(sequence, context, context + 1, 1, context + 1))
        self.cache.grow(0, used)
        if self.cache.states:
            self.cache.grow(1, 1 + 2 * len(spans))
        for pool in itertools.chain(self.cache.keys, self.cache.values, *self.cache.states):
            pool.normal_(generator=torch.Generator(device).manual_seed(0))
        batch = InputBuffers(self.cache.num_groups, device).load(spans, decode_shape(len(spans)))

        def seconds(settings: Settings) -> float:
            def step() -> None:
                self.runner.logits(self.runner(batch, self.cache, settings), settings)

            replay = capture(step, share_with=self.first)
            self.first = self.first or replay
            return min(clock(replay, device, 3) for _ in range(4))

        return seconds


def _bucket(rows: int) -> int:
    return next((size for size in DECODE_ROWS if rows <= size), MAX_ROWS)


def _memo(runner: FusedRunner, spec: CacheSpec) -> Memo:
    products = {one.role: one for one in runner.launch.products}
    shapes = [(weight.shape, weight.dtype) for one in products.values() for weight in one.weights]
    return Memo("kernels", runner.launch.card, triton.__version__, spec.layers[0][:4], spec.dtype, shapes)


def _up_to(length: int) -> str:
    return f"1 up to {length}"


def _plain(option: object) -> list[int]:
    return list(map(int, vars(option).values()))


def _is_stored_as(option: object, stored: object) -> bool:
    """Fields that an earlier release did not have are zero."""
    plain = _plain(option)
    return isinstance(stored, list) and plain == stored + [0] * (len(plain) - len(stored))
