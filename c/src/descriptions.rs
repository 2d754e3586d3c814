//! The descriptions of the operations. Choices are integers, so that a wrong one is an error and not undefined.
//!
//! To add a field, append it to a description, and let 0 mean what its absence meant. It must start at or after the
//! struct's released size, since old programs leave anything in their padding; the guard of the releases checks that.
#![allow(missing_docs, reason = "a field with no comment is that of the Rust operation")]

/// The type of queries and outputs.
pub const FMHA_DTYPE_BF16: u32 = 0;
pub const FMHA_DTYPE_F16: u32 = 1;
/// Only for the inputs of `FmhaCompress`.
pub const FMHA_DTYPE_F32: u32 = 2;
/// Only for `FmhaAttention` over an FP8 cache: an e4m3 `q` with `q_scale`, FP8 products, and a bf16 `out`.
pub const FMHA_DTYPE_E4M3: u32 = 3;

/// `k` and `v` are [batch, k_len, kv_heads, dim].
pub const FMHA_KEYS_DENSE: u32 = 0;
/// They are [k_total, kv_heads, dim], with `cu_seqlens_k`.
pub const FMHA_KEYS_RAGGED: u32 = 1;
/// They are [pages, page_size, kv_heads, dim], with `page_table` and `kv_lens`.
pub const FMHA_KEYS_PAGED: u32 = 2;
/// Rows of `k` and `extra_k` are listed in `indices` and `extra_indices`.
pub const FMHA_KEYS_LISTED: u32 = 3;
/// A window of `k` and the completed entries of `extra_k` follow from `kv_lens`, through a page table each.
pub const FMHA_KEYS_WINDOW_AND_COMPRESSED: u32 = 4;
/// As `FMHA_KEYS_LISTED`, but a pool with `max_pages` has a page table, and its list holds logical indices.
pub const FMHA_KEYS_LOGICAL: u32 = 5;
/// A window of `k` follows from `kv_lens`, and `extra_k` has a list, which is logical if it has `max_pages`.
pub const FMHA_KEYS_WINDOW_AND_LISTED: u32 = 6;
/// As `FMHA_KEYS_PAGED`, with lists in CSR form of at most `max_pages` each: `page_offsets`, `page_indices`, and
/// `last_page_lens` or `kv_lens`.
pub const FMHA_KEYS_PAGE_LISTS: u32 = 7;

/// The queries' own type.
pub const FMHA_FORMAT_PLAIN: u32 = 0;
/// e4m3, with `k_scale` and `v_scale`.
pub const FMHA_FORMAT_FP8: u32 = 1;
/// DeepSeek-V4's rows of 584 bytes.
pub const FMHA_FORMAT_FP8_V4: u32 = 2;
/// DeepSeek-V3.2's rows of 656 bytes.
pub const FMHA_FORMAT_FP8_V32: u32 = 3;
/// Index keys of 132 bytes.
pub const FMHA_FORMAT_FP8_INDEX: u32 = 4;
/// Index keys of 68 bytes.
pub const FMHA_FORMAT_FP4_INDEX: u32 = 5;
/// DeepSeek-V4.1's rows of 528 bytes.
pub const FMHA_FORMAT_FP8_V41: u32 = 6;
/// DeepSeek-V4.1's entries of 288 bytes.
pub const FMHA_FORMAT_FP4_V41: u32 = 7;
/// Rows of 528 bytes, each with its scales right after its codes.
pub const FMHA_FORMAT_FP8_V41_INTERLEAVED: u32 = 8;
/// Entries of 288 bytes, likewise.
pub const FMHA_FORMAT_FP4_V41_INTERLEAVED: u32 = 9;

/// Which keys are visible.
pub const FMHA_MASK_NONE: u32 = 0;
pub const FMHA_MASK_CAUSAL: u32 = 1;
pub const FMHA_MASK_WINDOW: u32 = 2;
pub const FMHA_MASK_BAND: u32 = 3;
pub const FMHA_MASK_SEGMENTED: u32 = 4;

