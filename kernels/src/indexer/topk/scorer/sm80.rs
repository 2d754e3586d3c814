//! The products by `mma.sync`, in bf16. Both halves of the keys stay in registers, and share each load of the queries.

use core::array::from_fn;

use fmha_params::indexer::{HEADS, KeyFormat};

use super::blocks::{self, Blocks};
use super::keys::{Keys, Stored};
use super::queries::{self, STEPS};
use super::sums::{self, Sums};
use crate::indexer::topk::pipelines::{FORMAT, Thread};
use crate::math::fp8;
use crate::ptx::{Register, mma};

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
    pub fn score(&mut self, blocks: &mut Blocks, rows: u32) {
        let thread = Thread::this();
        blocks.each(thread, |keys, scores| {
            let own = Keys::new(Stored::load(keys.buffer, thread, false));
            let (halves, scale) = ([0, 1].map(|half| in_bf16(&own, half)), own.scales.own(thread));
            blocks::release(keys, thread);
            for row in 0..rows {
                sums::store(thread, scores, row, multiply(thread, &halves, row), scale);
            }
        });
    }
}

/// Takes 16 heads at a time: more would only take more code, and more registers than there are.
fn multiply(thread: Thread, halves: &[[[u32; 4]; STEPS]; 2], row: u32) -> [Sums; 2] {
    let (mut sums, mut first) = ([Sums::default(); 2], row * HEADS);
    loop {
        let heads = queries::tile().place(first + thread.0 % 8, thread.lane() / 8 * 8);
        for eighth in 0..2 {
            let mut products = [[0.0; 4]; 2];
            for pair in 0..STEPS / 2 {
                let [a, b, c, d] = mma::load_matrices(heads.at(8 * eighth, 32 * pair as u32));
                products = from_fn(|half| mma::add_product(products[half], halves[half][2 * pair], [a, b]));
                products = from_fn(|half| mma::add_product(products[half], halves[half][2 * pair + 1], [c, d]));
            }
            let weights = sums::weights(thread, first + 8 * eighth);
            for half in 0..2 {
                sums[half].add(products[half], weights);
            }
        }
        first += 16;
        // Hidden from the compiler, which would unroll the loop.
        first.pin();
        if first.is_multiple_of(HEADS) {
            return sums;
        }
    }
}

fn in_bf16(keys: &Keys, half: usize) -> [[u32; 4]; STEPS] {
    if FORMAT == KeyFormat::Bf16 {
        return keys.fragments(half);
    }
    let codes = keys.fragments::<4>(half);
    let pair = |word: u32, side: u32| match FORMAT {
        // Widened FP4 has no NaN to look for.
        KeyFormat::Fp4 => fp8::pair_times(word, [2 * side, 2 * side + 1], fp8::UNIT),
        _ => fp8::dequantise_pair(word, [2 * side, 2 * side + 1]),
    };
    from_fn(|step| from_fn(|i| pair(codes[step / 2][step % 2 * 2 + i % 2], i as u32 / 2)))
}
