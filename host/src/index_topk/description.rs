//! The shapes and options of a call of the indexer, its rules and its tensors.

use fmha_params::indexer::{DIM, HEADS, MAX_TOPK};

use crate::DType::{Bf16, F32, I32, U8};
use crate::Operand::{CuSeqlensQ, K, KvLens, Out, PageTable, Q, QScale, Weights};
use crate::error::require;
use crate::setters::setters;
use crate::{Arch, DType, Format, Keys, Layout, Queries, Result, limits};

/// Chooses for each query the `topk` keys with the highest `sum_h w_h max(0, <q_h, k_j>)`, as DeepSeek's indexer does.
/// It makes no matrix of scores: the workspace is at most 64 MB.
///
/// | Tensor | Shape |
/// |---|---|
/// | `q` | `[tokens, heads, 128]`: bf16 for [`Format::Plain`] keys, and else e4m3 bytes |
/// | `k` | `[pages, page_size, 1, row]`, or `[batch, len, 1, row]`: 128 bf16 channels, or 132 or 68 bytes |
/// | `weights` | `[tokens, heads]`, f32 or bf16 |
/// | `q_scale`, if asked for | `[tokens, heads]`, f32: a further factor of the weights |
/// | `kv_lens` | `[batch]`: the tokens of each sequence so far, its queries included |
/// | `page_table`, `cu_seqlens_q` | as [`Keys`] and [`Queries`] say |
/// | `out` | `[tokens, topk]`, i32: the chosen keys' numbers in their sequence, ascending, and then -1 |
///
/// The query at position `p` sees the keys `j < (p + 1) / compress_ratio`. Ties go to the lower `j`. A NaN score counts
/// as minus infinity, as does a key on a page outside the pool. Rows of no sequence are all -1.
///
/// ```
/// use fmha::{Format, IndexTopk, Keys, Operand, Queries, Tensors, bf16, reference};
///
/// let index = IndexTopk::new(Format::Plain, 1, Queries::Dense { batch: 1, len: 1 }, Keys::Dense { len: 3 }, 2);
/// let (q, k) = ([bf16::ONE; 128], [3.0, 1.0, 2.0].map(|value| [bf16::from_f32(value); 128]).concat());
/// let inputs = Tensors::new().q(&q).k(&k).input(Operand::Weights, &[1.0_f32]).kv_lens(&[12]);
/// assert_eq!(reference::index_topk(&index, inputs)?.best, [0, 2]);
/// # Ok::<(), fmha::Error>(())
/// ```
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
#[doc(alias("indexer", "lightning indexer", "mqa_logits", "top-k"))]
pub struct IndexTopk {
    /// The format of the keys: [`Format::Plain`], [`Format::Fp8Index`] or [`Format::Fp4Index`].
    pub format: Format,
    /// Heads of `q`: up to 64.
    pub heads: usize,
    /// How the queries are laid out.
    pub queries: Queries,
    /// [`Keys::Dense`] or [`Keys::Paged`]. Their sizes count keys, not tokens.
    pub keys: Keys,
    /// The keys that a query chooses: up to 2,048.
    pub topk: usize,
    /// Tokens for each key.
    pub compress_ratio: usize,
    /// The type of `weights`.
    pub weights_dtype: DType,
    /// Whether there is a `q_scale`.
    pub q_scale: bool,
    /// The CTAs for each tile of queries, if the lengths are not to decide.
    pub splits: Option<usize>,
    /// The architecture whose kernels run, if not the device's own.
    pub arch: Option<Arch>,
}

impl IndexTopk {
    /// Chooses `topk` keys of four tokens each, with f32 weights.
    pub fn new(format: Format, heads: usize, queries: Queries, keys: Keys, topk: usize) -> Self {
        let (compress_ratio, weights_dtype) = (4, F32);
        Self {
            format,
            heads,
            queries,
            keys,
            topk,
            compress_ratio,
            weights_dtype,
            q_scale: false,
            splits: None,
            arch: None,
        }
    }

