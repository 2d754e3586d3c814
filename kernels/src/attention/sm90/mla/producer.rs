//! The warps that feed the ring.
//!
//! A lone warp takes over a thousand clocks just to find the rows of a block. So each stage has a loader of its own,
//! which has the time of several blocks for each item, and has found the rows before the stage is free.

use fmha_params::attention::AttentionCall;
use fmha_params::attention::sm90::mla::KEYS;
use fmha_params::pipeline::Work;
use fmha_params::pipeline::layout::ROW_BYTES;

use super::config::{QK_DIM, STAGES, blocks_of, release, works};
use super::source::KvSource;
use super::stage::{Filler, Side};
use crate::kv::tma::query_box;
use crate::pipeline::scheduler::ThisWarp;
use crate::ptx::tma::{Map, Reuse};
use crate::ptx::{pdl, warp};

/// The scheduler warp's whole role. It may publish the first tile while earlier kernels still run, so a loader waits
/// for those before each item. The other roles wait for the loaders.
pub fn scheduler(source: impl KvSource) {
    // Every instruction before the first copy counts, and a plain decode needs a fraction of the others'.
    match source.as_plain_decode() {
        Some(call) => schedule(source, &call),
        None => schedule(source, source.call()),
    }
}

fn schedule(source: impl KvSource, call: &impl AttentionCall) {
    let (mut scheduler, mut works) = (ThisWarp::ON_TIME.start_soon(call, KEYS), works().producer());
    loop {
        let work = ThisWarp::ON_TIME.next_soon(&mut scheduler, call);
        let slot = works.publish(work);
        warp::sync();
        source.prefetch_lists(&slot.read());
        pdl::wait();
        if blocks_of(slot).is_empty() {
            return;
        }
    }
}

/// The whole role of the loader of `stage`.
pub fn run(source: impl KvSource, stage: u32) {
    let (mut works, mut filler, mut item) = (works().consumer(), Filler::new(stage), stage);
    // The second loader starts with keys.
    Map::new(if stage == 1 && cfg!(family = "sm90_mla") { &source.maps().k.run } else { &source.maps().q }).warm();
    loop {
        let work = works.wait();
        let blocks = blocks_of(work.buffer);
        if blocks.is_empty() {
            return load_nothing(source, filler);
        }
        let items = 1 + (blocks.len() << u32::from(source.has_own_values()));
        while item < items {
            if item == 0 {
                load_query(source, &work.buffer.read(), filler);
            } else {
                source.load(work.buffer, item - 1, filler);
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
fn load_query(source: impl KvSource, work: &Work, filler: Filler) {
    let (args, slab) = (source.args(), warp::lane());
    let (map, place) = query_box(source.maps(), args, work, 0, slab);
    let slab_bytes = args.schedule.subtile_tokens * args.schedule.tile_heads * ROW_BYTES;
    if slab < QK_DIM / 64 {
        map.prefetch(place);
    }
    warp::sync();
    pdl::wait();
    for side in [Side::LEFT, Side::RIGHT] {
        let full = filler.acquire(side);
        source.announce_no_keys(filler, side);
        full.expect_if(slab == 0, side.slabs().len() * slab_bytes);
        if side.slabs().contains(slab) {
            map.load(place, filler.stage().channels().slab(slab).slab_row(0, 0), full, Reuse::Never);
        }
        warp::sync();
    }
}

/// An empty item after the last. The PV warpgroups look that far ahead for FP8 to dequantise.
fn load_nothing(source: impl KvSource, filler: Filler) {
    for side in [Side::LEFT, Side::RIGHT] {
        let loaded = filler.acquire(side);
        source.announce_no_keys(filler, side);
        loaded.arrive_if(warp::lane() == 0);
    }
}
