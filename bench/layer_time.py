"""Each call of a CSA layer of DeepSeek-V4-Flash, for the chart of where its time goes as the context grows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from . import v4
from .indexer import HEADS, RATIO, Indexer
from .layer_rows import Append, Compress, NormRope
from .workload import Call, Inputs, Workload, arange

CONTEXTS = (4 << 10, 16 << 10, 64 << 10, 256 << 10, 1 << 20)
CHUNK, BATCH, TOPK = 4096, 32, 512
PHASES = {"prefill": f"Prefill of a sequence's last {CHUNK:,} tokens", "decode": f"Decode of {BATCH} sequences"}


@dataclass(frozen=True)
class _LastChunk(v4.CsaPrefill):
    """The last tokens of a context of `compressed` entries. As from the indexer, a list ascends and may end in -1."""

    def picked(self) -> Tensor:
        visible = (RATIO * self.compressed - self.tokens + 1 + arange(self.tokens)[:, None]) // RATIO
        # One from each of `topk` equal stretches.
        stretch = (visible // self.topk).clamp(min=1)
        picked = (arange(self.topk) * stretch + torch.randint(1 << 30, (self.tokens, self.topk)) % stretch).int()
        return picked.where(picked < visible, -1)

    def inputs(self) -> Inputs:
        x = super().inputs()
        x["listed"][..., v4.WINDOW :].masked_fill_(x["extra_indices"] < 0, -1)
        return x


@dataclass(frozen=True)
class LayerCall(Workload):
    """`work`, with no peer. In decode it follows a kernel that writes its first input, whose name is `written`."""

    phase: str
    work: Workload
    written: str = "q"
    context: int | None = None
    """The tokens so far, where the name of `work` does not tell."""

    @property
    def is_decode(self) -> bool:
        return self.phase == "decode"

    @property
    def name(self) -> str:
        return f"layer {self.work.name}{f' n{self.context}' if self.context else ''}"

    @property
    def flops(self) -> float:
        return self.work.flops

    @property
    def bytes(self) -> int:
        return self.work.bytes

    def inputs(self) -> Inputs:
        x = self.work.inputs()
        return x | {"q": x[self.written]}

    def keys(self, x: Inputs, sequence: int, token: int) -> tuple[Tensor, Tensor]:
        return self.work.keys(x, sequence, token)

    def checker(self, x: Inputs) -> Callable[[Tensor], float] | None:
        return self.work.checker(x)

    def ours(self, fmha: ModuleType, x: Inputs, **options: Any) -> Call:
        own = x if self.written == "q" else {name: tensor for name, tensor in x.items() if name != "q"}
        return self.work.ours(fmha, own, **options)

    def peers(self, x: Inputs) -> dict[str, Call]:
        return {}


def calls(phase: str, context: int, chunk: int = CHUNK, batch: int = BATCH) -> dict[str, list[LayerCall]]:
    """The layer's calls, by their kind. In decode every sequence completes an entry, as at every fourth step."""
    entries = context // RATIO
    attention: Workload
    if phase == "prefill":
        batch, tokens, earlier, attention = 1, chunk, 0, _LastChunk(chunk, HEADS, TOPK, entries)
    else:
        tokens, earlier, attention = 1, 2 * RATIO - 1, v4.CsaDecode(batch, HEADS, TOPK, entries)
    compressors = [Compress(tokens, RATIO, dim, batch=batch, earlier=earlier) for dim in (512, 128)]
    return {
        "index_topk": [LayerCall(phase, Indexer(batch, tokens, entries, TOPK))],
        "sparse_attention": [LayerCall(phase, attention, context=context)],
        "norm_rope": [LayerCall(phase, NormRope(batch * tokens, HEADS, dim)) for dim in (512, 128)],
        "compress": [LayerCall(phase, work, "kv") for work in compressors],
        "append": [LayerCall(phase, Append(batch * tokens), "new_k")],
    }


# The last three kinds do not depend on the context, so their rows are timed once.
GROUPS: dict[str, Sequence[Workload]] = {
    f"layer-time-{phase}": list(
        dict.fromkeys(call for context in CONTEXTS for kind in calls(phase, context).values() for call in kind)
    )
    for phase in PHASES
}
