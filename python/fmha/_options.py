"""What each operation takes beside tensors. The extension reads these fields by name."""

from typing import NamedTuple


class AttentionOptions(NamedTuple):
    causal: bool
    window: int | None
    band_left: int | None
    band_right: int | None
    n_comp: int | None
    swa_len: int | None
    max_seqlen_k: int | None
    transposed_v: bool
    scale: float | None
    softcap: float | None
    max_seqlen_q: int | None
    unnormalised: bool
    splits: int | None
    batch_invariant: bool
    arch: str | None


class SparseOptions(NamedTuple):
    window: int | None
    compress_ratio: int | None
    scale: float | None
    softcap: float | None
    max_seqlen_q: int | None
    unnormalised: bool
    splits: int | None
    batch_invariant: bool
    arch: str | None


class ArchOption(NamedTuple):
    arch: str | None


Options = AttentionOptions | SparseOptions | ArchOption
