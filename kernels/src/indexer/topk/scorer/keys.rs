//! A warp's 32 keys, from shared memory to registers.

use core::hint::select_unpredictable;

use fmha_params::indexer::KeyFormat;

use super::fp4;
use crate::indexer::topk::pipelines::{FORMAT, KeyBlock, Thread};
use crate::ptx::shared;

/// Reads a block.
pub struct KeyReader {
    block: KeyBlock,
    thread: Thread,
    /// The largest scale of each of the quad's keys, once it has been widened.
    exponents: [u32; 4],
}

impl KeyReader {
    pub fn new(block: KeyBlock, thread: Thread) -> Self {
        Self { block, thread, exponents: [0; 4] }
    }

    /// This lane's 32 channels of FP4 key number `index` of its quad, in e4m3.
    pub fn widen(&mut self, index: u32) -> [u32; 8] {
        let (key, group) = (self.thread.quad_key(index), self.thread.0 % 4);
        let codes = shared::load_words(self.block.data(key, 16 * group));
        let (words, exponent) = fp4::widen(codes, shared::load_byte(self.block.scales(key) + group));
        self.exponents[index as usize] = exponent;
        words
    }

    /// A `half` of the keys as the left operand of `N` steps of 32 bytes: in bf16 if they are stored so, and else e4m3.
    #[cfg(not(arch = "sm100"))]
    pub fn fragments<const N: usize>(&mut self, half: u32) -> [[u32; 4]; N] {
        use core::array::from_fn;

        if FORMAT == KeyFormat::Fp4 {
            let keys = [0, 1].map(|lower| self.widen(2 * half + lower));
            return from_fn(|step| from_fn(|i| keys[i % 2][(2 * step + i / 2) % 8]));
        }
        let first = self.block.tile().place(self.thread.first_key() + self.thread.0 % 16, self.thread.lane() / 16 * 8);
        from_fn(|step| crate::ptx::mma::load_matrices(first.at(16 * half, 16 * step as u32)))
    }

    /// The factor of the score of key number `index` of the quad. FP4 keys must have been widened.
    pub fn scale(&self, index: u32) -> f32 {
        if FORMAT != KeyFormat::Fp4 {
            return f32::from_bits(shared::load(self.block.scales(self.thread.quad_key(0)) + 32 * index));
        }
        fp4::scale((1..4).fold(self.exponents[0], |found, i| select_unpredictable(index == i as u32, self.exponents[i], found)))
    }
}
