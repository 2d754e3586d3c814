//! The vocabulary of a [`Problem`](super::Problem): where queries and keys come from, and which keys are visible.

use super::format::Format;
use crate::DType;

/// How the queries are laid out. Below, `[tokens]` stands for `[batch, len]` or `[total]`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Queries {
    /// `q` is `[batch, len, heads, head_dim]`.
    Dense {
        /// Sequences.
        batch: usize,
        /// Queries in each.
        len: usize,
    },
    /// `q` is `[total, heads, head_dim]`, and `cu_seqlens_q` (`[batch + 1]`) says where each sequence starts.
    /// Results are not written for rows outside every sequence, but see
    /// [`Problem::clear_padding`](super::Problem::clear_padding()).
    #[doc(alias("varlen"))]
    Ragged {
        /// Sequences.
        batch: usize,
        /// Rows of `q`.
        total: usize,
        /// No sequence is longer. A tight bound chooses a better kernel; `total` is always right.
        max_len: usize,
    },
}

impl Queries {
    /// The number of sequences.
    pub fn batch(self) -> usize {
        let (Self::Dense { batch, .. } | Self::Ragged { batch, .. }) = self;
        batch
    }

    /// The number of queries in all sequences together.
    pub fn tokens(self) -> usize {
        match self {
            Self::Dense { batch, len } => batch.saturating_mul(len),
            Self::Ragged { total, .. } => total,
        }
    }

    /// The most queries that one sequence can have.
    pub fn max_len(self) -> usize {
        match self {
            Self::Dense { len, .. } => len,
            Self::Ragged { total, max_len, .. } => max_len.min(total),
        }
    }
}

/// Where the keys and values come from. Lengths are read on the device, and clamped to the sizes given here.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Keys {
    /// `k` and `v` are `[batch, len, kv_heads, dim]`. See also [`Problem::kv_lens`](super::Problem::kv_lens()).
    Dense {
        /// Keys in each sequence.
        len: usize,
    },
    /// `k` and `v` are `[total, kv_heads, dim]`, and `cu_seqlens_k` (`[batch + 1]`) says where each sequence starts.
    #[doc(alias("varlen"))]
    Ragged {
        /// Rows of `k`.
        total: usize,
        /// No sequence is longer.
        max_len: usize,
    },
    /// `k` and `v` are `[pages, page_size, kv_heads, dim]`, with `page_table` (`[batch, max_pages]`) and `kv_lens`.
    /// See also [`Problem::page_indices`](super::Problem::page_indices()).
    #[doc(alias("PagedAttention", "block_table", "KV cache"))]
    Paged {
        /// Pages in the cache.
        pages: usize,
        /// Keys in a page.
        page_size: usize,
        /// Columns of the page table, or the most pages in a list.
        max_pages: usize,
    },
    /// Sparse keys: each query has its own rows of one or two pools, under one softmax. A row is K and V for all heads.
    ///
    /// Either pool may have lists: [`Selection::Listed`] or [`Selection::Logical`]. `pool` may instead be a
    /// [`Selection::Window`], and then `extra` may be [`Selection::Compressed`].
    #[doc(alias("sparse", "DSA"))]
    Gathered {
        /// The pool `k`.
        pool: Pool,
        /// The pool `extra_k`.
        extra: Option<Pool>,
    },
}

/// A pool of sparse keys: `[pages, page_size, 1, row]`, in which slot `page * page_size + r` is row `r` of `page`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
#[doc(alias("sparse"))]
pub struct Pool {
    /// [`Format::Plain`], [`Format::Fp8V4`], [`Format::Fp8V32`], or one of V4.1's, of which those in FP4 are only for
    /// the second pool.
    pub format: Format,
    /// Pages in the pool.
    pub pages: usize,
    /// Rows in a page.
    pub page_size: usize,
    /// Which rows a query sees.
    pub selection: Selection,
}

impl Pool {
    /// A pool of `pages` pages with `page_size` rows each.
    pub fn new(format: Format, pages: usize, page_size: usize, selection: Selection) -> Self {
        Self { format, pages, page_size, selection }
    }
}

