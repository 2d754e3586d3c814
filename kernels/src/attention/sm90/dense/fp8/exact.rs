//! Computes scores again, in f32.
//!
//! In 14 bits a score is off by up to 1/2000 of itself. That is too much for a very large one, for a row that has only a
//! few keys to average over, and for an `lse`.

use crate::attention::sm90::dense::config::{KEYS, KeyTile, QueryTile, TILING};
use crate::math::fragment::{Fragment, Quad};
use crate::ptx::{cta, math, mma, warp};

/// Replaces the `scores` of this thread's `rows` by `mma.sync`'s on widened operands. The others keep their bits.
pub fn rescore(scores: &mut [f32; KEYS as usize / 2], rows: [bool; 2], query: QueryTile, keys: KeyTile) {
    for i in 0..scores.len() {
        scores[i] = if rows[Quad::row(i)] { 0.0 } else { scores[i] };
    }
    let (lane, mut column) = (warp::lane_afresh(), 0);
    // The vote also keeps the assembler from unrolling the loop.
    while warp::any((rows[0] | rows[1]) & (column < TILING.qk_dim / 2)) {
        // A lane gets other channels than `mma.sync` expects, but the same ones of Q and of K.
        let words = mma::load_matrices(query.element(cta::thread() / 32 % 4 * 16 + lane % 16, column));
        let [upper, lower] = [0, 1].map(|row| math::e4m3_to_f16(if rows[row] { words[row] } else { 0 }));
        let first = keys.place(lane, column);
        for (run, sums) in scores.as_chunks_mut::<16>().0.iter_mut().enumerate() {
            let words = mma::load_matrices(first.at(32 * run as u32, 0));
            for group in 0..4 {
                let sums = &mut sums.as_chunks_mut().0[group];
                *sums = mma::add_f16_product(
                    *sums,
                    [upper[0], lower[0], upper[1], lower[1]],
                    math::e4m3_to_f16(words[group]),
                );
            }
        }
        column += 8;
    }
    warp::sync();
}
