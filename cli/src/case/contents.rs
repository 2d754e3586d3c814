//! Checks lengths and page numbers. The kernels would survive bad ones, with a result that means nothing.

use std::collections::BTreeMap;
use std::ops::Range;

use anyhow::{Result, bail, ensure};
use fmha::Operand::{self, *};
use fmha::{Keys, Mask, Problem, Queries, Selection};

use crate::tensor::Tensor;

/// Also gives `problem` the lengths of its longest ragged sequences and page lists.
pub fn check(problem: &mut Problem, tensors: &BTreeMap<Operand, Tensor>) -> Result<()> {
    let mut contents = Contents { tensors, queries: Vec::new(), keys: Vec::new() };
    match &mut problem.queries {
        Queries::Ragged { total, max_len, .. } => (contents.queries, *max_len) = contents.ragged(CuSeqlensQ, *total)?,
        dense => {
            contents.queries =
                vec![dense.max_len(); contents.ints(KvLens)?.len().max(contents.ints(LastPageLens)?.len())]
        }
    }
    match &mut problem.keys {
        Keys::Dense { len } => contents.keys = contents.counts(KvLens, *len)?,
        Keys::Ragged { total, max_len } => (contents.keys, *max_len) = contents.ragged(CuSeqlensK, *total)?,
        Keys::Paged { pages, page_size, max_pages } if let Some(entries) = problem.page_indices => {
            *max_pages = contents.page_lists([*pages, *page_size, entries], problem.mask)?;
        }
        &mut Keys::Paged { pages, page_size, max_pages } => {
            contents.keys = contents.counts(KvLens, max_pages * page_size)?;
            // Under these the reference knows which pages matter, and `--check` asks it.
            if !problem.key_ranges && problem.bias.is_none() {
                contents.pages(PageTable, [pages, page_size, max_pages], |queries, keys| {
                    let (seen, first) = (seen(problem.mask, queries, keys), keys.saturating_sub(queries));
                    seen.start.max(problem.chunk.map_or(0, |chunk| first / chunk * chunk))..seen.end
                })?;
            }
        }
        Keys::Gathered { pool, extra } => {
            for (pool, counts) in [(Some(*pool), TopkLens), (*extra, ExtraTopkLens)] {
                pool.map_or(Ok(()), |pool| contents.pool(pool, counts))?;
            }
        }
        _ => {}
    }
    contents.counts(Positions, problem.inverse_rope.map_or(0, |rows| rows - 1)).map(drop)
}

/// The same for the indexer.
pub fn check_index(index: &mut fmha::IndexTopk, tensors: &BTreeMap<Operand, Tensor>) -> Result<()> {
    let (mut contents, ratio) = (Contents { tensors, queries: Vec::new(), keys: Vec::new() }, index.compress_ratio);
    match &mut index.queries {
        Queries::Ragged { total, max_len, .. } => (contents.queries, *max_len) = contents.ragged(CuSeqlensQ, *total)?,
        dense => contents.queries = vec![dense.max_len(); dense.batch()],
    }
    match index.keys {
        Keys::Paged { pages, page_size, max_pages } => {
            contents.keys = contents.counts(KvLens, (max_pages * page_size + 1) * ratio - 1)?;
            contents.pages(PageTable, [pages, page_size, max_pages], |_, tokens| 0..tokens / ratio)
        }
        Keys::Dense { len } => contents.counts(KvLens, (len + 1) * ratio - 1).map(drop),
        _ => Ok(()),
    }
}

struct Contents<'a> {
    tensors: &'a BTreeMap<Operand, Tensor>,
    /// In each sequence.
    queries: Vec<usize>,
    keys: Vec<usize>,
}

