//! A call of the indexer with its inputs, and the check of its lists.

use fmha::Operand::{self, CuSeqlensQ, K, KvLens, NewK, Out, PageTable, Q, QScale, Slots, Weights};
use fmha::{Append, DType, Format, IndexTopk, Keys, Queries, Tensors, bf16, reference};
use rand::RngExt;
use rand::seq::SliceRandom;

use crate::harness::{Data, Image, Outcome, POISON, Strides, Target, ensure, noting, rng};

const DIM: usize = 128;
/// The different keys of [`Scores::Tied`].
const KINDS: usize = 5;

/// How a row's scores are made.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Scores {
    /// From normal queries, keys and weights.
    Normal,
    /// They rise along the row, so that nearly every key beats the threshold.
    Rising,
    /// A few keys are repeated.
    Tied,
    /// Each group of 32 channels has a size of its own, up to 2^40 from the others, or is zeros.
    Spread,
    /// A third of the keys hold a NaN, and a third of the pages lie outside the pool.
    Broken,
    /// One channel has nearly all of every product, beside which Hopper's FP8 products cut the others short. In queries 0
    /// and 2 of every eight, one head has nearly all of the score too: by its weight, and by its size.
    Dominated,
    /// From small whole numbers, which nothing rounds. Many different keys tie.
    Whole,
}

#[derive(Debug, Clone)]
pub struct IndexCase {
    pub index: IndexTopk,
    /// The queries and the tokens of each sequence.
    pub lengths: Vec<(usize, usize)>,
    /// The ragged rows before the first sequence.
    pub padding: usize,
    pub scores: Scores,
    pub strides: Strides,
    pub seed: u64,
}

impl IndexCase {
    /// The queries are ragged unless all sequences have as many. A `page_size` of 0 makes the keys dense.
    pub fn new(format: Format, lengths: &[(usize, usize)], ratio: usize, page_size: usize, topk: usize) -> Self {
        let (batch, max_len) = (lengths.len(), lengths.iter().map(|it| it.0).max().unwrap_or(0));
        let queries = match lengths.iter().all(|it| it.0 == max_len) {
            true => Queries::Dense { batch, len: max_len },
            false => Queries::Ragged { batch, total: lengths.iter().map(|it| it.0).sum(), max_len },
        };
        let counts = lengths.iter().map(|it| it.1 / ratio);
        let keys = if page_size == 0 {
            Keys::Dense { len: counts.max().unwrap_or(0) }
        } else {
            let pages = counts.map(|count| count.div_ceil(page_size));
            Keys::Paged { pages: pages.clone().sum::<usize>() + 1, page_size, max_pages: pages.max().unwrap_or(0) + 1 }
        };
        let index = IndexTopk::new(format, 64, queries, keys, topk).compress_ratio(ratio);
        Self { index, lengths: lengths.to_vec(), padding: 0, scores: Scores::Normal, strides: Strides::Packed, seed: 0 }
    }

    /// With four tokens to a key.
    pub fn paged(format: Format, lengths: &[(usize, usize)], page_size: usize, topk: usize) -> Self {
        Self::new(format, lengths, 4, page_size, topk)
    }

    pub fn with(self, change: impl FnOnce(IndexTopk) -> IndexTopk) -> Self {
        Self { index: change(self.index), ..self }
    }

    pub fn splits(self, splits: usize) -> Self {
        self.with(|index| index.splits(splits))
    }

    pub fn scores(self, scores: Scores) -> Self {
        Self { scores, ..self }
    }

    pub fn heads(mut self, heads: usize) -> Self {
        self.index.heads = heads;
        self
    }

    /// Makes the queries ragged, between so many rows of no sequence.
    pub fn padded(mut self, [before, after]: [usize; 2]) -> Self {
        let queries = self.index.queries;
        let total = before + queries.tokens() + after;
        self.index.queries = Queries::Ragged { batch: queries.batch(), total, max_len: queries.max_len() };
        Self { padding: before, ..self }
    }

    /// Everything that no query may see stays NaN.
    pub fn image(&self) -> Outcome<Image> {
        let (mut image, mut rng) = (Image::new(&self.index.layouts()?, self.strides, false), rng(self.seed));
        let &[pages, page_size, ..] = image.layout(K).shape() else { unreachable!() };
        let (mut free, mut start): (Vec<_>, _) = ((0..pages).collect(), self.padding);
        free.shuffle(&mut rng);
        for (sequence, &(queries, tokens)) in self.lengths.iter().enumerate() {
            image.set_ints(KvLens, &[sequence], &[tokens as i32]);
            for query in 0..queries {
                let place = if image.has(CuSeqlensQ) { vec![start + query] } else { vec![sequence, query] };
                self.set_query(&mut image, &place, [sequence, query]);
            }
            if image.has(CuSeqlensQ) {
                image.set_ints(CuSeqlensQ, &[sequence], &[start as i32, (start + queries) as i32]);
            }
            start += queries;
            let keys: Vec<_> = (0..tokens / self.index.compress_ratio).map(|j| self.key(sequence, j)).collect();
            for (column, keys) in keys.chunks(page_size.max(1)).enumerate() {
                let page = if image.has(PageTable) { free.pop().ok_or("the pool is too small")? } else { sequence };
                write_page(&mut image, self.index.format, page, keys)?;
                if image.has(PageTable) {
                    let is_bad = self.scores == Scores::Broken && rng.random_ratio(1, 3);
                    let entry = if is_bad { [-1, pages as i32, i32::MAX][column % 3] } else { page as i32 };
                    image.set_ints(PageTable, &[sequence, column], &[entry]);
                }
            }
        }
        Ok(image)
    }

