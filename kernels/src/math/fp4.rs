//! e2m1, whose magnitudes are 0, 0.5, 1, 1.5, 2, 3, 4 and 6. In rounding to it, ties go to even codes, and values saturate.

use crate::ptx::math;

/// The largest value.
pub const LARGEST: f32 = 6.0;

/// The e4m3 codes of the eight negative values.
pub const NEGATIVES: [u32; 2] = [0xBCB8_B080, 0xCCC8_C4C0];
/// The bits of eight codes that are not their signs.
pub const MAGNITUDES: u32 = 0x7777_7777;

/// Eight codes in e4m3. `negatives` are [`NEGATIVES`], or the codes of those values times some factor.
pub fn widen(word: u32, negatives: [u32; 2]) -> [u32; 2] {
    // Half the sign bit, in every byte. The assembler would load a constant anew for each permutation.
    let halves = (negatives[0] & 0x8080_8080) >> 1;
    [false, true].map(|is_high| {
        let down = |word: u32| match is_high {
            false => word,
            // In the indexer the permutations fill the unit that shifts.
            true if cfg!(all(family = "index_topk", arch = "sm90")) => math::high_half(word),
            true => word >> 16,
        };
        // The top bit of a selector makes a permutation give the sign of the byte, which here is 0.
        let positives = math::permute_bytes([halves; 2], down(word));
        math::multiply_add(positives, 2u32.wrapping_neg(), math::permute_bytes(negatives, down(word & MAGNITUDES)))
    })
}

/// The nearest value that has a code.
pub fn nearest(value: f32) -> f32 {
    let size = value.abs().min(LARGEST);
    // The last place of 2^22 times a binade is the step between the codes in it, so adding that does the rounding.
    let binade = f32::from_bits(size.to_bits() & f32::INFINITY.to_bits()).max(1.0);
    const SHIFT: f32 = (1 << 22) as f32;
    math::fma(binade, -SHIFT, math::fma(binade, SHIFT, size)).copysign(value)
}

/// The codes of eight values, the first in the lowest four bits.
pub fn narrow(values: [f32; 8]) -> u32 {
    /// Its last place is 1, so adding it rounds to a whole number.
    const ROUNDER: f32 = (1 << 23) as f32;
    // Over the magnitude, the code is the least of four straight lines.
    let code = |size: f32| {
        let rising = math::fma(size, 2.0, ROUNDER).min(size + (ROUNDER + 2.0));
        rising.min(math::fma(size, 0.5, ROUNDER + 4.0)).min(ROUNDER + 7.0).to_bits()
    };
    let sizes = (0..8).rev().fold(0, |word, i| math::multiply_add(word, 16, code(values[i].abs())));
    let signs = (0..8).rev().fold(0, |word: u32, i| word << 4 | values[i].to_bits() >> 28) & 0x8888_8888;
    sizes.wrapping_sub(ROUNDER.to_bits().wrapping_mul(0x1111_1111)) | signs
}
