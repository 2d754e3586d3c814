//! The arguments of attention over dense, ragged or paged keys, on every architecture.

use crate::epilogue::Outputs;
use crate::kv::{Operand, Pages, Rope};
use crate::math::mask::Mask;
use crate::math::score_mod::ScoreMod;
use crate::math::softmax::Units;
use crate::pipeline::{Batch, Call, Schedule, TokenTile, Work};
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
        self.batch.has_device_lengths()
    }

    fn is_listed(&self) -> bool {
        false
    }

    fn most_blocks(&self, all: &TokenTile, keys: u32, memory: impl Memory) -> u32 {
        let seen = self.mask.seen(all.queries.len(), self.batch.keys(all.sequence, memory).len());
        // A tile's keys may start within a block, and so touch one more.
        let of_one_tile = self.mask.reach(self.schedule.tile_tokens, MAX_KEYS).div_ceil(keys) + 1;
        (seen.end.div_ceil(keys) - seen.start / keys).clamp(1, of_one_tile)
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
            kv_outer: if self.batch.cu_seqlens_k == 0 { tile.sequence } else { 0 },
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
