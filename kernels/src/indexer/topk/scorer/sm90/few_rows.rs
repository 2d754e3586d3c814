//! A tile of one or two rows. Each product is summed under the next, and the other warpgroup's fill the gap between two blocks.

use core::array::from_fn;

use super::product::start;
use crate::indexer::topk::pipelines::{ScoreBlock, Thread};
use crate::indexer::topk::scorer::blocks::Blocks;
use crate::indexer::topk::scorer::keys::{Keys, Scales, Stored};
use crate::indexer::topk::scorer::sums::{self, Sums, Weights};
use crate::ptx::{pin, wgmma};

/// Scores the tile's blocks.
pub fn score<const ROWS: usize>(blocks: &mut Blocks) {
    let thread = Thread::this();
    let weights: [_; ROWS] = from_fn(|row| Weights::load(thread, row as u32));
    blocks.each_ahead(
        thread,
        |block| Stored::load(block, thread, false),
        |stored, scores| multiply(&weights, &Keys::new(stored), thread, scores),
        |(scores, scales, upper, mut products)| {
            pin(&mut products);
            let halves = [upper, weights[ROWS - 1].sums(products)];
            sums::store(thread, scores, ROWS as u32 - 1, halves, scales.own(thread));
        },
    );
}

/// Returns what is left to do: the scores, the keys' scales, the sums of the last row's upper half, and the product of its lower half.
fn multiply<const ROWS: usize>(
    weights: &[Weights; ROWS],
    keys: &Keys,
    thread: Thread,
    scores: ScoreBlock,
) -> (ScoreBlock, Scales, Sums, [f32; 32]) {
    let mut sums = [Sums::default(); 2];
    // SAFETY: each product is read only after its wait, and nothing writes the keys' registers.
    let start = |keys, row| unsafe { start(keys, row) };
    let first = |half| {
        let fragments = keys.pinned_fragments(half);
        (fragments, start(fragments, 0))
    };
    let ((upper, upper_product), (lower, lower_product)) = (first(0), first(1));
    let (halves, mut products) = ([upper, lower], [upper_product, lower_product]);
    for (row, half) in (0..2 * ROWS - 1).map(|product| (product / 2, product % 2)) {
        wgmma::wait::<1>();
        pin(&mut products[half]);
        sums[half] = weights[row].sums(products[half]);
        sums[half].finish_here(scores.score(ROWS as u32 - 1, thread.own_key()));
        if row + 1 < ROWS {
            products[half] = start(halves[half], row + 1);
        }
        if half == 1 {
            sums::store(thread, scores, row as u32, sums, keys.scales.own(thread));
        }
    }
    wgmma::wait::<0>();
    (scores, keys.scales, sums[0], products[1])
}