    setters! {
        /// Tokens for each key: 4 in DeepSeek-V4, and 1 in V3.2.
        compress_ratio: usize,
        /// The type of `weights`: f32 or bf16.
        weights_dtype: DType,
        /// Multiplies the weights by `q_scale`, such as the scales of FP8 queries.
        q_scale: bool,
        /// Deals the keys evenly to this many CTAs for each tile of queries, or to as many as 64 MB of workspace allow.
        /// With 1 no row is split, and there is no workspace. The result does not depend on it.
        splits: Option<usize>,
        /// Runs this architecture's kernels.
        arch: Option<Arch>,
    }

    /// The pool's pages, their keys, and the pages that a sequence has room for. Dense keys have a page each.
    pub(crate) fn pages(&self) -> [usize; 3] {
        match self.keys {
            Keys::Paged { pages, page_size, max_pages } => [pages, page_size, max_pages],
            keys => [self.queries.batch(), keys.capacity() as usize, 1],
        }
    }

    pub(crate) fn is_paged(&self) -> bool {
        matches!(self.keys, Keys::Paged { .. })
    }

    fn validate(&self) -> Result<()> {
        let (format, weights_dtype) = (self.format, self.weights_dtype);
        require(format == Format::Plain || format.is_index_key(), "index keys are bf16, or have 132 or 68 bytes")?;
        require(matches!(weights_dtype, F32 | Bf16), format_args!("weights must be f32 or bf16, not {weights_dtype}"))?;
        for (name, count) in [("heads", self.heads), ("topk", self.topk), ("compress_ratio", self.compress_ratio)] {
            require(count > 0, format_args!("{name} must be at least 1"))?;
        }
        require(self.splits != Some(0), "splits must be at least 1")?;
        limits::check("heads of the indexer", self.heads, HEADS as usize)?;
        limits::check("chosen keys (topk)", self.topk, MAX_TOPK as usize)?;
        limits::check("tokens in a compressed entry", self.compress_ratio, limits::KEYS)?;
        // Each sequence may leave a tile partly empty.
        limits::check("sequences", self.queries.batch(), limits::INDEX / 8)?;
        limits::check("queries", self.queries.tokens().max(self.queries.max_len()), limits::INDEX / 2)?;
        limits::check_product("query rows (tokens times heads)", self.queries.tokens(), self.heads, limits::ROWS)?;
        match self.keys {
            Keys::Dense { len } => limits::check("keys in a sequence", len, limits::KEYS),
            Keys::Paged { pages, page_size, max_pages } => {
                limits::check("pages", pages, limits::INDEX)?;
                crate::problem::check_page_table(page_size, max_pages)
            }
            _ => require(false, "index keys are dense or paged"),
        }
    }

    pub(super) fn tensors(&self) -> Result<Vec<Layout>> {
        self.validate()?;
        let ([pages, page_size, max_pages], batch) = (self.pages(), self.queries.batch());
        let per_token = |inner: &[usize]| match self.queries {
            Queries::Dense { batch, len } => [&[batch, len], inner].concat(),
            Queries::Ragged { total, .. } => [&[total], inner].concat(),
        };
        let (dtype, dim) = (if self.format == Format::Plain { Bf16 } else { U8 }, DIM as usize);
        let mut layouts = vec![
            Layout::vectors(Q, dtype, &per_token(&[self.heads, dim])),
            Layout::cache(K, self.format, Bf16, &[pages, page_size, 1, dim]),
            Layout::rows(Weights, self.weights_dtype, &per_token(&[self.heads])),
            Layout::packed(KvLens, I32, &[batch]),
            Layout::rows(Out, I32, &per_token(&[self.topk])).written(),
        ];
        layouts.extend(self.q_scale.then(|| Layout::rows(QScale, F32, &per_token(&[self.heads]))));
        layouts.extend(self.is_paged().then(|| Layout::rows(PageTable, I32, &[batch, max_pages])));
        layouts.extend(self.queries.are_ragged().then(|| Layout::packed(CuSeqlensQ, I32, &[batch + 1])));
        Ok(layouts)
    }
}
