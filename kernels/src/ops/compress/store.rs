//! Takes the pooled entries through the row pipeline into the pool. Further CTAs copy the last tokens to the rings.

use core::array::from_fn;

use fmha_params::ops::compress::{CHANNELS, COPIES, CompressArgs};
use fmha_params::ops::row::THREADS;

use super::input::{self, Global};
use crate::ops::row::{self, Angles, Lane, Place};
use crate::ptx::{cta, global, grid, pdl, warp};

crate::entry!(|args: CompressArgs| {
    pdl::launch_dependents();
    pdl::wait();
    match grid::cta().checked_sub(args.storing_ctas()) {
        None => store_entries(&args),
        Some(cta) => fill_ring(&args, args.ring_ctas.divide(cta)),
    }
});

fn store_entries(args: &CompressArgs) {
    let lane = Lane::new(args.width);
    let room = (grid::cta() * args.width.rows() + lane.row).min(args.entries - 1);
    let is_own = room == grid::cta() * args.width.rows() + lane.row;
    // SAFETY: the workspace has a place and a row for each room. The row of an empty one holds anything, and is dropped.
    let ([position, slot], values): (_, [[f32; 8]; 2]) = unsafe {
        let pooled = args.pooled + u64::from(room) * u64::from(4 * args.width.dim());
        let chunk = |column: u32| [0, 16].map(|offset| global::load::<4>(pooled + u64::from(4 * column) + offset));
        let place = global::load(args.places + 8 * u64::from(room));
        (place, lane.columns.map(chunk).map(|words| from_fn(|i| f32::from_bits(words[i / 4][i % 4]))))
    };
    row::prefetch_weight(&args.transform, lane);
    let exists = is_own & (slot < args.cache.count);
    if warp::any(exists) {
        let pairs = row::transform(&args.transform, lane, Angles::load(&args.transform, lane, position), values);
        let [page, row] = args.cache.page_size.divide(slot);
        // SAFETY: the slot is one of the pool's.
        unsafe { row::store(&args.destination, lane, exists, Place::of(&args.destination, [page, row, 0]), pairs) }
    }
}

/// The work of one of the CTAs of a sequence. They take its last tokens as one run of `kv` and `gate` in turn.
fn fill_ring(args: &CompressArgs, [index, member]: [u32; 2]) {
    // SAFETY: the grid has CTAs for the batch's sequences only.
    let sequence = unsafe { args.sequence(index, Global) };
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
            (channel < end, position, column, unsafe { global::load_or_zeros(channel < end, from) })
        });
        for copy in 0..COPIES as usize {
            let (exists, position, column, words) = copies[copy];
            let to = args.state.at(sequence.ring, args.ring_rows.divide(position)[1], 0) + u64::from(4 * column);
            // SAFETY: the ring is one of the state's.
            unsafe { global::store_if(exists, to, input::widen(args.is_bf16, column, words).map(f32::to_bits)) }
        }
        start += args.ring_ctas.value() * COPIES * THREADS * CHANNELS;
    }
}
