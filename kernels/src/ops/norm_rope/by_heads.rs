//! The lanes of a row take `steps` heads of one token, which share their angles and their slot.
//!
//! A warp loads its next 1 KB before it works on the last, so an SM has up to 32 KB in flight. A thread stores only
//! channels that it has loaded itself, so the destination may be the source.

use fmha_params::kv::Format;
use fmha_params::ops::norm_rope::NormRopeArgs;

use crate::ops::row::{self, Angles, Lane, Place, Weight};
use crate::ops::slot_list;
use crate::ptx::{global, grid, math, pdl};

pub fn run(args: &NormRopeArgs) {
    let lane = Lane::new(args.width);
    let item = grid::cta() * args.width.rows() + lane.row;
    let [token, mut head] = if args.heads == 1 { [item, 0] } else { args.groups.divide(item) };
    let [outer, inner] = args.tokens.divide(token);
    let (is_item, mut source) = (item < args.items, args.source.at(outer, inner, head));
    pdl::wait();

    // SAFETY: the plan has checked that the source has this row.
    let mut next = unsafe { load(lane, is_item, source) };
    // SAFETY: if there are slots, every token has one.
    let slot = unsafe { slot_list::load(args.slots, is_item & args.slots.exists(), token) };
    // SAFETY: likewise.
    let position =
        unsafe { global::load_or(is_item & (args.positions != 0), args.positions + 4 * u64::from(token), 0) };
    row::prefetch_weight(&args.transform, lane);
    let angles = Angles::load(&args.transform, lane, position);
    let is_stored = is_item & (!args.slots.exists() | (slot < args.cache.count));
    let [page, row] = if args.slots.exists() { args.cache.page_size.divide(slot) } else { [outer, inner] };
    let mut place = Place::of(&args.destination, [page, row, head]);
    if args.has_tail {
        // SAFETY: the source has this row, and the slot is one of the pool's.
        unsafe { copy_tail(lane, is_stored, source, place.data) };
    }

    let (groups, mut left) = (args.groups.value(), args.steps);
    loop {
        let (mut pairs, exists) = (next, is_stored & (head < args.heads));
        (head, left) = (head + groups, left - 1);
        source += args.step_bytes[0];
        // SAFETY: the source has this head.
        next = unsafe { load(lane, is_item & (head < args.heads), source) };
        if args.transform.table != 0 {
            let weight = || Weight::load(&args.transform, lane);
            pairs =
                row::transform(&args.transform, lane, || angles, weight, pairs.map(|chunk| math::unpack_all(&chunk)));
        }
        // SAFETY: the destination has the source's shape, or the slot is one of its own.
        unsafe { row::store(&args.destination, lane, exists, place, pairs) };
        if left == 0 {
            break;
        }
        place = place.after([args.step_bytes[1], args.step_bytes[2]]);
    }
}

/// A lane's two chunks of the row at `source`.
///
/// # Safety
/// Where it `exists`, that is a row of the source.
unsafe fn load(lane: Lane, exists: bool, source: u64) -> [[u32; 4]; 2] {
    // SAFETY: the caller's promise.
    lane.columns.map(|column| unsafe { global::load_or_zeros(exists, source + u64::from(2 * column)) })
}

/// Copies the 64 channels that a record of 656 bytes keeps in bf16.
///
/// # Safety
/// Where the row `exists`, `source` is one of 576 channels, and `record` its place.
unsafe fn copy_tail(lane: Lane, exists: bool, source: u64, record: u64) {
    let (is_copied, offset) = (exists & (lane.columns[0] < 64), u64::from(2 * lane.columns[0]));
    // SAFETY: the caller's promise.
    unsafe {
        let pairs = global::load_or_zeros::<4>(is_copied, source + u64::from(2 * Format::V32.quantised()) + offset);
        global::store_if(is_copied, record + u64::from(Format::V32.rope_offset()) + offset, pairs);
    }
}
