//! A warp's 16 rows of a block, from their pool to its half of a stage.
//!
//! FP8 rows need no buffer of their own. A thread copies 16 bytes to the first of the two chunks that they will fill,
//! and their scales to a second one. It later reads back only what it copied itself, so it need not wait for the others.

use fmha_params::gathered::{Format, Place};
use fmha_params::layout::{ROW_BYTES, SLAB_COLUMNS};

use super::super::stage::{Side, Stage};
use super::super::{HAS_TAIL, KEYS};
use crate::fragment::Quad;
use crate::ptx::{copy, cta, shared, warp};
use crate::source::record;

const FORMAT: Format = if HAS_TAIL { Format::V32 } else { Format::V4 };

/// The bytes of scales that cover half a row.
const SCALE_BYTES: u32 = if HAS_TAIL { 8 } else { 4 };

const SLAB_BYTES: u32 = KEYS * ROW_BYTES;

/// Where the rows lie. Lanes `l` and `l + 16` know row `l`.
pub struct Rows {
    place: Place,
    present: u32,
}

impl Rows {
    pub fn new(place: Place) -> Self {
        Self { place, present: warp::ballot(place.exists) }
    }

    /// Bit `r` says whether row `r % 16` exists.
    pub fn present(&self) -> u32 {
        self.present
    }

    /// Eight lanes copy a slab's width of a row, which is a whole line of the cache.
    pub fn copy_plain(&self, stage: Stage, side: Side) {
        let chunk = warp::lane() % 8;
        for row in [0, 4, 8, 12].map(|first| first + warp::lane() / 8) {
            let from = from_lane(self.place.channels, row) + u64::from(ROW_BYTES * side.first_slab() + 16 * chunk);
            let to = stage.half(side).element(first_row() + row, 8 * chunk);
            for slab in 0..4 + u32::from(HAS_TAIL) {
                if slab < 4 || side.has_tail() {
                    self.copy(row, to + slab * SLAB_BYTES, from + u64::from(slab * ROW_BYTES));
                }
            }
        }
    }

    /// Four lanes copy a slab's width of a row. Two rows' first chunks then fall into different banks.
    pub fn copy_fp8(&self, stage: Stage, side: Side) {
        let part = u64::from(warp::lane() % 4 * 16);
        for row in Quad::rows() {
            let (channels, [first, second]) = (from_lane(self.place.channels, row), chunks(stage, side, row));
            let from = channels + u64::from(SLAB_COLUMNS * side.first_slab()) + part;
            for slab in 0..4 {
                if is_quantised(side, slab) {
                    self.copy(row, first + slab * SLAB_BYTES, from + u64::from(slab * SLAB_COLUMNS));
                }
            }
            if side == Side::RIGHT {
                let slab = FORMAT.quantised() / SLAB_COLUMNS;
                for columns in [0, 32] {
                    let to = stage.tile().element(first_row() + row, columns + warp::lane() % 4 * 8);
                    self.copy(
                        row,
                        to + slab * SLAB_BYTES,
                        channels + u64::from(FORMAT.rope_offset() + 2 * columns) + part,
                    );
                }
            }
            let scales = from_lane(self.place.scales, row) + u64::from(SCALE_BYTES * side.0);
            // SAFETY: a row that exists has such scales.
            unsafe { copy::start_short_or_zero::<SCALE_BYTES>(self.exists(row), second, scales) };
        }
    }

    fn exists(&self, row: u32) -> bool {
        self.present >> row & 1 != 0
    }

    fn copy(&self, row: u32, to: u32, from: u64) {
        // SAFETY: `from` lies in that row, and is read only if the row lies in its pool.
        unsafe { copy::start_or_zero(self.exists(row), to, from) }
    }
}

/// Turns what this thread copied in [`Rows::copy_fp8`] into bf16.
pub fn widen(stage: Stage, side: Side) {
    for row in Quad::rows() {
        let [first, second] = chunks(stage, side, row);
        let scales = read_scales(second, side);
        if warp::any((0..4).fold(false, |any, slab| any | !record::is_simple(scales[slab]))) {
            core::hint::cold_path();
            widen_row([first, second], side, |words, slab| record::decode_any(words, scales[slab]));
        } else {
            widen_row([first, second], side, |words, slab| record::decode_simple(words, scales[slab]));
        }
    }
}

fn widen_row([first, second]: [u32; 2], side: Side, decode: impl Fn([u32; 4], usize) -> [u32; 8]) {
    let mut words = shared::load_words(first);
    for slab in 0..4 {
        if is_quantised(side, slab) {
            let pairs = decode(words, slab as usize);
            if slab < 3 && is_quantised(side, slab + 1) {
                words = shared::load_words(first + (slab + 1) * SLAB_BYTES);
            }
            shared::store_words_if(true, first + slab * SLAB_BYTES, [pairs[0], pairs[1], pairs[2], pairs[3]]);
            shared::store_words_if(true, second + slab * SLAB_BYTES, [pairs[4], pairs[5], pairs[6], pairs[7]]);
        }
    }
}

/// The scale of each of the half's slabs, and 1 for one that is bf16 already.
fn read_scales(address: u32, side: Side) -> [f32; 4] {
    if HAS_TAIL {
        let [first, second] = shared::load_words(address).map(f32::from_bits);
        return [first, first, second, second];
    }
    let bytes = shared::load(address);
    [0, 1, 2, 3]
        .map(|slab| if is_quantised(side, slab) { record::power_of_two(bytes >> (8 * slab) & 0xFF) } else { 1.0 })
}

fn is_quantised(side: Side, slab: u32) -> bool {
    slab < 3 || HAS_TAIL || side == Side::LEFT
}

/// The two chunks of the half's first slab that this thread's 16 channels of a row fill.
fn chunks(stage: Stage, side: Side, row: u32) -> [u32; 2] {
    [0, 8].map(|column| stage.half(side).element(first_row() + row, warp::lane() % 4 * 16 + column))
}

fn first_row() -> u32 {
    cta::thread() / 32 % 4 * 16
}

fn from_lane(address: u64, lane: u32) -> u64 {
    let [low, high] = [address as u32, (address >> 32) as u32].map(|word| u64::from(warp::from_lane(word, lane)));
    high << 32 | low
}
