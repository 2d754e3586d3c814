//! e4m3, four values to a word, to and from the kernel's element type.
//!
//! Ampere has no instruction for it, and Hopper's way to bf16 leads through two other types and is slower than DRAM.

use fmha_params::variant::Element;

use crate::ptx::math;

const LARGEST: f32 = 448.0;
const SMALLEST_NORMAL: f32 = 1.0 / 64.0;
const NAN: u32 = 0x7F;

/// Two packed pairs with exactly the four values of `word`.
///
/// A code's bits, moved to the foot of the element's exponent, are its value but for a power of two, subnormal codes
/// included. Only NaN comes out wrong, as 480: a factor under which 480 alone overflows brings it back.
pub fn widen(word: u32) -> [u32; 2] {
    const BOTH: u32 = 0x1_0001;
    const MINUS_ZERO: u32 = 0x8000 * BOTH;
    let (shift, unit, overflowing) = match crate::VARIANT.element {
        // 2^120, and 1.125 times 2^119.
        Element::Bf16 => (4, 0x7B80, 0x7B10),
        // 2^8, and 1.125 times 2^7.
        Element::F16 => (7, 0x5C00, 0x5880),
    };
    // Each selector extends two bytes by their signs.
    [0x9180, 0xB3A2].map(|selector| {
        let placed = math::permute_bytes(word, selector) << shift & ((0x8000 | 0x7F << shift) * BOTH);
        let pair = math::fma_pairs(placed, unit * BOTH, MINUS_ZERO);
        math::fma_pairs(math::fma_pairs(pair, overflowing * BOTH, MINUS_ZERO), 0, pair)
    })
}

/// Rounds four values to the nearest code, ties to even. Those past the largest saturate.
pub fn narrow(values: [f32; 4]) -> u32 {
    (0..4).fold(0, |word, i| word | code(values[i]) << (8 * i))
}

fn code(value: f32) -> u32 {
    /// Its last place is worth a subnormal's, so adding it does the rounding.
    const ROUNDER: f32 = 16384.0;
    let size = value.abs().min(LARGEST);
    let bits = size.to_bits();
    let normal = ((bits + 0x7_FFFF + (bits >> 20 & 1)) >> 20).wrapping_sub((127 - 7) << 3);
    let subnormal = (size + ROUNDER).to_bits() - ROUNDER.to_bits();
    let unsigned = if size < SMALLEST_NORMAL { subnormal } else { normal };
    if value.is_nan() { NAN } else { value.to_bits() >> 24 & 0x80 | unsigned }
}
