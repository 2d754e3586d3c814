//! V4.1's records: e4m3 with a power of two for each 32 channels, or e2m1 with an e4m3 scale for each 16. bf16 holds
//! their values exactly, and a thread's piece of a row has one scale.

use core::array::from_fn;

use fmha_params::pipeline::layout::SLAB_COLUMNS;

use crate::attention::sm90::mla::copied::codes::{self, Pieces};
use crate::attention::sm90::mla::copied::rows::{Rows, SLAB_BYTES, rows_of};
use crate::attention::sm90::mla::stage::{Side, Stage};
use crate::attention::sm90::mla::thread::Thread;
use crate::kv::format;
use crate::math::fp4;
use crate::math::fp8::{self, UNIT};
use crate::ptx::{copy, math, shared, warp};

/// The scales of one side of a row of e2m1. One of e4m3 has half as many.
const SCALE_BYTES: u32 = 16;

/// Starts the copies of one side of a block whose codes have so many `bits`.
pub fn start_copies(rows: &Rows, bits: u32, stage: Stage, side: Side) {
    let (first, at, slab_bytes) = (codes::landing(stage.half(side)), 16 * (warp::lane() % 4), SLAB_COLUMNS / 8 * bits);
    rows.for_each::<4>(|_, offset, source| {
        let source = source.after(at + slab_bytes * side.slabs().start);
        for slab in 0..4 {
            source.after(slab * slab_bytes).copy_if(at < slab_bytes, first + offset + slab * SLAB_BYTES);
        }
    });
    for i in 0..2 {
        let (place, to) = (rows.places[i], codes::scales_at(stage.half(side), rows_of(warp::lane())[i], SCALE_BYTES));
        // SAFETY: a row that exists has so many scales for each side.
        unsafe {
            copy::exactly::<16>(bits == 4, place.exists, to, place.scales + u64::from(SCALE_BYTES * side.0));
            copy::exactly::<8>(bits == 8, place.exists, to, place.scales + u64::from(SCALE_BYTES / 2 * side.0));
        }
    }
}

/// Turns this warp's 16 rows of a side into bf16, if they came quantised.
pub fn dequantise(stage: Stage, side: Side, thread: Thread) {
    let (half, own) = (stage.half(side), thread.in_quad());
    let stored = |row| codes::scales_at(half, thread.rows()[0], SCALE_BYTES) + Pieces::offset(row);
    // Each gives the thread's scale of slab `i` in byte `i`.
    let of_halves = |row| math::permute_bytes(shared::load_words(stored(row)), 0x6420 + own / 2 * 0x1111);
    let of_quarters = |row| {
        let [a, b, c, d] = shared::load_words(stored(row));
        math::permute_bytes([[a, b], [c, d]].map(|two| math::permute_bytes(two, 0x40 + own * 0x11)), 0x5410)
    };
    match stage.code_bits(side) {
        0 => {}
        8 => widen(Pieces::new(half, thread, own), [0, 1].map(of_halves), format::power, |words| words),
        _ => widen(
            Pieces::new(half, thread, own / 2),
            [0, 1].map(of_quarters),
            |scales, slab| fp8::dequantise_pair(scales, [slab; 2]),
            |words| {
                let [[a, b], [c, d]] =
                    [0, 1].map(|i| fp4::widen(if own % 2 == 0 { words[i] } else { words[2 + i] }, fp4::NEGATIVES));
                [a, b, c, d]
            },
        ),
    }
}

fn widen(pieces: Pieces, scales: [u32; 2], factors: impl Fn(u32, u32) -> u32, to_e4m3: impl Fn([u32; 4]) -> [u32; 4]) {
    pieces.widen::<4, 2>(from_fn(|piece| pieces.load(piece)), 4, |piece, words| {
        let factors = factors(scales[piece % 2], piece as u32 / 2);
        format::pairs_times(to_e4m3(words), UNIT).map(|pair| fp8::times(pair, factors))
    });
}
