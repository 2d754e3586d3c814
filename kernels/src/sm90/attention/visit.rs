//! Which blocks of a tile one panel meets, and how.

use fmha_params::Span;
use fmha_params::args::Args;

use super::{IS_CONVERTED, KEYS, QueryTile, TILING};
use crate::ptx::warp;
use crate::ring::{Consumer, Held};
use crate::schedule::SharedWork;

/// Whether a panel leaves out the last blocks of a tile if none of its rows sees them.
const TRIMS: bool = TILING.trims_panels();

/// Beside the warps that copy there are no registers for a lazy softmax, and those warps set the pace anyway.
const HAS_PLAIN_STEPS: bool = TILING.softmax && !IS_CONVERTED;

/// What the main loop keeps of a tile.
pub struct Visit {
    pub work: Held<SharedWork>,
    /// Of the blocks that this panel meets.
    pub end: u32,
    /// Of those that every panel meets.
    common_end: u32,
    /// The blocks that this panel need not mask.
    pub unmasked: Span,
    /// The blocks that need nothing but the two products and a lazy softmax.
    pub plain: Span,
}

impl Visit {
    /// One with no blocks, whose `work` is never read.
    pub fn none(work: Held<SharedWork>) -> Self {
        Self { work, end: 0, common_end: 0, unmasked: Span::default(), plain: Span::default() }
    }

    /// Waits for the next tile and for the `panel`'s Q. Gives the first block too.
    pub fn wait(
        args: &Args,
        panel: u32,
        works: &mut Consumer<SharedWork>,
        queries: &mut Consumer<QueryTile>,
    ) -> (u32, Self) {
        let held = works.wait();
        let work = held.buffer.read();
        let blocks = warp::uniform_span(work.blocks);
        if blocks.is_empty() {
            return (0, Self::none(held));
        }
        let tokens_of = |panel| args.schedule.tokens_of_panel(panel);
        let end_of = |panel| if TRIMS { work.blocks_end_for(tokens_of(panel), KEYS) } else { blocks.end };
        // The first panel sees the fewest keys, unless the last has no tokens.
        let [end, common_end] = [end_of(panel), end_of(0).min(end_of(TILING.panels - 1))].map(warp::uniform);
        let unmasked = warp::uniform_span(work.view.unmasked_blocks(tokens_of(panel), KEYS));
        let may_be_plain = !args.units.explicit & (args.units.slack != 0.0);
        let plain = Span::new(unmasked.start, if may_be_plain { unmasked.end.min(end - 1).min(common_end) } else { 0 });
        let plain = if HAS_PLAIN_STEPS { plain } else { Span::default() };
        let _ = queries.wait();
        (blocks.start, Self { work: held, end, common_end, unmasked, plain })
    }

    pub fn exists(&self) -> bool {
        self.end != 0
    }

    /// Whether every panel meets `block`.
    pub fn is_common(&self, block: u32) -> bool {
        !TRIMS || block < self.common_end
    }

    /// How many blocks follow this panel's last, for the others.
    pub fn blocks_left_out(&self) -> u32 {
        if TRIMS { warp::uniform(self.work.buffer.read().blocks.end) - self.end } else { 0 }
    }
}
