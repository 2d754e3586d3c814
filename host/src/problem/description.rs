//! The shapes and options of one attention call.

use super::format::Format;
use super::parts::{AlibiSlopes, Bias, Keys, Mask, Queries, SinkBias};
use crate::setters::setters;
use crate::{Arch, DType};

/// The shapes and options of an attention call. Addresses, strides and lengths come later, with each run.
///
/// For each query row and head `h`, over the visible keys `j` of KV head `h / (heads / kv_heads)`:
///
/// ```text
/// z_j = scale * <q, k_j>
/// z_j = softcap * tanh(z_j / softcap)     only with a softcap
/// z_j = z_j - slope * |p - j| + bias_j    only with those; p is the query's position
/// lse = ln sum_j exp(z_j)
/// out = sum_j exp(z_j) v_j / (exp(sink_h) + sum_j exp(z_j))
/// ```
///
/// `out` has the shape of `q` with `v_dim` last. `lse` is optional, f32, and has the shape of `q` without its last
/// dimension. A row that sees no key gives `out = 0` and `lse = -inf`.
///
/// Each field has a builder method of the same name, which explains it.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
#[doc(alias("attention", "FlashAttention", "SDPA"))]
pub struct Problem {
    /// The type of `q` and `out`: bf16 or f16. With FP8 queries it is that of `out`.
    pub dtype: DType,
    /// Query heads.
    pub heads: usize,
    /// Channels of `q` and `k`: a multiple of 8 up to 512, or 576.
    pub head_dim: usize,
    /// The layout of the queries.
    pub queries: Queries,
    /// The source of keys and values.
    pub keys: Keys,
    /// Heads of `k` and `v`.
    pub kv_heads: usize,
    /// Channels of `v` and `out`.
    pub v_dim: usize,
    /// Whether dense keys, or page lists, come with `kv_lens`.
    pub kv_lens: bool,
    /// The entries of `page_indices`, if paged keys come with lists and no table.
    pub page_indices: Option<usize>,
    /// Whether K serves as V.
    pub k_as_v: bool,
    /// Whether the queries' rotary channels lie in `q_rope`.
    pub q_rope: bool,
    /// Whether the keys' rotary channels lie in `k_rope`.
    pub k_rope: bool,
    /// Whether `v` is stored transposed.
    pub transposed_v: bool,
    /// The format of dense, ragged or paged keys and values.
    pub format: Format,
    /// Whether `q` is e4m3, which asks for FP8 products.
    pub fp8_queries: bool,
    /// Which keys are visible.
    pub mask: Mask,
    /// The keys in a chunk, if a query sees only its own.
    pub chunk: Option<usize>,
    /// Whether there are `key_ranges`.
    pub key_ranges: bool,
    /// The type and shape of `bias`, if there is one.
    pub bias: Option<Bias>,
    /// The shape of `alibi_slopes`, if there are any.
    pub alibi_slopes: Option<AlibiSlopes>,
    /// The factor of the scores.
    pub scale: f32,
    /// The bound of the scores.
    pub softcap: Option<f32>,
    /// Whether there is a `sink`.
    pub sink: bool,
    /// The shape of `sink_bias`, if there is one.
    pub sink_bias: Option<SinkBias>,
    /// Whether `out` is left unnormalised.
    pub unnormalised: bool,
    /// Whether `row_max` is written beside a normalised `out`.
    pub row_max: bool,
    /// The rows of `rope_table`, if the output is rotated back.
    pub inverse_rope: Option<usize>,
    /// The number of parts that the keys are split into, if it is fixed.
    pub splits: Option<usize>,
    /// Whether a row's bits are independent of the rest of the batch.
    pub batch_invariant: bool,
    /// The most SMs that the call may occupy.
    pub max_sms: Option<usize>,
    /// Whether ragged rows that lie in no sequence are written too.
    pub clear_padding: bool,
    /// Whether the workspace already holds the schedule for these lengths.
    pub reuse_schedule: bool,
    /// The architecture whose kernels run, if not the device's own.
    pub arch: Option<Arch>,
}

impl Problem {
    /// Unmasked attention with a scale of `1 / sqrt(head_dim)`.
    ///
    /// There are as many KV heads as query heads, and V is as wide as K, with two exceptions: sparse keys have one
    /// head and serve as V, and a `head_dim` of 576 has a V of 512.
    pub fn new(dtype: DType, heads: usize, head_dim: usize, queries: Queries, keys: Keys) -> Self {
        let sparse = matches!(keys, Keys::Gathered { .. });
        Self {
            dtype,
            heads,
            head_dim,
            queries,
            keys,
            kv_heads: if sparse { 1 } else { heads },
            v_dim: if head_dim == 576 { 512 } else { head_dim },
            kv_lens: false,
            page_indices: None,
            k_as_v: sparse,
            q_rope: false,
            k_rope: false,
            transposed_v: false,
            format: Format::Plain,
            fp8_queries: false,
            mask: Mask::None,
            chunk: None,
            key_ranges: false,
            bias: None,
            alibi_slopes: None,
            scale: (head_dim as f64).sqrt().recip() as f32,
            softcap: None,
            sink: false,
            sink_bias: None,
            unnormalised: false,
            row_max: false,
            inverse_rope: None,
            splits: None,
            batch_invariant: false,
            max_sms: None,
            clear_padding: false,
            reuse_schedule: false,
            arch: None,
        }
    }

