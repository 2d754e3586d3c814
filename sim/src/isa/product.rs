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

/// The same for two steps of e4m3, as Hopper adds them. It aligns their 32 products and D to the largest exponent, and cuts
/// each off after 14 bits, and then the sum.
pub(super) fn accumulate_in_14_bits(d: &mut [f32], a: [&[f32; K]; 2], blocks: [&[Block]; 2]) {
    const LAST_PLACE: f32 = 1.0 / 8192.0;
    let power = |value: f32| f32::from_bits(value.to_bits() & f32::INFINITY.to_bits());
    // Products are not normalised, and neither are subnormal codes.
    let of_code = |value: f32| if value == 0.0 { 0.0 } else { larger(power(value), 1.0 / 64.0) };
    vectorised(
        #[inline(always)]
        || {
            for (index, d) in d.as_chunks_mut::<8>().0.iter_mut().enumerate() {
                let terms = [0, 1].map(|step| a[step].iter().zip(&blocks[step][index]));
                let mut units = d.map(|value| larger(power(value), f32::MIN_POSITIVE / LAST_PLACE));
                for terms in terms.clone() {
                    terms.for_each(|(&a, b)| {
                        (0..8).for_each(|n| units[n] = larger(units[n], of_code(a) * of_code(b[n])))
                    });
                }
                let per_unit = units.map(|unit| 1.0 / (unit * LAST_PLACE));
                let mut sum: [f32; 8] = std::array::from_fn(|n| (d[n] * per_unit[n]).trunc());
                for terms in terms {
                    terms.for_each(|(a, b)| (0..8).for_each(|n| sum[n] += (a * b[n] * per_unit[n]).trunc()));
                }
                (0..8).for_each(|n| d[n] = f32::from_bits(sum[n].to_bits() & !0x3FF) / per_unit[n]);
            }
        },
    );
}

/// One instruction of the host, which `f32::max` is not.
#[inline(always)]
fn larger(a: f32, b: f32) -> f32 {
    if a > b { a } else { b }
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
