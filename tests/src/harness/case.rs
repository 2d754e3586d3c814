//! An attention problem, with all that decides its inputs.

use std::fmt;

use fmha::reference::{self, Expected};
use fmha::{AlibiSlopes, Bias, DType, Format, Keys, Mask, Pool, Problem, Queries, Selection};

use super::{Data, Hidden, Image, Outcome, Ranges, Strides, fill};

/// Pages, or rows of a ragged tensor, that belong to no sequence.
const SPARE: usize = 2;

/// The queries and the keys of one sequence.
pub type Lengths = (usize, usize);

#[derive(Clone)]
pub struct Case {
    pub problem: Problem,
    /// Those of each sequence. Listed keys ignore the second.
    pub lengths: Vec<Lengths>,
    pub data: Data,
    pub strides: Strides,
    pub seed: u64,
    /// Its sequences have the data of those that are so many places later in a batch with the same seed.
    pub first_sequence: usize,
    /// Whether `lse` is asked for.
    pub lse: bool,
    /// Whether 16-bit keys and values that no query sees hold infinity, instead of NaN.
    pub unseen_infinite: bool,
    /// Whether rows of 656 bytes have scales that are no powers of two, so that their values do not fit bf16.
    pub inexact_scales: bool,
    /// What its `key_ranges` hold, if it has any.
    pub key_ranges: Ranges,
    /// What its `bias` hides, if it has one.
    pub hidden: Hidden,
}

impl Case {
    /// bf16 and standard normal. The queries are ragged if their lengths differ.
    fn new(lengths: &[Lengths], heads: usize, head_dim: usize, keys: Keys) -> Self {
        let len = lengths.first().map_or(0, |first| first.0);
        let case = Self {
            problem: Problem::new(DType::Bf16, heads, head_dim, Queries::Dense { batch: lengths.len(), len }, keys),
            lengths: lengths.to_vec(),
            data: Data::Normal,
            strides: Strides::Packed,
            seed: 0,
            first_sequence: 0,
            lse: true,
            unseen_infinite: false,
            inexact_scales: false,
            key_ranges: Ranges::Trimmed,
            hidden: Hidden::Nothing,
        };
        if lengths.iter().all(|lengths| lengths.0 == len) { case } else { case.ragged_queries() }
    }

    /// One sequence, with one head.
    pub fn single(queries: usize, keys: usize, head_dim: usize) -> Self {
        Self::dense(&[(queries, keys)], 1, head_dim)
    }

    /// Dense keys, with `kv_lens` if their lengths differ.
    pub fn dense(lengths: &[Lengths], heads: usize, head_dim: usize) -> Self {
        let len = longest(lengths);
        Self::new(lengths, heads, head_dim, Keys::Dense { len })
            .with(|problem| problem.kv_lens(lengths.iter().any(|lengths| lengths.1 != len)))
    }

    pub fn ragged(lengths: &[Lengths], heads: usize, head_dim: usize) -> Self {
        let total = lengths.iter().map(|lengths| lengths.1).sum::<usize>() + SPARE;
        Self::new(lengths, heads, head_dim, Keys::Ragged { total, max_len: longest(lengths) }).ragged_queries()
    }

    /// Keys in shuffled pages.
    pub fn paged(lengths: &[Lengths], heads: usize, head_dim: usize, page_size: usize) -> Self {
        let (pages, max_pages) = pages_for(lengths, 1, page_size);
        Self::new(lengths, heads, head_dim, Keys::Paged { pages, page_size, max_pages })
    }

    /// Sparse keys from one or two pools, which [`Self::listed`] and the three functions after it make.
    pub fn gathered(lengths: &[Lengths], heads: usize, head_dim: usize, pool: Pool, extra: Option<Pool>) -> Self {
        Self::new(lengths, heads, head_dim, Keys::Gathered { pool, extra })
    }

    /// A pool with a few times the slots that one query lists.
    pub fn listed(format: Format, page_size: usize, topk: usize, lens: bool) -> Pool {
        Pool::new(format, (3 * topk).div_ceil(page_size) + SPARE, page_size, Selection::Listed { topk, lens })
    }

    /// A pool in which each sequence has a few times the rows that one query lists.
    pub fn logical(lengths: &[Lengths], format: Format, page_size: usize, topk: usize, lens: bool) -> Pool {
        let max_pages = (2 * topk).div_ceil(page_size) + SPARE;
        let pages = lengths.len().min(4) * max_pages + SPARE;
        Pool::new(format, pages, page_size, Selection::Logical { topk, lens, max_pages })
    }

    pub fn window(lengths: &[Lengths], format: Format, page_size: usize, len: usize) -> Pool {
        let (pages, max_pages) = pages_for(lengths, 1, page_size);
        Pool::new(format, pages, page_size, Selection::Window { len, max_pages })
    }

    pub fn compressed(lengths: &[Lengths], format: Format, page_size: usize, ratio: usize) -> Pool {
        let (pages, max_pages) = pages_for(lengths, ratio, page_size);
        Pool::new(format, pages, page_size, Selection::Compressed { ratio, max_pages })
    }

