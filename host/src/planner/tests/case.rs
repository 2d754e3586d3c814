//! Random calls, with the lengths that the device would hold.

use std::fmt;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};

use fastrand::Rng;
use fmha_params::{MAX_KEYS, Span};

use crate::lowering::Target;
use crate::{Arch, DType, Format, Keys, Mask, Operand, Pool, Problem, Queries, Selection};

/// Runs `property` once for each of so many seeds. A failure names its seed and the last case that was shown.
pub fn for_seeds(seeds: u64, mut property: impl FnMut(&mut Rng, &mut dyn FnMut(&Case))) {
    for seed in 0..seeds {
        let mut shown = None;
        let run = || property(&mut Rng::with_seed(seed), &mut |case| shown = Some(case.clone()));
        assert!(catch_unwind(AssertUnwindSafe(run)).is_ok(), "seed {seed}: {shown:?}");
    }
}

pub fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

/// A number in `1..=most`, of any magnitude alike.
pub fn up_to(rng: &mut Rng, most: u32) -> u32 {
    let top = 1 << rng.u32(..=most.next_power_of_two().ilog2());
    (if rng.u8(..4) == 0 { top } else { rng.u32(top / 2 + 1..=top) }).min(most)
}

/// All of a call that does not depend on the batch. The sizes of its queries and keys are yet to be set.
#[derive(Clone, Copy, Debug)]
pub struct Layer {
    pub problem: Problem,
    pub gpu: Target,
}

impl Layer {
    pub const PAGED: Keys = Keys::Paged { pages: 1 << 16, page_size: 64, max_pages: 0 };

    pub fn new(arch: Arch, [heads, kv_heads, head_dim]: [usize; 3], keys: Keys) -> Self {
        let problem = Problem::new(DType::Bf16, heads, head_dim, Queries::Dense { batch: 0, len: 0 }, keys);
        Self { problem: problem.kv_heads(kv_heads).k_as_v(head_dim >= 512), gpu: Target::usual(arch) }
    }

    /// One with the planner's own splits, on a whole GPU.
    pub fn random(rng: &mut Rng) -> Self {
        let arch = pick(rng, &[Arch::Sm80, Arch::Sm90, Arch::Sm100]);
        let mut layer = if rng.u8(..4) == 0 { Self::sparse(rng, arch) } else { Self::dense(rng, arch) };
        layer.problem.sink = rng.bool();
        layer.gpu.sm_count = pick(rng, &[78, 108, 132, 132, 148]);
        layer
    }

    /// The same, at times with `max_sms`, fixed splits or batch invariance.
    pub fn with_options(rng: &mut Rng) -> Self {
        let mut layer = Self::random(rng);
        layer.problem.max_sms = (rng.u8(..4) == 0).then(|| up_to(rng, 140) as usize);
        layer.problem.splits = (rng.u8(..6) == 0).then(|| up_to(rng, 300) as usize);
        layer.problem.batch_invariant = rng.u8(..5) == 0;
        layer
    }

    fn dense(rng: &mut Rng, arch: Arch) -> Self {
        let paged = Keys::Paged { pages: 1 << 16, page_size: pick(rng, &[1, 16, 64, 256]), max_pages: 0 };
        let keys = pick(rng, &[Keys::Dense { len: 0 }, Keys::Ragged { total: 0, max_len: 0 }, paged, paged]);
        let [heads, kv_heads] = pick(rng, &[[1, 1], [8, 8], [32, 8], [28, 4], [64, 4], [64, 8], [71, 1], [40, 40]]);
        let (gqa, mla) = (
            [heads, kv_heads, pick(rng, &[64, 80, 128, 128, 128, 192, 256])],
            [pick(rng, &[16, 64, 128]), 1, pick(rng, &[512, 576])],
        );
        let mut layer = Self::new(arch, pick(rng, &[gqa, gqa, gqa, mla]), keys);
        let [left, right] = [1 << 18, 1 << 10].map(|most| up_to(rng, most) as usize);
        let segmented = Mask::Segmented { n_comp: left, swa_len: rng.bool().then_some(right), causal: rng.bool() };
        let (causal, window) = (Mask::Causal, Mask::Window(left));
        let problem = &mut layer.problem;
        problem.mask = pick(rng, &[Mask::None, causal, causal, causal, window, Mask::Band { left, right }, segmented]);
        problem.kv_lens = matches!(keys, Keys::Dense { .. }) && rng.bool();
        problem.dtype = pick(rng, &[DType::Bf16, DType::F16]);
        problem.format = pick(rng, &[Format::Plain, Format::Plain, Format::Plain, Format::Fp8]);
        problem.v_dim = if problem.head_dim == 192 { 128 } else { problem.v_dim };
        layer
    }

