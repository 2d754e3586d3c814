"""Ragged batches, as servers make them."""

import bisect
import itertools
from dataclasses import dataclass, replace
from functools import cached_property
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

import fmha

from . import serving_peers
from .workload import EVEN, Call, Inputs, Workload, arange, normal

Lengths = tuple[int, ...]


def ints(values: Lengths) -> Tensor:
    return torch.tensor(values, dtype=torch.int32)


def offsets(lengths: Lengths) -> Lengths:
    return (0, *itertools.accumulate(lengths))


def evened(lengths: Lengths) -> Lengths:
    """As many keys, in sequences of one length."""
    return tuple((sum(lengths) + index) // len(lengths) for index in range(len(lengths)))


@dataclass(frozen=True)
class Batch(Workload):
    """Ragged queries over shuffled pages or, with no `page_size`, over ragged keys. `q` is one row of all tokens."""

    label: str
    q_lens: Lengths
    kv_lens: Lengths
    heads: int
    kv_heads: int
    dim: int = 128
    page_size: int = 16
    causal: bool = True
    window: int = 0
    sink: bool = False
    softcap: float = 0.0
    fp8: bool = False
    capacity: int = 0
    """The keys of a sequence that the page table has room for, if more than the longest has."""

    @property
    def name(self) -> str:
        return f"{self.label} h{self.heads}/{self.kv_heads}"

    @property
    def v_dim(self) -> int:
        return {192: 128, 576: 512}.get(self.dim, self.dim)

    @property
    def is_mla(self) -> bool:
        """Whether K serves as V."""
        return self.dim == 576

    @property
    def is_decode(self) -> bool:
        return max(self.q_lens) <= 8

    @property
    def is_dense(self) -> bool:
        return not self.page_size and len(set(self.q_lens + self.kv_lens)) == 1

    @property
    def needs_mask(self) -> bool:
        return self.causal and (max(self.q_lens) > 1 or self.window > 0)

    @cached_property
    def starts(self) -> Lengths:
        return offsets(self.q_lens)

    @property
    def flops(self) -> float:
        pairs = sum(len(self.visible(at, token)) for at, count in enumerate(self.q_lens) for token in range(count))
        return 2 * self.heads * (self.dim + self.v_dim) * pairs

    @property
    def bytes(self) -> int:
        keys = sum(length - self.visible(at, 0).start for at, length in enumerate(self.kv_lens))
        channels = self.kv_heads * (self.dim + (0 if self.is_mla else self.v_dim))
        return keys * channels * (1 if self.fp8 else 2) + 2 * sum(self.q_lens) * self.heads * (self.dim + self.v_dim)

    def visible(self, sequence: int, token: int) -> range:
        end = self.kv_lens[sequence] - (self.q_lens[sequence] - 1 - token if self.causal else 0)
        return range(max(0, end - self.window) if self.window else 0, end)

    def inputs(self) -> Inputs:
        stored = torch.float8_e4m3fn if self.fp8 else torch.bfloat16
        # FlashAttention-3 wants q in FP8 too, so q holds only such values.
        x = {"q": normal(1, sum(self.q_lens), self.heads, self.dim).to(stored).bfloat16()}
        x |= {"cu_seqlens_q": ints(self.starts), "kv_lens": ints(self.kv_lens)}
        if self.page_size:
            pages = sum(self.kv_lens) // self.page_size + len(self.kv_lens)
            rows: Lengths = (pages, self.page_size)
            x["page_table"] = self.page_table(self.kv_lens, pages)
        else:
            rows = (sum(self.kv_lens),)
            x["cu_seqlens_k"] = ints(offsets(self.kv_lens))
        x["k"] = normal(*rows, self.kv_heads, self.dim).to(stored)
        x["v"] = x["k"][..., :512] if self.is_mla else normal(*rows, self.kv_heads, self.v_dim).to(stored)
        if self.fp8:
            x["scale"] = torch.ones(self.kv_heads)
        if self.sink:
            x["sink"] = normal(self.heads).float()
        return x

    def page_table(self, lengths: Lengths, pages: int) -> Tensor:
        used = arange(0, max(self.capacity, *lengths), self.page_size) < ints(lengths)[:, None]
        return torch.zeros(used.shape, dtype=torch.int32).masked_scatter(used, torch.randperm(pages).int())

    def keys(self, x: Inputs, sequence: int, token: int) -> tuple[Tensor, Tensor]:
        at = bisect.bisect_right(self.starts, token) - 1
        seen = self.visible(at, token - self.starts[at])
        rows = torch.arange(seen.start, seen.stop, device=x["k"].device)
        if self.page_size:
            rows = x["page_table"][at, rows // self.page_size] * self.page_size + rows % self.page_size
        else:
            rows += sum(self.kv_lens[:at])
        return x["k"].flatten(0, -3)[rows], x["v"].flatten(0, -3)[rows]

    def options(self, x: Inputs) -> dict[str, Any]:
        """The keywords of `attention`, but for those of ragged queries."""
        options: dict[str, Any] = {"window": self.window} if self.window else {"causal": self.needs_mask}
        options |= {"sink": x.get("sink"), "softcap": self.softcap or None}
        options |= {"k_scale": x.get("scale"), "v_scale": None if self.is_mla else x.get("scale")}
        if self.page_size:
            return options | {"page_table": x["page_table"], "kv_lens": x["kv_lens"]}
        return options | (
            {} if self.is_dense else {"cu_seqlens_k": x["cu_seqlens_k"], "max_seqlen_k": max(self.kv_lens)}
        )

    def batched(self, tensor: Tensor) -> Tensor:
        """`[total, ...]` as `[batch, tokens, ...]`."""
        return torch.unflatten(tensor, 0, (len(self.q_lens), -1))

    def ours(self, fmha: ModuleType, x: Inputs, **options: Any) -> Call:
        q, k, v = x["q"][0], x["k"], None if self.is_mla else x["v"]
        options |= self.options(x)
        if self.is_dense:
            return lambda: fmha.attention(*map(self.batched, (q, k, x["v"])), **options).flatten(0, 1)[None]
        options |= {"cu_seqlens_q": x["cu_seqlens_q"], "max_seqlen_q": max(self.q_lens)}
        return lambda: fmha.attention(q, k, v, **options)[None]

    def peers(self, x: Inputs) -> dict[str, Call]:
        return serving_peers.calls(self, x)


class Skewed(Batch):
    """Against as many keys in sequences of one length, under the same plan."""

    def peers(self, x: Inputs) -> dict[str, Call]:
        lengths = evened(self.kv_lens)
        with x["k"].device:
            even = {"kv_lens": ints(lengths), "page_table": self.page_table(lengths, len(x["k"]))}
        return {EVEN: self.ours(fmha, x | even)}


class Mixed(Batch):
    """Against two calls: one for the leading prefills, and one for the decodes."""

    def peers(self, x: Inputs) -> dict[str, Call]:
        out, first = torch.empty_like(x["q"][..., : self.v_dim]), sum(count > 8 for count in self.q_lens)

        def part(sequences: slice) -> Call:
            starts = self.starts[sequences.start : sequences.stop + 1]
            own = {name: x[name][sequences] for name in ("page_table", "kv_lens")}
            own["cu_seqlens_q"] = x["cu_seqlens_q"][sequences.start : sequences.stop + 1] - starts[0]
            own["q"] = x["q"][:, starts[0] : starts[-1]]
            work = replace(self, q_lens=self.q_lens[sequences], kv_lens=self.kv_lens[sequences])
            return work.ours(fmha, x | own, out=out[0, starts[0] : starts[-1]])

        prefills, decodes = part(slice(0, first)), part(slice(first, len(self.q_lens)))
        return {"fmha-two-calls": lambda: (prefills(), decodes(), out)[-1]}


class RaggedQueries(Batch):
    """Against the same queries as `[batch, tokens, heads, dim]`."""

    def peers(self, x: Inputs) -> dict[str, Call]:
        q, v, options = self.batched(x["q"][0]), None if self.is_mla else x["v"], self.options(x)
        return {"fmha-dense-q": lambda: fmha.attention(q, x["k"], v, **options).flatten(0, 1)[None]}


class WideTable(Batch):
    """Against a page table that is only as wide as the longest sequence."""

    def peers(self, x: Inputs) -> dict[str, Call]:
        tight = x["page_table"][:, : -(-max(self.kv_lens) // self.page_size)].contiguous()
        return {"fmha-tight": self.ours(fmha, x | {"page_table": tight})}


class SharedSchedule(Batch):
    """A step of several layers that share a schedule, against as many plain calls. All have the same tensors."""

    LAYERS = 16

    @property
    def flops(self) -> float:
        return self.LAYERS * super().flops

    def step(self, fmha: ModuleType, x: Inputs, **options: Any) -> Tensor:
        layer = super().ours(fmha, x, **options)
        for _ in range(self.LAYERS - 1):
            layer()
        return layer()

    def ours(self, fmha: ModuleType, x: Inputs, **options: Any) -> Call:
        return lambda: self.step(fmha, x, schedule=fmha.Schedule(), **options)

    def peers(self, x: Inputs) -> dict[str, Call]:
        return {"fmha-plain": lambda: self.step(fmha, x)}


class Fp8Gain(Batch):
    """An FP8 cache, against the same values in bf16."""

    def peers(self, x: Inputs) -> dict[str, Call]:
        plain = {name: tensor for name, tensor in x.items() if name != "scale"}
        return {"fmha-bf16": self.ours(fmha, plain | {name: x[name].bfloat16() for name in "kv"})}


class Fp8Products(Batch):
    """An FP8 `q` over an FP8 cache."""

    @property
    def has_fp8_products(self) -> bool:
        return True

    @property
    def bytes(self) -> int:
        return super().bytes - sum(self.q_lens) * self.heads * self.dim

    def inputs(self) -> Inputs:
        x = super().inputs()
        return x | {"q8": x["q"].to(torch.float8_e4m3fn)}

    def ours(self, fmha: ModuleType, x: Inputs, **options: Any) -> Call:
        # Without scales it is the call in bf16.
        return super().ours(fmha, x | {"q": x["q8"]} if "scale" in x else x, q_scale=x.get("scale"), **options)


class Fp8ProductsGain(Fp8Products, Fp8Gain):
    """The same, against the same values in bf16."""
