"""The inference functions of FlashAttention-2.

Dropout is refused. Results are always deterministic.
"""

from torch import Tensor

from ._conventions import their_lse
from ._flash import attend, keywords, ragged, unit_stride, unpacked
from ._kvcache import Cache, NewTokens, Rotary, append_and_attend

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Tensor | tuple[Tensor, Tensor, None]:
    """Dense attention. `return_attn_probs` gives `(out, lse, None)`, with `lse` as `[batch, heads, tokens]`."""
    options = keywords(q, softmax_scale, causal, window_size, softcap, dropout_p=dropout_p, alibi_slopes=alibi_slopes)
    out, lse = attend(q, k, v, options, return_attn_probs)
    return out if lse is None else (out, their_lse(lse), None)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor, None]:
    """Ragged queries over ragged keys, or over pages of any size with `block_table`. `lse` is `[heads, total]`."""
    options = keywords(q, softmax_scale, causal, window_size, softcap, dropout_p=dropout_p, alibi_slopes=alibi_slopes)
    options |= ragged(cu_seqlens_q, int(max_seqlen_q), cu_seqlens_k if block_table is None else None, int(max_seqlen_k))
    if block_table is not None:
        pages = -(-int(max_seqlen_k) // k.shape[1])
        options |= {"page_table": unit_stride(block_table[:, :pages]), "kv_lens": cu_seqlens_k.diff()}
    out, lse = attend(q, k, v, options, return_attn_probs, is_cache=block_table is not None)
    return out if lse is None else (out, their_lse(lse), None)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Tensor | tuple[Tensor, Tensor, None]:
    """`flash_attn_func` of `qkv` `[batch, tokens, 3, heads, dim]`."""
    q, k, v = unpacked("qkv", qkv)
    return flash_attn_func(
        q, k, v, dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic,
        return_attn_probs,
    )  # fmt: skip


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Tensor | tuple[Tensor, Tensor, None]:
    """`flash_attn_func` with `kv` `[batch, tokens, 2, kv_heads, dim]`."""
    k, v = unpacked("kv", kv)
    return flash_attn_func(
        q, k, v, dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic,
        return_attn_probs,
    )  # fmt: skip


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Tensor | tuple[Tensor, Tensor, None]:
    """`flash_attn_varlen_func` of `qkv` `[total, 3, heads, dim]`."""
    q, k, v = unpacked("qkv", qkv)
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen,
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs,
    )  # fmt: skip


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Tensor | tuple[Tensor, Tensor, None]:
    """`flash_attn_varlen_func` with `kv` `[total, 2, kv_heads, dim]`."""
    k, v = unpacked("kv", kv)
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k,
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs,
    )  # fmt: skip


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Appends `k` and `v`, if given, to the cache at `cache_seqlens`, and attends to all that it then holds.

    A `cache_seqlens` that is a number must leave room for them. A tensor of lengths is not read on the host: tokens
    that do not fit are dropped, and a sequence ends with its last page.

    Rotary embedding puts new key `i` at `cache_seqlens + i`. So it does query `i` under `causal` or a window, and
    otherwise puts every query at `cache_seqlens`.
    """
    options = keywords(q, softmax_scale, causal, window_size, softcap, alibi_slopes=alibi_slopes, num_splits=num_splits)
    if cache_batch_idx is not None and block_table is not None:
        raise ValueError("cache_batch_idx and block_table exclude each other")
    cache = Cache(k_cache, v_cache, cache_seqlens, cache_batch_idx, cache_leftpad, block_table)
    rotary = Rotary(rotary_cos, rotary_sin, rotary_interleaved)
    out, lse = append_and_attend(q, cache, NewTokens(k, v), rotary, options, return_softmax_lse)
    return out if lse is None else (out, their_lse(lse))
