"""What a runner gets: the tokens of several sequences, packed end to end, in device buffers that stay in place."""

import functools
from array import array
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import torch

from hotlap.backends.capture import side_stream
from hotlap.engine.sequence import Span

MAX_ROWS = 1024  # sequences in one step
MAX_TOKENS = 8192  # of prompts in one step, which bounds the memory for activations
MAX_TABLE_ENTRIES = 2**20  # of all block tables in one step
LARGEST_UNPINNED_COPY = 2**16  # bytes. Up to here, CUDA takes them at once and does not wait for the device.

# The buffer starts with zeros, which are the token and the block table of whatever only pads a batch. Then comes the
# last draw, and then the host's array, so that one lookup takes each token from either.
_DRAWN = 4
_STAGED = _DRAWN + MAX_ROWS


class Shape(NamedTuple):
    """All that a CUDA graph fixes about a batch."""

    num_tokens: int
    num_seqs: int
    num_decodes: int  # The first sequences have one token each.
    num_logits: int
    max_query_len: int
    max_seq_len: int

    @classmethod
    def of(cls, spans: list[Span]) -> "Shape":
        counts = [span.end - span.start for span in spans]
        num_logits = sum([span.num_logits for span in spans])
        return cls(sum(counts), len(spans), counts.count(1), num_logits, max(counts), max([span.end for span in spans]))


@dataclass(frozen=True)
class Batch:
    """Prefill, decoding and checking drafts all take this form. Rows and tokens that only pad it have length 0."""

    shape: Shape
    spans: list[Span]  # the same on the host, in the same order; of no use to code that is replayed
    token_places: torch.Tensor  # [tokens], where in `buffer` their ids are
    positions: torch.Tensor  # [tokens], with their sequences' `rope_offset`
    rope_lens: torch.Tensor  # [tokens]
    query_start: torch.Tensor  # [sequences + 1]
    seq_lens: torch.Tensor  # [sequences], the new tokens included
    adapters: torch.Tensor  # [sequences]
    table_starts: tuple[torch.Tensor, ...]  # [sequences] for each group of layers: where its block table is in `buffer`
    buffer: torch.Tensor
    logit_indices: torch.Tensor  # [logits], the tokens whose logits are wanted
    embeds: torch.Tensor | None  # [tokens, size], in place of `input_ids`

    @property
    def input_ids(self) -> torch.Tensor:
        return self.buffer.index_select(0, self.token_places)

    def per_token(self, values: torch.Tensor) -> torch.Tensor:
        """From one value for each sequence."""
        tokens = torch.arange(self.shape.num_tokens, dtype=torch.int32, device=values.device)
        return values[torch.searchsorted(self.query_start[1:-1], tokens, right=True)]


class InputBuffers:
    """Packs a step into one array, which goes to the device in one copy."""

    def __init__(self, num_groups: int, device: torch.device) -> None:
        self.num_groups = num_groups
        self.device = device
        most_tokens = MAX_TOKENS + MAX_ROWS
        size = 5 * most_tokens + (4 + num_groups) * MAX_ROWS + MAX_TABLE_ENTRIES
        self.buffer = torch.zeros(_STAGED + size, dtype=torch.int32, device=device)

    def note_draw(self, tokens: torch.Tensor) -> None:
        """Keep the tokens for the next step, which then need not wait for the host to see them."""
        torch.clamp(tokens, min=0, out=self.buffer[_DRAWN : _DRAWN + tokens.numel()])

    def load(self, spans: list[Span], shape: Shape) -> Batch:
        return self.batch(self.send(spans, shape), shape)

    def send(self, spans: list[Span], shape: Shape) -> list[Span]:
        """Logits come in the order of `spans`. Return them as their tokens are packed, which suits the kernels."""
        # Decoding rows come first, and among them the longest, whose attention would otherwise finish last.
        packed = sorted(spans, key=lambda span: (span.end - span.start > 1, -span.end))
        ids, positions, rope_lens = _per_token(packed)
        ends = list(accumulate([span.end - span.start for span in packed], initial=0))
        end_of = dict(zip([span.sequence for span in packed], ends[1:], strict=True))
        wanted = [end_of[span.sequence] - back for span in spans for back in range(span.num_logits, 0, -1)]
        tables = [span.sequence.block_tables[group] for group in range(self.num_groups) for span in packed]

        _, offsets = _layout(shape, self.num_groups)
        starts = list(accumulate(map(len, tables), initial=_STAGED + offsets[-1]))
        sources = [_DRAWN + ~token if token < 0 else place for place, token in enumerate(ids, _STAGED)]
        ends += ends[-1:] * (shape.num_seqs - len(packed))
        fields = [ids, sources, positions, rope_lens, ends, [span.end for span in packed], wanted]
        fields.append([span.sequence.adapter for span in packed])
        fields += [starts[group * len(packed) : (group + 1) * len(packed)] for group in range(self.num_groups)]

        host = array("i", [0]) * offsets[-1]
        for offset, values in zip(offsets, fields, strict=False):
            host[offset : offset + len(values)] = array("i", values)
        host.frombytes(b"".join(tables))
        staged = torch.frombuffer(host, dtype=torch.int32)
        if self.buffer.is_cuda and staged.nbytes > LARGEST_UNPINNED_COPY:
            staged = staged.pin_memory()
        self.buffer[_STAGED : starts[-1]].copy_(staged, non_blocking=True)
        return packed

    def batch(self, packed: list[Span], shape: Shape) -> Batch:
        """Of what was sent last. A CUDA graph that takes this in needs only `send` before a replay."""
        sizes, offsets = _layout(shape, self.num_groups)
        sent = self.buffer[_STAGED:]
        views = [sent[offset : offset + size] for offset, size in zip(offsets, sizes, strict=False)]
        return Batch(
            shape=shape,
            spans=packed,
            token_places=views[1],
            positions=views[2],
            rope_lens=views[3],
            query_start=views[4],
            seq_lens=views[5],
            logit_indices=views[6],
            adapters=views[7],
            table_starts=tuple(views[8:]),
            buffer=self.buffer,
            embeds=_embeds(packed),
        )


