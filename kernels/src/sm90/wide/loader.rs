//! The warps that feed the ring.
//!
//! A lone warp takes over a thousand clocks just to find the rows of a block. So each stage has a loader of its own, which has
//! the time of several blocks for each item, and has found the rows before the stage is free.

use fmha_params::layout::ROW_BYTES;
use fmha_params::schedule::Work;

use super::source::{self, Call};
use super::stage::{Filler, Side};
use super::{KEYS, QK_DIM, STAGES, blocks_of, release, works};
use crate::ptx::tma::{Map, Reuse};
use crate::ptx::{grid, warp};
use crate::schedule::{ThisWarp, start_walk};
use crate::source::tma::panel_box;

/// The walker's whole role. It may publish the first tile while earlier kernels still run, so a loader waits for those
/// before each item. The other roles wait for the loaders.
pub fn walk(call: Call) {
    let (mut walk, mut works) = (start_walk(call.scheduled(), KEYS), works().producer());
    loop {
        let work = walk.next(call.scheduled(), ThisWarp);
        let (slot, published) = works.acquire();
        slot.write(work);
        published.arrive_if(warp::lane() == 0);
        warp::sync();
        source::prefetch_lists(call, &slot.read());
        grid::wait_for_earlier_kernels();
        if blocks_of(slot).is_empty() {
            return;
        }
    }
}

/// The whole role of the loader of `stage`.
pub fn run(call: Call, stage: u32) {
    let (mut works, mut filler, mut item) = (works().consumer(), Filler::new(stage), stage);
    Map::new(&call.maps.q).warm();
    loop {
        let work = works.wait();
        let blocks = blocks_of(work.buffer);
        if blocks.is_empty() {
            return load_nothing(filler);
        }
        let items = 1 + (blocks.len() << u32::from(call.has_own_values()));
        while item < items {
            if item == 0 {
                load_query(call, &work.buffer.read(), filler);
            } else {
                source::load(call, work.buffer, item - 1, filler);
            }
            warp::sync();
            filler = filler.next_round();
            item += STAGES;
        }
        item -= items;
        release(work);
    }
}

/// A lane loads one slab.
fn load_query(call: Call, work: &Work, filler: Filler) {
    let (args, map, slab) = (call.args(), Map::new(&call.maps.q), warp::lane());
    let (place, slab_bytes) =
        (panel_box(args, work, 0, slab), args.schedule.panel_tokens * args.schedule.tile_heads * ROW_BYTES);
    if slab < QK_DIM / 64 {
        map.prefetch(place);
    }
    warp::sync();
    grid::wait_for_earlier_kernels();
    for side in [Side::LEFT, Side::RIGHT] {
        let full = filler.acquire(side);
        source::announce_no_keys(filler, side);
        full.expect_if(slab == 0, side.slabs().len() * slab_bytes);
        if side.slabs().contains(slab) {
            map.load(place, filler.stage().tile().slab_row(slab, 0), full, Reuse::Never);
        }
        warp::sync();
    }
}

/// An empty item after the last. The halves look that far ahead for FP8 to widen, and a CTA must not exit while its peer
/// may still give a stage back.
fn load_nothing(filler: Filler) {
    for side in [Side::LEFT, Side::RIGHT] {
        let loaded = filler.acquire(side);
        source::announce_no_keys(filler, side);
        loaded.arrive_if(warp::lane() == 0);
    }
}
