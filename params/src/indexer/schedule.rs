//! Which CTA scores which blocks, by the lengths on the device.
//!
//! Tiles are either dealt whole, in turn, or laid end to end and cut into an equal share for each CTA, as in stream-K.

use super::BLOCK;
use crate::pipeline::Batch;
use crate::tensor::Memory;
use crate::{Divisor, Span};

/// What a tile takes beside its blocks, in blocks.
const TILE_COST: u32 = 3;
/// What splitting takes beside its blocks: a second selection, and the merge.
const SPLIT_COST: u32 = 16;
/// The same where the parts are short, so that only the merge selects.
const SHORT_SPLIT_COST: u32 = 4;

/// The tiles of a call. Those of a ragged batch are numbered with gaps, so that no table of them is needed.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Tiles {
    /// Its `kv_lens` count tokens, and its `kv_tokens` keys.
    pub batch: Batch,
    /// How many numbers there are.
    pub count: u32,
    /// The keys that a row chooses.
    pub topk: u32,
    rows: Divisor,
    /// The tiles of a sequence of dense queries.
    per_sequence: Divisor,
    ratio: Divisor,
    /// Whether memory bounds the scoring, so that an SM gets faster as others fall idle.
    is_bound_by_memory: bool,
}

/// Some blocks of a tile.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Work {
    /// Its sequence.
    pub sequence: u32,
    /// Its first row, along the token dimension of `q`.
    pub token: u32,
    /// Its rows; 0 ends the CTA's work.
    pub rows: u32,
    /// The tokens of the sequence up to and including its first row. Senseless lengths can make it negative.
    pub tokens: i32,
    /// If the tile is split, the share of each CTA, and else 0.
    pub share: u32,
    /// If it is split, where it starts when the tiles are laid end to end.
    pub start: u32,
    /// Empty if no row sees more than `topk` keys: they are then all chosen, and need no scores.
    pub blocks: Span,
}

impl Work {
    /// Its length when the tiles are laid end to end.
    pub fn cost(&self) -> u32 {
        if self.rows == 0 { 0 } else { self.blocks.len() + TILE_COST }
    }
}

impl Tiles {
    /// The tiles of `rows` rows, with `ratio` tokens to a key. The tokens, with `rows - 1` more for each sequence, are
    /// fewer than 2^31.
    pub fn new(batch: Batch, is_ragged: bool, rows: u32, ratio: u32, topk: u32, is_bound_by_memory: bool) -> Self {
        let per_sequence = batch.q_tokens.div_ceil(rows).max(1);
        let count = match is_ragged {
            true if batch.size > 0 => (batch.q_tokens + batch.size * (rows - 1)) / rows,
            _ => batch.size * per_sequence,
        };
        let [rows, per_sequence, ratio] = [rows, per_sequence, ratio].map(Divisor::new);
        Self { batch, count, topk, rows, per_sequence, ratio, is_bound_by_memory }
    }

    /// Whether splitting among `ctas` may be worth its launch: the rows may be long, or they are few.
    pub fn may_gain_from_splitting(&self, ctas: Divisor, short: u32) -> bool {
        let blocks = self.batch.kv_tokens.div_ceil(BLOCK);
        let [total, most] = [self.count, 1].map(|tiles| tiles * (blocks + TILE_COST));
        self.batch.kv_tokens > self.topk
            && (blocks > SPLIT_COST || Splitting::IfFaster.share(self, ctas, short, [total, most]) > 0)
    }

    /// Whether the costs of all tiles are sure to add up to less than 2^30.
    pub fn can_be_split(&self) -> bool {
        u64::from(self.count) * u64::from(self.batch.kv_tokens.div_ceil(BLOCK) + TILE_COST) < 1 << 30
    }

    /// The keys that `row` of a tile sees.
    pub fn visible(&self, work: &Work, row: u32) -> u32 {
        let [keys, _] = self.ratio.divide(work.tokens.wrapping_add_unsigned(row).max(0) as u32);
        if row < work.rows { keys.min(self.batch.kv_tokens) } else { 0 }
    }

    /// The keys that its last row sees.
    pub fn keys(&self, work: &Work) -> u32 {
        self.visible(work, work.rows.wrapping_sub(1))
    }