    setters! {
        /// The heads of `k` and `v`, which must divide the query heads: fewer give GQA, and one MQA.
        #[doc(alias("GQA", "MQA", "pack_gqa", "num_kv_heads"))]
        kv_heads: usize,
        /// The channels of `v` and `out`. They may differ from `head_dim` for 192 with 128, and 576 with 512.
        v_dim: usize,
        /// Takes the length of each dense sequence from `kv_lens` (`[batch]`). Keys with a page table always do.
        #[doc(alias("cache_seqlens", "seqused_k"))]
        kv_lens: bool,
        /// Takes the pages of [`Keys::Paged`] as lists in CSR form, and no `page_table`. `page_indices` has this many
        /// entries, of which sequence `b` has those from `page_offsets[b]` up to `page_offsets[b + 1]`: at most
        /// `max_pages`. `last_page_lens` (`[batch]`) counts the keys in the last of them. With
        /// [`kv_lens`](Self::kv_lens()), that tensor counts all of a sequence's keys instead.
        #[doc(alias("CSR", "kv_indptr", "kv_indices"))]
        page_indices: Option<usize>,
        /// Takes no `v`: the first `v_dim` channels of `k` serve, and are loaded once.
        #[doc(alias("MLA"))]
        k_as_v: bool,
        /// Takes queries of 576 channels as two tensors: the 512 latent ones in `q`, and the 64 rotary ones in `q_rope`.
        /// It is not for sparse keys.
        #[doc(alias("MLA", "q_pe", "q_nope", "qv"))]
        q_rope: bool,
        /// Takes the keys likewise, as `k` and `k_rope`, which share a format and `k_scale`. It needs `k_as_v`.
        #[doc(alias("MLA", "k_pe", "ckv"))]
        k_rope: bool,
        /// Takes a dense `v` as `[batch, kv_heads, v_dim, len]`.
        transposed_v: bool,
        /// The format of dense, ragged or paged `k` and `v`: [`Format::Plain`] or [`Format::Fp8`].
        format: Format,
        /// Asks for FP8 products. `q` is then one e4m3 byte a channel, to be multiplied by `q_scale` (f32, `[kv_heads]`).
        /// It needs [`Format::Fp8`] and bf16. The weights may be rounded to e4m3 too, so the tolerance is 6e-2.
        #[doc(alias("q_descale", "e4m3"))]
        fp8_queries: bool,
        /// Which keys are visible. Sparse keys take no mask.
        mask: Mask,
        /// Narrows the mask to the query's own chunk of this many keys: `j / chunk == p / chunk`, rounding down.
        ///
        /// Like the next three options, it goes with neither sparse keys nor [`Mask::Segmented`].
        #[doc(alias("attention_chunk", "chunked_attention"))]
        chunk: Option<usize>,
        /// Narrows the mask to each query's own keys `start <= j < stop`, from `key_ranges`: i32, with the shape of `q`
        /// less its heads and channels, and then 2. Any values are safe.
        #[doc(alias("document_mask", "packing", "leftpad_k", "prefix_lm"))]
        key_ranges: bool,
        /// Adds `bias` to the scores, after any softcap.
        #[doc(alias("attn_mask", "attn_bias", "score_mod"))]
        bias: Option<Bias>,
        /// ALiBi: adds `-slope * |p - j|` to the scores, after any softcap, from `alibi_slopes` (f32).
        #[doc(alias("ALiBi", "score_mod"))]
        alibi_slopes: Option<AlibiSlopes>,
        /// The factor of the scores.
        #[doc(alias("softmax_scale", "sm_scale"))]
        scale: f32,
        /// Bounds the scores smoothly to plus or minus this.
        #[doc(alias("score_mod", "logits_soft_cap"))]
        softcap: Option<f32>,
        /// Adds `exp(sink)` (f32, `[heads]`) to the denominator. It is not scaled, and not part of `lse`.
        #[doc(alias("attention_sink", "attn_sink"))]
        sink: bool,
        /// Adds `sink_bias` (f32) to the scores of the window segment. This is not the sink.
        #[doc(alias("score_mod"))]
        sink_bias: Option<SinkBias>,
        /// Writes `sum_j exp(z_j - row_max) v_j` to an f32 `out`, with `row_max`, the row's true maximum, and
        /// `row_sum = sum_j exp(z_j - row_max)`, both shaped like `lse`. There can be no sink.
        #[doc(alias("partials", "unnormalized"))]
        unnormalised: bool,
        /// Writes each row's largest score to `row_max`, shaped like `lse`, beside a normalised `out`.
        row_max: bool,
        /// Rotates the last 64 channels of a sparse `out` back, in adjacent pairs, by each query's entry of
        /// `positions` (`[tokens]`). `rope_table` is f32, with this many rows of 32 cosines and then 32 sines.
        /// A position outside the table is clamped to it.
        inverse_rope: Option<usize>,
        /// Split-KV: splits each sequence's keys into this many parts, instead of as many as fill the GPU.
        #[doc(alias("split-KV", "split_kv", "num_splits", "flash-decoding", "stream-K"))]
        splits: Option<usize>,
        /// Makes a row's bits independent of its place in the batch and of the other sequences.
        batch_invariant: bool,
        /// Keeps the call to this many SMs, and so leaves the others to work on other streams, such as communication.
        #[doc(alias("sm_margin"))]
        max_sms: Option<usize>,
        /// Gives the ragged rows that lie in no sequence the results of a row that sees no key. Otherwise they keep
        /// what they held.
        clear_padding: bool,
        /// Skips the plan kernel, if the call has one, and follows the schedule that an earlier run left in the
        /// workspace. It is for a model's layers after the first, and changes no result and no size.
        ///
        /// The workspace's last run must have been of this problem, with or without this option, on this device and with
        /// the same lengths. If not, the results are wrong or unwritten, but no kernel leaves its tensors.
        #[doc(alias("scheduler_metadata", "tile_scheduler_metadata"))]
        reuse_schedule: bool,
        /// Runs this architecture's kernels. [`Arch::Sm80`] runs on every supported GPU.
        arch: Option<Arch>,
    }
}
