"""Weights that are packed into words, with a scale for each group of them. This file needs no Triton."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

# A word's first weight is in its lowest bits, except that "nf4" has the first of each byte in the high ones.
WEIGHTS_PER_WORD = {"int4": 8, "uint4": 8, "nf4": 8, "mxfp4": 8, "fp8": 4}
WORDS_PER_LOAD = 4  # A thread reads so many at once, and they have to share a scale.
NESTED_BLOCK = 256
CHUNK_WEIGHTS = 2**24
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


class Nested(NamedTuple):
    """Double quantisation: the scale with the byte b at place i is table[b] * scales[i // NESTED_BLOCK] + offset."""

    table: torch.Tensor
    scales: torch.Tensor
    offset: torch.Tensor


@dataclass(frozen=True, eq=False)
class Packed:
    """A matrix [outputs, inputs], or a stack of them. A weight is its code's value times its scale.

    "int4": the code less 8.  "uint4": the code less its group's zero point.  "nf4": table[code].
    "mxfp4": e2m1, and a scale s means 2 ** (s - 127).  "fp8": e4m3.
    """

    format: str
    words: torch.Tensor  # int32 [..., outputs, inputs / weights per word]
    scales: torch.Tensor  # [..., outputs / block_rows, inputs / group], both rounded up
    group: int  # inputs that share a scale
    block_rows: int = 1  # outputs that share a scale
    table: torch.Tensor | None = None
    nested: Nested | None = None
    zeros: torch.Tensor | None = None  # int32 [outputs / 8, inputs / group]: a word has those of eight outputs

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.words.shape[:-1], self.words.shape[-1] * WEIGHTS_PER_WORD[self.format]))

    @property
    def dtype(self) -> tuple[object, ...]:
        """Equal for weights that one compiled kernel can read."""
        return self.format, self.group, self.block_rows, self.scales.dtype, self.nested is not None

    @property
    def nbytes(self) -> int:
        return sum(
            tensor.nbytes
            for tensor in (self.words, self.scales, self.table, self.zeros, *(self.nested or ()))
            if tensor is not None
        )

    @property
    def weights_per_load(self) -> int:
        return WORDS_PER_LOAD * WEIGHTS_PER_WORD[self.format]

    def __len__(self) -> int:
        return len(self.words)

    def numel(self) -> int:
        return self.shape.numel()

    def __getitem__(self, expert: int | torch.Tensor) -> "Packed":
        assert self.words.dim() == 3 and self.nested is None and self.zeros is None
        return replace(self, words=self.words[expert], scales=self.scales[expert])

    def dequantize(self, dtype: torch.dtype) -> torch.Tensor:
        """In plain PyTorch: what the kernels are held to."""
        *_, outputs, inputs = self.shape
        scales = self._scale_values()
        if self.block_rows > 1:
            scales = scales[..., torch.arange(outputs, device=scales.device) // self.block_rows, :]
        zeros = None if self.zeros is None else nibbles_of(self.zeros.T).T[:outputs]
        step = outputs if torch.compiler.is_compiling() else max(1, CHUNK_WEIGHTS // inputs)
        chunks = []
        for first in range(0, outputs, step):
            rows = slice(first, first + step)
            values = self._in_groups(self._code_values(self.words[..., rows, :]))
            if zeros is not None:
                values -= zeros[rows, :, None]
            values *= scales[..., rows, :, None]
            chunks.append(values.flatten(-2)[..., :inputs].to(dtype).contiguous())
        return chunks[0] if len(chunks) == 1 else torch.cat(chunks, -2)

    def _in_groups(self, values: torch.Tensor) -> torch.Tensor:
        if missing := -values.shape[-1] % self.group:
            values = torch.nn.functional.pad(values, (0, missing))
        return values.unflatten(-1, (-1, self.group))

    def _code_values(self, words: torch.Tensor) -> torch.Tensor:
        if self.format == "fp8":
            return words.view(torch.float8_e4m3fn).float()
        if self.format in ("int4", "uint4"):
            codes = nibbles_of(words).float()
            return codes.sub_(8) if self.format == "int4" else codes
        table = self.table
        if table is None:
            table = torch.tensor([*_E2M1, *(-value for value in _E2M1)], device=words.device)
        low, high = table.repeat(16), table.repeat_interleave(16)
        of_bytes = torch.stack((high, low) if self.format == "nf4" else (low, high), -1).float()
        return torch.nn.functional.embedding(words.view(torch.uint8).int(), of_bytes).flatten(-2)

    def _scale_values(self) -> torch.Tensor:
        if self.format == "mxfp4":
            return torch.exp2(self.scales.float() - 127)
        if self.nested is None:
            return self.scales.float()
        outer = self.nested.scales.repeat_interleave(NESTED_BLOCK)[: self.scales.numel()].view(self.scales.shape)
        return self.nested.table[self.scales.int()] * outer + self.nested.offset


Weight = torch.Tensor | Packed


def nibbles_of(words: torch.Tensor) -> torch.Tensor:
    """int32 [..., n] as uint8 [..., 8 * n], the lowest four bits first."""
    raw = words.flatten().view(torch.uint8)
    return torch.stack((raw & 15, raw >> 4), -1).view(*words.shape[:-1], -1)


def words_of(nibbles: torch.Tensor) -> torch.Tensor:
    """The inverse of `nibbles_of`."""
    low, high = nibbles.reshape(-1, 2).unbind(-1)
    return (low | high << 4).view(torch.int32).view(*nibbles.shape[:-1], -1)
