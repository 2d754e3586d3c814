"""`norm_rope`, `append` and `compress`, against a copy of as many bytes. Their references are in plain torch."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any, cast

import torch
from torch import Tensor

from .reference import v4_rows, worst_row
from .workload import COPY, Call, Inputs, Workload, arange, normal

PAGE_SIZE = 64
SAMPLES = 14


def rope_table(rows: int) -> Tensor:
    angles = torch.arange(rows, dtype=torch.float64)[:, None] * 1e4 ** (-torch.arange(32, dtype=torch.float64) / 32)
    return torch.cat([angles.cos(), angles.sin()], 1).float()


def transformed(
    x: Tensor, angles: Tensor, eps: float | None = 1e-6, weight: Tensor | None = None, hadamard: bool = False
) -> Tensor:
    """Rows `[..., heads, dim]` in f64, after the norm and RoPE by rows `[..., 64]` of the table."""
    y = x.double()
    if eps is not None:
        y = y * (y.square().mean(-1, keepdim=True) + eps).rsqrt() * (1 if weight is None else weight)
    a, b, (cos, sin) = y[..., -64::2], y[..., -63::2], angles[..., None, :].chunk(2, -1)
    y = torch.cat([y[..., :-64], torch.stack([a * cos - b * sin, b * cos + a * sin], -1).flatten(-2)], -1)
    if hadamard:
        signs = [[(-1) ** (r & c).bit_count() for c in range(128)] for r in range(128)]
        y = y @ y.new_tensor(signs) / 128**0.5
    return y


def pooled(kv: Tensor, gate: Tensor, bias: Tensor, entry: int) -> Tensor:
    """One entry of a sequence's tokens `[tokens, columns]`, in f64."""
    ratio = len(bias)

    def terms(group: int) -> Tensor:
        tokens = slice(group * ratio, (group + 1) * ratio)
        return torch.stack([kv[tokens].double(), gate[tokens].double() + bias])

    both = terms(entry)
    if ratio == 4:
        earlier = [terms(entry - 1).chunk(2, -1)[0]] if entry else []
        both = torch.cat([*earlier, both.chunk(2, -1)[1]], 1)
    return (both[0] * both[1].softmax(0)).sum(0)


def stored_rows(pool: Tensor, slots: Tensor) -> Tensor:
    """The rows in these slots of a pool of 584 or 132 bytes, as `[count, 1, dim]`."""
    if pool.shape[-1] == 584:
        return v4_rows(pool, slots)
    size, pages = pool.shape[1], pool.view(torch.uint8).flatten(1)
    place = slots.long() // size, slots.long() % size
    codes = pages[:, : 128 * size].unflatten(1, (size, 128))[place].view(torch.float8_e4m3fn)
    scales = pages[:, 128 * size :].unflatten(1, (size, 4))[place].view(torch.float32)
    return torch.mul(codes.float(), scales)[:, None]


def _error(found: Tensor, right: Tensor, is_fp8: bool) -> float:
    """That of the worst row, beyond what rounding each value to e4m3 explains."""
    slack = right.abs() / 16 if is_fp8 else torch.zeros_like(right)
    difference = found.double() - right
    return worst_row(right + difference - difference.clamp(-slack, slack), right)


def _samples(count: int, device: torch.device) -> Tensor:
    return torch.linspace(0, count - 1, min(count, SAMPLES), device=device).round().long()