impl Contents<'_> {
    fn ints(&self, operand: Operand) -> Result<Vec<i32>> {
        self.tensors.get(&operand).map_or(Ok(Vec::new()), Tensor::ints)
    }

    /// The entries of a tensor, if there is one, each of which must lie in `0..=most`.
    fn counts(&self, operand: Operand, most: usize) -> Result<Vec<usize>> {
        let count = |(at, value): (usize, i32)| match usize::try_from(value) {
            Ok(count) if count <= most => Ok(count),
            _ => bail!("tensor `{operand}` holds {value} at {at}, which is outside 0 to {most}"),
        };
        self.ints(operand)?.into_iter().enumerate().map(count).collect()
    }

    /// The length of each sequence, and the longest.
    fn ragged(&self, operand: Operand, total: usize) -> Result<(Vec<usize>, usize)> {
        let offsets = self.counts(operand, total)?;
        ensure!(offsets.is_sorted(), "tensor `{operand}` must not descend");
        let lens: Vec<_> = offsets.windows(2).map(|pair| pair[1] - pair[0]).collect();
        let longest = lens.iter().copied().max().unwrap_or(0);
        Ok((lens, longest))
    }

    fn pool(&mut self, pool: fmha::Pool, counts: Operand) -> Result<()> {
        match pool.selection {
            Selection::Listed { topk, .. } | Selection::Logical { topk, .. } => self.counts(counts, topk).map(drop),
            Selection::Window { len, max_pages } => {
                self.keys = self.counts(KvLens, max_pages * pool.page_size)?;
                let window = |queries, keys| seen(Mask::Window(len), queries, keys);
                self.pages(PageTable, [pool.pages, pool.page_size, max_pages], window)
            }
            Selection::Compressed { ratio, max_pages } => {
                self.pages(ExtraPageTable, [pool.pages, pool.page_size, max_pages], |_, keys| 0..keys / ratio)
            }
            _ => Ok(()),
        }
    }

    /// The same as [`Self::pages`] for lists in CSR form. It gives the pages of the longest.
    fn page_lists(&self, [pages, size, entries]: [usize; 3], mask: Mask) -> Result<usize> {
        let ((counts, longest), offsets) = (self.ragged(PageOffsets, entries)?, self.counts(PageOffsets, entries)?);
        let (last, whole) = (self.counts(LastPageLens, size)?, self.counts(KvLens, longest * size)?);
        let indices = self.ints(PageIndices)?;
        for (sequence, (&queries, &count)) in self.queries.iter().zip(&counts).enumerate() {
            let from_last = || count.checked_sub(1).map_or(0, |full| full * size + last[sequence]);
            let keys = whole.get(sequence).copied().unwrap_or_else(from_last);
            ensure!(keys <= count * size, "tensor `{PageOffsets}` gives sequence {sequence} too few pages");
            let Some(rows) = Some(seen(mask, queries, keys)).filter(|rows| queries > 0 && !rows.is_empty()) else {
                continue;
            };
            for at in (rows.start / size..rows.end.div_ceil(size)).map(|column| offsets[sequence] + column) {
                check_page(PageIndices, indices[at], &[at], pages)?;
            }
        }
        Ok(longest)
    }

    /// Only the pages that hold a `seen` row must exist: servers leave anything in the table's other entries.
    fn pages(
        &self,
        table: Operand,
        [pages, size, columns]: [usize; 3],
        seen: impl Fn(usize, usize) -> Range<usize>,
    ) -> Result<()> {
        let entries = self.ints(table)?;
        for (sequence, (&queries, &keys)) in self.queries.iter().zip(&self.keys).enumerate() {
            let Some(rows) = Some(seen(queries, keys)).filter(|rows| queries > 0 && !rows.is_empty()) else { continue };
            ensure!(rows.end <= columns * size, "tensor `{table}` has too few columns for sequence {sequence}");
            for column in rows.start / size..rows.end.div_ceil(size) {
                check_page(table, entries[sequence * columns + column], &[sequence, column], pages)?;
            }
        }
        Ok(())
    }
}

fn check_page(tensor: Operand, page: i32, at: &[usize], pages: usize) -> Result<()> {
    let exists = usize::try_from(page).is_ok_and(|page| page < pages);
    ensure!(exists, "tensor `{tensor}` holds {page} at {at:?}, and the cache has {pages} pages");
    Ok(())
}

/// The keys that some query of a sequence sees.
fn seen(mask: Mask, queries: usize, keys: usize) -> Range<usize> {
    let from = |before: usize| keys.saturating_sub(queries).saturating_sub(before)..keys;
    match mask {
        Mask::Window(len) => from(len - 1),
        Mask::Band { left, .. } => from(left),
        Mask::Segmented { n_comp, swa_len, causal } => {
            let segment = swa_len.into_iter().chain(causal.then_some(queries)).min().unwrap_or(keys);
            0..keys.min(n_comp.saturating_add(segment))
        }
        _ => 0..keys,
    }
}
