//! The products by `wgmma`: a half of each warp's keys, in registers, times one row's heads.
//!
//! With only the queries read from shared memory, a product takes half of its bandwidth. Each is summed under the next,
//! and the other warpgroup's products fill the gap between two blocks.
//!
//! This loop takes one or two rows. [`four_rows`], [`coarse`] rows and [`fp4_decode`] have their own.

mod coarse;
mod four_rows;
mod fp4_decode;
mod linear;
mod precision;

use core::array::from_fn;

use fmha_params::indexer::{HEADS, IndexArgs, Work};
use fmha_params::pipeline::layout::ROW_BYTES;

use super::blocks::Blocks;
use super::keys::{Keys, Stored};
use super::queries::{self, Part, STEPS};
use super::sums::{Sums, Totals, Weights};
use crate::indexer::topk::pipelines::{SHAPE, ScoreBlock, Thread};
use crate::ptx::wgmma::{self, Accumulator};
use crate::ptx::{pin, wgmma_e4m3};
use precision::Sizes;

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
    pub fn score(&mut self, args: &IndexArgs, work: &Work, blocks: &mut Blocks) {
        if SHAPE.has_fp8_products() {
            let part = Part::load(args, work, 0);
            let Sizes { coarse_rows, sum } = precision::measure(work, &part);
            let (has_four_rows, of_digits) =
                (SHAPE.rows() == 4 && work.rows > 2 && coarse_rows == 0, linear::weight(sum));
            part.store(has_four_rows);
            if has_four_rows {
                linear::store_digits(part.thread, of_digits);
                queries::publish();
                return four_rows::score(blocks, of_digits);
            }
            queries::publish();
            if coarse_rows != 0 {
                return coarse::score(blocks, work.rows, coarse_rows, args.heads);
            }
        } else {
            queries::replace(args, work, false);
        }
        match work.rows {
            _ if SHAPE.scorers() == 3 => fp4_decode::score(blocks),
            2.. if !SHAPE.is_decode => score_rows::<2>(blocks),
            _ => score_rows::<1>(blocks),
        }
    }
}

fn score_rows<const ROWS: usize>(blocks: &mut Blocks) {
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