def _pool(slots: int, record: int) -> Tensor:
    return torch.zeros(-(-slots // PAGE_SIZE), PAGE_SIZE, 1, record, dtype=torch.uint8).view(torch.float8_e4m3fn)


class Rows(Workload):
    """Work that only moves bytes. The target is 0.8 of the copy's speed."""

    @property
    def flops(self) -> float:
        return 0

    def keys(self, x: Inputs, sequence: int, token: int) -> tuple[Tensor, Tensor]:
        raise TypeError(f"{self.name} is no attention")

    @abstractmethod
    def checker(self, x: Inputs) -> Callable[[Tensor], float]: ...

    def peers(self, x: Inputs) -> dict[str, Call]:
        source, target = (x["rope_table"].new_zeros(self.bytes // 8) for _ in range(2))
        return {COPY: lambda: target.copy_(source)}


@dataclass(frozen=True)
class NormRope(Rows):
    """The queries of attention at 512 channels. At 128 those of the indexer, with no norm, in FP8."""

    tokens: int
    heads: int
    dim: int
    hadamard: bool = False

    @property
    def name(self) -> str:
        return f"norm-rope t{self.tokens} h{self.heads} d{self.dim}{' hadamard' * self.hadamard}"

    @property
    def bytes(self) -> int:
        return self.tokens * (self.heads * (2 * self.dim + (132 if self.dim == 128 else 2 * self.dim)) + 260)

    def inputs(self) -> Inputs:
        q = normal(self.tokens, self.heads, self.dim)
        return {"q": q, "positions": arange(self.tokens), "rope_table": rope_table(self.tokens)}

    def ours(self, fmha: ModuleType, x: Inputs, **options: Any) -> Call:
        arguments = x["q"], x["positions"], x["rope_table"]
        if self.dim == 512:
            return lambda: fmha.norm_rope(*arguments, **options)

        def quantise() -> Tensor:
            codes, x["scales"] = fmha.norm_rope(*arguments, eps=None, hadamard=self.hadamard, quantise="fp8", **options)
            return cast(Tensor, codes)

        return quantise

    def checker(self, x: Inputs) -> Callable[[Tensor], float]:
        tokens = _samples(self.tokens, x["q"].device)
        right = transformed(
            x["q"][tokens], x["rope_table"][tokens], 1e-6 if self.dim == 512 else None, None, self.hadamard
        )
        if self.dim == 512:
            return lambda out: _error(out[tokens], right, False)
        return lambda codes: _error(codes.float()[tokens] * x["scales"][tokens, :, None], right, True)


@dataclass(frozen=True)
class Append(Rows):
    """The window's rows, through the norm and RoPE into records of 584 bytes."""

    tokens: int

    @property
    def name(self) -> str:
        return f"append t{self.tokens} 584"

    @property
    def bytes(self) -> int:
        return self.tokens * (1024 + 584 + 264)

    def inputs(self) -> Inputs:
        return {
            "new_k": normal(self.tokens, 1, 512),
            "k": _pool(self.tokens, 584),
            "slots": arange(self.tokens),
            "positions": arange(self.tokens),
            "rope_table": rope_table(self.tokens),
            "weight": torch.randn(512),
        }

    def ours(self, fmha: ModuleType, x: Inputs, **options: Any) -> Call:
        return lambda: (fmha.append(**x, **options), x["k"])[1]

    def checker(self, x: Inputs) -> Callable[[Tensor], float]:
        tokens = _samples(self.tokens, x["k"].device)
        right = transformed(x["new_k"][tokens], x["rope_table"][tokens], weight=x["weight"])
        return lambda pool: _error(stored_rows(pool, tokens), right, True)


@dataclass(frozen=True)
class Compress(Rows):
    """So many `tokens` of each sequence, into entries of 584 bytes or index keys of 132."""

    tokens: int
    ratio: int
    dim: int
    dtype: torch.dtype = torch.float32
    batch: int = 1
    earlier: int = 0
    """The tokens before them, which are in the ring. A call must not overwrite those."""

    @property
    def name(self) -> str:
        batch, dtype = f" b{self.batch}" * (self.batch > 1), "f32" if self.dtype == torch.float32 else "bf16"
        return f"compress{batch} t{self.tokens} r{self.ratio} d{self.dim} {dtype}"

    @property
    def entries(self) -> int:
        return (self.earlier + self.tokens) // self.ratio

    @property
    def record(self) -> int:
        return 584 if self.dim == 512 else 132

    @property
    def columns(self) -> int:
        return 2 * self.dim if self.ratio == 4 else self.dim

    @property
    def ring_rows(self) -> int:
        return 8 if self.ratio == 4 else self.ratio

    @property
    def bytes(self) -> int:
        per_column = self.batch * (2 * self.tokens * self.dtype.itemsize + 8 * self.ring_rows) + 4 * self.ratio
        return self.columns * per_column + self.batch * self.entries * (self.record + 256)

    def inputs(self) -> Inputs:
        kv, gate = torch.randn(self.batch, self.tokens, 2 * self.columns, dtype=self.dtype).chunk(2, -1)
        pool = _pool(self.batch * -(-self.entries // PAGE_SIZE) * PAGE_SIZE, self.record)
        return {
            "pool": pool,
            "kv": kv,
            "gate": gate,
            "bias": torch.randn(self.ratio, self.columns),
            "state": torch.randn(self.batch, self.ring_rows, 2 * self.columns),
            "kv_lens": torch.full((self.batch,), self.earlier + self.tokens, dtype=torch.int32),
            "page_table": arange(len(pool)).view(self.batch, -1),
            "rope_table": rope_table(self.earlier + self.tokens),
            "weight": torch.randn(self.dim),
        }

    def ours(self, fmha: ModuleType, x: Inputs, **options: Any) -> Call:
        return lambda: (fmha.compress(**x, compress_ratio=self.ratio, **options), x["pool"])[1]

    def checker(self, x: Inputs) -> Callable[[Tensor], float]:
        first = self.earlier // self.ratio
        entries = first + _samples(self.entries - first, x["kv"].device)
        kv, gate = torch.cat([x["state"][0, : self.earlier], torch.cat([x["kv"][0], x["gate"][0]], 1)]).chunk(2, 1)
        rows = torch.stack([pooled(kv, gate, x["bias"], entry) for entry in entries.tolist()])
        right = transformed(rows[:, None], x["rope_table"][entries * self.ratio], weight=x["weight"])
        return lambda pool: _error(stored_rows(pool, entries), right, True)


_TOKENS = (4096, 32768)

GROUPS: dict[str, Sequence[Workload]] = {
    "layer-norm-rope": [
        NormRope(4096, 64, 512),
        NormRope(4096, 8, 512),
        NormRope(4096, 64, 128),
        NormRope(4096, 64, 128, hadamard=True),
    ],
    "layer-append": [Append(tokens) for tokens in _TOKENS],
    "layer-compress": [
        *(Compress(tokens, ratio, dim) for ratio, dim in ((4, 512), (4, 128), (128, 512)) for tokens in _TOKENS),
        *(Compress(32768, ratio, 512, torch.bfloat16) for ratio in (4, 128)),
    ],
}
