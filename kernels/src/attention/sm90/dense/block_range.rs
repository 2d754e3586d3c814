//! Which blocks of a tile one sub-tile meets, and how.

use fmha_params::Span;
use fmha_params::attention::Args;
use fmha_params::pipeline::Work;

use super::config::{FOLDS_SOFTCAP, HAS_SCHEDULER_WARP, IS_CONVERTED, KEYS, QueryTile, RANGES, TILING};
use super::staged_bias;
use crate::math::head_scale::TileScale;
use crate::math::scores;
use crate::pipeline::ring::{Consumer, Held, STAGE_BARRIER_BYTES};
use crate::pipeline::work::SharedWork;
use crate::ptx::barrier::Barrier;
use crate::ptx::{shared, warp};

/// Whether a sub-tile leaves out the last blocks of a tile if none of its rows sees them.
const TRIMS: bool = TILING.trims_subtiles() || TRIMS_EMPTY;
/// Of two sub-tiles only an empty one does, as in a batch-invariant decode. Others would drain the pipeline for little.
const TRIMS_EMPTY: bool =
    TILING.subtiles == 2 && !TILING.modifiers && !IS_CONVERTED && !crate::VARIANT.family.has_fp8_products();

/// Beside the warps that copy, only one sub-tile of up to 128 channels has the registers for a lazy softmax.
const HAS_PLAIN_STEPS: bool = TILING.softmax && (!IS_CONVERTED || TILING.subtiles * TILING.v_dim <= 128);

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
        if HAS_SCHEDULER_WARP {
            return (blocks.start, Self::read(held, queries.wait().full()));
        }
        let range = Self::new(args, held, &Work { blocks, ..work }, subtile);
        let _ = queries.wait();
        (blocks.start, range)
    }

    /// That of a `subtile` of the `work` that is `held`.
    pub fn new(args: &Args, held: Held<SharedWork>, work: &Work, subtile: u32) -> Self {
        let blocks = work.blocks;
        let tokens_of = |subtile| args.schedule.tokens_of_subtile(subtile);
        let end_of = |subtile| match tokens_of(subtile) {
            tokens if TRIMS_EMPTY && tokens.start >= work.tokens => blocks.start + 1,
            tokens if TILING.trims_subtiles() => work.blocks_end_for(tokens, KEYS),
            _ => blocks.end,
        };
        // The first sub-tile sees the fewest keys, unless the last has no tokens.
        let [end, common_end] = [end_of(subtile), end_of(0).min(end_of(TILING.subtiles - 1))].map(warp::uniform);
        let unmasked = warp::uniform_span(scores::unmasked_blocks(args, work, tokens_of(subtile), KEYS));
        let scale = TileScale::new(args, work.kv_head);
        let may_be_plain = !args.units.has_score_mod & !scale.is_odd() & (args.units.rescale_threshold != 0.0);
        let plain = Span::new(unmasked.start, if may_be_plain { unmasked.end.min(end - 1).min(common_end) } else { 0 });
        let plain = if HAS_PLAIN_STEPS { plain } else { Span::default() };
        let plain = if TILING.modifiers { folded_turns(args, work, unmasked) } else { plain };
        Self { work: held, end, common_end, unmasked, plain, scale }
    }

    /// Leaves it for the sub-tile's warpgroup, which reads it once its Q has arrived on that barrier.
    pub fn write(&self, query_full: Barrier) {
        let Self { end, common_end, unmasked, plain, scale, .. } = *self;
        let [binary, is_odd] = scale.to_words();
        let words = [[unmasked.start, unmasked.end, plain.start, plain.end], [end, common_end, binary, is_odd]];
        (0..2).for_each(|half| shared::store_words_if(warp::lane() == 0, place(query_full, half), words[half]));
    }

    fn read(work: Held<SharedWork>, query_full: Barrier) -> Self {
        let [spans, [end, common_end, binary, is_odd]] =
            [0, 1].map(|half| shared::load_words::<4>(place(query_full, half)).map(warp::uniform));
        let [unmasked, plain] = [0, 2].map(|first| Span { start: spans[first], end: spans[first + 1] });
        let plain = if HAS_PLAIN_STEPS { plain } else { Span::default() };
        Self { work, end, common_end, unmasked, plain, scale: TileScale::from_words([binary, is_odd]) }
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

/// Where one `half` of a sub-tile's range lies in shared memory. The barrier's address is in a register already.
fn place(query_full: Barrier, half: usize) -> u32 {
    query_full.0 + RANGES + TILING.subtiles * STAGE_BARRIER_BYTES * half as u32
}

/// The turns in which a kernel for score modifiers can fold the call's one into a lazy softmax.
fn folded_turns(args: &Args, work: &Work, unmasked: Span) -> Span {
    let (score_mod, blocks) = (&args.score_mod, work.blocks);
    let before_rows = warp::uniform((args.mask.position(work.view).saturating_add(1)).max(0) as u32 / KEYS);
    let end = unmasked.end.min(blocks.end).min(if score_mod.alibi.is_active() { before_rows } else { u32::MAX });
    let (start, sum) = (unmasked.start.max(blocks.start), blocks.start + blocks.end);
    let can_fold = args.units.may_fold
        & (FOLDS_SOFTCAP | !score_mod.softcap.is_active())
        & (!score_mod.bias.is_active() | staged_bias::is_used(args));
    if can_fold & (start < end) { Span::new(sum - end, sum - start) } else { Span::default() }
}
