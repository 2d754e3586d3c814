"""The inference functions of FlashAttention-3's `flash_attn_interface`, each of which also takes `out`.

A descale counts only if its tensor is FP8, as with them. fmha decides how to pack heads and schedules at each call, so
`pack_gqa` and `scheduler_metadata` change nothing. Results are always deterministic, and `lse` is minus infinity for a
row that sees no key.
"""

import math

import torch
from torch import Tensor

from .._operation import refuse_gradients
from ._flash import attend, keywords, no_metadata, ragged, unpacked
from ._kvcache import Cache, NewTokens, Rotary, append_and_attend
from ._sequences import checked

__all__ = [
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "get_scheduler_metadata",
]


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
    out: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Dense attention. `qv` adds its products with V to the scores. `lse` is `[batch, heads, tokens]`."""
    options = keywords(
        q, softmax_scale, causal, window_size, softcap,
        attention_chunk=attention_chunk, num_splits=num_splits, sm_margin=sm_margin,
    )  # fmt: skip
    out, lse = attend(q, k, v, options, return_attn_probs, qv=qv, descales=(q_descale, k_descale, v_descale), out=out)
    return out if lse is None else (out, lse)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
    out: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """`qkv` is `[batch, tokens, 3, heads, dim]`, or `[batch, tokens, num_heads_q + 2 * kv_heads, dim]`."""
    if qkv.dim() != 4:
        q, k, v = unpacked("qkv", qkv)
    elif num_heads_q is None or not 0 < num_heads_q < qkv.shape[2] or (qkv.shape[2] - num_heads_q) % 2:
        raise ValueError(f"`num_heads_q` must leave K and V equal parts of {qkv.shape[2]} heads, and is {num_heads_q}")
    else:
        q, (k, v) = qkv[:, :, :num_heads_q], qkv[:, :, num_heads_q:].chunk(2, 2)
    return flash_attn_func(
        q, k, v, softmax_scale, causal, None, q_descale, k_descale, v_descale, window_size, attention_chunk, softcap,
        sm_margin=sm_margin, return_attn_probs=return_attn_probs, out=out,
    )  # fmt: skip


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int | None,
    max_seqlen_k: int | None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
    out: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Ragged attention, in which a side with no `cu_seqlens` is dense. `lse` is `[heads, total]` for a ragged `q`.

    Only each sequence's first `seqused_q` queries and `seqused_k` keys take part. The other queries' rows are 0.
    """
    options = keywords(
        q, softmax_scale, causal, window_size, softcap,
        attention_chunk=attention_chunk, num_splits=num_splits, sm_margin=sm_margin,
    )  # fmt: skip
    out, lse = attend(
        q, k, v, options | ragged(cu_seqlens_q, max_seqlen_q, cu_seqlens_k, max_seqlen_k), return_attn_probs,
        qv=qv, descales=(q_descale, k_descale, v_descale), seqused_q=seqused_q, seqused_k=seqused_k, out=out,
    )  # fmt: skip
    return out if lse is None else (out, lse)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
    out: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor, Tensor, Tensor]:
    """As version 2's, with ragged queries and new tokens, and with `rotary_seqlens` for the first new positions.

    `return_softmax_lse` gives `(out, lse)`, and then two empty tensors where they have the results of the splits.
    """
    options = keywords(
        q, softmax_scale, causal, window_size, softcap,
        attention_chunk=attention_chunk, num_splits=num_splits, sm_margin=sm_margin,
    )  # fmt: skip
    out, lse = append_and_attend(
        q, Cache(k_cache, v_cache, cache_seqlens, cache_batch_idx, cache_leftpad, page_table),
        NewTokens(k, v, cu_seqlens_k_new), Rotary(rotary_cos, rotary_sin, rotary_interleaved, rotary_seqlens),
        options | ragged(cu_seqlens_q, max_seqlen_q), return_softmax_lse,
        qv=qv, descales=(q_descale, k_descale, v_descale), out=out,
    )  # fmt: skip
    return out if lse is None else (out, lse, lse.new_empty([0]), lse.new_empty([0]))


def flash_attn_combine(
    out_partial: Tensor, lse_partial: Tensor, out: Tensor | None = None, out_dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    """Merges `[splits, batch, tokens, heads, dim]` by its `lse`, in torch's operations: `fmha.merge` takes no f32."""
    checked("lse_partial", lse_partial, list(out_partial.shape[:-1]), out_partial, torch.float32)
    refuse_gradients("out_partial", out_partial)
    lse = lse_partial.logsumexp(0)
    # The rows of a split that saw no key may hold anything.
    terms = ((lse_partial - lse).exp()[..., None] * out_partial).where(lse_partial[..., None] != -math.inf, 0)
    result = terms.sum(0).to(out_dtype or out_partial.dtype)
    return result if out is None else checked("out", out, list(result.shape), result, result.dtype).copy_(result), lse


def get_scheduler_metadata(
    batch_size: int,
    max_seqlen_q: int,
    max_seqlen_k: int,
    num_heads_q: int,
    num_heads_kv: int,
    headdim: int,
    cache_seqlens: Tensor,
    qkv_dtype: torch.dtype = torch.bfloat16,
    headdim_v: int | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_size: int | None = None,
    max_seqlen_k_new: int = 0,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    has_softcap: bool = False,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
) -> Tensor:
    """An empty tensor: fmha schedules on the device at each call, so it serves any shapes and lengths."""
    return no_metadata(cache_seqlens)