/// The shape of `sink_bias`.
pub const FMHA_SINK_BIAS_NONE: u32 = 0;
pub const FMHA_SINK_BIAS_PER_HEAD: u32 = 1;
pub const FMHA_SINK_BIAS_SHARED: u32 = 2;

/// The shape of `alibi_slopes`: none, `[heads]` or `[batch, heads]`.
pub const FMHA_ALIBI_NONE: u32 = 0;
pub const FMHA_ALIBI_PER_HEAD: u32 = 1;
pub const FMHA_ALIBI_PER_SEQUENCE: u32 = 2;

/// The type of `bias`: none, that of `q`, f32, or a byte that hides its key if it is 0.
pub const FMHA_BIAS_NONE: u32 = 0;
pub const FMHA_BIAS_LIKE_Q: u32 = 1;
pub const FMHA_BIAS_F32: u32 = 2;
pub const FMHA_BIAS_BOOL: u32 = 3;

/// How `FmhaNormRope` quantises rows of 128 channels: not at all, as an index key of 132 bytes, or first as one of 68.
pub const FMHA_QUANTISE_NONE: u32 = 0;
pub const FMHA_QUANTISE_FP8: u32 = 1;
pub const FMHA_QUANTISE_FP4: u32 = 2;

/// Memory in pages: a paged cache or a sparse pool. For dense and ragged keys, only `format` applies.
///
/// It never grows, since it lies inside `FmhaAttention`: a new option of a pool is a new field at the end of that.
#[derive(Debug, Clone, Copy)]
#[repr(C)]
pub struct FmhaCache {
    /// An `FMHA_FORMAT_`.
    pub format: u32,
    pub pages: usize,
    pub page_size: usize,
    /// Columns of its page table.
    pub max_pages: usize,
    /// Listed keys: indices a query.
    pub topk: usize,
    /// Listed keys: whether there is a `topk_lens` for this pool.
    pub topk_lens: bool,
}