    fn sparse(rng: &mut Rng, arch: Arch) -> Self {
        let (dim, format) =
            pick(rng, &[(512, Format::Plain), (576, Format::Plain), (512, Format::Fp8V4), (576, Format::Fp8V32)]);
        let listed = Selection::Listed { topk: 0, lens: rng.u8(..4) != 0 };
        let window = Selection::Window { len: pick(rng, &[1, 128, 1000]), max_pages: 0 };
        let compressed = Selection::Compressed { ratio: pick(rng, &[4, 128]), max_pages: 0 };
        let logical = Selection::Logical { topk: 0, lens: rng.bool(), max_pages: 0 };
        let layers = [[listed; 2], [window, compressed], [window, logical], [window, listed], [logical, listed]];
        let [pool, extra] = pick(rng, &layers).map(|it| Pool::new(format, 4096, 64, it));
        let keys = Keys::Gathered { pool, extra: (rng.u8(..4) != 0).then_some(extra) };
        let mut layer = Self::new(arch, [pick(rng, &[8, 16, 24, 64, 128]), 1, dim], keys);
        layer.problem.dtype = if format == Format::Plain && rng.bool() { DType::F16 } else { DType::Bf16 };
        layer
    }

    /// Its call over `sequences`, planned for `capacity` keys in each. Queries are ragged if they differ or if asked.
    pub fn call(self, mut sequences: Vec<Sequence>, capacity: u32, is_ragged: bool) -> Case {
        let (mut problem, batch, room) = (self.problem, sequences.len(), capacity as usize);
        let (total, max_len) = (sequences.iter().map(|it| it.queries as usize).sum(), sequences[0].queries as usize);
        let max_len = sequences.iter().fold(max_len, |most, it| most.max(it.queries as usize));
        problem.queries = match is_ragged || total != batch * max_len {
            true => Queries::Ragged { batch, total, max_len },
            false => Queries::Dense { batch, len: max_len },
        };
        let sized = |pool: Pool, topk: usize| {
            let max_pages = room.div_ceil(pool.page_size);
            let selection = match pool.selection {
                Selection::Listed { lens, .. } => Selection::Listed { topk, lens },
                Selection::Logical { lens, .. } => Selection::Logical { topk, lens, max_pages },
                Selection::Window { len, .. } => Selection::Window { len, max_pages },
                Selection::Compressed { ratio, .. } => {
                    Selection::Compressed { ratio, max_pages: max_pages.div_ceil(ratio) }
                }
            };
            Pool { selection, ..pool }
        };
        problem.keys = match problem.keys {
            Keys::Dense { .. } => Keys::Dense { len: room },
            Keys::Ragged { .. } => {
                Keys::Ragged { total: sequences.iter().map(|it| it.keys as usize).sum(), max_len: room }
            }
            Keys::Paged { pages, page_size, .. } => {
                Keys::Paged { pages, page_size, max_pages: room.div_ceil(page_size) }
            }
            Keys::Gathered { pool, extra } => {
                // The first pool's capacity must lead to the same lists again, and a window's is whole pages.
                let topk = (sized(pool, room).capacity() as usize).min(48 << 10);
                Keys::Gathered { pool: sized(pool, topk), extra: extra.map(|extra| sized(extra, topk.div_ceil(4))) }
            }
        };
        if matches!(problem.keys, Keys::Dense { .. }) && !problem.kv_lens {
            sequences.iter_mut().for_each(|sequence| sequence.keys = capacity);
        }
        Case { problem, target: self.gpu.confined(problem.max_sms), sequences, first_token: 0 }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Sequence {
    pub queries: u32,
    pub keys: u32,
}

#[derive(Clone)]
pub struct Case {
    pub problem: Problem,
    pub target: Target,
    pub sequences: Vec<Sequence>,
    /// The padding before the first sequence of a ragged `q`.
    pub first_token: u32,
}

impl Case {
    /// A call of `layer` that takes about so many `steps` of the tile scheduler at most.
    pub fn random(rng: &mut Rng, layer: Layer, steps: u64) -> Self {
        loop {
            let (batch, longest, draft) = (up_to(rng, 1024), up_to(rng, MAX_KEYS), up_to(rng, 8));
            let (usual, [query_form, key_form]) = (up_to(rng, longest), [rng.u8(..6), rng.u8(..5)]);
            let (prefill, alignment, long) = (up_to(rng, 4096), pick(rng, &[1, 512]), rng.u32(..batch));
            let sequence = |index| {
                let queries = match query_form {
                    0 | 1 => draft,
                    2 => rng.u32(..=draft),
                    3 => prefill.next_multiple_of(alignment),
                    _ if rng.u32(..batch) < 2 => up_to(rng, 4096),
                    _ => rng.u32(1..=draft),
                };
                let keys = match key_form {
                    0 => longest,
                    1 => up_to(rng, longest + 1) - 1,
                    2 if query_form > 2 => queries,
                    _ if index == long => longest,
                    _ => rng.u32(..=usual),
                };
                Sequence { queries, keys }
            };
            let sequences: Vec<_> = (0..batch).map(sequence).collect();
            let tight = sequences.iter().fold(1, |most, it| most.max(it.keys));
            let capacity = pick(rng, &[tight, tight, (16 * tight).min(MAX_KEYS), MAX_KEYS]);
            let mut case = layer.call(sequences, capacity, rng.bool());
            if let (Queries::Ragged { total, max_len, .. }, 0) = (&mut case.problem.queries, rng.u8(..3)) {
                // A server plans for more tokens than it has, and may not know the longest sequence.
                case.first_token = rng.u32(..3);
                *total += (case.first_token + up_to(rng, 512)) as usize;
                *max_len = pick(rng, &[*max_len, *total]);
            }
            if case.problem.queries.tokens() > 0 && case.problem.layouts().is_ok() && case.steps() <= steps {
                return case;
            }
        }
    }

    /// About how many tiles, splits and segments it has.
    pub fn steps(&self) -> u64 {
        let Problem { heads, kv_heads, keys, splits, batch_invariant, .. } = self.problem;
        let (rows, segment) = (if keys.pools().count() > 0 { 16 } else { 64 }, if batch_invariant { 11 } else { 15 });
        let steps = |it: &Sequence| {
            let tiles = (it.queries as usize * heads / kv_heads).div_ceil(rows) * kv_heads;
            (tiles * (splits.unwrap_or(1) + (it.keys >> segment) as usize)) as u64
        };
        self.sequences.iter().map(steps).sum()
    }

    /// Where each sequence starts among all tokens of `q`, and where the last one ends.
    pub fn query_offsets(&self) -> Vec<u32> {
        offsets(self.first_token, self.sequences.iter().map(|it| it.queries))
    }

    pub fn key_offsets(&self) -> Vec<u32> {
        offsets(0, self.sequences.iter().map(|it| it.keys))
    }

    /// The pages of each sequence, and the keys in its last. There are none unless the keys are paged.
    pub fn pages(&self) -> impl Iterator<Item = [u32; 2]> {
        let size = if let Keys::Paged { page_size, .. } = self.problem.keys { Some(page_size as u32) } else { None };
        self.sequences
            .iter()
            .filter_map(move |it| Some([it.keys.div_ceil(size?), it.keys.saturating_sub(1) % size? + 1]))
    }

    /// The contents of a tensor of lengths, or `None` for any other.
    pub fn lengths(&self, operand: Operand) -> Option<Vec<u32>> {
        let listed = |pool: usize| {
            let mut lens = vec![0; self.first_token as usize];
            for &sequence in &self.sequences {
                lens.extend((0..sequence.queries).map(|token| self.visible(sequence, token)[pool].len()));
            }
            lens.resize(self.problem.queries.tokens(), 77);
            lens
        };
        Some(match operand {
            Operand::CuSeqlensQ => self.query_offsets(),
            Operand::CuSeqlensK => self.key_offsets(),
            Operand::KvLens => self.sequences.iter().map(|it| it.keys).collect(),
            Operand::PageOffsets => offsets(0, self.pages().map(|[count, _]| count)),
            Operand::LastPageLens => self.pages().map(|[_, last]| last).collect(),
            Operand::TopkLens => listed(0),
            Operand::ExtraTopkLens => listed(1),
            _ => return None,
        })
    }

    /// What a `token` of `sequence` sees of its keys or its first pool, and of its second. This follows the
    /// documentation of [`Mask`] and [`Selection`], and shares no code with the kernels.
    pub fn visible(&self, Sequence { queries, keys }: Sequence, token: u32) -> [Span; 2] {
        let (at, stored) = (i64::from(keys) - i64::from(queries) + i64::from(token), i64::from(keys));
        let within = |range: Range<i64>, most: i64| {
            let [start, end] = [range.start, range.end].map(|key| key.clamp(0, most) as u32);
            if start < end { Span::new(start, end) } else { Span::default() }
        };
        let Keys::Gathered { pool, extra } = self.problem.keys else {
            let range = match self.problem.mask {
                Mask::None => 0..stored,
                Mask::Causal => 0..at + 1,
                Mask::Window(len) => at + 1 - len as i64..at + 1,
                Mask::Band { left, right } => at - left as i64..at + 1 + right as i64,
                Mask::Segmented { n_comp, swa_len, causal } => {
                    let valid = swa_len.map_or(stored, |len| len as i64);
                    0..n_comp as i64 + if causal { valid.min(i64::from(token) + 1) } else { valid }
                }
            };
            return [within(range, stored), Span::default()];
        };
        let entries = |pool: Pool, listed: u32| match pool.selection {
            Selection::Listed { topk, lens } | Selection::Logical { topk, lens, .. } => {
                within(0..if lens { listed.into() } else { topk as i64 }, topk as i64)
            }
            Selection::Window { len, .. } => within(at + 1 - len as i64..at + 1, stored),
            Selection::Compressed { ratio, .. } => within(0..(at + 1) / ratio as i64, stored),
        };
        [entries(pool, keys.saturating_sub(token)), extra.map_or(Span::default(), |extra| entries(extra, keys / 4))]
    }
}

fn offsets(first: u32, lengths: impl Iterator<Item = u32>) -> Vec<u32> {
    let mut end = first;
    let ends = lengths.map(|len| {
        end = end.wrapping_add(len);
        end
    });
    [first].into_iter().chain(ends).collect()
}

impl fmt::Debug for Case {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Problem { heads, kv_heads, head_dim, dtype, format, mask, queries, keys, splits, .. } = self.problem;
        let Target { arch, sm_count, is_confined, .. } = self.target;
        let mut lengths: Vec<_> = self.sequences.iter().map(|it| (it.queries, it.keys)).collect();
        lengths.sort_unstable_by_key(|&(queries, keys)| std::cmp::Reverse(u64::from(queries) * u64::from(keys)));
        write!(f, "{arch:?} with {sm_count} SMs (confined: {is_confined}), {heads}/{kv_heads} heads of {head_dim}, ")?;
        write!(f, "{dtype}, {format:?}, {mask:?}, {queries:?}, {keys:?}, splits {splits:?}, ")?;
        write!(f, "invariant: {}, largest {:?}", self.problem.batch_invariant, &lengths[..lengths.len().min(3)])
    }
}
