//! Normalises, rotates and quantises rows of bf16, into a tensor of their shape or into the slots of a pool.
//!
//! A warp loads its next 1 KB before it works on the last, so an SM has up to 32 KB in flight. A thread stores only
//! channels that it has loaded itself, so the destination may be the source.

use fmha_params::kv::{Format, Record};
use fmha_params::ops::norm_rope::NormRopeArgs;
use fmha_params::ops::row::{Destination, Known, Transform, WARPS, Width};

use super::row::{self, Angles, Lane, Place};
use super::slot_list;
use crate::ptx::{global, grid, math, pdl, warp};

// Reading the format at run time takes a fifth of the instructions, and Hopper's memory is fast enough for that to show.
// So the formats that take the most rows get code in which the compiler knows them.
crate::entry!(|args: NormRopeArgs| {
    pdl::launch_dependents();
    match args.destination.known(crate::VARIANT.arch) {
        Some(Known::Window) => by_tokens(&window_rows(args)),
        Some(Known::Index) => by_heads(&index_rows(args)),
        None => {
            let through_fp4 = args.destination.through_fp4 && cfg!(arch = "sm80");
            by_heads(&NormRopeArgs { destination: Destination { through_fp4, ..args.destination }, ..args });
        }
    }
});

/// The same arguments, for [`Known::Window`].
fn window_rows(args: NormRopeArgs) -> NormRopeArgs {
    let record = Record { group: args.destination.record.group, ..Record::V4 };
    NormRopeArgs {
        transform: Transform { hadamard: false, ..args.transform },
        destination: Destination { record, pow2_scale: true, through_fp4: false, is_aligned: true, ..args.destination },
        width: Width::new(record.channels),
        ..args
    }
}

/// The same arguments, for [`Known::Index`].
fn index_rows(args: NormRopeArgs) -> NormRopeArgs {
    let record = Record::FP8_INDEX;
    let destination = Destination { record, quantised: record.channels, ..args.destination };
    NormRopeArgs { destination, width: Width::new(record.channels), has_tail: false, ..args }
}

/// A warp appends `steps` tokens of one head. A lane first finds the slot and the position of each.
fn by_tokens(args: &NormRopeArgs) {
    let lane = Lane::new(args.width);
    let first = (grid::cta() * WARPS + warp::index()) * args.steps;
    let (token, count) = (first + warp::lane(), args.items.saturating_sub(first).min(args.steps));
    let (is_item, mut source) = (warp::lane() < count, args.source.at(0, first, 0));
    pdl::wait();

    // SAFETY: the plan has checked that every token has a row, a slot and, if there are any, a position.
    let (position, mut next, slot) = unsafe {
        let position = global::load_or(is_item & (args.positions != 0), args.positions + 4 * u64::from(token), 0);
        (position, load(lane, count > 0, source), slot_list::load(args.slots, is_item, token))
    };
    row::prefetch_weight(&args.transform, lane);
    let mut angles = Angles::load(&args.transform, lane, warp::from_lane(position, 0));
    for half in [0, 128] {
        global::prefetch_if(
            is_item & (warp::lane() > 0) & (args.positions != 0),
            args.transform.angles(position) + half,
        );
    }
    let mut step = 0;
    while step < count {
        let (mut pairs, slot) = (next, warp::from_lane(slot, step));
        (step, source) = (step + 1, source + args.source.strides[1]);
        // SAFETY: the source has this token.
        next = unsafe { load(lane, step < count, source) };
        if args.transform.table != 0 {
            pairs = row::transform(&args.transform, lane, angles, pairs.map(|chunk| math::unpack_all(&chunk)));
        }
        if step < count {
            angles = Angles::load(&args.transform, lane, warp::from_lane(position, step));
        }
        let [page, row] = args.cache.page_size.divide(slot);
        let place = Place::of(&args.destination, [page, row, 0]);
        // SAFETY: the slot is one of the pool's.
        unsafe { row::store(&args.destination, lane, slot < args.cache.count, place, pairs) };
    }
}

/// The lanes of a row take `steps` heads of one token, which share their angles and their slot.
fn by_heads(args: &NormRopeArgs) {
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
        source += u64::from(groups) * args.source.strides[2];
        // SAFETY: the source has this head.
        next = unsafe { load(lane, is_item & (head < args.heads), source) };
        if args.transform.table != 0 {
            pairs = row::transform(&args.transform, lane, angles, pairs.map(|chunk| math::unpack_all(&chunk)));
        }
        // SAFETY: the destination has the source's shape, or the slot is one of its own.
        unsafe { row::store(&args.destination, lane, exists, place, pairs) };
        if left == 0 {
            break;
        }
        place = place.heads_on(&args.destination, groups);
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
