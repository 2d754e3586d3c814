"""Attention and DeepSeek's cache formats in plain torch."""

import random

import torch
from torch import Tensor

from .workload import Inputs, Workload, normal

TOLERANCE = {torch.bfloat16: 1e-2, torch.float16: 2e-3, torch.float8_e4m3fn: 6e-2}
SAMPLED_TOKENS = 12


def attend(
    q: Tensor, k: Tensor, v: Tensor, sink: Tensor | None = None, softcap: float = 0.0, bias: Tensor | None = None
) -> Tensor:
    """One token's heads, `[heads, dim]`, over `[count, kv_heads, dim]` in f64."""
    grouped = q.double().unflatten(0, (k.shape[1], -1))
    scores = torch.einsum("hgd,nhd->hgn", grouped, k.double()) * q.shape[-1] ** -0.5
    scores = softcap * (scores / softcap).tanh() if softcap else scores
    scores = scores if bias is None else (scores.flatten(0, 1) + bias).view_as(scores)
    out = torch.einsum("hgn,nhd->hgd", scores.softmax(-1), v.double()).flatten(0, 1)
    return out if sink is None else out * (scores.logsumexp(-1).flatten() - sink).sigmoid()[:, None]


def worst_row(out: Tensor, expected: Tensor) -> float:
    """The largest relative L2 error of a row. It is infinite where `out` is not finite."""
    errors = (out.double() - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-30)
    return float(errors.nan_to_num(torch.inf, torch.inf).max())


class Expected:
    """The right answer for every head of the first token, the last, and a few between."""

    def __init__(self, work: Workload, x: Inputs) -> None:
        q = x["q"]
        count = q.shape[0] * q.shape[1]
        tokens = {0, count - 1, *random.Random(0).sample(range(count), min(count, SAMPLED_TOKENS))}
        self.places = [divmod(token, q.shape[1]) for token in tokens]
        options = x.get("sink"), getattr(work, "softcap", 0.0)
        rows = [attend(q[place], *work.keys(x, *place), *options, work.bias(x, *place)) for place in self.places]
        self.rows = torch.stack(rows)

    def error(self, out: Tensor) -> float:
        if not out.isfinite().all():
            return torch.inf
        return worst_row(torch.stack([out[place] for place in self.places]), self.rows)


def random_v4_pool(pages: int, page_size: int = 64) -> Tensor:
    """Pages of 584-byte rows, with the page stride that servers use."""
    data_bytes, page_bytes = page_size * 576, page_size * 584
    memory = torch.randint(126, 128, (pages, -(-page_bytes // 576) * 576), dtype=torch.uint8)
    data = memory[:, :data_bytes].unflatten(1, (page_size, 576))
    data[..., :448] = normal(pages, page_size, 448).to(torch.float8_e4m3fn).view(torch.uint8)
    data[..., 448:] = normal(pages, page_size, 64).view(torch.uint8)
    return memory[:, :page_bytes].view(pages, page_size, 1, 584).view(torch.float8_e4m3fn)


def v4_rows(pool: Tensor, slots: Tensor) -> Tensor:
    """The rows of a 584-byte pool in these slots, as bf16 `[count, 1, 512]`."""
    page_size = pool.shape[1]
    pages = pool.view(torch.uint8).flatten(1)
    place = slots.long() // page_size, slots.long() % page_size
    data = pages[:, : page_size * 576].unflatten(1, (page_size, 576))[place]
    exponents = pages[:, page_size * 576 :].unflatten(1, (page_size, 8))[place][:, :7]
    scaled = data[:, :448].view(torch.float8_e4m3fn).float() * (exponents.float() - 127).exp2().repeat_interleave(64, 1)
    return torch.cat([scaled.bfloat16(), data[:, 448:].contiguous().view(torch.bfloat16)], 1)[:, None]


def random_v41_pool(pages: int, row_bytes: int, page_size: int = 64) -> Tensor:
    """Interleaved pages of 528-byte rows, or of 288-byte entries."""
    if row_bytes == 528:
        codes = normal(pages, page_size, 1, 512).to(torch.float8_e4m3fn).view(torch.uint8)
        scales = torch.randint(126, 128, (pages, page_size, 1, 16), dtype=torch.uint8)
    else:
        codes = torch.randint(256, (pages, page_size, 1, 256), dtype=torch.uint8)
        scales = torch.randint(0x20, 0x30, (pages, page_size, 1, 32), dtype=torch.uint8)
    return torch.cat([codes, scales], -1)


def v41_rows(pool: Tensor, slots: Tensor) -> Tensor:
    """The rows of such a pool in these slots, as bf16 `[count, 1, 512]`."""
    stored = pool.flatten(0, 1)[slots]
    if stored.shape[-1] == 528:
        codes, scales = stored[..., :512].view(torch.float8_e4m3fn).float(), (stored[..., 512:].float() - 127).exp2()
    else:
        magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], device=pool.device)
        halves = torch.stack([stored[..., :256] & 15, stored[..., :256] >> 4], -1).flatten(-2)
        codes = torch.cat([magnitudes, -magnitudes])[halves.long()]
        scales = stored[..., 256:].view(torch.float8_e4m3fn).float()
    return (codes * scales.repeat_interleave(512 // scales.shape[-1], -1)).bfloat16()


def v32_pool(rows: Tensor, any_scales: bool) -> Tensor:
    """Rows of 576 channels in 656 bytes. A scale brings its group's largest to 448, or is the next power of two."""
    groups = rows[..., :512].float().unflatten(-1, (4, 128))
    scales = groups.abs().amax(-1) / 448
    scales = scales if any_scales else scales.log2().ceil().exp2()
    parts = (groups / scales[..., None]).flatten(-2).to(torch.float8_e4m3fn), scales, rows[..., 512:].contiguous()
    return torch.cat([part.view(torch.uint8) for part in parts], -1).view(torch.float8_e4m3fn)


def v32_rows(stored: Tensor) -> Tensor:
    """The values of such rows, in f32."""
    codes, scales, rope = (part.contiguous() for part in stored.split([512, 16, 128], -1))
    scaled = codes.float() * scales.view(torch.float32).repeat_interleave(128, -1)
    return torch.cat([scaled, rope.view(torch.bfloat16).float()], -1)