/// Attention, as the Rust `Problem` documents it. A field that is 0 has its default.
#[derive(Debug, Clone, Copy)]
#[repr(C)]
pub struct FmhaAttention {
    /// `sizeof(FmhaAttention)`.
    pub size: usize,
    /// An `FMHA_DTYPE_`.
    pub dtype: u32,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    pub v_dim: usize,
    pub batch: usize,
    /// Queries in each sequence; for ragged ones, in the longest.
    pub q_len: usize,
    /// Whether `q` is [q_total, heads, head_dim], with `cu_seqlens_q`.
    pub ragged_q: bool,
    pub q_total: usize,
    /// An `FMHA_KEYS_`.
    pub keys: u32,
    /// Dense keys in each sequence; for ragged ones, in the longest.
    pub k_len: usize,
    pub k_total: usize,
    /// `k` and `v`.
    pub cache: FmhaCache,
    /// `extra_k`, unless its `page_size` is 0.
    pub extra: FmhaCache,
    /// Tokens in each compressed entry of `extra_k`.
    pub compression_ratio: usize,
    /// Whether dense keys, or page lists, come with `kv_lens`.
    pub kv_lens: bool,
    pub k_as_v: bool,
    pub transposed_v: bool,
    /// An `FMHA_MASK_`.
    pub mask: u32,
    /// Keys in the window, the query's own included: of `FMHA_MASK_WINDOW` or an `FMHA_KEYS_WINDOW_`.
    pub window: usize,
    pub band_left: usize,
    pub band_right: usize,
    /// The segmented mask: its compressed entries, its valid rows (0 for all) and whether it is causal.
    pub n_comp: usize,
    pub swa_len: usize,
    pub segment_causal: bool,
    pub scale: f32,
    pub softcap: f32,
    pub sink: bool,
    /// An `FMHA_SINK_BIAS_`.
    pub sink_bias: u32,
    pub unnormalised: bool,
    pub row_max: bool,
    /// Rows of `rope_table`, to rotate the output back.
    pub inverse_rope: usize,
    /// Split-KV: the parts that each sequence's keys are split into.
    pub splits: usize,
    pub batch_invariant: bool,
    /// Runs the sm_80 kernels on any GPU.
    pub force_sm80: bool,
    /// The most SMs that the call may occupy, or 0 for all.
    pub max_sms: usize,
    /// Gives ragged rows that lie in no sequence an `out` of 0 and an `lse` of minus infinity.
    pub clear_padding: bool,
    /// Skips the plan kernel, for layers after the first. The workspace's last run must have had the same description
    /// but for this field, and the same lengths; if not, the results are wrong.
    pub reuse_schedule: bool,
    /// With a `head_dim` of 576: `q` has the 512 latent channels, and `q_rope` the 64 rotary ones.
    pub q_rope: bool,
    /// The same for `k` and `k_rope`. It needs `k_as_v`.
    pub k_rope: bool,
    /// With `FMHA_KEYS_PAGE_LISTS`: the entries of `page_indices`.
    pub page_indices: usize,
    /// A query sees only the keys in its own chunk of this many.
    pub chunk: usize,
    /// Whether there are `key_ranges`: `[batch, q_len, 2]`, or `[q_total, 2]`.
    pub key_ranges: bool,
    /// An `FMHA_ALIBI_`.
    pub alibi_slopes: u32,
    /// An `FMHA_BIAS_`. The tensor is `[batch, heads, q_len, bias_keys]`, or `[heads, q_total, bias_keys]`. A stride of 0
    /// broadcasts any dimension but the last.
    pub bias: u32,
    /// Its columns, or 0 for the keys that a sequence has room for. Ragged and paged keys past them are hidden.
    pub bias_keys: usize,
}

/// Combines `partial_out` [parts, tokens, heads, v_dim] by `partial_lse` into `out` and, optionally, `lse`.
#[derive(Debug, Clone, Copy)]
#[repr(C)]
pub struct FmhaMerge {
    /// `sizeof(FmhaMerge)`.
    pub size: usize,
    pub dtype: u32,
    pub parts: usize,
    pub tokens: usize,
    pub heads: usize,
    pub v_dim: usize,
    pub sink: bool,
}

/// Writes `new_k` and `new_v` [tokens, kv_heads, dim] to the `slots` of `k` and `v`.
#[derive(Debug, Clone, Copy)]
#[repr(C)]
pub struct FmhaAppend {
    /// `sizeof(FmhaAppend)`.
    pub size: usize,
    pub dtype: u32,
    pub tokens: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    pub v_dim: usize,
    pub k_as_v: bool,
    pub format: u32,
    pub pages: usize,
    pub page_size: usize,
    /// What is done to the rows on their way, unless its `rope_rows` is 0. It takes `positions` `[tokens]`.
    pub transform: FmhaRowTransform,
    /// Makes the scale of an index key of 132 bytes its largest magnitude over 448, and not a power of two.
    pub no_pow2_scale: bool,
    /// Whether `slots` holds `int64_t`, and not `int32_t` or `uint32_t`. One outside the cache is skipped.
    pub i64_slots: bool,
    /// With a `head_dim` of 576 and `k_as_v`: `new_k_rope` and `k_rope` have the last 64 channels.
    pub k_rope: bool,
}

/// An RMS norm, RoPE on the last 64 channels, and perhaps the Hadamard rotation, as the Rust `RowTransform` documents them.
///
/// It never grows, since it lies inside other descriptions.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
#[repr(C)]
pub struct FmhaRowTransform {
    /// Rows of `rope_table`.
    pub rope_rows: usize,
    /// What the norm adds to the mean square; 0 for 1e-6.
    pub eps: f32,
    /// Leaves the norm out.
    pub no_norm: bool,
    /// Whether the norm has a `weight`.
    pub weight: bool,
    pub hadamard: bool,
}

