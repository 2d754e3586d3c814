//! The warps that schedule tiles and load Q, K and V.

#[cfg(converted)]
use crate::kv::cp_async::BlockCopier;

use fmha_params::attention::Args;
use fmha_params::kv::Operand;
use fmha_params::kv::tma::Maps;
use fmha_params::pipeline::layout::SLAB_COLUMNS;

use super::block_range::BlockRange;
use super::config::{HAS_SCHEDULER_WARP, IS_CONVERTED, KEYS, LANDED, QueryTile, Rings, SUBTILES, TILING};
use super::queries::{clear_padding, schedule};
use crate::kv::tma::{BlockLoader, load_subtile, prefetch_queries, schedule_and_load_queries};
use crate::pipeline::ring::Ring;
use crate::pipeline::scheduler::ThisWarp;
use crate::pipeline::tile::Shared;
use crate::ptx::tma::Map;
use crate::ptx::{Register, keep_rolled, warp};

/// The columns of the slabs that a row of e4m3 takes.
const E4M3_COLUMNS: u32 = (TILING.qk_dim / 2).next_multiple_of(SLAB_COLUMNS);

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
        1 if IS_CONVERTED && lands(args, &args.k) => BlockLoader::keys(maps, args, rings.keys_are_values)
            .throttling(rings.throttle)
            .run_for_copiers::<E4M3_COLUMNS, _, _>(
                rings.works.consumer(),
                rings.keys.producer(),
                landed(rings.keys).consumer(),
            ),
        2 if IS_CONVERTED && lands(args, &args.v) => BlockLoader::values(maps, args)
            .run_for_copiers::<E4M3_COLUMNS, _, _>(
                rings.works.consumer(),
                rings.values.producer(),
                landed(rings.values).consumer(),
            ),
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

fn load_all_queries(maps: &Maps, args: &Args, rings: Rings) {
    let (mut works, mut queries) = (rings.works.consumer(), rings.queries.producer());
    Map::new(&maps.q).warm();
    loop {
        let held = works.wait();
        if warp::any(held.buffer.read().is_end()) {
            return;
        }
        prefetch_queries(maps, args, &held.buffer.read(), SUBTILES, QueryTile::SLABS);
        warp::sync();
        let mut subtile = 0u32;
        while subtile < SUBTILES {
            keep_rolled();
            subtile.pin();
            let range = BlockRange::new(args, held, &held.buffer.afresh().read(), subtile);
            let (work, (tile, full)) = (held.buffer.afresh().read(), queries.acquire());
            range.write(full);
            load_subtile(maps, args, &work, subtile, (tile, full));
            warp::sync();
            subtile += 1;
        }
        held.release();
        warp::sync();
    }
}

/// Whether TMA brings the e4m3 rows of `operand`, so that the warps which copy only dequantise them. Finding and starting
/// the copies would take those as long again.
fn lands(args: &Args, operand: &Operand) -> bool {
    IS_CONVERTED && operand.is_fp8_in_boxes(args.schedule.run_rows)
}

/// The barriers on which such rows land in the stages of `ring`.
fn landed<T: Shared>(ring: Ring<T>) -> Ring<T> {
    ring.with_barriers_after(LANDED)
}

/// Sets those up, and counts the warps that load such rows.
pub fn init_landings(args: &Args, rings: Rings) -> u32 {
    let [keys, values] = [&args.k, &args.v].map(|operand| lands(args, operand));
    if keys {
        landed(rings.keys).init(1, 1);
    }
    if values {
        landed(rings.values).init(1, 1);
    }
    u32::from(keys) + u32::from(values)
}

/// The role of one of the warps that copy K or V.
#[cfg(converted)]
pub fn copy(args: &Args, rings: Rings, warp: u32) {
    use super::config::LOADERS;

    /// One stage is being read and one finished; the others are on their way.
    const AHEAD: u32 = TILING.stages - 2;
    let (works, is_for_keys) = (rings.works.consumer(), warp < LOADERS);
    if if is_for_keys { lands(args, &args.k) } else { lands(args, &args.v) } {
        let ring = if is_for_keys { rings.keys } else { rings.values };
        BlockCopier::<LOADERS>::keys(args, warp % LOADERS).dequantise_all(works, ring, landed(ring));
    } else if is_for_keys {
        BlockCopier::<LOADERS>::keys(args, warp).run::<AHEAD, _, _>(works, rings.keys, rings.throttle);
    } else if !rings.keys_are_values {
        BlockCopier::<LOADERS>::values(args, warp - LOADERS).run::<AHEAD, _, _>(works, rings.values, None);
    }
}
