//! Which keys each query sees, and where they lie.

use super::memory;
use super::view::Views;
use crate::Operand::{self, *};
use crate::{Format, Keys, Mask, Pool, Problem, Queries, Result, Selection};

/// One query token.
#[derive(Clone, Copy)]
pub(super) struct Query {
    /// Its place among all the tokens.
    pub token: usize,
    sequence: usize,
    /// Its place among the `count` queries of its sequence.
    index: usize,
    count: usize,
}

impl Query {
    /// An index into a tensor that has `inner` for each token.
    pub fn at(self, problem: &Problem, inner: &[usize]) -> Vec<usize> {
        match problem.queries {
            Queries::Dense { .. } => [&[self.sequence, self.index], inner].concat(),
            Queries::Ragged { .. } => [&[self.token], inner].concat(),
        }
    }

    /// The slope of ALiBi for one of its heads, or 0.
    pub fn slope(self, problem: &Problem, views: &Views, head: usize) -> f64 {
        let index = [self.sequence, head];
        views[AlibiSlopes]
            .float_or(0.0, &index[usize::from(problem.alibi_slopes == Some(crate::AlibiSlopes::PerHead))..])
    }

    /// What `bias` adds to its score for one `head` and key `j`.
    pub fn bias(self, problem: &Problem, views: &Views, head: usize, j: usize) -> f64 {
        let Some(bias) = problem.bias else { return 0.0 };
        // A dimension of 1 is broadcast.
        let head = head % bias.heads;
        match problem.queries {
            Queries::Dense { .. } => {
                views[Bias].float(&[self.sequence % bias.batch, head, self.index % bias.queries, j])
            }
            Queries::Ragged { .. } => views[Bias].float(&[head, self.token % bias.queries, j]),
        }
    }

    /// Its position among `keys` keys.
    fn position(self, keys: usize) -> i128 {
        self.index as i128 + keys as i128 - self.count as i128
    }
}

/// One visible key.
#[derive(Clone, Copy)]
pub(super) struct Key {
    /// `k` or `extra_k`.
    pub tensor: Operand,
    pub format: Format,
    /// The indices before the head. Ragged keys have only the second.
    pub place: [usize; 2],
    /// Whether it lies in the window segment of the segmented mask.
    pub biased: bool,
    /// Its number in its sequence, and how far that is from the query's position. Both are 0 for sparse keys.
    pub j: usize,
    pub distance: f64,
}

/// The queries of every sequence, in order.
pub(super) fn queries(problem: &Problem, views: &Views) -> Result<Vec<Query>> {
    let mut queries = memory::reserved(problem.queries.tokens())?;
    if problem.queries.tokens() == 0 {
        return Ok(queries);
    }
    for sequence in 0..problem.queries.batch() {
        let (first, count) = match problem.queries {
            Queries::Dense { len, .. } => (sequence * len, len),
            Queries::Ragged { total, max_len, .. } => ragged(views, CuSeqlensQ, sequence, total, max_len)?,
        };
        queries.extend((0..count).map(|index| Query { token: first + index, sequence, index, count }));
    }
    Ok(queries)
}

/// The first row and the length of one sequence of a ragged tensor.
pub(super) fn ragged(
    views: &Views,
    offsets: Operand,
    sequence: usize,
    total: usize,
    max_len: usize,
) -> Result<(usize, usize)> {
    let first = views[offsets].int_in(0..total + 1, &[sequence])?;
    let end = views[offsets].int_in(first..total.min(first.saturating_add(max_len)) + 1, &[sequence + 1])?;
    Ok((first, end - first))
}

pub(super) fn keys(problem: &Problem, views: &Views, query: Query) -> Result<Vec<Key>> {
    let sequence = query.sequence;
    match problem.keys {
        Keys::Dense { len } => {
            let len = if problem.kv_lens { views[KvLens].length(len, &[sequence]) } else { len };
            masked(problem, views, query, len, |j| Ok([sequence, j]))
        }
        Keys::Ragged { total, max_len } => {
            let (first, len) = ragged(views, CuSeqlensK, sequence, total, max_len)?;
            masked(problem, views, query, len, |j| Ok([0, first + j]))
        }
        Keys::Paged { pages, page_size, max_pages } if let Some(entries) = problem.page_indices => {
            let (first, count) = ragged(views, PageOffsets, sequence, entries, max_pages)?;
            let len = match count.checked_sub(1) {
                Some(full) if !problem.kv_lens => full * page_size + views[LastPageLens].length(page_size, &[sequence]),
                Some(_) => views[KvLens].length(count * page_size, &[sequence]),
                None => 0,
            };
            masked(problem, views, query, len, |j| {
                Ok([views[PageIndices].int_in(0..pages, &[first + j / page_size])?, j % page_size])
            })
        }
        Keys::Paged { pages, page_size, max_pages } => {
            let len = views[KvLens].length(max_pages * page_size, &[sequence]);
            masked(problem, views, query, len, |j| {
                Ok([views[PageTable].int_in(0..pages, &[sequence, j / page_size])?, j % page_size])
            })
        }
        Keys::Gathered { pool, extra } => {
            let position = match pool.selection {
                Selection::Window { max_pages, .. } => {
                    query.position(views[KvLens].length(max_pages * pool.page_size, &[sequence]))
                }
                _ => 0,
            };
            let mut keys = Vec::new();
            let mut add = |pool, tensors| select(problem, views, query, position, pool, tensors, &mut keys);
            add(pool, [K, Indices, TopkLens, PageTable])?;
            if let Some(extra) = extra {
                add(extra, [ExtraK, ExtraIndices, ExtraTopkLens, ExtraPageTable])?;
            }
            Ok(keys)
        }
    }
}

