//! The rows for which Hopper's FP8 products are too coarse.
//!
//! They cut each term off 14 bits below the largest. Beside a dominant channel, a head's error then has a standard
//! deviation of up to 0.8 of its part of the slack. Over `n` heads of equal size that falls to `0.8 / √n`, so a row takes
//! these products only if its score is spread over enough heads.

use core::array::from_fn;

use fmha_params::indexer::Work;

use crate::indexer::topk::pipelines::{HEAD_SIZES, SCORERS, SHAPE};
use crate::indexer::topk::scorer::queries::{COPIERS, Part};
use crate::ptx::{math, shared, warp};

/// A row needs more than so many heads in effect, which is `(Σ size)² / Σ size²`.
const FEW_HEADS: f32 = 12.0;
/// Rounding must not lift that many equal heads over the limit.
const MARGIN: f32 = 0.01;
const MAGNITUDES: u32 = 0x7F7F_7F7F;

/// What the sizes of a tile's heads show. A size is a weight times the head's largest channel.
pub struct Sizes {
    /// A bit for each row that needs wider products.
    pub coarse_rows: u32,
    /// Their sum over a row. Each lane of a quad has one.
    pub sum: f32,
}

/// All scorers meet in it. Eight lanes have two heads of each row.
pub fn measure(work: &Work, &Part { thread, chunks, weight, .. }: &Part) -> Sizes {
    let mut pair = 0;
    for row in 0..SHAPE.rows() {
        if row < work.rows {
            let codes = largest_codes(from_fn(|i| chunks[row as usize][i]));
            pair = if thread % 8 / 2 == row { codes } else { pair };
        }
    }
    // A code at the foot of an exponent is its value over 2^120.
    let largest = f32::from_bits(math::permute_bytes([pair, 0], 0x4441 + thread % 2 * 2) << 20);
    let size = weight.abs() * (largest * f32::from_bits((127 + 120) << 23));
    let of_warp = [size, size * size].map(|value| sum_over(value, [1, 8, 16]).to_bits());
    let (lane, sums) = (thread % 32, shared::base() + HEAD_SIZES);
    let place = sums + 32 * (thread / 32) + 4 * lane;
    shared::store_words_if((lane & !6 == 0) & (thread < COPIERS), place, of_warp);
    SCORERS.sync();
    let of_warps = shared::load_words(sums + 8 * lane);
    let [sum, squares] = of_warps.map(|bits| sum_over(f32::from_bits(bits), [4, 8, 16]));
    // Squares that leave the range of `f32` fail this test.
    let is_spread = sum * sum > math::fma(squares, FEW_HEADS + MARGIN, f32::MIN_POSITIVE);
    Sizes { coarse_rows: warp::ballot(!is_spread & (sum != 0.0)) % 16, sum }
}

/// In bytes 1 and 3, the largest magnitude among the codes of each of two heads.
///
/// Two codes with no sign pass for a bf16, whose order is that of the upper one.
fn largest_codes(chunks: [[u32; 4]; 2]) -> u32 {
    let [first, second] = chunks.map(|words| {
        let [a, b, c, d]: [u32; 4] = from_fn(|i| math::max_pairs(words[i] & MAGNITUDES, (words[i] & MAGNITUDES) << 8));
        math::max_pairs(math::max_pairs(a, b), math::max_pairs(c, d))
    });
    let [low, high] = [0x5410, 0x7632].map(|halves| math::permute_bytes([first, second], halves));
    [1, 2, 4].into_iter().fold(math::max_pairs(low, high), |all, mask| math::max_pairs(all, warp::exchange(all, mask)))
}

fn sum_over(value: f32, masks: [u32; 3]) -> f32 {
    masks.into_iter().fold(value, |sum, mask| sum + warp::exchange_f32(sum, mask))
}
