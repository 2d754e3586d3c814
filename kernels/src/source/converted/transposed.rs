//! A dense V whose keys are contiguous. Each square of 8 keys by 8 channels is copied to its place, and turned there.
//!
//! A warp takes four squares at a time, 32 keys of the same channels.

use fmha_params::args::{Operand, Storage};
use fmha_params::schedule::Work;

use crate::fp8;
use crate::ptx::{copy, mma, shared, warp};
use crate::tile::Tile;

/// Calls `visit` with the first key and the first channel of each of this warp's fours.
fn for_each_four<const WARPS: u32, const KEYS: u32, const DIM: u32>(warp: u32, visit: impl Fn(u32, u32)) {
    const { assert!(KEYS.is_multiple_of(32)) };
    let mut channel = 8 * warp;
    while channel < DIM {
        for four in 0..KEYS / 32 {
            visit(32 * four, channel);
        }
        channel += 8 * WARPS;
    }
}

/// The row, among a four's 32, in which the keys of one channel of a square wait. The skew spreads them over the banks.
fn waiting_row(square: u32, channel: u32) -> u32 {
    8 * square + (channel ^ (2 * square))
}

/// Starts this warp's copies for the block that begins at `first_key`. Nothing past the last seen key is read.
pub fn start<const WARPS: u32, const KEYS: u32, const DIM: u32>(
    tile: Tile<KEYS, DIM>,
    warp: u32,
    values: &Operand,
    work: &Work,
    first_key: u32,
) {
    let lane = warp::lane_afresh();
    for_each_four::<WARPS, KEYS, DIM>(warp, |row, column| {
        let (key, channel) = (first_key + row + lane % 4 * 8, column + lane / 4);
        let is_read = (channel < values.dim) & (key + 8 > work.seen.start);
        let keys = if is_read { work.seen.end.saturating_sub(key).min(8) } else { 0 };
        let to = tile.element(row + waiting_row(lane % 4, lane / 4), column);
        let from = values.rows.at(work.kv_outer, channel, work.kv_head);
        // SAFETY: the channel is one of V's, its row is aligned to 16 bytes, and the seen keys lie within it.
        unsafe {
            if values.storage == Storage::TransposedFp8 {
                copy::start_half(to, from + u64::from(key), keys);
            } else {
                copy::start(to, from + 2 * u64::from(key), 2 * keys);
            }
        }
    });
}

/// Turns the squares that [`start`] has brought, and clears the keys in them that nobody sees.
pub fn finish<const WARPS: u32, const KEYS: u32, const DIM: u32>(
    tile: Tile<KEYS, DIM>,
    warp: u32,
    values: &Operand,
    work: &Work,
    first_key: u32,
) {
    let lane = warp::lane_afresh();
    warp::sync();
    for_each_four::<WARPS, KEYS, DIM>(warp, |row, column| {
        let waiting = tile.element(row + waiting_row(lane / 8, lane % 8), column);
        if values.storage == Storage::TransposedFp8 {
            let [[a, b], [c, d]] = [0, 4].map(|offset| fp8::widen(shared::load(waiting + offset)));
            shared::store_words_if(true, waiting, [a, b, c, d]);
            warp::sync();
        }
        let pairs = mma::load_matrices_transposed(waiting);
        warp::sync();
        for square in 0..4 {
            let row = row + 8 * square as u32 + lane / 4;
            let pair = if first_key + row >= work.seen.start { pairs[square] } else { 0 };
            shared::store_if(true, tile.element(row, column + lane % 4 * 2), pair);
        }
    });
}
