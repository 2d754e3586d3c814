//! Stores the entries that were pooled into the workspace. Further CTAs copy the last tokens to the rings.

use core::array::from_fn;

use fmha_params::ops::compress::{CHANNELS, COPIES, CompressArgs};
use fmha_params::ops::row::THREADS;

use super::entry::{self, NO_SLOT};
use super::input;
use crate::ops::row::{self, Lane};
use crate::pipeline::scheduler::ThisWarp;
use crate::ptx::{cta, global, grid, pdl};

crate::entry!(|args: CompressArgs| {
    pdl::launch_dependents();
    match grid::cta().checked_sub(args.storing_ctas()) {
        None => store_entries(&args),
        Some(cta) => fill_ring(&args, args.ring_ctas.divide(cta)),
    }
    // A CTA that has stored nothing must not let the next kernel overtake the first.
    pdl::wait();
});

fn store_entries(args: &CompressArgs) {
    let lane = Lane::new(args.width);
    let room = (grid::cta() * args.width.rows() + lane.row).min(args.entries - 1);
    let is_own = room == grid::cta() * args.width.rows() + lane.row;
    let pooled = args.pooled + u64::from(room) * u64::from(4 * args.width.dim());
    row::prefetch_weight(&args.transform, lane);
    pdl::wait();
    // SAFETY: the workspace has a place for each room.
    let [position, slot] = unsafe { global::load(args.places + 8 * u64::from(room)) };
    // SAFETY: it has a row for each too. That of an empty one holds anything, and is dropped.
    let load = |offset| unsafe { global::load(pooled + u64::from(offset)) };
    entry::store(args, lane, [position, if is_own { slot } else { NO_SLOT }], load);
}

/// The work of one of the CTAs of a sequence. They take its last tokens as one run of `kv` and `gate` in turn.
///
/// The call's inputs are complete once the first kernel lets this one start, so they are read under it.
fn fill_ring(args: &CompressArgs, [index, member]: [u32; 2]) {
    // SAFETY: the grid has CTAs for the batch's sequences only.
    let sequence = unsafe { args.sequence(index, ThisWarp { is_early: true }) };
    let tokens = if sequence.ring < args.rings { sequence.positions().len().min(args.ring_rows.value()) } else { 0 };
    let column_bits = 31 - args.columns().leading_zeros();
    let (mut start, end) = (member * COPIES * THREADS * CHANNELS, tokens << (column_bits + 1));
    while start < end {
        let copies: [_; COPIES as usize] = from_fn(|copy| {
            let channel = start + CHANNELS * (copy as u32 * THREADS + cta::thread());
            let (position, column) =
                (sequence.len - tokens + (channel >> (column_bits + 1)), channel & (2 * args.columns() - 1));
            let [kv, gate] = args.inputs.map(|input| input.at(index, sequence.row(position), 0));
            let from =
                if column < args.columns() { kv } else { gate } + input::offset(args, column & (args.columns() - 1));
            // SAFETY: the position is that of one of the call's tokens.
            (channel < end, position, column, unsafe { global::load_volatile_or_zeros(channel < end, from) })
        });
        // The first kernel reads the rings.
        pdl::wait();
        for copy in 0..COPIES as usize {
            let (exists, position, column, words) = copies[copy];
            let to = args.state.at(sequence.ring, args.ring_rows.divide(position)[1], 0) + u64::from(4 * column);
            // SAFETY: the ring is one of the state's.
            unsafe { global::store_if(exists, to, input::widen(args.is_bf16, column, words).map(f32::to_bits)) }
        }
        start += args.ring_ctas.value() * COPIES * THREADS * CHANNELS;
    }
}
