//! The warps that schedule tiles and load Q, K and V.

#[cfg(converted)]
use crate::kv::cp_async::BlockCopier;

use fmha_params::attention::Args;
use fmha_params::kv::tma::Maps;

use super::config::{HAS_SCHEDULER_WARP, IS_CONVERTED, KEYS, Rings, SUBTILES, TILING};
use crate::kv::tma::{BlockLoader, load_queries, schedule_and_load_queries};
use crate::pipeline::scheduler::ThisWarp;
use crate::ptx::tma::Map;
use crate::ptx::{pdl, shared, warp};

/// The role of one of the first four warps.
pub fn load(maps: &Maps, args: &Args, rings: Rings, warp: u32) {
    let is_early = SUBTILES == 1 && !IS_CONVERTED && warp == 3;
    if warp == 0 {
        clear_padding(args, rings);
    }
    match warp {
        3 if HAS_SCHEDULER_WARP => schedule(args, rings),
        0 if HAS_SCHEDULER_WARP => load_all_queries(maps, args, rings),
        _ if warp == 0 || is_early => {
            let ends = (rings.works.producer(), rings.queries.producer());
            schedule_and_load_queries(maps, args, KEYS, SUBTILES, ends, rings.throttle, (ThisWarp { is_early }, || ()))
        }
        1 | 2 if IS_CONVERTED => {}
        1 => BlockLoader::keys(maps, args, rings.keys_are_values)
            .throttling(rings.throttle)
            .run(rings.works.consumer(), rings.keys.producer()),
        2 if !rings.keys_are_values => {
            BlockLoader::values(maps, args).run(rings.works.consumer(), rings.values.producer())
        }
        _ => {}
    }
}

fn schedule(args: &Args, rings: Rings) {
    let (mut scheduler, mut works, mut throttle) =
        (ThisWarp::ON_TIME.start(args, KEYS), rings.works.producer(), rings.throttle);
    loop {
        let work = scheduler.next(args, ThisWarp::ON_TIME);
        pdl::wait();
        let slot = works.publish(work);
        warp::sync();
        if warp::any(slot.read().is_end()) {
            return;
        }
        if let Some(throttle) = &mut throttle {
            throttle.wait();
        }
    }
}

fn load_all_queries(maps: &Maps, args: &Args, rings: Rings) {
    let (mut works, mut queries) = (rings.works.consumer(), rings.queries.producer());
    Map::new(&maps.q).warm();
    loop {
        let work = works.take();
        if work.is_end() {
            return;
        }
        load_queries(maps, args, &work, SUBTILES, &mut queries);
        warp::sync();
    }
}

/// Zeroes the rows of Q that no token fills. A NaN or a huge value there would keep the softmax from settling.
fn clear_padding(args: &Args, rings: Rings) {
    let (mut row, column) = (args.schedule.subtile_tokens * args.schedule.tile_heads, 8 * warp::lane());
    while row < 64 {
        for subtile in 0..SUBTILES {
            let tile = rings.queries.held_at(subtile).buffer;
            shared::store_words_if(column < TILING.qk_dim, tile.element(row, column), [0; 4]);
        }
        shared::fence_for_async();
        warp::sync();
        row = warp::uniform(row + 1);
    }
}

/// The role of one of the warps that copy K or V.
#[cfg(converted)]
pub fn copy(args: &Args, rings: Rings, warp: u32) {
    use super::config::LOADERS;

    /// One stage is being read and one finished; the others are on their way.
    const AHEAD: u32 = TILING.stages - 2;
    if warp < LOADERS {
        BlockCopier::<LOADERS>::keys(args, warp).run::<AHEAD, _, _>(rings.works.consumer(), rings.keys, rings.throttle);
    } else if !rings.keys_are_values {
        BlockCopier::<LOADERS>::values(args, warp - LOADERS).run::<AHEAD, _, _>(
            rings.works.consumer(),
            rings.values,
            None,
        );
    }
}
