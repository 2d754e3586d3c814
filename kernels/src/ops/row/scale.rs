//! The scale of a group of channels, and the division by it.
//!
//! Readers do not look for NaN among the codes, and e2m1 has none. So a group with a NaN gets codes of zero under a
//! scale that is not finite, which is NaN to every reader.

use fmha_params::kv::{Code, Record, Scale};

use super::lane::{Lane, Pairs};
use crate::math::{fp4, fp8};
use crate::ptx::{math, warp};

/// Groups count as at least this large.
const FLOOR: f32 = 1e-4;
const INFINITY: u32 = f32::INFINITY.to_bits();
/// 2^127, the scale of a group with an infinity.
const LARGEST: f32 = f32::from_bits(254 << 23);

/// The largest magnitude in the group of each chunk, at least [`FLOOR`], or NaN.
pub fn largest(record: Record, lane: Lane, pairs: Pairs) -> [f32; 2] {
    let [low, high] = pairs.map(|chunk| {
        let [a, b, c, d] = chunk.map(math::abs_pair);
        math::max_pairs(math::max_pairs(a, b), math::max_pairs(c, d))
    });
    // One shuffle serves both chunks, as the halves of a word.
    let mut both = math::max_pairs(math::permute_bytes([low, high], 0x5410), math::permute_bytes([low, high], 0x7632));
    let spans_row = record.group == lane.width.dim();
    for step in 0..4 {
        // Past the lanes of its group, a lane exchanges with itself.
        let mask = (record.group / 8 - 1) & ((1 << lane.width.lane_bits) - 1) & (1 << step);
        if step < 3 || mask != 0 {
            both = math::max_pairs(both, warp::exchange(both, mask));
        }
    }
    let [low, high] = math::unpack(both);
    let sizes = if spans_row { [math::max_or_nan(low, high); 2] } else { [low, high] };
    sizes.map(|size| math::max_or_nan(size, FLOOR))
}

/// A scale that is a power of two.
#[derive(Clone, Copy)]
pub struct Power {
    /// Biased; 255 for a group with a NaN.
    pub exponent: u32,
}

impl Power {
    /// The least that brings `largest` within the range of the codes.
    pub fn covering(largest: f32, code: Code) -> Self {
        let range = if code == Code::E4m3 { fp8::LARGEST } else { fp4::LARGEST }.to_bits();
        // The quotient's exponent, which is one more if the mantissa is above the range's.
        let exponent = (largest.to_bits() + (128 << 23) - 1 - range) >> 23;
        let not_finite = 254 + u32::from(largest.is_nan());
        Self { exponent: if largest.to_bits() < INFINITY { exponent } else { not_finite } }
    }

    pub fn value(self) -> f32 {
        f32::from_bits(self.exponent << 23)
    }

    /// In bf16, which is exact but for quotients whose code is zero anyway.
    pub fn divide(self, pairs: [u32; 4]) -> [f32; 8] {
        // The inverse of the largest scale is subnormal.
        let inverse = ((254 - self.exponent as i32) << 7).max(1 << 6) as u32;
        math::unpack_all(&pairs.map(|pair| fp8::times(pair, inverse * 0x1_0001)))
    }
}

/// A scale that is the quotient itself, in `f32` or rounded to e4m3.
#[derive(Clone, Copy)]
pub struct Quotient {
    value: f32,
    /// As the record holds it.
    pub stored: u32,
}

impl Quotient {
    pub fn of(largest: f32, record: Record) -> Self {
        let exact = largest / if record.code == Code::E4m3 { fp8::LARGEST } else { fp4::LARGEST };
        if record.scale == Scale::E4m3 {
            let stored = fp8::narrow([math::max_or_nan(exact, 1.0 / 512.0), 0.0, 0.0, 0.0]);
            return Self { value: math::unpack(fp8::pair_times(stored, [0, 1], fp8::UNIT))[0], stored };
        }
        let value = exact.min(LARGEST);
        Self { value, stored: if largest.is_nan() { INFINITY } else { value.to_bits() } }
    }

    /// True division, for the price of one: the remainder of a product with the inverse is exact, and corrects it.
    pub fn divide(self, pairs: [u32; 4]) -> [f32; 8] {
        let (inverse, values): (_, [f32; 8]) = (1.0 / self.value, math::unpack_all(&pairs));
        values.map(|value| {
            let guess = value * inverse;
            let corrected = math::fma(-math::fma(guess, self.value, -value), inverse, guess);
            if value.is_infinite() { value } else { corrected }
        })
    }
}
