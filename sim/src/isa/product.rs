//! The arithmetic that all three generations of matrix instructions share.

use super::types::Format;

/// Every matrix instruction contracts over 16 elements.
pub(super) const K: usize = 16;

/// Runs `work` compiled for AVX2 and FMA where the host has them. Its results are the same either way.
#[inline(always)]
pub(super) fn vectorised<T>(work: impl FnOnce() -> T) -> T {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") {
        #[target_feature(enable = "avx2,fma")]
        fn wide<T>(work: impl FnOnce() -> T) -> T {
            work()
        }
        // SAFETY: the host has both features.
        return unsafe { wide(work) };
    }
    work()
}

/// The B operand, as blocks of 8 columns.
pub(super) type Block = [[f32; 8]; K];

/// Adds the product of one row of A with `blocks` to one row of D.
pub(super) fn accumulate(d: &mut [f32], a: &[f32; K], blocks: &[Block]) {
    vectorised(
        #[inline(always)]
        || {
            for (d, block) in d.as_chunks_mut::<8>().0.iter_mut().zip(blocks) {
                let mut sum = [0.0; 8];
                for (a, b) in a.iter().zip(block) {
                    (0..8).for_each(|n| sum[n] = a.mul_add(b[n], sum[n]));
                }
                (0..8).for_each(|n| d[n] += sum[n]);
            }
        },
    );
}

/// The two 16-bit numbers of a register, low half first.
#[inline(always)]
pub(super) fn pair(format: Format, bits: u32) -> [f32; 2] {
    [format.decode(bits), format.decode(bits >> 16)]
}

/// The row and column, within a warp's 16 rows, of one lane's `index`th accumulator register.
#[inline(always)]
pub(super) fn accumulator_cell(lane: usize, index: usize) -> (usize, usize) {
    (lane / 4 + (index & 2) * 4, index / 4 * 8 + lane % 4 * 2 + index % 2)
}
