"""DeepSeek's indexer."""

import torch
from torch import Tensor

from ._autocast import autocast_among
from ._operation import Operation, Tensors

INDEX_TOPK = Operation(
    "index_topk",
    "q k weights kv_lens page_table q_scale cu_seqlens_q out topk compress_ratio max_seqlen_q splits arch",
    "out",
    {**dict.fromkeys(("topk", "compress_ratio", "max_seqlen_q", "splits"), int | None), "arch": str | None},
)


def index_topk(
    q: Tensor,
    k: Tensor,
    weights: Tensor,
    topk: int,
    *,
    kv_lens: Tensor,
    page_table: Tensor | None = None,
    compress_ratio: int = 4,
    q_scale: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    max_seqlen_q: int | None = None,
    splits: int | None = None,
    out: Tensor | None = None,
    arch: str | None = None,
) -> Tensor:
    """Chooses for each query the `topk` keys with the highest `sum_h weights[h] * q_scale[h] * relu(<q_h, k_j>)`.

    It makes no matrix of scores. Ties go to the lower `j`. A NaN score counts as minus infinity, as does a key on a
    page outside the pool. Below, `[tokens]` is `[batch, len]`, or `[total]` with `cu_seqlens_q`.

    Args:
        q: `[tokens, heads, 128]`, with up to 64 heads: bf16 over bf16 keys, and else `float8_e4m3fn`.
        k: `[pages, page_size, 1, row]`: 128 bf16 channels, or records of 132 or 68 bytes.
        weights: f32 or bf16 `[tokens, heads]`.
        topk: From 1 to 2,048.
        kv_lens: i32 `[batch]`: the tokens of each sequence so far, its queries included.
        page_table: i32 `[batch, max_pages]`. Without it, page `b` holds the keys of sequence `b`.
        compress_ratio: Tokens for each key. The query at position `p` sees the keys `j < (p + 1) // compress_ratio`.
        q_scale: f32 `[tokens, heads]`.
        cu_seqlens_q, max_seqlen_q, arch: As for `attention`.
        splits: The CTAs for each tile of queries, if the lengths are not to decide. It does not change the result.
        out: Where the result goes.

    Returns:
        i32 `[tokens, topk]`: the chosen keys' numbers in their sequence, ascending, and then -1. Rows of no sequence
        are all -1.
    """
    [q] = autocast_among([q], [torch.bfloat16])
    [weights] = autocast_among([weights], [torch.float32, torch.bfloat16])
    tensors: Tensors = {
        "q": q, "k": k, "weights": weights, "kv_lens": kv_lens, "page_table": page_table, "q_scale": q_scale,
        "cu_seqlens_q": cu_seqlens_q, "out": out,
    }  # fmt: skip
    options = {"topk": topk, "compress_ratio": compress_ratio, "max_seqlen_q": max_seqlen_q, "splits": splits}
    launch = INDEX_TOPK.prepare(tensors, options | {"arch": arch})
    if out is None:
        out = q.new_empty((*q.shape[:-2], topk), dtype=torch.int32)
    launch(tensors | {"out": out})
    return out
