//! Writes a row of bf16 in the format of its destination.

use core::array::from_fn;

use fmha_params::kv::{Code, Record, Scale};
use fmha_params::ops::row::Destination;

use super::lane::{Lane, Pairs, Values};
use super::scale::{self, Power, Quotient};
use crate::math::{fp4, fp8};
use crate::ptx::{global, math};

/// The addresses of one row of a destination.
#[derive(Clone, Copy)]
pub struct Place {
    pub data: u64,
    scales: u64,
}

impl Place {
    pub fn of(to: &Destination, [outer, token, head]: [u32; 3]) -> Self {
        Self { data: to.data.at(outer, token, head), scales: to.scales.at(outer, token, head) }
    }

    /// That of the row whose codes and scales lie so many bytes further on.
    #[cfg(family = "norm_rope")]
    pub fn after(self, [data, scales]: [u64; 2]) -> Self {
        Self { data: self.data + data, scales: self.scales + scales }
    }
}

/// Writes a row, in the lanes in which it `exists`.
///
/// # Safety
/// In those lanes the place is that of one of the destination's rows.
pub unsafe fn store(to: &Destination, lane: Lane, exists: bool, Place { data, scales }: Place, pairs: Pairs) {
    for chunk in 0..2 {
        let column = lane.columns[chunk];
        let address = data + u64::from((2 * column).wrapping_sub(to.quantised));
        // SAFETY: a byte for each code precedes the channels in bf16.
        unsafe { global::store_if(exists & (column >= to.quantised), address, pairs[chunk]) }
    }
    if to.quantised == 0 {
        return;
    }
    let group = Groups::of(to, lane, if to.through_fp4 { round_to_fp4(lane, pairs) } else { pairs });
    // SAFETY: the caller's promise.
    unsafe {
        group.store_codes(to, lane, exists, data);
        group.store_scales(to, lane, exists, scales);
    }
}

/// The values that a key of 68 bytes would hold.
fn round_to_fp4(lane: Lane, pairs: Pairs) -> Pairs {
    let largest = scale::largest(Record::FP4_INDEX, lane, pairs);
    from_fn(|chunk| {
        let scale = Power::covering(largest[chunk], Code::E2m1);
        // A NaN stays one, and makes the whole row so. What becomes of its neighbours does not matter.
        let factor = if largest[chunk].is_nan() { f32::NAN } else { scale.value() };
        math::pack_all(&scale.divide(pairs[chunk]).map(|value| fp4::nearest(value) * factor))
    })
}

/// A lane's part of the groups of its two chunks.
struct Groups {
    /// The channels over their scale.
    scaled: Values,
    /// As the record holds them.
    scales: [u32; 2],
    has_nan: [bool; 2],
}

impl Groups {
    fn of(to: &Destination, lane: Lane, pairs: Pairs) -> Self {
        let largest = scale::largest(to.record, lane, pairs);
        let has_nan = largest.map(f32::is_nan);
        if to.pow2_scale {
            let powers = largest.map(|size| Power::covering(size, to.record.code));
            let scales = powers.map(|power| power.exponent << if to.record.scale == Scale::F32 { 23 } else { 0 });
            Self { scaled: from_fn(|chunk| powers[chunk].divide(pairs[chunk])), scales, has_nan }
        } else {
            let quotients = largest.map(|size| Quotient::of(size, to.record));
            let scales = quotients.map(|quotient| quotient.stored);
            Self { scaled: from_fn(|chunk| quotients[chunk].divide(pairs[chunk])), scales, has_nan }
        }
    }

    /// # Safety
    /// Where the row `exists`, its codes lie at `data`.
    unsafe fn store_codes(&self, to: &Destination, lane: Lane, exists: bool, data: u64) {
        let unless_nan = |chunk: usize, codes: u32| if self.has_nan[chunk] { 0 } else { codes };
        if to.record.code == Code::E2m1 {
            for chunk in 0..2 {
                let codes = unless_nan(chunk, fp4::narrow(self.scaled[chunk]));
                // SAFETY: the caller's promise.
                unsafe { global::store_if(exists, data + u64::from(lane.columns[chunk] / 2), [codes]) }
            }
            return;
        }
        for chunk in 0..2 {
            let codes = [0, 4].map(|first| unless_nan(chunk, fp8::narrow(from_fn(|i| self.scaled[chunk][first + i]))));
            let (address, is_stored) =
                (data + u64::from(lane.columns[chunk]), exists & (lane.columns[chunk] < to.quantised));
            // SAFETY: the caller's promise.
            unsafe {
                if to.is_aligned {
                    global::store_if(is_stored, address, codes);
                } else {
                    global::store_if(is_stored, address, [codes[0]]);
                    global::store_if(is_stored, address + 4, [codes[1]]);
                }
            }
        }
    }

    /// # Safety
    /// Where the row `exists`, its scales lie at `scales`.
    unsafe fn store_scales(&self, to: &Destination, lane: Lane, exists: bool, scales: u64) {
        let is_word = to.record.scale == Scale::F32;
        for chunk in 0..2 {
            let column = lane.columns[chunk];
            let (is_first, group) =
                (column & (to.record.group - 1) == 0, u64::from(column >> (31 - to.record.group.leading_zeros())));
            // In a row of 584 bytes, the byte of the channels in bf16 is padding.
            let scale = if column < to.quantised { self.scales[chunk] } else { 0 };
            // SAFETY: the caller's promise.
            unsafe {
                global::store_if(exists & is_first & is_word, scales + 4 * group, [scale]);
                global::store_byte_if(exists & is_first & !is_word, scales + group, scale);
            }
        }
    }
}
