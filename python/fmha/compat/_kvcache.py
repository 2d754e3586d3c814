"""`flash_attn_with_kvcache`, of which version 2's is a part of version 3's: rotate, append, attend."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._cache import append
from .._operation import require_tensor
from .._types import AttentionKeywords
from ._conventions import number, refuse
from ._flash import MLA_WIDTHS, NO_DESCALES, Descales, attend, padded, unit_stride, width
from ._sequences import batch_of, checked, in_a_sequence, own_pages, places, slots


class Cache(NamedTuple):
    k: Tensor
    v: Tensor
    seqlens: int | Tensor | None
    """They count the left padding, and not the new tokens."""
    batch_idx: Tensor | None
    leftpad: Tensor | None
    table: Tensor | None


class NewTokens(NamedTuple):
    k: Tensor | None
    v: Tensor | None
    cu_seqlens: Tensor | None = None


class Rotary(NamedTuple):
    cos: Tensor | None
    sin: Tensor | None
    interleaved: bool
    seqlens: Tensor | None = None
    """The position of each sequence's first new token, if that is not its length."""


def append_and_attend(
    q: Tensor,
    cache: Cache,
    new: NewTokens,
    rotary: Rotary,
    options: AttentionKeywords,
    with_lse: bool,
    *,
    qv: Tensor | None = None,
    descales: Descales = NO_DESCALES,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """As `attend`, after the new tokens have joined the cache."""
    k, v, cu_seqlens_q = cache.k, cache.v, options.get("cu_seqlens_q")
    for name, tensor, offsets in (("q", q, cu_seqlens_q), ("k_cache", k, None), ("v_cache", v, None)):
        _check_rank(name, tensor, offsets)
    refuse(qv=qv is not None and k.dtype == torch.float8_e4m3fn)
    batch = batch_of(q, cu_seqlens_q)
    table = _table(cache, batch)
    capacity = k.shape[1] * (1 if table is None else table.shape[1])
    count = _count(new, batch, q)
    lens = _lengths(cache.seqlens, batch, 0 if isinstance(count, Tensor) else count, capacity, q)
    leftpad = None if cache.leftpad is None else checked("cache_leftpad", cache.leftpad, [batch], q)
    if (slopes := options["alibi_slopes"]) is not None:
        require_tensor("alibi_slopes", slopes)
        checked("alibi_slopes", slopes, [batch, q.shape[-2]][-min(slopes.dim(), 2) :], q, torch.float32)
    is_rotated = rotary.cos is not None or rotary.sin is not None

    if new.k is not None or new.v is not None or is_rotated:
        if new.k is None or new.v is None or lens is None:
            raise ValueError("to append, or to apply rotary embedding, give k, v and cache_seqlens")
        new_k, (sequences, offsets) = new.k, places(new.k, new.cu_seqlens)
        if is_rotated:
            starts = lens if rotary.seqlens is None else checked("rotary_seqlens", rotary.seqlens, [batch], q)
            new_k = _rotated(new_k, rotary, starts[sequences] + offsets)
            # With no mask, all of a sequence's queries take the position of its first new token.
            has_mask = options["causal"] or options["band"] is not None
            q_sequences, q_offsets = places(q, cu_seqlens_q)
            q = _rotated(q, rotary, starts[q_sequences] + q_offsets if has_mask else starts[q_sequences])
        pages = own_pages(batch, q) if table is None else table
        targets = slots(k, pages, sequences, lens[sequences] + offsets)
        if new.cu_seqlens is not None:
            targets = targets.where(in_a_sequence(new_k, new.cu_seqlens), -1)
        _append(k, v, new_k.flatten(0, -3), new.v.flatten(0, -3), targets.flatten())
        lens = lens + count

    if table is None:
        k, v = k[:batch], v[:batch]
    if lens is None and (table is not None or leftpad is not None):
        lens = q.new_full([batch], capacity, dtype=torch.int32)
    options = options | {"kv_lens": lens, "page_table": table}
    if leftpad is not None and lens is not None:
        ranges = _after_padding(q, cu_seqlens_q, lens.clamp(0, capacity), leftpad.clamp(0, capacity), options["chunk"])
        options |= {"key_ranges": ranges, "chunk": None}
    return attend(q, k, v, options, with_lse, is_cache=True, qv=qv, descales=descales, out=out)


def _after_padding(q: Tensor, cu_seqlens: Tensor | None, lens: Tensor, leftpad: Tensor, chunk: int | None) -> Tensor:
    """Each query's range of keys. Their chunks start where the padding ends, and the library's at key 0."""
    sequences, offsets = places(q, cu_seqlens)
    first, end = leftpad[sequences], lens[sequences]
    if chunk is not None:
        count = q.shape[1] if cu_seqlens is None else cu_seqlens.diff()[sequences]
        position = end.long() - count + offsets
        start = position - (position - first) % chunk
        first, end = start.maximum(first).int(), (start + chunk).minimum(end).int()
    return torch.stack([first, end], -1).expand(*q.shape[:-2], 2).contiguous()


def _check_rank(name: str, tensor: Tensor, cu_seqlens: Tensor | None) -> None:
    require_tensor(name, tensor)
    if tensor.dim() != (rank := 4 if cu_seqlens is None else 3):
        raise ValueError(f"`{name}` must have {rank} dimensions, not {tensor.dim()}")


def _table(cache: Cache, batch: int) -> Tensor | None:
    """The pages of each sequence of the call, unless sequence `b` is simply row `b` of a dense cache."""
    table = cache.table
    if table is None and cache.batch_idx is None:
        if cache.k.shape[0] < batch:
            raise ValueError(f"`k_cache` has {cache.k.shape[0]} sequences, and `q` has {batch}")
        return None
    if table is not None:
        require_tensor("page_table", table)
        rows = batch if cache.batch_idx is None else table.shape[0]
        table = unit_stride(checked("page_table", table, [rows, table.shape[-1]], cache.k))
    if cache.batch_idx is None:
        return table
    index = checked("cache_batch_idx", cache.batch_idx, [batch], cache.k)
    if table is None:
        return index[:, None]
    held = index.clamp(0, table.shape[0] - 1)
    return table[held].where((index == held)[:, None], -1)


def _count(new: NewTokens, batch: int, like: Tensor) -> int | Tensor:
    """The new tokens of each sequence."""
    if new.k is None or new.v is None:
        return 0
    _check_rank("k", new.k, new.cu_seqlens)
    _check_rank("v", new.v, new.cu_seqlens)
    if new.k.shape[:-1] != new.v.shape[:-1] or (new.cu_seqlens is None and new.k.shape[0] != batch):
        raise ValueError(f"`k` is {list(new.k.shape)} and `v` is {list(new.v.shape)}, for {batch} sequences")
    if new.cu_seqlens is None:
        return new.k.shape[1]
    return checked("cu_seqlens_k_new", new.cu_seqlens, [batch + 1], like).diff()


def _lengths(given: int | Tensor | None, batch: int, new: int, capacity: int, like: Tensor) -> Tensor | None:
    """One for each sequence."""
    if given is None:
        return None
    if isinstance(given, Tensor) and given.dim() > 0:
        return checked("cache_seqlens", given, [batch], like).contiguous()
    length = number(given)
    if isinstance(length, float):
        raise TypeError(f"cache_seqlens must be an integer or a tensor of them, not {length}")
    if not 0 <= length <= capacity - new:
        raise ValueError(f"cache_seqlens is {length}, with {new} new tokens, but a sequence holds 0 to {capacity}")
    return like.new_full([batch], length, dtype=torch.int32)


def _rotated(x: Tensor, rotary: Rotary, positions: Tensor) -> Tensor:
    """Rotates the leading channels in f32, with one rounding. Positions are clamped to the tables."""
    cos, sin = rotary.cos, rotary.sin
    if cos is None or sin is None or cos.dim() != 2 or cos.shape[0] == 0 or 2 * cos.shape[1] > x.shape[-1]:
        raise ValueError(f"`rotary_cos` and `rotary_sin` must both be [positions, at most {x.shape[-1] // 2}]")
    rows, half = positions.clamp(0, cos.shape[0] - 1), cos.shape[1]
    tables = (("rotary_cos", cos), ("rotary_sin", sin))
    cos, sin = (checked(name, it, list(cos.shape), x, it.dtype)[rows][..., None, :].float() for name, it in tables)
    pairs, axis = ((half, 2), -1) if rotary.interleaved else ((2, half), -2)
    real, imaginary = x[..., : 2 * half].float().unflatten(-1, pairs).unbind(axis)
    turned = torch.stack([real * cos - imaginary * sin, real * sin + imaginary * cos], axis)
    if x.dtype == torch.float8_e4m3fn:
        # torch's conversion does not saturate.
        turned = turned.clamp(torch.finfo(x.dtype).min, torch.finfo(x.dtype).max)
    return torch.cat([turned.flatten(-2).to(x.dtype), x[..., 2 * half :]], -1)


def _append(k: Tensor, v: Tensor, new_k: Tensor, new_v: Tensor, targets: Tensor) -> None:
    ones = None
    if k.dtype == torch.float8_e4m3fn:
        if not new_k.dtype == new_v.dtype == k.dtype:
            raise TypeError("new `k` and `v` must be FP8, as the cache is; `fmha.append` quantises 16-bit ones")
        # The library appends 16-bit rows, and these come back to their own bits.
        new_k, new_v, ones = new_k.bfloat16(), new_v.bfloat16(), k.new_ones([k.shape[2]], dtype=torch.float32)
    if (new_k.shape[1:], new_v.shape[1:], k.shape[:2]) != (k.shape[2:], v.shape[2:], v.shape[:2]):
        shapes = [list(x.shape) for x in (new_k, new_v, k, v)]
        raise ValueError(f"the rows of `k` and `v` do not fit `k_cache` and `v_cache`: they are {shapes}")
    if k.shape[-1] == v.shape[-1] == width(k.shape[-1]):
        append(k, unit_stride(new_k), targets, v=v, new_v=unit_stride(new_v), k_scale=ones, v_scale=ones)
        return
    if (k.shape[-1], v.shape[-1]) == MLA_WIDTHS:
        append(v, unit_stride(new_v), targets, k_rope=k, new_k_rope=unit_stride(new_k), k_scale=ones)
        return
    for cache, rows in ((k, new_k), (v, new_v)):
        wide = padded(cache, width(cache.shape[-1]))
        append(wide, unit_stride(padded(rows, wide.shape[-1])), targets, k_scale=ones)
        if wide is not cache:
            cache.copy_(wide[..., : cache.shape[-1]])
