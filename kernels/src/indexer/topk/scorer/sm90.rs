//! The products by `wgmma`: a half of each warp's keys, in registers, times one row's heads.
//!
//! With only the queries read from shared memory, a product takes half of its bandwidth. Each is summed under the next,
//! and the other warpgroup's products fill the gap between two blocks.

use core::array::from_fn;

use fmha_params::indexer::HEADS;
use fmha_params::pipeline::layout::ROW_BYTES;

use super::blocks::{self, Blocks};
use super::by_warp::Halves;
use super::keys::{Keys, Stored};
use super::queries::{self, STEPS};
use super::sums::{self, Sums, Totals, Weights};
use crate::indexer::topk::pipelines::{SHAPE, ScoreBlock, Thread};
use crate::ptx::wgmma::{self, Accumulator};
use crate::ptx::{pin, wgmma_e4m3};

/// They have no state.
pub struct Products;

impl Products {
    pub fn set_up(meeting: impl FnOnce()) {
        meeting();
    }

    pub fn new(_warpgroup: u32) -> Self {
        Self
    }

    pub fn finish(self) {}

    /// Scores a tile's blocks.
    pub fn score<const ROWS: usize>(&mut self, blocks: &mut Blocks) {
        let thread = Thread::this();
        let weights: [_; ROWS] = from_fn(|row| Weights::load(thread, row as u32));
        blocks.each_ahead(
            thread,
            |block| Stored::load(block, thread, ROWS == 4),
            |stored, scores| multiply(&weights, &Keys::new(stored), thread, scores),
            |(mut totals, upper, mut products)| {
                pin(&mut products);
                totals.add(ROWS - 1, [upper, weights[ROWS - 1].sums(products)]);
            },
        );
    }

    /// The same for a tile with [`coarse_rows`](super::precision::coarse_rows), which are scored by warp. The others get the
    /// scores that they would in any tile.
    pub fn score_each_row(&mut self, blocks: &mut Blocks, rows: u32, coarse_rows: u32, heads: u32) {
        let thread = Thread::this();
        blocks.each(thread, |block, scores| {
            let keys = Keys::new(Stored::load(block.buffer, thread, false));
            let (halves, scale) = (Halves::new(&keys), keys.scales.own(thread));
            let mut codes = [0, 1].map(|half| keys.fragments::<STEPS>(half));
            codes.as_flattened_mut().iter_mut().for_each(pin);
            blocks::release(block, thread);
            for row in 0..rows {
                let is_coarse = coarse_rows >> row & 1 == 1;
                let sums = if is_coarse { halves.sums(thread, row, heads) } else { one_row(codes, thread, row) };
                sums::store(thread, scores, row, sums, scale);
            }
        });
    }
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
        let mut fragments = keys.fragments::<STEPS>(half);
        fragments.iter_mut().for_each(pin);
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

/// Starts the product of `keys` with the heads of `row`.
///
/// # Safety
/// As for an [`Accumulator`].
unsafe fn start(keys: [[u32; 4]; STEPS], row: usize) -> [f32; 32] {
    let heads = |step: usize| queries::tile().column_step(step as u32).advance(row as u32 * HEADS * ROW_BYTES);
    wgmma::fence();
    let mut products;
    // SAFETY: the caller's promise.
    unsafe {
        if SHAPE.has_fp8_products() {
            products = wgmma_e4m3::product(keys[0], heads(0));
            (1..STEPS).for_each(|step| wgmma_e4m3::add_product(&mut products, keys[step], heads(step)));
        } else {
            products = Accumulator::register_product::<0>(keys[0], heads(0));
            (1..STEPS).for_each(|step| products.add_register_product::<0>(keys[step], heads(step), true));
        }
    }
    wgmma::commit();
    products
}
