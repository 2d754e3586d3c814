//! A tile of one or two rows. Each product is summed under the next, and the other warpgroup's fill the gap between two blocks.

use core::array::from_fn;

use super::product::start;
use crate::indexer::topk::pipelines::{ScoreBlock, Thread};
use crate::indexer::topk::scorer::blocks::Blocks;
use crate::indexer::topk::scorer::keys::{Keys, Stored};
use crate::indexer::topk::scorer::sums::{Sums, Totals, Weights};
use crate::ptx::{pin, wgmma};

/// Scores the tile's blocks.
pub fn score<const ROWS: usize>(blocks: &mut Blocks) {
    let thread = Thread::this();
    let weights: [_; ROWS] = from_fn(|row| Weights::load(thread, row as u32));
    blocks.each_ahead(
        thread,
        |block| Stored::load(block, thread, false),
        |stored, scores| multiply(&weights, &Keys::new(stored), thread, scores),
        |(mut totals, upper, mut products)| {
            pin(&mut products);
            totals.add(ROWS - 1, [upper, weights[ROWS - 1].sums(products)]);
        },
    );
}

/// Returns what is left to do: the totals, the sums of the last row's upper half, and the product of its lower half.
fn multiply<const ROWS: usize>(
    weights: &[Weights; ROWS],
    keys: &Keys,
    thread: Thread,
    scores: ScoreBlock,
) -> (Totals<ROWS>, Sums, [f32; 32]) {
    let (mut totals, mut sums) = (Totals::new(thread, scores, keys.scales), [Sums::default(); 2]);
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
        totals.finish_here(sums[half]);
        if row + 1 < ROWS {
            products[half] = start(halves[half], row + 1);
        }
        if half == 1 {
            totals.add(row, sums);
        }
    }
    wgmma::wait::<0>();
    (totals, sums[0], products[1])
}
