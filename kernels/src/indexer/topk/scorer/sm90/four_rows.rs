//! A tile of three or four rows, whose sums would take as long as its products. With the [linear half](linear) in the
//! products they take one instruction for each head, and not two.
//!
//! The rows are [interleaved](queries::column), so each lane of a quad has a row of its own, and needs no shuffle.

use core::array::from_fn;

use fmha_params::indexer::HEADS;
use fmha_params::pipeline::layout::ROW_BYTES;

use super::linear;
use crate::indexer::topk::pipelines::{ScoreBlock, Thread};
use crate::indexer::topk::scorer::blocks::Blocks;
use crate::indexer::topk::scorer::keys::{Keys, Scales, Stored};
use crate::indexer::topk::scorer::queries::{self, STEPS};
use crate::indexer::topk::scorer::sums::{self, Sums, Weights};
use crate::ptx::{math, pin, wgmma, wgmma_e4m3};

/// That of a half of the keys with 16 heads of each row, and with a pair of digits: after the heads if its number is even.
type Product = [f32; 36];

/// Scores the tile's blocks. `of_digits` is the weight of the digits of this lane's row.
pub fn score(blocks: &mut Blocks, of_digits: f32) {
    let thread = Thread::this();
    let weights = RowWeights { heads: from_fn(|number| Weights::load(thread, number as u32)), digits: of_digits };
    blocks.each_ahead(
        thread,
        |block| Stored::load(block, thread, true),
        |stored, scores| multiply(&weights, &Keys::new(stored), thread, scores),
        |(address, scales, mut sums, mut product)| {
            weights.add(&mut sums[1], 3, &mut product);
            for key in 0..4 {
                sums::store_score(address + 32 * key as u32, sums[key / 2].0[key % 2], scales.of(key));
            }
        },
    );
}

struct RowWeights {
    heads: [Weights; 4],
    digits: f32,
}

impl RowWeights {
    /// Adds the `product` of that `number`, which has been awaited, to the `sums` of its half.
    fn add(&self, Sums(sums): &mut Sums, number: usize, product: &mut Product) {
        pin(product);
        for i in 0..32 {
            let weight = self.heads[number].0[i / 4][i % 2];
            sums[i / 2 % 2] = math::fma_of_size(product[4 * (number % 2) + i], weight, sums[i / 2 % 2]);
        }
        if number.is_multiple_of(2) {
            (0..4).for_each(|i| sums[i / 2] = math::fma(product[32 + i], self.digits, sums[i / 2]));
        }
    }
}

/// Returns what is left to do: the address of the first score, the keys' scales, the sums so far, and the last product.
fn multiply(
    weights: &RowWeights,
    keys: &Keys,
    thread: Thread,
    scores: ScoreBlock,
) -> (u32, Scales, [Sums; 2], Product) {
    let (address, mut sums) = (scores.score(thread.0 % 4, thread.quad_key(0)), [Sums::default(); 2]);
    // SAFETY: each product is read only after its wait, and nothing writes the keys' registers.
    let start = |keys, number| unsafe { start(keys, number) };
    let [(upper, upper_product), (lower, lower_product)] = [0, 1].map(|half| {
        let fragments = keys.pinned_fragments(half);
        (fragments, start(fragments, 0))
    });
    let (halves, mut products) = ([upper, lower], [upper_product, lower_product]);
    for (number, half) in (0..7).map(|turn| (turn / 2, turn % 2)) {
        wgmma::wait::<1>();
        weights.add(&mut sums[half], number, &mut products[half]);
        sums[half].finish_here(address);
        if number < 3 {
            products[half] = start(halves[half], number + 1);
        }
    }
    wgmma::wait::<0>();
    (address, keys.scales, sums, products[1])
}

/// # Safety
/// As for an [`Accumulator`](wgmma::Accumulator).
unsafe fn start(keys: [[u32; 4]; STEPS], number: usize) -> Product {
    let first = linear::COLUMNS[number / 2] - if number.is_multiple_of(2) { HEADS } else { 0 };
    wgmma::fence();
    // SAFETY: the caller's promise.
    let product =
        unsafe { wgmma_e4m3::product_of_72(keys, |step| queries::tile().column_step(step).advance(first * ROW_BYTES)) };
    wgmma::commit();
    product
}
