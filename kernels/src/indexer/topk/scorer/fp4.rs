//! e2m1 to e4m3 by byte permutes, with each group's scale folded in.
//!
//! A group is scaled relative to the key's largest, which is left for the score. That is exact for groups within 2^14 of
//! it, and loses less than 2^-11 of the key's length in the others.

use core::array::from_fn;

use crate::indexer::topk::pipelines::{LOADERS, TABLES};
use crate::math::fp4::{self, MAGNITUDES};
use crate::math::fp8;
use crate::ptx::{cta, shared, warp};

/// The factor of the group with the largest scale, which brings 6 near the top of e4m3.
pub const GAIN: f32 = 64.0;
/// The last table, for groups so far below the largest or further, is all zeros.
const FURTHEST: u32 = 19;
const NAN_EXPONENT: u32 = 255;

/// Writes a table of the eight negative values for each distance from the largest scale.
pub fn write_tables() {
    let thread = cta::thread() - 32 * LOADERS;
    let (distance, is_upper) = (thread / 2, thread % 2 == 1);
    let factor = f32::from_bits(GAIN.to_bits() - (distance.min(FURTHEST) << 23));
    let negatives = from_fn(|i| -factor * if is_upper { [2.0, 3.0, 4.0, 6.0][i] } else { [0.0, 0.5, 1.0, 1.5][i] });
    shared::store_if(distance <= FURTHEST, shared::base() + TABLES + 4 * thread, fp8::narrow(negatives));
}

/// One of a key's four groups. A quad widens a key, each lane a group.
#[derive(Clone, Copy, Default)]
pub struct Group {
    table: [u32; 2],
    /// The largest biased exponent of the key's groups.
    pub largest: u32,
}

impl Group {
    /// This lane's in each of its quad's keys, from their `codes` and biased `exponents`. All four come before any product,
    /// beside which shuffles and loads are slow.
    pub fn of_quad(codes: [[u32; 4]; 4], exponents: [u32; 4]) -> [Self; 4] {
        // A group of zeros may have any scale, which must not push the others out of range.
        let own: [u32; 4] = from_fn(|key| {
            let is_zero = codes[key].into_iter().fold(0, |all, word| all | word) & MAGNITUDES == 0;
            if is_zero & (exponents[key] != NAN_EXPONENT) { 0 } else { exponents[key] }
        });
        let largest = [1, 2].into_iter().fold(own, |all, mask| all.map(|it| it.max(warp::exchange(it, mask))));
        from_fn(|key| {
            let table = shared::load_words(shared::base() + TABLES + 8 * (largest[key] - own[key]).min(FURTHEST));
            Self { table, largest: largest[key] }
        })
    }

    /// Its `codes` in e4m3.
    pub fn widen(self, codes: [u32; 4]) -> [u32; 8] {
        let words = codes.map(|word| fp4::widen(word, self.table));
        from_fn(|i| words[i / 2][i % 2])
    }
}

/// The value of a UE8M0 byte.
pub fn scale(exponent: u32) -> f32 {
    // The top bit of the mantissa makes both the subnormal 2^-127 and NaN.
    let is_extreme = (exponent == 0) | (exponent == NAN_EXPONENT);
    f32::from_bits(exponent << 23 | u32::from(is_extreme) << 22)
}
