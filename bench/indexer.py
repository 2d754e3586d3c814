"""DeepSeek-V4's indexer: scores and top-k."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

import fmha

from . import indexer_peers
from .peers import is_blackwell
from .workload import RANDOM, Call, Inputs, Workload, arange, normal

HEADS, DIM, RATIO, PAGE = 64, 128, 4, 64
FP8 = torch.float8_e4m3fn
E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
PAGES_AT_ONCE = 1 << 13
"""Pools of gigabytes are made in pieces, since their values take four to eight times the room."""


@dataclass(frozen=True)
class Indexer(Workload):
    """The last `tokens` of each of `batch` sequences, over shuffled pages of 132- or 68-byte keys."""

    batch: int
    tokens: int
    length: int
    """The keys of a sequence."""
    topk: int = 512
    fp4: bool = False
    rising: bool = False
    """Every key beats all before it, which is the worst case of a running threshold. Only for FP8 keys."""
    one_head: bool = False
    """One head has most of each score, so Hopper scores with 16-bit products."""

    @property
    def is_decode(self) -> bool:
        return self.tokens <= 8

    @property
    def name(self) -> str:
        words = " fp4" * self.fp4 + " rising" * self.rising + " one-head" * self.one_head
        return f"index b{self.batch} t{self.tokens} n{self.length} k{self.topk}{words}"

    @property
    def flops(self) -> float:
        return 2.0 * HEADS * DIM * self.batch * sum(map(self.visible, range(self.tokens)))

    @property
    def bytes(self) -> int:
        query = HEADS * (DIM + 4) + 4 * self.topk
        return self.batch * (self.length * (68 if self.fp4 else 132) + self.tokens * query)

    def visible(self, token: int) -> int:
        return (RATIO * self.length - self.tokens + token + 1) // RATIO

    def inputs(self) -> Inputs:
        columns = -(-self.length // PAGE)
        table = torch.randperm(self.batch * columns).int().view(self.batch, columns)
        pool = torch.cat([self._pages(len(part)) for part in table.flatten().split(PAGES_AT_ONCE)])
        weights = torch.randn(self.batch, self.tokens, HEADS)
        if self.one_head:
            weights[..., 0] = 100
        if self.rising:
            pool[:, : PAGE * DIM] = pool[0, :DIM].repeat(PAGE)
            scales = (1 + arange(columns * PAGE) / self.length).view(columns, PAGE)
            pool[table.long(), PAGE * DIM :] = scales.view(torch.uint8)
        return {
            # As bytes, which the kernel that writes q can copy.
            "q": _codes(self.batch, self.tokens, HEADS, DIM),
            "k": pool.view(len(pool), PAGE, 1, -1),
            "weights": weights.abs() if self.rising else weights,
            "kv_lens": torch.full((self.batch,), RATIO * self.length, dtype=torch.int32),
            "page_table": table,
        }

    def _pages(self, count: int) -> Tensor:
        if self.fp4:
            codes = torch.randint(256, (count, PAGE * DIM // 2), dtype=torch.uint8)
            return torch.cat([codes, torch.randint(126, 128, (count, PAGE * 4), dtype=torch.uint8)], 1)
        scales = 0.5 ** torch.randint(6, 8, (count, PAGE)).float()
        return torch.cat([_codes(count, PAGE * DIM), scales.view(torch.uint8)], 1)

    def keys(self, x: Inputs, sequence: int, token: int) -> tuple[Tensor, Tensor]:
        rows = values(x["k"][x["page_table"][sequence].long()]).flatten(0, 1)[: self.visible(token), None]
        return rows, rows

    def checker(self, x: Inputs) -> Callable[[Tensor], float]:
        return lambda out: self.error(x, out)

    def error(self, x: Inputs, out: Tensor) -> float:
        """The largest share of a sampled list that is not f64's, or infinity if rounding cannot explain it."""
        places = {(0, 0), (self.batch // 2, self.tokens // 2), (self.batch - 1, self.tokens - 1)}
        return max(
            list_error(x["q"][place].view(FP8), self.keys(x, *place)[0][:, 0], x["weights"][place], out[place])
            for place in places
        )

    def ours(self, fmha: ModuleType, x: Inputs, **options: Any) -> Call:
        q, lists = x["q"].view(FP8), {name: x[name] for name in ("kv_lens", "page_table")}
        return lambda: fmha.index_topk(q, x["k"], x["weights"], self.topk, **lists, **options)

    def peers(self, x: Inputs) -> dict[str, Call]:
        if self.rising or self.one_head:
            plain = replace(self, rising=False, one_head=False)
            with x["q"].device:
                return {RANDOM: plain.ours(fmha, plain.inputs())}
        if is_blackwell(x) or not indexer_peers.are_installed():
            return {}
        pool = torch.cat([as_fp8(part) for part in x["k"].split(PAGES_AT_ONCE)]) if self.fp4 else x["k"]
        visible = x["kv_lens"].new_tensor([list(map(self.visible, range(self.tokens)))] * self.batch)
        peer = indexer_peers.decode if self.is_decode else indexer_peers.prefill
        return {"deepgemm": peer(x | {"q": x["q"].view(FP8), "k": pool}, visible, self.length, self.topk)}


def _codes(*shape: int) -> Tensor:
    return normal(*shape).mul_(64).clamp_(-448, 448).to(FP8).view(torch.uint8)


def values(pool: Tensor) -> Tensor:
    """The keys of a pool of 132- or 68-byte records, as f32 `[pages, page_size, 128]`."""
    pages, page_size, _, row = pool.shape
    codes, scales = pool.flatten(1).tensor_split([page_size * (row - 4)], 1)
    codes, scales = codes.reshape(pages, page_size, -1), scales.reshape(pages, page_size, 4).contiguous()
    if row == DIM + 4:
        return codes.view(FP8).float() * scales.view(torch.float32)
    table = torch.tensor([*E2M1, *(-value for value in E2M1)], device=pool.device)
    channels = table[torch.stack([codes & 15, codes >> 4], -1).flatten(-2).int()]
    return channels * (scales.float() - 127).exp2().repeat_interleave(32, -1)


def as_fp8(pool: Tensor) -> Tensor:
    """The same keys in 132 bytes, under a scale of 1. e4m3 holds those of this benchmark exactly."""
    keys = values(pool)
    parts = keys.to(FP8).view(torch.uint8), keys.new_ones(keys.shape[:2]).view(torch.uint8)
    return torch.cat([part.flatten(1) for part in parts], 1).view(*pool.shape[:3], DIM + 4)


def list_error(q: Tensor, keys: Tensor, weights: Tensor, found: Tensor) -> float:
    """The share of one query's best keys that `found` lacks, in any order, or infinity if it is no right list."""
    q, keys, weights = q.double(), keys.double(), weights.double()
    scores = (keys @ q.T).relu() @ weights
    slack = keys.norm(dim=1) * (weights.abs() @ q.norm(dim=1)) / 1024
    chosen, count = found[found != -1].long().unique(), min(len(found), len(keys))
    if len(chosen) != count or bool(((chosen < 0) | (chosen >= len(keys))).any()):
        return torch.inf
    if count == len(keys):
        return 0.0
    if (scores + slack)[chosen].min() < (scores - slack).index_fill(0, chosen, -torch.inf).max():
        return torch.inf
    return float((scores[chosen] < scores.topk(count).values[-1]).sum()) / count


LENGTHS = (2 << 10, 16 << 10, 64 << 10, 256 << 10)

GROUPS: dict[str, Sequence[Workload]] = {
    "indexer-prefill": [Indexer(1, 4096, length) for length in LENGTHS],
    "indexer-decode": [Indexer(batch, 1, length) for batch in (1, 32, 128) for length in LENGTHS],
    # Only the shapes that bandwidth bounds.
    "indexer-fp4-decode": [Indexer(batch, 1, length, fp4=True) for batch in (32, 128) for length in LENGTHS[1:]],
    "indexer-off-grid": [
        Indexer(1, 1500, 11111, 1024),
        Indexer(1, 4096, 30000, 2048),
        Indexer(5, 1, 77777, 1024),
        Indexer(200, 1, 3000),
        Indexer(24, 2, 30000, 1024),
    ],
    "indexer-rising": [
        Indexer(batch, tokens, LENGTHS[2], rising=True) for batch, tokens in ((1, 4096), (1, 1), (32, 1))
    ],
    "indexer-one-head": [Indexer(1, 4096, LENGTHS[1], one_head=True), Indexer(32, 1, LENGTHS[2], one_head=True)],
}