/// Which rows of a [`Pool`] a query sees. The second pool's tensors have `extra_` before their names.
///
/// The forms with no lists take positions from `kv_lens` (`[batch]`), the tokens of each sequence so far, its queries
/// included: query `i` of `n` stands at `p = kv_len - n + i`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Selection {
    /// The slots in `indices` (`[tokens, topk]`). One outside the pool is skipped; a repeated one counts twice.
    #[doc(alias("top-k"))]
    Listed {
        /// Indices a query.
        topk: usize,
        /// Whether `topk_lens` (`[tokens]`) says how many leading indices count.
        lens: bool,
    },
    /// The sequence's own rows that are named in `indices` (`[tokens, topk]`): index `j` is row `j % page_size` of page
    /// `page_table[sequence, j / page_size]`. One that is negative, past the table or on a page outside the pool is
    /// skipped; a repeated one counts twice.
    Logical {
        /// Indices a query.
        topk: usize,
        /// Whether `topk_lens` (`[tokens]`) says how many leading indices count.
        lens: bool,
        /// Columns of the page table.
        max_pages: usize,
    },
    /// The tokens `p - len < t <= p`, found through `page_table` (`[batch, max_pages]`).
    Window {
        /// Tokens in the window, the query's own included.
        len: usize,
        /// Columns of the page table.
        max_pages: usize,
    },
    /// The completed entries `j < (p + 1) / ratio`, found through `extra_page_table` (`[batch, max_pages]`).
    Compressed {
        /// Tokens an entry.
        ratio: usize,
        /// Columns of the page table.
        max_pages: usize,
    },
}

/// Which keys a query sees. Query `i` of `Tq` stands at `p = i + Tk - Tq`: the last query faces the last key.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Default)]
#[non_exhaustive]
pub enum Mask {
    /// Every key.
    #[default]
    None,
    /// Keys `j <= p`.
    Causal,
    /// This many keys, the query's own included: `p - n < j <= p`.
    #[doc(alias("sliding_window", "SWA"))]
    Window(usize),
    /// Keys `p - left <= j <= p + right`.
    #[doc(alias("window_size", "local"))]
    Band {
        /// Keys before the query's own.
        left: usize,
        /// Keys after it.
        right: usize,
    },
    /// The first `n_comp` keys, and of the rest (the window segment, `s = j - n_comp`) those that both limits allow.
    Segmented {
        /// Compressed entries, which every query sees.
        n_comp: usize,
        /// Only `s < swa_len`: a count of valid rows, which does not slide.
        swa_len: Option<usize>,
        /// Only `s <= i`: aligned top-left, unlike [`Mask::Causal`].
        causal: bool,
    },
}

/// The type and shape of `bias`, which is added to the scores. Minus infinity, or `false`, hides a key.
///
/// The tensor is `[batch, heads, queries, keys]`, or `[heads, total, keys]` for ragged queries. Keys count from the start
/// of their sequence.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Bias {
    /// [`DType::F32`], [`DType::Bool`], or the type of `q`.
    pub dtype: DType,
    /// The sequences, or 1 to broadcast. It is 1 for ragged queries.
    pub batch: usize,
    /// The query heads, or 1.
    pub heads: usize,
    /// The queries of a sequence, or all of them if they are ragged, or 1.
    pub queries: usize,
    /// The length of dense keys. Ragged and paged keys take any number, and those past it are hidden.
    pub keys: usize,
}

impl Bias {
    /// A bias of the shape `[batch, heads, queries, keys]`.
    pub fn new(dtype: DType, [batch, heads, queries, keys]: [usize; 4]) -> Self {
        Self { dtype, batch, heads, queries, keys }
    }
}

/// The shape of `alibi_slopes`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum AlibiSlopes {
    /// `[heads]`.
    PerHead,
    /// `[batch, heads]`.
    PerSequence,
}

/// The shape of `sink_bias`, which is added to the score of every key in the window segment of [`Mask::Segmented`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum SinkBias {
    /// `[heads]`.
    PerHead,
    /// `[1]`, for all heads.
    Shared,
}
