//! The FP8 rows of 584 and of 656 bytes.

use core::array::from_fn;

use fmha_params::kv::{Format, Place};
use fmha_params::pipeline::layout::SLAB_COLUMNS;

use crate::attention::sm90::mla::config::QK_DIM;
use crate::attention::sm90::mla::copied::codes::{self, Pieces};
use crate::attention::sm90::mla::copied::rows::{Rows, SLAB_BYTES, Source, rows_of};
use crate::attention::sm90::mla::mantissas::Mantissas;
use crate::attention::sm90::mla::stage::{Side, Stage};
use crate::attention::sm90::mla::thread::Thread;
use crate::kv::format::{self, Scales};
use crate::math::fp8;
use crate::ptx::{copy, global, shared, warp};

const IS_V32: bool = QK_DIM == 576;
const FORMAT: Format = if IS_V32 { Format::V32 } else { Format::V4 };

/// How many pieces of 16 bytes a thread loads before it dequantises them.
const AHEAD: usize = if IS_V32 { 2 } else { 3 };

/// Starts loading the scales of each side of a V4 row that `is_fp8`. They lie apart from it, and are a trip of their
/// own.
pub fn fetch_scales(place: Place, is_fp8: bool) -> [u32; 2] {
    // SAFETY: such a row has them, if it exists.
    if IS_V32 { [0; 2] } else { unsafe { global::load_or_zeros(is_fp8 & place.exists, place.scales) } }
}

/// Starts the copies of one side of a block. Four lanes copy a slab's width of a row.
pub fn start_copies(rows: &Rows, scales: [[u32; 2]; 2], stage: Stage, side: Side) {
    let (row, part) = (warp::lane() / 4, warp::lane() % 4);
    let first = codes::landing(stage.half(side));
    let copy_quantised = |side: Side, offset: u32, source: Source| {
        for slab in 0..quantised_slabs(side) {
            source.after(SLAB_COLUMNS * (side.slabs().start + slab)).copy_to(first + offset + slab * SLAB_BYTES);
        }
    };
    if side == Side::LEFT {
        rows.for_each::<4>(|_, offset, source| copy_quantised(Side::LEFT, offset, source.after(16 * part)));
    } else {
        let rope = stage.channels().slab(FORMAT.quantised() / SLAB_COLUMNS).element(row, 8 * part);
        // As in `landing`.
        let rope = warp::from_lane(rope, warp::lane());
        rows.for_each::<4>(|_, offset, source| {
            let source = source.after(16 * part);
            copy_quantised(Side::RIGHT, offset, source);
            source.after(FORMAT.rope_offset()).copy_to(rope + offset);
            source.after(FORMAT.rope_offset() + 64).copy_to((rope ^ 64) + offset);
        });
    }
    for i in 0..2 {
        let (place, to) = (rows.places[i], codes::scales_at(stage.half(side), rows_of(warp::lane())[i], 8));
        if IS_V32 {
            // SAFETY: in a row that exists, the scales follow the quantised channels.
            unsafe {
                copy::exactly::<8>(true, place.exists, to, place.channels + u64::from(FORMAT.quantised() + 8 * side.0))
            };
        } else {
            shared::store_if(true, to, if side == Side::LEFT { scales[i][0] } else { scales[i][1] });
        }
    }
}

/// Turns this warp's 16 rows of a side into bf16, if they came as FP8.
pub fn dequantise(stage: Stage, side: Side, thread: Thread) {
    let pieces = Pieces::new(stage.half(side), thread, thread.in_quad());
    let (load, stored) = (|piece| pieces.load(piece), codes::scales_at(stage.half(side), thread.rows()[0], 8));
    let mut scales = [0, 1].map(|piece| load_scales(stored + Pieces::offset(piece), side));
    let early: [_; AHEAD] = from_fn(|piece| if IS_V32 { [0; 4] } else { load(piece) });
    let mut are_usual = !warp::any(!are_simple(scales[0]) | !are_simple(scales[1]));
    if IS_V32 && (are_usual || stage.code_bits(side) == 0) {
        Mantissas::of(stage).write(side, thread, [[1.0; 2]; 2]);
    } else if IS_V32 {
        let parts = scales.map(|scales| scales.0.map(|bits| format::split(f32::from_bits(bits))));
        Mantissas::of(stage).write(side, thread, parts.map(|row| row.map(|[_, mantissa]| mantissa)));
        scales = parts.map(|row| Scales(row.map(|[power, _]| power.to_bits())));
        are_usual = !warp::any(!are_simple(scales[0]) | !are_simple(scales[1]));
    }
    // Beside the mantissas there are no registers to load these sooner.
    let ahead = if IS_V32 { from_fn(load) } else { early };
    if stage.code_bits(side) == 0 {
        return;
    }
    let dequantise_with = |decode: fn(Scales<2>, u32, [u32; 4]) -> [u32; 8]| {
        pieces.widen::<4, _>(ahead, quantised_slabs(side), |piece, words| {
            decode(scales[piece % 2], piece as u32 / 2, words)
        });
    };
    if !are_usual {
        core::hint::cold_path();
        dequantise_with(|scales, slab, words| format::decode_any(words, scales.of(FORMAT, slab)));
    } else {
        dequantise_with(decode_simple);
    }
}

/// The scales of one side of a row.
fn load_scales(address: u32, side: Side) -> Scales<2> {
    // The last byte of a V4 row's scales is padding, and may hold anything.
    Scales(if IS_V32 { shared::load_words(address) } else { [shared::load(address) & u32::MAX >> (8 * side.0), 0] })
}

/// Whether each [is simple](format::is_simple).
fn are_simple(scales: Scales<2>) -> bool {
    if IS_V32 {
        return format::is_simple(scales.of(FORMAT, 0)) & format::is_simple(scales.of(FORMAT, 2));
    }
    scales.large()[0] == 0
}

fn decode_simple(scales: Scales<2>, slab: u32, words: [u32; 4]) -> [u32; 8] {
    if IS_V32 {
        return format::decode_simple(words, scales.of(FORMAT, slab));
    }
    format::pairs_times(words, (scales.exponent(slab) << 7) + (fp8::UNIT - (127 << 7)))
}

fn quantised_slabs(side: Side) -> u32 {
    if IS_V32 || side == Side::LEFT { 4 } else { 3 }
}
