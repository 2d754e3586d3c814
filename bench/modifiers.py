"""The rows with `chunk`, `key_ranges`, ALiBi or a bias."""

import bisect
import random
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

import fmha

from . import peers
from .batch import Lengths, ints, offsets
from .dense import Dense
from .workload import NEIGHBOUR, Call, Inputs, Workload


@dataclass(frozen=True)
class Documents(Dense):
    """Causal documents packed into one sequence by `key_ranges`, against the same as a ragged batch."""

    longest: int

    @property
    def name(self) -> str:
        return f"documents to {self.longest} {super().name}"

    @cached_property
    def lengths(self) -> Lengths:
        draw, lengths = random.Random(self.longest), list[int]()
        while left := self.length - sum(lengths):
            lengths.append(min(left, draw.randint(self.longest // 16, self.longest)))
        return tuple(lengths)

    @property
    def flops(self) -> float:
        return 2 * self.heads * self.dim * sum(length * (length + 1) for length in self.lengths)

    def inputs(self) -> Inputs:
        starts = ints(offsets(self.lengths))
        ranges = torch.stack([starts[:-1], starts[1:]], 1).repeat_interleave(ints(self.lengths), 0)
        return super().inputs() | {"starts": starts, "key_ranges": ranges[None]}

    def visible(self, token: int) -> slice:
        starts = offsets(self.lengths)
        return slice(starts[bisect.bisect_right(starts, token) - 1], token + 1)

    def ours(self, fmha: ModuleType, x: Inputs, **options: Any) -> Call:
        return super().ours(fmha, x, key_ranges=x["key_ranges"], **options)

    def peers(self, x: Inputs) -> dict[str, Call]:
        q, k, v, longest = x["q"][0], x["k"][0], x["v"][0], max(self.lengths)
        options: dict[str, Any] = {"cu_seqlens_q": x["starts"], "cu_seqlens_k": x["starts"], "causal": True}
        options |= {"max_seqlen_q": longest, "max_seqlen_k": longest}
        return {"fmha-ragged": lambda: fmha.attention(q, k, v, **options)[None]}


class Chunks(Documents):
    """The same for `chunk`, where every document is the `longest`."""

    @property
    def name(self) -> str:
        return super().name.replace("documents to ", "chunk")

    @cached_property
    def lengths(self) -> Lengths:
        return tuple(min(self.longest, self.length - start) for start in range(0, self.length, self.longest))

    def ours(self, fmha: ModuleType, x: Inputs, **options: Any) -> Call:
        return Dense.ours(self, fmha, x, chunk=self.longest, **options)


class Alibi(Dense):
    """With the slopes of the ALiBi paper, against the same call without them."""

    @property
    def name(self) -> str:
        return f"alibi {super().name}"

    def inputs(self) -> Inputs:
        return super().inputs() | {"slopes": (torch.arange(1, self.heads + 1) * (-8 / self.heads)).exp2()}

    def bias(self, x: Inputs, sequence: int, token: int) -> Tensor:
        keys = torch.arange(self.length, device=x["k"].device)[self.visible(token)]
        return -x["slopes"][:, None].double() * (token + self.length - self.tokens - keys).abs()

    def ours(self, fmha: ModuleType, x: Inputs, **options: Any) -> Call:
        return super().ours(fmha, x, alibi_slopes=x["slopes"], **options)

    def peers(self, x: Inputs) -> dict[str, Call]:
        return {NEIGHBOUR: super().ours(fmha, x)}


@dataclass(frozen=True)
class Biased(Dense):
    """Unmasked, with a bias for every sequence, head, query and key. One in bool is shared by the heads."""

    dtype: torch.dtype = torch.bfloat16

    @property
    def name(self) -> str:
        return f"bias {str(self.dtype).removeprefix('torch.')} {super().name}"

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return self.batch, 1 if self.dtype == torch.bool else self.heads, self.tokens, self.length

    @property
    def bytes(self) -> int:
        return super().bytes + torch.Size(self.shape).numel() * self.dtype.itemsize

    def inputs(self) -> Inputs:
        bias = torch.rand(self.shape) < 0.5 if self.dtype == torch.bool else torch.randn(self.shape, dtype=self.dtype)
        return super().inputs() | {"bias": bias}

    def bias(self, x: Inputs, sequence: int, token: int) -> Tensor:
        row = x["bias"][sequence, :, token].double()
        return row.log() if self.dtype == torch.bool else row

    def ours(self, fmha: ModuleType, x: Inputs, **options: Any) -> Call:
        return super().ours(fmha, x, bias=x["bias"], **options)

    def peers(self, x: Inputs) -> dict[str, Call]:
        cudnn = {} if self.dtype == torch.float32 else {"cudnn": peers.sdpa("cudnn", x, causal=False)}
        return cudnn | {"flex": peers.flex_attention_with_bias(x)}


GROUPS: dict[str, Sequence[Workload]] = {
    "modifiers-documents": [Documents("causal", 128, 1, 32768, 32, 8, longest) for longest in (1024, 4096)],
    "modifiers-chunk": [Chunks("causal", 128, 1, 32768, 40, 8, 8192), Chunks("causal", 128, 1, 16384, 32, 8, 1000)],
    "modifiers-alibi": [
        Alibi("causal", 128, 2, 4096, 32, 32),
        Alibi("causal", 64, 4, 4096, 16, 16),
        Alibi("decode", 128, 16, 2048, 32, 32),
    ],
    "modifiers-bias": [
        Biased("full", 128, 2, 4096, 16, 16),
        Biased("full", 64, 8, 2048, 16, 16),
        Biased("full", 128, 2, 4096, 16, 16, torch.bool),
        Biased("full", 128, 2, 4096, 16, 16, torch.float32),
    ],
}
