//! Turns a block's codes into bf16, scales included, for the build that reads V4.1's records.
//!
//! Their groups are narrower than a slab, so no one scale could multiply its products. But a lane's eight channels
//! share one, and bf16 holds the values exactly: it is a power of two, or has 4 bits beside codes of 2.

use core::array::from_fn;
use core::hint::select_unpredictable;

use fmha_params::kv::{Format, Record};

use super::keys::{Columns, KeyBlock};
use crate::kv::format;
use crate::math::fp4;
use crate::math::fp8::{self, UNIT};
use crate::ptx::shared;

/// Where a row's scales lie in shared memory, in either of V4.1's formats.
pub const SCALES_OFFSET: u32 = Record::FP8_V41.data_bytes();

/// The quantised channels of a block, from some lane's first key and channel on.
#[derive(Clone, Copy)]
pub struct Groups {
    codes: Columns,
    /// The words that hold the scales of that channel's slab.
    scales: Columns,
    channel: u32,
    /// From a channel to the number of its group.
    shift: u32,
    is_fp4: bool,
}

impl Groups {
    /// `channel` is a multiple of 8.
    pub fn new(block: KeyBlock, key: u32, channel: u32) -> Self {
        let (is_v4, is_fp4) = (block.is(Format::V4), block.is(Format::V41Fp4));
        let v41_shift = select_unpredictable(is_fp4, Record::FP4_V41.group.ilog2(), Record::FP8_V41.group.ilog2());
        let (shift, scales) = select_unpredictable(is_v4, (6, Format::V4.row_bytes()), (v41_shift, SCALES_OFFSET));
        Self {
            codes: block.fp8(0).from(key, channel >> u32::from(is_fp4)),
            scales: block.fp8(0).from(key, scales + (channel >> shift) / 4 * 4),
            channel,
            shift,
            is_fp4,
        }
    }

    /// Eight channels, as packed pairs, from each of these `[key, channel]` places further on in the slab.
    pub fn load(self, places: [[u32; 2]; 4]) -> [[u32; 4]; 4] {
        let words = places.map(|[key, _]| shared::load(self.scales.of(key)));
        let bytes = places.map(|[_, channel]| ((self.channel + channel) >> self.shift) % 4);
        let (codes, scales): ([[u32; 2]; 4], [u32; 4]) = if self.is_fp4 {
            let codes = places.map(|[key, channel]| shared::load(self.codes.of(key) + channel / 2));
            let codes = codes.map(|word| fp4::widen(word, fp4::NEGATIVES));
            (codes, from_fn(|i| fp8::dequantise_pair(words[i], [bytes[i]; 2])))
        } else {
            (places.map(|[key, channel]| self.codes.load(key, channel)), from_fn(|i| format::power(words[i], bytes[i])))
        };
        from_fn(|i| format::pairs_times::<2, 4>(codes[i], UNIT).map(|pair| fp8::times(pair, scales[i])))
    }
}