    pub fn ragged_queries(mut self) -> Self {
        let lens = self.lengths.iter().map(|lengths| lengths.0);
        let (total, max_len) = (lens.clone().sum::<usize>() + SPARE, lens.max().unwrap_or(0));
        self.problem.queries = Queries::Ragged { batch: self.lengths.len(), total, max_len };
        self
    }

    /// The same pages in lists, with spare entries around them. With `kv_lens`, each has a spare one at its end.
    pub fn page_lists(self, kv_lens: bool) -> Self {
        let Keys::Paged { page_size, .. } = self.problem.keys else { return self };
        let entries = pages_for(&self.lengths, 1, page_size).0 + if kv_lens { self.lengths.len() } else { 0 };
        self.with(|problem| problem.page_indices(entries).kv_lens(kv_lens))
    }

    /// The same pages in a table with so many entries for each sequence.
    pub fn max_pages(mut self, entries: usize) -> Self {
        if let Keys::Paged { max_pages, .. } = &mut self.problem.keys {
            *max_pages = entries;
        }
        self
    }

    pub fn with(self, change: impl FnOnce(Problem) -> Problem) -> Self {
        Self { problem: change(self.problem), ..self }
    }

    pub fn dtype(mut self, dtype: DType) -> Self {
        self.problem.dtype = dtype;
        self
    }

    /// An FP8 `q` over an FP8 cache.
    pub fn fp8_products(self) -> Self {
        self.with(|problem| problem.format(Format::Fp8).fp8_queries(true))
    }

    pub fn mask(self, mask: Mask) -> Self {
        self.with(|problem| problem.mask(mask))
    }

    pub fn kv_heads(self, kv_heads: usize) -> Self {
        self.with(|problem| problem.kv_heads(kv_heads))
    }

    pub fn key_ranges(self, key_ranges: Ranges) -> Self {
        Self { key_ranges, ..self.with(|problem| problem.key_ranges(true)) }
    }

    pub fn alibi(self) -> Self {
        self.with(|problem| problem.alibi_slopes(AlibiSlopes::PerSequence))
    }

    /// A bias for its queries and keys as they now are. Those of the batch, heads and queries that are not `whole` are 1.
    pub fn bias(self, dtype: DType, whole: [bool; 3], hidden: Hidden) -> Self {
        let [batch, queries] = match self.problem.queries {
            Queries::Dense { batch, len } => [batch, len],
            ragged => [1, ragged.tokens()],
        };
        let keys = if let Keys::Dense { len } = self.problem.keys { len } else { longest(&self.lengths) };
        let extent = |at: usize| if whole[at] { [batch, self.problem.heads, queries][at] } else { 1 };
        let bias = Bias::new(dtype, [extent(0), extent(1), extent(2), keys]);
        Self { hidden, ..self.with(|problem| problem.bias(bias)) }
    }

    pub fn data(self, data: Data) -> Self {
        Self { data, ..self }
    }

    pub fn strides(self, strides: Strides) -> Self {
        Self { strides, ..self }
    }

    /// Its inputs, with NaN in the outputs and in all that no query may see.
    pub fn image(&self) -> Outcome<Image> {
        let mut layouts = self.problem.layouts().map_err(|error| format!("{error}\n{self:?}"))?;
        layouts.retain(|layout| self.lse || layout.operand() != fmha::Operand::Lse);
        let mut image = Image::new(&layouts, self.strides, self.problem.transposed_v);
        fill::inputs(self, &mut image);
        Ok(image)
    }

    /// What the reference makes of an image of this case.
    pub fn expected(&self, image: &Image) -> Outcome<Expected> {
        Ok(reference::attention(&self.problem, image.inputs()).map_err(|error| format!("{error}\n{self:?}"))?)
    }
}

fn longest(lengths: &[Lengths]) -> usize {
    lengths.iter().map(|lengths| lengths.1).max().unwrap_or(0)
}

/// The pages of a cache with a row for each `ratio` keys, and the columns of its table.
fn pages_for(lengths: &[Lengths], ratio: usize, page_size: usize) -> (usize, usize) {
    let pages = |keys: usize| (keys / ratio).div_ceil(page_size);
    (lengths.iter().map(|lengths| pages(lengths.1)).sum::<usize>() + SPARE, pages(longest(lengths)) + 1)
}

impl fmt::Debug for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { problem, lengths, data, strides, seed, lse, unseen_infinite, inexact_scales, .. } = self;
        let (shown, more) = lengths.split_at(lengths.len().min(400));
        writeln!(f, "{problem:?}\n(queries, keys): {shown:?}{}", if more.is_empty() { "" } else { " and more" })?;
        write!(f, "data: {data:?}, strides: {strides:?}, seed: {seed}, lse: {lse}, ")?;
        write!(f, "unseen_infinite: {unseen_infinite}, inexact_scales: {inexact_scales}, ")?;
        write!(f, "key_ranges: {:?}, hidden: {:?}", self.key_ranges, self.hidden)
    }
}
