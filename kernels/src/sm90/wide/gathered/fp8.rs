//! FP8 rows, which need no buffer of their own.
//!
//! Each 16 bytes are copied to the first of the two chunks that they will fill, and the scales of a row's side to a
//! second one. So a thread that widens them overwrites nothing that another still needs.

use fmha_params::gathered::Format;
use fmha_params::layout::SLAB_COLUMNS;

use super::super::QK_DIM;
use super::super::stage::{Side, Stage};
use super::rows::{Rows, SLAB_BYTES, Source, rows_of};
use crate::fragment::Quad;
use crate::ptx::{copy, cta, shared, warp};
use crate::source::record;

const IS_V32: bool = QK_DIM == 576;
const FORMAT: Format = if IS_V32 { Format::V32 } else { Format::V4 };

/// The bytes of scales that cover one side of a row.
const SCALE_BYTES: u32 = if IS_V32 { 8 } else { 4 };

/// Starts the copies of one side of a block. Four lanes copy a slab's width of a row, so that the first chunks of two
/// rows fall into different banks.
pub fn copy(rows: &Rows, stage: Stage, side: Side) {
    for i in 0..2 {
        let (place, to) = (rows.places[i], scales_at(stage, side, rows_of(warp::lane())[i]));
        // SAFETY: a row that exists has such scales.
        unsafe {
            copy::start_short_or_zero::<SCALE_BYTES>(place.exists, to, place.scales + u64::from(SCALE_BYTES * side.0))
        };
    }
    let (row, part) = (warp::lane() / 4, warp::lane() % 4);
    let first = chunks(stage, side, row)[0];
    let rope = [0, 32].map(|column| stage.tile().element(row, FORMAT.quantised() + column + 8 * part));
    let copy_quantised = |side: Side, offset: u32, source: Source| {
        for slab in (0..4).filter(|slab| is_quantised(side, *slab)) {
            source.after(SLAB_COLUMNS * (side.slabs().start + slab)).copy_to(first + offset + slab * SLAB_BYTES);
        }
    };
    if side == Side::LEFT {
        rows.for_each::<4>(|_, offset, source| copy_quantised(Side::LEFT, offset, source.after(16 * part)));
    } else {
        rows.for_each::<4>(|_, offset, source| {
            let source = source.after(16 * part);
            copy_quantised(Side::RIGHT, offset, source);
            source.after(FORMAT.rope_offset()).copy_to(rope[0] + offset);
            source.after(FORMAT.rope_offset() + 64).copy_to(rope[1] + offset);
        });
    }
}

/// Turns this warp's 16 rows of a side into bf16.
pub fn widen(stage: Stage, side: Side) {
    for row in Quad::rows().map(|row| cta::thread() / 32 % 4 * 16 + row) {
        let scales = read_scales(scales_at(stage, side, row), side);
        warp::sync();
        if warp::any((0..4).fold(false, |any, slab| any | !record::is_simple(scales[slab]))) {
            core::hint::cold_path();
            widen_row(chunks(stage, side, row), side, |words, slab| record::decode_any(words, scales[slab]));
        } else {
            widen_row(chunks(stage, side, row), side, |words, slab| record::decode_simple(words, scales[slab]));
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
    if IS_V32 {
        let [first, second] = shared::load_words(address).map(f32::from_bits);
        return [first, first, second, second];
    }
    let bytes = shared::load(address);
    [0, 1, 2, 3]
        .map(|slab| if is_quantised(side, slab) { record::power_of_two(bytes >> (8 * slab) & 0xFF) } else { 1.0 })
}

fn is_quantised(side: Side, slab: u32) -> bool {
    slab < 3 || IS_V32 || side == Side::LEFT
}

/// The two chunks of a side's first slab that this thread's 16 channels of a row fill.
fn chunks(stage: Stage, side: Side, row: u32) -> [u32; 2] {
    [0, 8].map(|column| stage.half(side).element(row, warp::lane() % 4 * 16 + column))
}

fn scales_at(stage: Stage, side: Side, row: u32) -> u32 {
    stage.half(side).element(row, 8)
}
