//! Which blocks of a tile one sub-tile meets, and how.

use fmha_params::Span;
use fmha_params::attention::Args;
use fmha_params::pipeline::Work;

use super::config::{FOLDS_SOFTCAP, IS_CONVERTED, KEYS, QueryTile, TILING};
use super::staged_bias;
use crate::math::head_scale::TileScale;
use crate::math::scores;
use crate::pipeline::ring::{Consumer, Held};
use crate::pipeline::work::SharedWork;
use crate::ptx::warp;

/// Whether a sub-tile leaves out the last blocks of a tile if none of its rows sees them.
const TRIMS: bool = TILING.trims_subtiles();

/// Beside the warps that copy there are no registers for a lazy softmax, and those warps set the speed anyway.
const HAS_PLAIN_STEPS: bool = TILING.softmax && !IS_CONVERTED;

/// What the main loop keeps of a tile.
pub struct BlockRange {
    pub work: Held<SharedWork>,
    /// Of the blocks that this sub-tile meets.
    pub end: u32,
    /// Of those that every sub-tile meets.
    common_end: u32,
    /// The blocks that this sub-tile need not mask.
    pub unmasked: Span,
    /// The blocks that need nothing but the two products and a lazy softmax.
    pub plain: Span,
    pub scale: TileScale,
}

impl BlockRange {
    /// One with no blocks, whose `work` is never read.
    pub fn none(work: Held<SharedWork>) -> Self {
        Self { work, end: 0, common_end: 0, unmasked: Span::default(), plain: Span::default(), scale: TileScale::NONE }
    }

    /// Waits for the next tile and for the `subtile`'s Q. Gives the first block too.
    pub fn wait(
        args: &Args,
        subtile: u32,
        works: &mut Consumer<SharedWork>,
        queries: &mut Consumer<QueryTile>,
    ) -> (u32, Self) {
        let held = works.wait();
        let work = held.buffer.read();
        let blocks = warp::uniform_span(work.blocks);
        if blocks.is_empty() {
            return (0, Self::none(held));
        }
        let tokens_of = |subtile| args.schedule.tokens_of_subtile(subtile);
        let end_of = |subtile| if TRIMS { work.blocks_end_for(tokens_of(subtile), KEYS) } else { blocks.end };
        // The first sub-tile sees the fewest keys, unless the last has no tokens.
        let [end, common_end] = [end_of(subtile), end_of(0).min(end_of(TILING.subtiles - 1))].map(warp::uniform);
        let unmasked = warp::uniform_span(scores::unmasked_blocks(args, &work, tokens_of(subtile), KEYS));
        let scale = TileScale::new(args, work.kv_head);
        let may_be_plain = !args.units.has_score_mod & !scale.is_odd & (args.units.rescale_threshold != 0.0);
        let plain = Span::new(unmasked.start, if may_be_plain { unmasked.end.min(end - 1).min(common_end) } else { 0 });
        let plain = if HAS_PLAIN_STEPS { plain } else { Span::default() };
        let plain = if TILING.modifiers { folded_turns(args, &work, blocks, unmasked) } else { plain };
        let _ = queries.wait();
        (blocks.start, Self { work: held, end, common_end, unmasked, plain, scale })
    }

    /// The block of a `turn` in a kernel that goes backwards, where `end` and `plain` count turns.
    pub fn block_of(&self, turn: u32) -> u32 {
        self.work.buffer.read().blocks.start + (self.end - 1 - turn)
    }

    pub fn exists(&self) -> bool {
        self.end != 0
    }

    /// Whether every sub-tile meets `block`.
    pub fn is_common(&self, block: u32) -> bool {
        !TRIMS || block < self.common_end
    }

    /// How many blocks follow this sub-tile's last, for the others.
    pub fn blocks_left_out(&self) -> u32 {
        if TRIMS { warp::uniform(self.work.buffer.read().blocks.end) - self.end } else { 0 }
    }
}

/// The turns in which a kernel for score modifiers can fold the call's one into a lazy softmax.
fn folded_turns(args: &Args, work: &Work, blocks: Span, unmasked: Span) -> Span {
    let score_mod = &args.score_mod;
    let before_rows = warp::uniform((args.mask.position(work.view).saturating_add(1)).max(0) as u32 / KEYS);
    let end = unmasked.end.min(blocks.end).min(if score_mod.alibi.is_active() { before_rows } else { u32::MAX });
    let (start, sum) = (unmasked.start.max(blocks.start), blocks.start + blocks.end);
    let can_fold = args.units.may_fold
        & (FOLDS_SOFTCAP | !score_mod.softcap.is_active())
        & (!score_mod.bias.is_active() | staged_bias::is_used(args));
    if can_fold & (start < end) { Span::new(sum - end, sum - start) } else { Span::default() }
}
