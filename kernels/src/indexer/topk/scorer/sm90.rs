//! The products by `wgmma`: a half of each warp's keys, in registers, times one row's heads.
//!
//! With only the queries read from shared memory, a product takes half of its bandwidth. Each is summed under the next,
//! and the other warpgroup's products fill the gap between two blocks.

use core::array::from_fn;

use fmha_params::indexer::HEADS;
use fmha_params::pipeline::layout::ROW_BYTES;

use super::blocks::{self, Blocks};
use super::keys::KeyReader;
use super::queries::{self, STEPS};
use super::sums::{Sums, Totals, Weights};
use crate::indexer::topk::pipelines::{KeyBlock, SHAPE, ScoreBlock, Thread};
use crate::pipeline::ring::Held;
use crate::ptx::wgmma::{self, Accumulator};
use crate::ptx::{cta, pin, wgmma_e4m3};

/// They have no state.
pub struct Products;

impl Products {
    pub fn set_up() {
        cta::sync();
    }

    pub fn new(_warpgroup: u32) -> Self {
        Self
    }

    pub fn finish(self) {}

    /// Scores a tile's blocks.
    pub fn score<const ROWS: usize>(&mut self, blocks: &mut Blocks) {
        let thread = Thread::this();
        let weights: [_; ROWS] = from_fn(|row| Weights::load(thread, row as u32));
        blocks.each(thread, |keys, scores| score(thread, &weights, keys, scores));
    }
}

fn score<const ROWS: usize>(thread: Thread, weights: &[Weights; ROWS], keys: Held<KeyBlock>, scores: ScoreBlock) {
    let mut reader = KeyReader::new(keys.buffer, thread);
    // SAFETY: each product is read only after its wait, and nothing writes the keys' registers.
    let start = |keys, row| unsafe { start(keys, row) };
    let mut first = |half| {
        let mut fragments = reader.fragments::<STEPS>(half);
        fragments.iter_mut().for_each(pin);
        (fragments, start(fragments, 0))
    };
    let ((upper, upper_product), (lower, lower_product)) = (first(0), first(1));
    let (halves, mut products) = ([upper, lower], [upper_product, lower_product]);
    let mut totals = Totals::<ROWS>::new(thread, scores, &reader);
    blocks::release(keys, thread);
    for row in 0..ROWS {
        let (is_last, mut sums) = (row + 1 == ROWS, [Sums::default(); 2]);
        for half in 0..2 {
            if is_last && half == 1 {
                wgmma::wait::<0>()
            } else {
                wgmma::wait::<1>()
            }
            pin(&mut products[half]);
            sums[half] = weights[row].sums(products[half]);
            if !(is_last && half == 1) {
                totals.finish_here(sums[half]);
            }
            if !is_last {
                products[half] = start(halves[half], row + 1);
            }
        }
        totals.add(row, sums);
    }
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
