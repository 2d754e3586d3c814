//! The arguments of attention over dense, ragged or paged keys, on every architecture.

use crate::epilogue::Outputs;
use crate::kv::{Operand, Pages, Rope};
use crate::math::mask::Mask;
use crate::math::ranges::Ranges;
use crate::math::score_mod::ScoreMod;
use crate::math::softmax::Units;
use crate::pipeline::{Batch, Call, FEW_QUERIES, Schedule, TokenTile, Warp, Work};
use crate::tensor::{Memory, Rows};
use crate::{MAX_KEYS, Span};

/// The argument of an attention kernel and of the combine kernel that may follow it.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
#[expect(missing_docs, reason = "each field is described by its type")]
pub struct Args {
    pub q: Rows,
    pub k: Operand,
    pub v: Operand,
    pub outputs: Outputs,
    pub batch: Batch,
    pub pages: Pages,
    pub score_mod: ScoreMod,
    pub units: Units,
    pub mask: Mask,
    pub schedule: Schedule,
    pub rope: Rope,
    pub ranges: Ranges,
}

impl Args {
    /// The keys that one `token` of `work` sees, under the mask and its own ranges. One past the last counts as the last.
    pub fn keys_of(&self, work: &Work, token: u32, memory: impl Memory) -> Span {
        let token = token.min(work.tokens.saturating_sub(1));
        let query = [work.q_outer, (work.token + token).min(self.batch.q_tokens - 1)];
        let (masked, origin) = (work.view.keys(token), self.ranges.origin(work.key_offset, memory));
        let position = self.mask.position(work.view).wrapping_add((origin + token) as i32);
        // SAFETY: `q` has that token.
        let keys = unsafe {
            self.ranges.narrow(Span::new(masked.start + origin, masked.end + origin), query, position, memory)
        };
        Span::new(keys.start - origin, keys.end - origin)
    }

    /// The lowest start and the highest end that hold a key, for every `step`th of so many `tokens` of `work`, from
    /// `first` on. All lanes give the same `tokens`, or the assembler would take them to diverge.
    fn outer_keys(&self, work: &Work, [first, step, tokens]: [u32; 3], warp: impl Warp) -> [u32; 2] {
        let (mut start, mut end, mut passed) = (u32::MAX, 0, 0);
        while passed < tokens {
            warp.keep_rolled();
            let keys = self.keys_of(work, passed + first, warp);
            (start, end) = if keys.is_empty() { (start, end) } else { (start.min(keys.start), end.max(keys.end)) };
            passed += step;
        }
        [start, end]
    }

    /// The most blocks of `keys` that a tile has, in a sequence of which these keys are `seen`.
    fn most_blocks_in(&self, seen: Span, keys: u32) -> u32 {
        // A tile's keys may start within a block, and so touch one more.
        let of_one_tile = self.mask.reach(self.schedule.tile_tokens, MAX_KEYS).div_ceil(keys) + 1;
        (seen.end.div_ceil(keys) - seen.start / keys).clamp(1, of_one_tile)
    }
}

impl Call for Args {
    const CARRIES: bool = true;

    fn batch(&self) -> &Batch {
        &self.batch
    }

    fn schedule(&self) -> &Schedule {
        &self.schedule
    }

    fn has_device_lengths(&self) -> bool {
        self.batch.has_device_lengths() | self.ranges.is_active()
    }

    fn is_listed(&self) -> bool {
        false
    }

    fn most_blocks(&self, all: &TokenTile, keys: u32, memory: impl Memory) -> u32 {
        self.most_blocks_in(self.work(all, 0, keys, memory).seen, keys)
    }

    fn most_narrowed_blocks(&self, all: &TokenTile, keys: u32, warp: impl Warp) -> u32 {
        let work = self.work(all, 0, keys, warp);
        let mut seen = work.seen;
        if self.ranges.is_active() {
            core::hint::cold_path();
            let [start, end] = self.outer_keys(&work, [0, 1, warp.max(work.tokens).min(FEW_QUERIES)], warp);
            seen = if work.tokens <= FEW_QUERIES { Span::new(start.min(end), end) } else { seen };
        }
        self.most_blocks_in(seen, keys)
    }

    fn narrow<W: Warp>(&self, work: &mut Work, keys: u32, warp: W) {
        if self.ranges.is_active() && work.tokens != 0 {
            core::hint::cold_path();
            let [start, end] = self.outer_keys(work, [warp.lane(), W::LANES, work.tokens], warp);
            let [start, end] = [!warp.max(!start), warp.max(end)];
            let (start, origin) = (start.min(end), self.ranges.origin(start.min(end), warp));
            // The keys right after its last token's are those of later queries, so its last block can be loaded whole.
            let ends_at_own_key = end == (self.mask.position(work.view) as u32).wrapping_add(work.tokens);
            let loaded = if ends_at_own_key & (start < end) { work.seen.end } else { end };
            work.seen = Span::new(start - origin, loaded - origin);
            work.blocks = Span::new(start - origin, end - origin).blocks(keys);
            (work.view, work.key_offset) = (work.view.counted_from(origin), work.key_offset + origin);
        }
    }

    fn work(&self, tile: &TokenTile, head_tile: u32, keys: u32, memory: impl Memory) -> Work {
        let stored = self.batch.keys(tile.sequence, memory);
        let view = self.mask.view(tile.tokens.start, tile.queries.len(), stored.len());
        let tokens = tile.tokens.len();
        let head = head_tile * self.schedule.tile_heads;
        Work {
            blocks: if tokens == 0 { Span::default() } else { view.blocks(Span::new(0, tokens), keys) },
            seen: self.mask.seen(tile.queries.len(), stored.len()),
            view,
            tokens,
            q_outer: tile.q_outer(self),
            token: tile.queries.start.wrapping_add(tile.tokens.start),
            head,
            partial: Work::OUTPUT,
            sum: Work::NO_SUM,
            kv_outer: tile.sequence,
            key_offset: stored.start,
            kv_head: self.schedule.by.group.divide(head)[0],
        }
    }
}

/// The argument of an attention kernel, over dense or sparse KV.
pub trait AttentionCall: Call {
    /// Whether its keys have positions, which most score modifiers need.
    const HAS_POSITIONS: bool;

    /// What both kinds have.
    fn args(&self) -> &Args;

    /// The number of the first key in a `block` of `keys`.
    fn first_key(work: &Work, block: u32, keys: u32) -> u32;

    /// The keys, by those numbers, that one `token` of the tile sees in and around that block.
    fn visible(&self, work: &Work, block: u32, keys: u32, token: u32) -> Span;
}

impl AttentionCall for Args {
    const HAS_POSITIONS: bool = true;

    fn args(&self) -> &Args {
        self
    }

    fn first_key(_: &Work, block: u32, keys: u32) -> u32 {
        block * keys
    }

    fn visible(&self, work: &Work, _: u32, _: u32, token: u32) -> Span {
        work.view.keys(token)
    }
}
