"""The results of attention, and the one list of its keyword arguments.

Signatures, custom ops and the keys of cached plans all follow from that list. A flag is False unless it is given, and
any other keyword None. The extension reads each but `schedule` by its name, in `src/describe.rs`.
"""

from typing import NamedTuple, TypedDict

from torch import Tensor

from ._schedule import Schedule


class Unnormalised(NamedTuple):
    """Attention before its division. All four are f32."""

    out: Tensor
    """`sum_j exp(z_j - row_max) v_j`."""
    lse: Tensor
    row_max: Tensor
    """Each row's largest score."""
    row_sum: Tensor
    """`sum_j exp(z_j - row_max)`."""


Result = Tensor | tuple[Tensor, Tensor] | Unnormalised


class SharedKeywords(TypedDict, total=False):
    window: int | None
    scale: float | None
    softcap: float | None
    sink: Tensor | None
    kv_lens: Tensor | None
    page_table: Tensor | None
    cu_seqlens_q: Tensor | None
    max_seqlen_q: int | None
    out: Tensor | None
    row_max: Tensor | None
    splits: int | None
    batch_invariant: bool
    max_sms: int | None
    clear_padding: bool
    schedule: Schedule | None
    arch: str | None


class AttentionKeywords(SharedKeywords, total=False):
    causal: bool
    band: tuple[int, int] | None
    n_comp: int | None
    swa_len: int | None
    sink_bias: Tensor | None
    chunk: int | None
    key_ranges: Tensor | None
    bias: Tensor | None
    alibi_slopes: Tensor | None
    cu_seqlens_k: Tensor | None
    max_seqlen_k: int | None
    q_scale: Tensor | None
    k_scale: Tensor | None
    v_scale: Tensor | None
    q_rope: Tensor | None
    k_rope: Tensor | None
    page_offsets: Tensor | None
    page_indices: Tensor | None
    last_page_lens: Tensor | None


class SparseKeywords(SharedKeywords, total=False):
    topk_lens: Tensor | None
    extra_k: Tensor | None
    extra_indices: Tensor | None
    extra_topk_lens: Tensor | None
    extra_page_table: Tensor | None
    compress_ratio: int | None
    interleaved: bool
    positions: Tensor | None
    rope_table: Tensor | None