    fn normal(&self, operand: Operand, place: [usize; 3], len: usize) -> Vec<f32> {
        let values = Data::Normal.row(self.seed, operand, place, len);
        if self.scores == Scores::Whole { values.into_iter().map(f32::round).collect() } else { values }
    }

    fn set_query(&self, image: &mut Image, place: &[usize], [sequence, query]: [usize; 2]) {
        let heads = self.index.heads;
        let normal = |operand| self.normal(operand, [sequence, query, 0], heads);
        let mut weights = normal(Weights);
        for (head, weight) in weights.iter_mut().enumerate() {
            let mut q = self.normal(Q, [sequence, query, head], DIM);
            match self.scores {
                Scores::Rising => (q[0], *weight) = (16.0, weight.abs()),
                Scores::Dominated => {
                    q[0] = 64.0;
                    match query % 8 {
                        _ if head == (37 * query + sequence) % heads => {}
                        0 => *weight /= 4096.0,
                        2 => q.iter_mut().for_each(|value| *value /= 4096.0),
                        _ => {}
                    }
                }
                _ => {}
            }
            image.set(Q, &[place, &[head]].concat(), &q);
        }
        image.set(Weights, place, &weights);
        if image.has(QScale) {
            image.set(QScale, place, &normal(QScale).into_iter().map(f32::abs).collect::<Vec<_>>());
        }
    }

    fn key(&self, sequence: usize, j: usize) -> Vec<f32> {
        let token = if self.scores == Scores::Tied { j % KINDS } else { j };
        let (mut key, mut rng) = (self.normal(K, [sequence, token, 0], DIM), rng((self.seed, j)));
        match self.scores {
            Scores::Rising => key[0] = 2.0 + j as f32 / 8.0,
            Scores::Dominated => key[0] = 32.0,
            Scores::Spread => key.chunks_mut(32).for_each(|group| {
                let size = if rng.random_ratio(1, 4) { 0.0 } else { 2f32.powi(rng.random_range(-10..=30)) };
                group.iter_mut().for_each(|value| *value *= size);
            }),
            Scores::Broken if rng.random_ratio(1, 3) => key[rng.random_range(0..DIM)] = f32::NAN,
            _ => {}
        }
        key
    }
}

/// Encodes the first keys of a page, as `append` does.
pub fn write_page(image: &mut Image, format: Format, page: usize, keys: &[Vec<f32>]) -> Outcome {
    if format == Format::Plain {
        keys.iter().enumerate().for_each(|(row, key)| image.set(K, &[page, row], key));
        return Ok(());
    }
    let &[_, page_size, _, row_bytes] = image.layout(K).shape() else { unreachable!() };
    let rows: Vec<_> = keys.concat().into_iter().map(bf16::from_f32).collect();
    let (slots, mut bytes): (Vec<_>, _) = ((0..keys.len() as i32).collect(), vec![POISON; page_size * row_bytes]);
    let append = Append::new(DType::Bf16, keys.len(), 1, DIM, 1, page_size).format(format);
    reference::append(&append, Tensors::new().input(NewK, &rows).input(Slots, &slots).output(K, &mut bytes))?;
    image.bytes_mut(K, &[page])[..bytes.len()].copy_from_slice(&bytes);
    Ok(())
}

/// The lists of a result, packed.
pub fn lists(result: &Image) -> Vec<i32> {
    result.bits(Out).as_chunks().0.iter().map(|&bits| i32::from_le_bytes(bits)).collect()
}

/// Runs a call once, with a result that is full of 7 before.
pub fn run(target: &Target, index: IndexTopk, image: &Image) -> Outcome<Vec<i32>> {
    let mut image = image.clone();
    image.rows(Out).for_each(|row| image.set_ints(Out, &row, &vec![7; index.topk]));
    Ok(lists(&target.run(&index, &index.arch(target.arch).plan(&target.device)?, &image)?))
}

/// Runs a case, and gives its lists if they are right.
pub fn check(target: &Target, case: &IndexCase) -> Outcome<Vec<i32>> {
    let image = case.image()?;
    let found = run(target, case.index, &image).and_then(|found| judge(case, &image, &found).map(|()| found));
    noting(found, || format!("{case:?}"))
}

pub fn judge(case: &IndexCase, image: &Image, found: &[i32]) -> Outcome {
    let ranking = reference::index_topk(&case.index, image.inputs())?;
    ensure!(case.scores != Scores::Whole || ranking.best == found, "the lists are not exactly those of f64");
    let comparison = ranking.compare(found)?;
    if let Some((token, why)) = comparison.fault {
        return Err(format!("the list of token {token} is wrong: {why}").into());
    }
    let chosen = found.iter().filter(|&&key| key >= 0).count();
    let agrees = comparison.agreement >= 0.99 || chosen < 300 || case.scores != Scores::Normal;
    ensure!(agrees, "only {} of the keys are those of f64", comparison.agreement);
    for list in found.chunks(case.index.topk).filter(|_| case.scores == Scores::Tied) {
        let skips = list.iter().find(|&&key| key >= KINDS as i32 && !list.contains(&(key - KINDS as i32)));
        ensure!(skips.is_none(), "key {skips:?} was chosen before an equal and earlier one");
    }
    Ok(())
}
