//! Stages that the loaders' threads fill with `cp.async`: sparse KV, FP8 caches and small pages.

pub mod codes;
pub mod rows;

use super::stage::{Filler, Side, Stage};
use crate::ptx::{copy, shared, warp};

/// Each lane arrives when its copies are done, and one more for the notes.
pub const LOAD_ARRIVALS: u32 = 32 + 1;

/// Loads an item. `start` starts the copies of a side once that is free, and `code_bits` is their width if they are
/// quantised, or 0.
pub fn fill(filler: Filler, code_bits: u32, start: impl Fn(Side)) {
    let mut side = Side::LEFT;
    while side.0 < 2 {
        let loaded = filler.acquire(side);
        start(side);
        copy::arrive_when_done(loaded);
        filler.note_codes(side, code_bits);
        warp::sync();
        loaded.arrive_if(warp::lane() == 0);
        side.0 = warp::uniform(side.0 + 1);
    }
}

/// Does the same for a side of an item that is no block, but for the last arrival.
pub fn announce_no_keys(filler: Filler, side: Side) {
    filler.note_codes(side, 0);
    filler.loaded(side).arrive_if(true);
}

/// Waits for a side. Threads have written it, and the tensor cores will read it through another proxy.
pub fn wait_for_keys(stage: Stage, side: Side, dequantises: bool) {
    stage.wait_until_ready(side, dequantises);
    shared::fence_for_async();
}