/// Takes `x` [tokens, heads, head_dim] through `transform` at `positions`, into `out`, which may be `x`.
#[derive(Debug, Clone, Copy)]
#[repr(C)]
pub struct FmhaNormRope {
    /// `sizeof(FmhaNormRope)`.
    pub size: usize,
    pub tokens: usize,
    pub heads: usize,
    pub head_dim: usize,
    pub transform: FmhaRowTransform,
    /// Unless it is 0, the extent of a dimension before the tokens of every tensor.
    pub batch: usize,
    /// An `FMHA_QUANTISE_`. With one, `out` takes e4m3 codes, and `out_scale` [tokens, heads] their scales.
    pub quantise: u32,
    /// As in `FmhaAppend`.
    pub no_pow2_scale: bool,
}

/// Pools `kv` under the softmax of `gate` and `bias` into the entries of `pool`, as the Rust `Compress` documents it.
#[derive(Debug, Clone, Copy)]
#[repr(C)]
pub struct FmhaCompress {
    /// `sizeof(FmhaCompress)`.
    pub size: usize,
    /// Of `kv` and `gate`: `FMHA_DTYPE_BF16` or `FMHA_DTYPE_F32`.
    pub dtype: u32,
    pub batch: usize,
    /// Tokens in each sequence; for ragged ones, in the longest.
    pub q_len: usize,
    /// Whether `kv` and `gate` have `q_total` rows, with `cu_seqlens_q`.
    pub ragged_q: bool,
    pub q_total: usize,
    pub head_dim: usize,
    pub compression_ratio: usize,
    pub transform: FmhaRowTransform,
    /// It has no lists.
    pub pool: FmhaCache,
    /// Rings in `state`; 0 for one a sequence.
    pub rings: usize,
    /// Rows in a ring; 0 for 8 at ratio 4, and 128 at ratio 128.
    pub ring_rows: usize,
    /// Whether `state_slots` gives each sequence's ring.
    pub state_slots: bool,
    /// As in `FmhaAppend`.
    pub no_pow2_scale: bool,
}

/// Writes to `out` [tokens, topk] the keys of `k` with the highest scores against `q` [tokens, heads, 128], under
/// `weights` [tokens, heads] and `kv_lens`, as the Rust `IndexTopk` documents it.
#[derive(Debug, Clone, Copy)]
#[repr(C)]
pub struct FmhaIndexTopk {
    /// `sizeof(FmhaIndexTopk)`.
    pub size: usize,
    /// `FMHA_FORMAT_PLAIN` with bf16 queries, or `FMHA_FORMAT_FP8_INDEX` or `FMHA_FORMAT_FP4_INDEX` with e4m3 ones.
    pub format: u32,
    pub heads: usize,
    pub topk: usize,
    pub batch: usize,
    /// Queries in each sequence; for ragged ones, in the longest.
    pub q_len: usize,
    /// Whether `q` is [q_total, heads, 128], with `cu_seqlens_q`.
    pub ragged_q: bool,
    pub q_total: usize,
    /// `FMHA_KEYS_DENSE` with `k_len`, or `FMHA_KEYS_PAGED` with the three fields after it.
    pub keys: u32,
    pub k_len: usize,
    pub pages: usize,
    pub page_size: usize,
    pub max_pages: usize,
    /// Tokens for each key, or 0 for 4.
    pub compression_ratio: usize,
    /// Whether `weights` is bf16, and not f32.
    pub bf16_weights: bool,
    /// Whether there is a `q_scale`.
    pub q_scale: bool,
    /// Runs the sm_80 kernels on any GPU.
    pub force_sm80: bool,
    /// The CTAs for each tile of queries, or 0 to let the lengths decide.
    pub splits: usize,
}
