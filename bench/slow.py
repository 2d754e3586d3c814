"""The calls that leave a fast path, each against its nearest neighbour on one."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any

import torch

import fmha

from . import v4
from .batch import Batch
from .dense import Dense
from .serving import MLA, decode, prefill
from .workload import NEIGHBOUR, Call, Inputs, Workload


@dataclass(frozen=True)
class Beside(Workload):
    """`work` with other `options` that leave its result as it is, against `neighbour`."""

    label: str
    work: Workload
    neighbour: Workload
    options: Callable[[Inputs], dict[str, Any]] = lambda x: {}

    @property
    def name(self) -> str:
        return f"{self.label} {self.work.name}"

    @property
    def is_decode(self) -> bool:
        return self.work.is_decode

    @property
    def flops(self) -> float:
        return self.work.flops

    @property
    def bytes(self) -> int:
        return self.work.bytes

    def inputs(self) -> Inputs:
        return self.work.inputs()

    def keys(self, x: Inputs, sequence: int, token: int) -> tuple[torch.Tensor, torch.Tensor]:
        return self.work.keys(x, sequence, token)

    def ours(self, fmha: ModuleType, x: Inputs, **options: Any) -> Call:
        changes = self.options(x)
        tensors = {name: changes.pop(name) for name in x.keys() & changes.keys()}
        return self.work.ours(fmha, x | tensors, **options | changes)

    def peers(self, x: Inputs) -> dict[str, Call]:
        with x["q"].device:
            own = x if self.neighbour is self.work else self.neighbour.inputs()
        return {NEIGHBOUR: self.neighbour.ours(fmha, own)}


def option(label: str, work: Workload, options: Callable[[Inputs], dict[str, Any]]) -> Beside:
    return Beside(label, work, work, options)


def changed(label: str, neighbour: Batch, **changes: Any) -> Beside:
    return Beside(label, replace(neighbour, **changes), neighbour)


def _transposed(x: Inputs) -> dict[str, Any]:
    return {"v": x["v"].permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2)}


def _neutral_sink_bias(x: Inputs) -> dict[str, Any]:
    return {"n_comp": 64, "sink_bias": x["q"].new_zeros(x["q"].size(2), dtype=torch.float32)}


def _negative_scale(x: Inputs) -> dict[str, Any]:
    return {"q": -x["q"], "scale": -(x["q"].size(3) ** -0.5)}


def _invariant(x: Inputs) -> dict[str, Any]:
    return {"batch_invariant": True}


def _mla(heads: int) -> Batch:
    return decode("mla", 64, 4096, (heads, 1), **MLA)


_full = Dense("full", 128, 2, 4096, 16, 16)
_gqa = functools.partial(decode, "decode", 64, 4096)

GROUPS: dict[str, Sequence[Workload]] = {
    "slow-widths": [Dense("full", dim, 2, 4096, 16, 16) for dim in (32, 160, 192)],
    "slow-paths": [
        Beside("padded", replace(_full, dim=320, heads=4, kv_heads=4), replace(_full, dim=512, heads=4, kv_heads=4)),
        option("transposed v", _full, _transposed),
        option("transposed v", Dense("decode", 128, 32, 4096, 32, 8), _transposed),
        option("transposed v", replace(_full, dim=512, heads=4, kv_heads=4), _transposed),
        option("sink_bias", _full, _neutral_sink_bias),
        option("negative scale", _full, _negative_scale),
        *(changed(f"fp8 d{dim}", _gqa((32, 8), dim=dim), fp8=True) for dim in (64, 256)),
        changed("fp8 d512", _gqa((16, 2), dim=512), fp8=True),
        changed("page1", _gqa((32, 8)), page_size=1),
        *(changed("fp8", _mla(heads), fp8=True) for heads in (16, 128)),
        *(changed("page1", _mla(heads), page_size=1) for heads in (16, 128)),
        changed("page1", prefill("mla", 1, 2048, (16, 1), **MLA), page_size=1),
        option("invariant", _gqa((32, 8)), _invariant),
        option("invariant", decode("decode", 8, 2048, (32, 8)), _invariant),
        option("invariant", _mla(16), _invariant),
        *(option("invariant", v4.Decode(batch, 64, 512), _invariant) for batch in (1, 128)),
        *(
            Beside("records", v4.V41Decode(batch, 64, 512, entry_bytes=size), v4.Decode(batch, 64, 512))
            for size in (528, 288)
            for batch in (1, 128)
        ),
    ],
}
