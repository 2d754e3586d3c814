//! The products by `mma.sync`, in 16 bits. Both halves of the keys stay in registers, and share each load of the queries.

use core::array::from_fn;

use fmha_params::indexer::{HEADS, KeyFormat};

use super::keys::Keys;
use super::queries;
use super::sums::{self, Sums};
use crate::indexer::topk::pipelines::{FORMAT, SHAPE, Thread};
use crate::math::fp8;
use crate::ptx::{Register, math, mma};

const STEPS: usize = 8;
/// Whether the queries lie in e4m3. Both operands then become f16, which takes one instruction for a pair.
const IN_F16: bool = SHAPE.has_fp8_products();

/// A warp's keys in 16 bits, as the left operand of each step.
pub struct Halves([[[u32; 4]; STEPS]; 2]);

impl Halves {
    pub fn new(keys: &Keys) -> Self {
        if FORMAT == KeyFormat::Bf16 {
            return Self(from_fn(|half| keys.fragments(half)));
        }
        let pair = |word: u32, side: u32| match FORMAT {
            _ if IN_F16 => math::e4m3_to_f16(word)[side as usize],
            // Widened FP4 has no NaN to look for.
            KeyFormat::Fp4 => fp8::pair_times(word, [2 * side, 2 * side + 1], fp8::UNIT),
            _ => fp8::dequantise_pair(word, [2 * side, 2 * side + 1]),
        };
        Self(from_fn(|half| {
            let codes = keys.fragments::<4>(half);
            from_fn(|step| from_fn(|i| pair(codes[step / 2][step % 2 * 2 + i % 2], i as u32 / 2)))
        }))
    }

    /// Their sums with the first so many `heads` of a `row`.
    ///
    /// It takes 16 heads at a time: more would only take more code, and more registers than there are.
    pub fn sums(&self, thread: Thread, row: u32, heads: u32) -> [Sums; 2] {
        let (mut sums, mut first) = ([Sums::default(); 2], row * HEADS);
        loop {
            for eighth in [0, 8] {
                let (products, weights) = (self.products(thread, first, eighth), sums::weights(thread, first + eighth));
                (0..2).for_each(|half| sums[half].add(products[half], weights));
            }
            first += 16;
            // Hidden from the compiler, which would unroll the loop.
            first.pin();
            if first >= row * HEADS + heads {
                return sums;
            }
        }
    }

    /// Those with the eight columns from `first + eighth` on.
    fn products(&self, thread: Thread, first: u32, eighth: u32) -> [[f32; 4]; 2] {
        let heads = queries::tile().place(first + thread.0 % 8, thread.lane() / 8 * 8);
        let (mut products, steps) = ([[0.0; 4]; 2], if IN_F16 { 4 } else { 2 });
        for load in 0..STEPS / steps {
            let words = mma::load_matrices(heads.at(eighth, 32 * load as u32));
            for step in 0..steps {
                let keys = self.0.map(|half| half[steps * load + step]);
                products = if IN_F16 {
                    let pairs = math::e4m3_to_f16(words[step]);
                    from_fn(|half| mma::add_f16_product(products[half], keys[half], pairs))
                } else {
                    from_fn(|half| mma::add_product(products[half], keys[half], words.as_chunks().0[step]))
                };
            }
        }
        products
    }
}
