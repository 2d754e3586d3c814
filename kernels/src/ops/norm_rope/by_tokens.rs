//! A warp appends `steps` tokens of one head. A lane first finds the slot and the position of each.
//!
//! Rows and their angles come through a ring in shared memory, so that several are on their way in no registers. A lane
//! reads only what it has copied itself.

use fmha_params::math::rope::Rope;
use fmha_params::ops::norm_rope::{NormRopeArgs, STAGE_BYTES, STAGES};
use fmha_params::ops::row::WARPS;

use crate::ops::row::{self, Angles, Lane, Place, Weight};
use crate::ops::slot_list;
use crate::ptx::{copy, global, grid, math, pdl, shared, warp};

pub fn run(args: &NormRopeArgs) {
    let (lane, transform) = (Lane::new(args.width), &args.transform);
    let first = (grid::cta() * WARPS + warp::index()) * args.steps;
    let (token, count) = (first + warp::lane(), args.items.saturating_sub(first).min(args.steps));
    let (is_item, has_angles) = (warp::lane() < count, Angles::concern(transform, lane));
    let mut source = args.source.at(0, first, 0) + u64::from(2 * lane.columns[0]);
    let ring = shared::base() + warp::index() * STAGES * STAGE_BYTES + 16 * warp::lane();
    // A lane's two chunks of the row, and then its cosines and its sines. Only the last eight lanes have those.
    let part = |step: u32, part: usize| ring + step % STAGES * STAGE_BYTES + [0, 512, 640, 768][part];
    let mut copy_row = |step: u32| {
        // SAFETY: the plan has checked that every token has a row.
        (0..2).for_each(|i| unsafe { copy::exactly::<16>(step < count, true, part(step, i), source + 512 * i as u64) });
        source += args.source.strides[1];
    };
    pdl::wait();

    // SAFETY: every token has a slot and, if there are any, a position.
    let (position, slot) = unsafe {
        let position = global::load_or(is_item & (args.positions != 0), args.positions + 4 * u64::from(token), 0);
        (position, slot_list::load(args.slots, is_item, token))
    };
    (0..STAGES).for_each(&mut copy_row);
    let weight = Weight::load(transform, lane);
    // This needs both. The assembler would otherwise load the slot only once the position has come.
    let position = if slot < args.cache.count { position } else { 0 };
    // A row and its angles are a batch of copies each, so that the norm need not wait for the angles.
    let copy_angles = |step: u32| {
        copy::commit();
        let angles = Angles::address(transform, lane, warp::from_lane(position, step));
        for i in 0..2 {
            let (to, from) = (part(step, 2 + i), angles + u64::from(2 * Rope::CHANNELS) * i as u64);
            // SAFETY: the position was clamped to the table.
            unsafe { copy::exactly::<16>(has_angles & (step < count), true, to, from) };
        }
        copy::commit();
    };
    (0..STAGES).for_each(copy_angles);
    let mut step = 0;
    while step < count {
        copy::wait::<{ 2 * STAGES - 1 }>();
        let mut pairs = [0, 1].map(|i| shared::load_words(part(step, i)));
        if transform.table != 0 {
            let angles = || {
                copy::wait::<{ 2 * STAGES - 2 }>();
                Angles::new(has_angles, [2, 3].map(|i| shared::load_words_or_zeros(has_angles, part(step, i))))
            };
            pairs = row::transform(transform, lane, angles, || weight, pairs.map(|chunk| math::unpack_all(&chunk)));
        }
        if step + STAGES < count {
            copy_row(step + STAGES);
            copy_angles(step + STAGES);
        } else {
            (0..2).for_each(|_| copy::commit());
        }
        let slot = warp::from_lane(slot, step);
        let [page, row] = args.cache.page_size.divide(slot);
        let place = Place::of(&args.destination, [page, row, 0]);
        // SAFETY: the slot is one of the pool's.
        unsafe { row::store(&args.destination, lane, slot < args.cache.count, place, pairs) };
        step += 1;
    }
}