    /// The whole of tile `number`, which is below the count. It may have no rows.
    pub fn tile(&self, number: u32, memory: impl Memory) -> Work {
        let [sequence, index] = match self.batch.cu_seqlens_q {
            0 => self.per_sequence.divide(number),
            _ => self.search(number, memory),
        };
        let (queries, first) = (self.batch.queries(sequence, memory), index * self.rows.value());
        let left = queries.len().saturating_sub(first);
        // SAFETY: there is a length for each sequence.
        let kv_len = unsafe { memory.read_clamped(self.batch.kv_lens, sequence, i32::MAX as u32) };
        let (token, rows) = (queries.start + first, left.min(self.rows.value()));
        let work = Work { sequence, token, rows, tokens: (kv_len + 1).wrapping_sub(left) as i32, ..Work::default() };
        let keys = self.keys(&work);
        Work { blocks: Span::new(0, if keys > self.topk { keys.div_ceil(BLOCK) } else { 0 }), ..work }
    }

    /// The ragged sequence that a number belongs to, and which of its tiles that is.
    fn search(&self, number: u32, memory: impl Memory) -> [u32; 2] {
        let first_number = |sequence: u32| {
            // SAFETY: there is an offset for each sequence.
            let start = unsafe { memory.read_clamped(self.batch.cu_seqlens_q, sequence, self.batch.q_tokens) };
            self.rows.divide(start + sequence * (self.rows.value() - 1))[0]
        };
        let (mut low, mut high) = (0, self.batch.size);
        while high - low > 1 {
            let middle = (low + high) / 2;
            (low, high) = if first_number(middle) <= number { (middle, high) } else { (low, middle) };
        }
        // A number before the first sequence's becomes one past its last.
        [low, number.wrapping_sub(first_number(low)).min(self.count)]
    }
}

/// Whether a call's tiles are split.
#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Splitting {
    /// They are not, and there is no workspace.
    Never,
    /// They are if that is faster for the lengths.
    IfFaster,
    /// They are.
    Always,
}

impl Splitting {
    /// The share of each of `ctas`, or 0 to deal the tiles whole. The tiles cost `total`, and none more than `most`.
    /// Shares of up to `short` blocks make [short parts](super::Lists).
    pub fn share(self, tiles: &Tiles, ctas: Divisor, short: u32, [total, most]: [u32; 2]) -> u32 {
        let [share, turns] = [total, tiles.count].map(|all| ctas.divide(all + (ctas.value() - 1))[0]);
        let overhead = if share <= short { SHORT_SPLIT_COST } else { SPLIT_COST };
        let gain = if tiles.is_bound_by_memory { most / 8 } else { 0 };
        // Whole tiles start at the same keys, which then come from L2.
        let is_faster = share + share / 16 + overhead + gain < turns * most;
        match self {
            Self::IfFaster if is_faster => share,
            Self::Always => share,
            _ => 0,
        }
    }
}

/// A CTA's way through the tiles.
pub struct Walk {
    /// The next tile.
    tile: u32,
    /// Where it starts, when they are laid end to end. With whole tiles it stays 0.
    position: u32,
    /// The CTA's share of that line.
    share: Span,
}

impl Walk {
    /// Through every so many whole tiles, from number `cta` on.
    pub fn whole(cta: u32) -> Self {
        Self { tile: cta, position: 0, share: Span::ALL }
    }

    /// Through a `share`, from a `tile` that starts at `position`, which is not past it.
    pub fn sharing(share: Span, tile: u32, position: u32) -> Self {
        Self { tile, position, share }
    }

    /// The next work.
    pub fn next(&mut self, tiles: &Tiles, ctas: u32, memory: impl Memory) -> Work {
        let is_whole = self.share.end == Span::ALL.end;
        while self.tile < tiles.count && self.position < self.share.end {
            let (tile, start) = (tiles.tile(self.tile, memory), self.position);
            self.tile += if is_whole { ctas } else { 1 };
            self.position += if is_whole { 0 } else { tile.cost() };
            let end = start + tile.blocks.end;
            let own = Span::new(self.share.start.max(start) - start, self.share.end.min(end) - start);
            let is_first = self.share.contains(start);
            if (tile.rows > 0) & (is_first | !own.is_empty()) {
                let share = if is_first & (end <= self.share.end) { 0 } else { self.share.len() };
                return Work { blocks: own, share, start, ..tile };
            }
        }
        Work::default()
    }
}
