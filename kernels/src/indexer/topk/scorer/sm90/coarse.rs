//! A tile with rows that FP8 products are [too coarse](super::precision) for. Those are scored by warp, in f16.

use super::product::start;
use crate::indexer::topk::pipelines::{SHAPE, Thread};
use crate::indexer::topk::scorer::blocks::{self, Blocks};
use crate::indexer::topk::scorer::by_warp::Halves;
use crate::indexer::topk::scorer::keys::{Keys, Stored};
use crate::indexer::topk::scorer::queries::STEPS;
use crate::indexer::topk::scorer::sums::{self, Sums, Weights};
use crate::ptx::{pin, wgmma};

/// Scores the tile's blocks. `coarse_rows` has a bit for each such row.
pub fn score(blocks: &mut Blocks, rows: u32, coarse_rows: u32, heads: u32) {
    let thread = Thread::this();
    blocks.each(thread, |block, scores| {
        let keys = Keys::new(Stored::load(block.buffer, thread, false));
        let (halves, scale) = (Halves::new(&keys), keys.scales.own(thread));
        let codes = [0, 1].map(|half| keys.pinned_fragments(half));
        blocks::release(block, thread);
        for row in 0..if SHAPE.is_decode { 1 } else { rows } {
            let is_coarse = SHAPE.is_decode || coarse_rows >> row & 1 == 1;
            let sums = if is_coarse { halves.sums(thread, row, heads) } else { one_row(codes, thread, row) };
            sums::store(thread, scores, row, sums, scale);
        }
    });
}

/// The sums of both `halves` of the keys with one `row`.
fn one_row(halves: [[[u32; 4]; STEPS]; 2], thread: Thread, row: u32) -> [Sums; 2] {
    halves.map(|half| {
        // SAFETY: the product is read only after the wait, and nothing writes the keys' registers.
        let mut products = unsafe { start(half, row as usize) };
        wgmma::wait::<0>();
        pin(&mut products);
        Weights::load(thread, row).sums(products)
    })
}
