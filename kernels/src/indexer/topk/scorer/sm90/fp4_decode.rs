//! One row of FP4 keys in few registers: the halves take one accumulator in turn, and two other warpgroups fill the waits.

use super::product::start;
use crate::indexer::topk::pipelines::{ScoreBlock, Thread};
use crate::indexer::topk::scorer::blocks::Blocks;
use crate::indexer::topk::scorer::keys::{Keys, Stored};
use crate::indexer::topk::scorer::queries::STEPS;
use crate::indexer::topk::scorer::sums::{self, Weights};
use crate::ptx::{pin, shared, wgmma};

/// Scores the tile's blocks.
pub fn score(blocks: &mut Blocks) {
    let thread = Thread::this();
    let weights = Weights::load(thread, 0);
    blocks.each_ahead(
        thread,
        |block| Stored::load(block, thread, false),
        |stored, scores| {
            let keys = Keys::new(stored);
            // SAFETY: each product is read only after its wait, and nothing writes the keys' registers.
            let start = |half| unsafe { start(half, 0) };
            let mut product = start(keys.pinned_fragments(0));
            let lower = keys.pinned_fragments(1);
            widen_here(lower, scores);
            wgmma::wait::<0>();
            pin(&mut product);
            let upper = weights.sums(product);
            upper.finish_here(scores.score(0, thread.own_key()));
            (scores, keys.scales, upper, start(lower))
        },
        |(scores, scales, upper, mut product)| {
            wgmma::wait::<0>();
            pin(&mut product);
            sums::store(thread, scores, 0, [upper, weights.sums(product)], scales.own(thread));
        },
    );
}

/// Makes the assembler widen `keys` under the product that is running, and not after the wait for it. It cannot tell that
/// these stores never happen.
fn widen_here(keys: [[u32; 4]; STEPS], scores: ScoreBlock) {
    let address = scores.score(0, 0);
    keys.into_iter().for_each(|words| shared::store_words_if(address == 1, address, words));
}