@functools.lru_cache
def _layout(shape: Shape, num_groups: int) -> tuple[list[int], list[int]]:
    """The fields' sizes and offsets. Triton compiles a kernel again for a pointer that is no multiple of 16 bytes."""
    tokens, rows = shape.num_tokens, shape.num_seqs
    sizes = [tokens, tokens, tokens, tokens, rows + 1, rows, shape.num_logits, rows, *[rows] * num_groups]
    return sizes, list(accumulate([-(-size // 4) * 4 for size in sizes], initial=0))


def has_embeds(span: Span) -> bool:
    return span.sequence.embeds is not None and span.start < span.sequence.prompt_len


def has_own_prefill(span: Span) -> bool:
    return span.sequence.own_prefill is not None and span.start < span.sequence.prompt_len


def to_device(values: object, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """A plain copy would make the host wait for all the work that the device has ahead of it."""
    on_host = torch.tensor(values, dtype=dtype, device="cpu")
    return on_host.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else on_host.to(device)


class Download:
    """Copies tensors to the host on a stream of its own, so that the next step need not wait. Leave them unchanged."""

    def __init__(self, tensors: list[torch.Tensor]) -> None:
        self.sources = self.copies = tensors  # Their memory must not be used again until they have been read.
        self.arrived: torch.cuda.Event | None = None
        if tensors[0].is_cuda:
            device = tensors[0].get_device()
            stream = side_stream(device, "download")
            stream.wait_stream(torch.cuda.current_stream(device))
            with torch.cuda.stream(stream):
                self.copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
            self.arrived = stream.record_event()

    def result(self) -> list[list]:
        if self.arrived is not None:
            self.arrived.synchronize()
        return [tensor.tolist() for tensor in self.copies]


def _per_token(spans: list[Span]) -> tuple["array[int]", "array[int]", "array[int]"]:
    ids, positions, rope_lens = array("i"), array("i"), array("i")
    for sequence, start, end, _, rope_len, drafts in spans:
        if end - start == 1:
            ids.append(sequence.tokens[start])
            positions.append(start + sequence.rope_offset)
            rope_lens.append(rope_len)
        else:
            ids.extend(sequence.tokens[start : end - len(drafts)])
            ids.extend(drafts)
            positions.extend(range(start + sequence.rope_offset, end + sequence.rope_offset))
            rope_lens.extend(array("i", [rope_len]) * (end - start))
    return ids, positions, rope_lens


def _embeds(spans: list[Span]) -> torch.Tensor | None:
    """Only a rectangle has embeddings, and all of its rows read their prompts before any of them decodes."""
    if not spans or not has_embeds(spans[0]):
        return None
    return torch.cat([span.sequence.embeds[span.start : span.end] for span in spans])  # type: ignore[index]