fn masked(
    problem: &Problem,
    views: &Views,
    query: Query,
    len: usize,
    place: impl Fn(usize) -> Result<[usize; 2]>,
) -> Result<Vec<Key>> {
    let p = query.position(len);
    let sees = |j: usize| match problem.mask {
        Mask::None => true,
        Mask::Causal => j as i128 <= p,
        Mask::Window(n) => p - (n as i128) < j as i128 && j as i128 <= p,
        Mask::Band { left, right } => (p - left as i128..=p + right as i128).contains(&(j as i128)),
        Mask::Segmented { n_comp, swa_len, causal } => match j.checked_sub(n_comp) {
            None => true,
            Some(s) => swa_len.is_none_or(|valid| s < valid) && (!causal || s <= query.index),
        },
    };
    let biased = |j| matches!(problem.mask, Mask::Segmented { n_comp, .. } if j >= n_comp);
    let in_chunk = |j: usize| problem.chunk.is_none_or(|size| (j / size) as i128 == p.div_euclid(size as i128));
    let own = |side| views[KeyRanges].length(len, &query.at(problem, &[side]));
    let range = if problem.key_ranges { own(0)..own(1) } else { 0..len };
    // Several heads may share a key that the bias hides from only some of them.
    let is_allowed = |j: usize| {
        let allows = |head| query.bias(problem, views, head, j) != f64::NEG_INFINITY;
        problem.bias.is_none_or(|bias| j < bias.keys && (0..bias.heads).any(allows))
    };
    let key = |j| {
        let distance = p.abs_diff(j as i128) as f64;
        Ok(Key { tensor: K, format: problem.format, place: place(j)?, biased: biased(j), j, distance })
    };
    let mut keys = Vec::new();
    memory::extend(&mut keys, range.filter(|&j| sees(j) && in_chunk(j) && is_allowed(j)).map(key)).map(|()| keys)
}

/// Appends one pool's keys to `keys`.
fn select(
    problem: &Problem,
    views: &Views,
    query: Query,
    position: i128,
    Pool { format, pages, page_size, selection }: Pool,
    [tensor, indices, counts, table]: [Operand; 4],
    keys: &mut Vec<Key>,
) -> Result<()> {
    let key = |page, row| Key { tensor, format, place: [page, row], biased: false, j: 0, distance: 0.0 };
    let seen = (position + 1).max(0) as usize;
    let list = |topk, lens| {
        let count = if lens { views[counts].length(topk, &query.at(problem, &[])) } else { topk };
        (0..count).filter_map(move |n| usize::try_from(views[indices].int(&query.at(problem, &[n]))).ok())
    };
    let rows = match selection {
        Selection::Listed { topk, lens } => {
            let slots = list(topk, lens).filter(|&slot| slot < pages * page_size);
            return memory::extend(keys, slots.map(|slot| Ok(key(slot / page_size, slot % page_size))));
        }
        Selection::Logical { topk, lens, max_pages } => {
            let found = list(topk, lens).filter(|&j| j < max_pages * page_size).filter_map(|j| {
                let page = usize::try_from(views[table].int(&[query.sequence, j / page_size])).ok()?;
                (page < pages).then(|| Ok(key(page, j % page_size)))
            });
            return memory::extend(keys, found);
        }
        Selection::Window { len, .. } => seen.saturating_sub(len)..seen,
        Selection::Compressed { ratio, max_pages } => 0..(seen / ratio).min(max_pages * page_size),
    };
    let page = |j| views[table].int_in(0..pages, &[query.sequence, j / page_size]);
    memory::extend(keys, rows.map(|j| Ok(key(page(j)?, j % page_size))))
}
